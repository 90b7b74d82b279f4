"""Find where two aligned models really part.

A tensor without a match is no fault: an optimiser has many ways to the same result. Only those on the way to a wrong
output are suspects. The first of them that has a counterpart is pinned to that one's values, and the counterpart is
proved by what follows, which then matches again. That goes on until the outputs agree. Last, each pin is taken
out in turn, and those that the outputs do not need are dropped.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...compare.metrics import classify, relative_error
from ...core.results import Blame, Kind
from ...model import operators
from ...model.graph import Node
from ...model.origin import module_of
from ...model.values import is_packed
from ...probe.outcome import Outcome
from ...reference.kernels import CannotRun
from .alignment import Alignment, Match, computes
from .lookalikes import Layout, is_varied
from .stretch import Stretch

# Each pin costs a run of the rest of the model. An overflow tends to recur in every layer, so more are sought.
_MOST_PINS, _MOST_OVERFLOWS = 12, 96
_MOST_TRIALS = 300
_CANDIDATES = 3
# How many nodes after a pin are run to prove it, when the good side is a model and when it is a few of its tensors.
_LOOKAHEAD, _SPARSE_LOOKAHEAD = 32, 256
_CONVINCING = 4
# After this many nodes in a row with no match, the rest can wait until the next place has been pinned.
_PATIENCE = 64


@dataclass(frozen=True, eq=False)
class Place:
    """A stretch of the other model whose result is not `expected`. `actual` is None if it fails, with `message`."""

    stretch: Stretch
    good: Stretch
    match: Match
    cause: Node
    expected: np.ndarray
    actual: np.ndarray | None
    blame: Blame = "backend"
    message: str = ""

    @property
    def kind(self) -> Kind:
        return "run_error" if self.actual is None else classify(self.expected, self.actual)

    @property
    def error(self) -> float:
        return math.inf if self.actual is None else relative_error(self.expected, self.actual)


@dataclass(frozen=True)
class Parting:
    """`undecided` places may be rounding. With `more`, the outputs still differed when the search ended."""

    alignment: Alignment
    places: list[Place]
    undecided: list[Place]
    more: bool

    @cached_property
    def related(self) -> bool:
        """Whether the two are versions of one model. Any Relu matches any other once it has the same input."""
        alignment, pins = self.alignment, [place.stretch.name for place in self.places]
        graph, other = alignment.graph, alignment.other
        after = set(graph.descendants(graph.producer[name] for name in pins))
        witnesses = []
        for node in (node for node in graph.nodes if any(_is_evidence(alignment, name) for name in node.outputs)):
            if node not in after:
                return True
            witnesses.append(node)
        if all(place.blame != "backend" for place in self.places):
            return True
        if len(pins) == 1 and not self.more:
            (place,) = self.places
            ours, theirs = place.stretch.nodes, place.good.nodes
            alike = not theirs or len(ours) == len(theirs) == 1 or theirs[-1].op_type == place.cause.op_type
            return bool(witnesses) or alike
        weights = {name for name in other.constant if math.prod(other.outline(name)[1] or ()) > 1}
        return sum(not weights.isdisjoint(node.inputs) for node in witnesses) >= len(pins)


def find_places(alignment: Alignment) -> Parting:
    graph = alignment.graph
    pins: list[str] = []
    stale, overflows, patience = set(graph.nodes), 0, _PATIENCE if alignment.good.graph.nodes else math.inf
    _refresh(alignment, stale, patience)
    while len(pins) - overflows < _MOST_PINS and overflows < _MOST_OVERFLOWS:
        found = _first_pin(alignment, stale)
        if found is None and not stale:
            break
        if found is not None:
            name, match = found
            pins.append(name)
            overflows += not np.isfinite(_numbers(_result(alignment, name))).all()
            alignment.put(name, match)
            stale.update(_after(alignment, name))
        _refresh(alignment, stale, patience if found else math.inf)
    _refresh(alignment, stale, math.inf)
    wrong = _unsettled(alignment)
    more = any(name in alignment.ends for name in wrong)
    for name in pins if wrong else pins[:-1]:
        alignment = _without(alignment, name) or alignment
    judged = [_judged(alignment, name) for name in graph.producer if _is_pinned(alignment, name)]
    places, undecided = (
        [place for place, outcome in judged if outcome is wanted] for wanted in (Outcome.WRONG, Outcome.UNDECIDED)
    )
    return Parting(alignment, places, undecided, more)


def place_at(alignment: Alignment, name: str) -> Place:
    """The stretch that ends at a matched tensor. Its cause is its last node that does more than convert."""
    stretch, match = alignment.stretch(name), alignment.matches[name]
    good = alignment.good_stretch(match.partner)
    if match.partner in _sources(alignment, stretch.nodes):
        good = dataclasses.replace(good, nodes=[])  # The good side passes this tensor on as it is.
    own = [node for node in stretch.nodes if node.op_type not in ("Cast", "Constant", *operators.DEQUANTIZERS)]
    place = Place(stretch, good, match, (own or stretch.nodes)[-1], alignment.expected(name), None)
    try:
        return dataclasses.replace(place, actual=stretch.result)
    except CannotRun as error:
        return dataclasses.replace(place, message=str(error))


def _judged(alignment: Alignment, name: str) -> tuple[Place, Outcome]:
    place, match = place_at(alignment, name), alignment.matches[name]
    stretch, good = place.stretch, alignment.good
    unknown = alignment.other.uncheckable_nodes - alignment.other.failures.keys()
    if unknown.intersection(stretch.nodes) or good.uncheckable_nodes.intersection(place.good.nodes):
        return place, Outcome.UNDECIDED
    outcome = Outcome.WRONG if place.actual is None else alignment.explains(name, match, place.actual)
    if outcome is Outcome.RIGHT:
        alignment.put(name, Match(match.partner, match.layout, place.error))
    elif place.actual is not None and stretch.admits(place.expected) is Outcome.RIGHT:
        # The nodes are right in fp32, so it is their 16 bits that do not hold the values.
        first, value = next(iter(stretch.values.items()))
        if np.isfinite(_numbers(value.data)).all():
            return dataclasses.replace(place, blame="underflow"), Outcome.WRONG
        return dataclasses.replace(place, blame="overflow", cause=alignment.graph.producer[first]), Outcome.WRONG
    return place, outcome


def _unsettled(alignment: Alignment) -> list[str]:
    """The outputs that differ. One that the good side lacks is worth a search while that side has tensors to spare."""
    good = alignment.good.graph
    spare = not good.nodes and not all(alignment.claims[name] for name in good.weights)
    names = [*alignment.ends, *(alignment.graph.output_names if spare else ())]
    return [name for name in names if name not in alignment.matches and alignment.other.outline(name)[1] is not None]


def _refresh(alignment: Alignment, stale: set[Node], patience: float) -> None:
    """Match the nodes that have not run since a pin changed their inputs."""
    misses = 0
    for node in alignment.steps(stale):
        stale.remove(node)
        if not alignment.other.static.issuperset(node.outputs):
            misses = 0 if any(name in alignment.matches for name in node.outputs) else misses + 1
        if misses > patience:
            return


def _first_pin(alignment: Alignment, stale: Container[Node]) -> tuple[str, Match] | None:
    wrong, trials = _unsettled(alignment), 0
    firm = _firm(alignment) if wrong else set()
    for node in alignment.graph.ancestors(wrong, firm.__contains__):
        if node in stale:
            return None
        for name in node.outputs if node.op_type != "Constant" else ():
            if name in alignment.ends and name in wrong:
                return name, Match(name, Layout(alignment.good.outline(name)[1] or ()), pinned=True)
            dtype, shape = alignment.other.outline(name)
            if name in firm or shape is None or is_packed(dtype) or trials > _MOST_TRIALS:
                continue
            best, most = None, 0.0
            candidates = _counterparts(alignment, node, name)
            for candidate in candidates:
                trials += 1
                if most < _CONVINCING and (support := _support(alignment, name, candidate)) > most:
                    best, most = candidate, support
            # Where the very next node differs too, nothing can prove a pin.
            best = best or next((item for item in candidates if _is_namesake(alignment, node, name, item)), None)
            if best:
                return name, best
    return None


def _firm(alignment: Alignment) -> set[str]:
    """The matches that show their node to be right. A copy of another tensor does not: its node may do too little."""
    firm, taken = set(), set()
    for name in (*alignment.other.case.feeds, *alignment.graph.producer):
        if match := alignment.matches.get(name):
            reshaped = match.layout.plain and match.layout.shape != alignment.good.outline(match.partner)[1]
            frozen = name in alignment.graph.producer and not _is_computed(alignment, match.partner)
            doubtful = frozen or match.partner in taken or (reshaped and not computes(alignment.graph.producer[name]))
            if match.pinned or name in alignment.ends or not doubtful:
                firm.add(name)
            taken.add(match.partner)
    return firm


def _counterparts(alignment: Alignment, node: Node, name: str) -> list[Match]:
    """The good tensors that may have this one's role: by wiring, by name, by likeness, and by coming next."""
    good, known, actual = alignment.good, alignment.matches.get(name), _result(alignment, name)
    names = alignment.followers(node)[: 2 * _CANDIDATES] + _named(alignment, node, name)
    if known is None and actual is not None:
        lookalikes = alignment.lookalikes
        start = max(
            map(lookalikes.position.__getitem__, _sources(alignment, alignment.stretch(name).nodes)), default=-1
        )
        later = (peer for peer in lookalikes.peers(actual) if lookalikes.position[peer] > start)
        free = (peer for peer in later if not alignment.claims[peer] and _is_computed(alignment, peer))
        names += [*itertools.islice(lookalikes.nearest(actual), _CANDIDATES), *itertools.islice(free, _CANDIDATES)]
    found = []
    # A node that the good model lacks should have left its input as it was.
    own_inputs = _sources(alignment, [node]) if known is None and good.graph.nodes else []
    for partner in dict.fromkeys([*names, *own_inputs]):
        value, twin = good.lookup(partner), good.graph.producer.get(partner)
        taken = alignment.claims[partner] - bool(known and known.partner == partner)
        floats = "float" in alignment.other.outline(name)[0].name
        usable = partner in own_inputs or (not taken and _is_computed(alignment, partner))
        if not usable or not value.is_tensor or value.is_float != floats:
            continue
        same_operator = twin is not None and twin.op_type == node.op_type
        if actual is None or partner == name or (same_operator and value.data.shape != actual.shape):
            found.append(Match(partner, Layout(value.data.shape), pinned=True))
        elif value.data.size == actual.size and not np.array_equal(value.data.reshape(-1), actual.reshape(-1)):
            layout = min(
                alignment.layouts(node, actual), key=lambda item: relative_error(item.from_good(value.data), actual)
            )
            found.append(Match(partner, layout, pinned=True))
    return found


