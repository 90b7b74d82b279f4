"""Find the good side's counterpart of the first wrong tensor, though their values differ and their names may.

A candidate is put to the test: the tensor is given its values, and if it is the right one, what follows matches again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cache, partial

import numpy as np

from ...compare.metrics import relative_error
from ...model.graph import Node
from ...model.origin import module_of
from ...model.values import is_packed
from .alignment import Alignment, Match, computes
from .lookalikes import Layout, is_varied

_MOST_FAILED_TRIALS = 400
_CANDIDATES = 3
# How many nodes after a pin are run to test it, when the good side is a model and when it is a few of its tensors.
_LOOKAHEAD, _SPARSE_LOOKAHEAD = 32, 256
# A pin's support is the number of new matches that it brings. Two kinds of weaker evidence count for less than one.
_CONVINCING, _BY_WIRING, _ONE_NODE_EARLY = 4, 0.75, 0.5


class PinSearch:
    """Each trial runs some nodes. Where nothing matches they all fail, so the search gives up after so many."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        self._failed_trials = 0

    def first(self, stale: Container[Node]) -> tuple[str, Match] | None:
        """The first tensor on the way to a wrong output that has a counterpart. None is sought past a `stale` node."""
        alignment, wrong = self._alignment, self._alignment.wrong_outputs()
        tensors = [*alignment.other.case.feeds, *alignment.graph.producer]
        first = {alignment.matches[name].partner: name for name in reversed(tensors) if name in alignment.matches}
        is_firm = cache(partial(_is_firm, alignment, first))
        for node in alignment.graph.ancestors(wrong, is_firm):
            if node in stale or self._failed_trials > _MOST_FAILED_TRIALS:
                return None
            for name in () if alignment.is_weight(node) else node.outputs:
                if not is_firm(name) and (pin := self._pin(node, name)):
                    return _moved_up(alignment, name, pin, is_firm)
        return None

    def _pin(self, node: Node, name: str) -> Match | None:
        alignment = self._alignment
        dtype, shape = alignment.other.outline(name)
        if shape is None or is_packed(dtype):
            return None
        if name in alignment.ends:
            return Match(name, Layout(alignment.good.outline(name)[1] or ()), pinned=True)
        best, most, trials = None, 0.0, 0
        for candidate in _candidates(alignment, node, name):
            support, trials = _support(alignment, name, candidate), trials + 1
            best, most = (candidate, support) if support > most else (best, most)
            if most >= _CONVINCING:
                break
        self._failed_trials += 0 if best else trials
        return best


def _is_firm(alignment: Alignment, first: Mapping[str, str], name: str) -> bool:
    """Whether a tensor's match shows its node to be right. `first` has the first tensor to match each partner.

    A constant or a copy of another tensor does not, since its node may do too little. Nor does a mere change of shape,
    or a mask or a count that equals some other by chance.
    """
    match, node = alignment.matches.get(name), alignment.graph.producer.get(name)
    if node is None or match is None or match.pinned or name in alignment.ends:
        return node is None or match is not None
    reshaped = match.layout.plain and match.layout.shape != alignment.good.outline(match.partner)[1]
    if first[match.partner] != name or not _is_computed(alignment, match.partner) or (reshaped and not computes(node)):
        return False
    return match.partner in alignment.followers(node) or is_varied(alignment.expected(name))


def _moved_up(alignment: Alignment, name: str, pin: Match, is_firm: Callable[[str], bool]) -> tuple[str, Match]:
    """A node is not to blame if it gives its counterpart once one doubtful input is that of the good node."""
    node, twin = alignment.graph.producer[name], alignment.good.graph.producer.get(pin.partner)
    for ours, theirs in zip(node.slots, twin.slots, strict=False) if twin and twin.op_type == node.op_type else ():
        source, shape = alignment.graph.producer.get(ours), alignment.good.outline(theirs)[1] if theirs else None
        if source is None or source.op_type == "Constant" or shape is None or is_firm(ours):
            continue
        trial, earlier = alignment.copy(), Match(theirs, Layout(shape), pinned=True)
        trial.put(ours, earlier)
        trial.put(name, pin)
        if all(trial.steps([node])) and not trial.matches[name].pinned:
            return _moved_up(alignment, ours, earlier, is_firm)
    return name, pin