def _sources(alignment: Alignment, nodes: Iterable[Node]) -> list[str]:
    """The partners of what these nodes read."""
    return [alignment.matches[name].partner for node in nodes for name in node.inputs if name in alignment.matches]


def _named(alignment: Alignment, node: Node, name: str) -> list[str]:
    """Hooks save a module's result under the module's name."""
    return [item for item in (name, module_of(node.proto)) if item in alignment.lookalikes.position]


def _is_computed(alignment: Alignment, partner: str) -> bool:
    good = alignment.good.graph
    return good.producer[partner].op_type != "Constant" if partner in good.producer else not good.nodes


def _support(alignment: Alignment, name: str, pin: Match) -> float:
    """How many results that had no match get one, once the tensor has the good values."""
    trial, pinned = alignment.copy(), alignment.good.lookup(pin.partner).data
    trial.put(name, pin)
    support = 0
    nodes = itertools.islice(_after(alignment, name), _LOOKAHEAD if alignment.good.graph.nodes else _SPARSE_LOOKAHEAD)
    for node in trial.steps(nodes):
        for output in (item for item in node.outputs if item in trial.matches and item not in alignment.matches):
            repeats = np.array_equal(trial.expected(output), pinned)
            if repeats and computes(node):
                # A Relu leaves its own result as it is. The pin is that node's, unless the good side has fused the two.
                return 0 if name in alignment.matches else 0.5
            support += output in trial.ends or (not repeats and _is_evidence(trial, output, static=True))
        if support >= _CONVINCING:
            break
    return support


def _is_namesake(alignment: Alignment, node: Node, name: str, pin: Match) -> bool:
    """Whether names or wiring leave no doubt about a counterpart."""
    twin = alignment.good.graph.producer.get(pin.partner)
    if name in alignment.matches or twin is None:
        return name not in alignment.matches and pin.partner == name
    sources = [alignment.matches.get(item) for item in node.inputs if item not in alignment.other.constant]
    wired = bool(sources) and all(match and match.partner in twin.inputs for match in sources)
    return wired and computes(node) and twin.op_type == node.op_type


def _is_evidence(alignment: Alignment, name: str, static: bool = False) -> bool:
    """Whether a tensor's match can be no accident, and took a computation. Those of `static` ones count if asked."""
    match = alignment.matches.get(name)
    if match is None or match.pinned or (name in alignment.other.static and not static):
        return False
    return computes(alignment.graph.producer[name]) and is_varied(alignment.good.lookup(match.partner).data)


def _without(alignment: Alignment, name: str) -> Alignment | None:
    """The alignment without a pin, if the difference there dies out by itself."""
    if not _is_pinned(alignment, name) or name in alignment.ends:
        return None
    trial, lost, healed = alignment.copy(), {name}, False
    trial.put(name, None)
    for node in trial.steps(_after(alignment, name)):
        for output in () if lost.isdisjoint(node.inputs) else node.outputs:
            if _is_pinned(trial, output) or (
                output in trial.ends and output in alignment.matches.keys() - trial.matches
            ):
                return None
            lost.update(() if output in trial.matches else [output])
            healed |= output in trial.matches and output not in alignment.other.static
    return trial if healed else None


def _after(alignment: Alignment, name: str) -> Iterator[Node]:
    """The nodes that depend on a tensor, in order."""
    graph, reached = alignment.graph, {name}
    for node in itertools.islice(graph.nodes, graph.index[graph.producer[name]], None):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            yield node


def _is_pinned(alignment: Alignment, name: str) -> bool:
    return name in alignment.matches and alignment.matches[name].pinned


def _result(alignment: Alignment, name: str) -> np.ndarray | None:
    try:
        return alignment.stretch(name).result
    except CannotRun:
        return None


def _numbers(array: np.ndarray | None) -> np.ndarray:
    return array if array is not None and array.dtype.kind == "f" else np.zeros(0)