def _candidates(alignment: Alignment, node: Node, name: str) -> Iterator[Match]:
    actual, floats = alignment.stretch(name).result, "float" in alignment.other.outline(name)[0].name
    for partner in dict.fromkeys(_roles(alignment, node, name, actual)):
        value, twin = alignment.good.lookup(partner), alignment.good.graph.producer.get(partner)
        if not value.is_tensor or value.is_float != floats:
            continue
        same_operator = twin is not None and twin.op_type == node.op_type
        if actual is None or ((partner == name or same_operator) and value.data.shape != actual.shape):
            yield Match(partner, Layout(value.data.shape), pinned=True)
        if actual is not None and value.data.size == actual.size and (value.data.ravel() != actual.ravel()).any():
            layouts = (item for item in alignment.layouts(node, actual) if not item.padding)
            layout = min(layouts, key=lambda item: relative_error(item.from_good(value.data), actual))
            yield Match(partner, layout, pinned=True)


def _roles(alignment: Alignment, node: Node, name: str, actual: np.ndarray | None) -> list[str]:
    """The good tensors that may have this one's role: by wiring, by name, by likeness, and by coming next."""
    lookalikes, known = alignment.lookalikes, alignment.matches.get(name)

    def is_free(partner: str) -> bool:
        claims = alignment.claims[partner] - bool(known and known.partner == partner)
        return partner in lookalikes.position and not claims and _is_computed(alignment, partner)

    # Hooks save a module's result under the module's name.
    names = list(filter(is_free, [*alignment.followers(node)[: 2 * _CANDIDATES], name, module_of(node.proto)]))
    if known is not None or actual is None:
        return names
    start = max(map(lookalikes.position.__getitem__, alignment.sources(alignment.stretch(name).nodes)), default=-1)
    for peers in (lookalikes.nearest(actual), (p for p in lookalikes.peers(actual) if lookalikes.position[p] > start)):
        names += itertools.islice(filter(is_free, peers), _CANDIDATES)
    # A node that the good model lacks should have left its input as it was.
    return names + (alignment.sources([node]) if alignment.good.graph.nodes else [])


def _is_computed(alignment: Alignment, partner: str) -> bool:
    good = alignment.good.graph
    if partner in good.producer:
        return good.producer[partner].op_type != "Constant"
    return not good.nodes and partner in good.weights


def _support(alignment: Alignment, name: str, pin: Match) -> float:
    trial, pinned = alignment.copy(), alignment.good.lookup(pin.partner).data
    trial.put(name, pin)
    support, most, twin = 0.0, float(_CONVINCING), _is_twin(alignment, name, pin)
    lookahead = _LOOKAHEAD if alignment.good.graph.nodes else _SPARSE_LOOKAHEAD
    for node in trial.steps(itertools.islice(alignment.after(name), lookahead)):
        for output in (item for item in node.outputs if item in trial.matches and item not in alignment.matches):
            repeats = np.array_equal(trial.expected(output).ravel(), pinned.ravel())
            if repeats and computes(node) and not twin:
                # A Relu leaves its own result as it is. The pin is that node's, unless the good side has fused the two.
                most = 0 if name in alignment.matches else _ONE_NODE_EARLY
            support += output in trial.ends or (not repeats and trial.is_evidence(output))
        if support >= most:
            break
    return max(min(support, most), _BY_WIRING * twin)


def _module_ending_at(alignment: Alignment, name: str) -> str | None:
    """The module whose result this tensor is, if none of that module's nodes reads it."""
    module = module_of(alignment.graph.producer[name].proto)
    readers = (module_of(node.proto) for node in alignment.graph.consumers.get(name, ()))
    return None if any(f"{reader}.".startswith(f"{module}.") for reader in readers) else module


def _is_twin(alignment: Alignment, name: str, pin: Match) -> bool:
    """Whether wiring or a name leaves no doubt. Where the very next node differs too, nothing else can tell."""
    node, twin = alignment.graph.producer[name], alignment.good.graph.producer.get(pin.partner)
    if name in alignment.matches or twin is None:
        return name not in alignment.matches and pin.partner in (name, _module_ending_at(alignment, name))
    sources = [alignment.matches.get(item) for item in node.inputs if item not in alignment.other.constant]
    wired = bool(sources) and all(match and match.partner in twin.inputs for match in sources)
    return wired and computes(node) and twin.op_type == node.op_type
