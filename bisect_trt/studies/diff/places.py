"""Find where two aligned models really part.

A tensor without a match is no fault: an optimiser has many ways to the same result. Only those on the way to a wrong
output are suspects. The first of them that has a counterpart is pinned to that one's values, and that goes on until
the outputs agree. Last, each pin is taken out in turn, and those that the outputs do not need are dropped.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...compare.metrics import classify, relative_error
from ...core.results import Blame, Kind
from ...model import operators
from ...model.graph import Node
from ...probe.outcome import Outcome
from .alignment import Alignment, Match, computes
from .pins import PinSearch
from .stretch import Stretch

# Each pin costs a run of the rest of the model. An overflow tends to recur in every layer, so more are sought.
_MOST_PINS, _MOST_OVERFLOWS = 12, 96
# After this many nodes in a row with no match, the rest can wait until the next place has been pinned.
_PATIENCE = 64
_LONGEST_STRETCH = 24


@dataclass(frozen=True, eq=False)
class Place:
    """A stretch of the other model whose result is not `expected`. `good` is the stretch that does give that."""

    stretch: Stretch
    good: Stretch
    match: Match
    cause: Node
    expected: np.ndarray
    blame: Blame = "backend"

    @property
    def actual(self) -> np.ndarray | None:
        return self.stretch.result

    @property
    def narrowed(self) -> bool:
        """In a long stretch, the cause is only where the difference can first be seen."""
        return self.blame == "overflow" or sum(map(computes, self.stretch.nodes)) <= _LONGEST_STRETCH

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
        for node in (node for node in graph.nodes if any(map(alignment.is_evidence, set(node.outputs) - other.static))):
            if node not in after:
                return True
            witnesses.append(node)
        if not pins:
            return not self.more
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
    search = PinSearch(alignment)
    stale, overflows, patience = set(graph.nodes), 0, _PATIENCE if alignment.good.graph.nodes else math.inf
    _refresh(alignment, stale, patience)
    while len(pins) - overflows < _MOST_PINS and overflows < _MOST_OVERFLOWS:
        found = search.first(stale)
        if found is None and not stale:
            break
        if found is not None:
            name, match = found
            pins.append(name)
            overflows += alignment.stretch(name).run.first_infinite is not None
            alignment.put(name, match)
            stale.update(alignment.after(name))
        _refresh(alignment, stale, patience if found else math.inf)
    _refresh(alignment, stale, math.inf)
    wrong = alignment.wrong_outputs()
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
    if match.partner in alignment.sources(stretch.nodes):
        good = dataclasses.replace(good, nodes=[])  # The good side passes this tensor on as it is.
    own = [node for node in stretch.nodes if node.op_type not in ("Cast", "Constant", *operators.DEQUANTIZERS)]
    return Place(stretch, good, match, (own or stretch.nodes)[-1], alignment.expected(name))


def _judged(alignment: Alignment, name: str) -> tuple[Place, Outcome]:
    place, match = place_at(alignment, name), alignment.matches[name]
    stretch, good = place.stretch, alignment.good
    unknown = alignment.other.uncheckable_nodes - alignment.other.failures.keys()
    if unknown.intersection(stretch.nodes) or good.uncheckable_nodes.intersection(place.good.nodes):
        return place, Outcome.UNDECIDED
    if place.actual is None:
        return place, Outcome.WRONG
    outcome = alignment.explains(name, match, place.actual)
    if outcome is Outcome.RIGHT:
        alignment.put(name, Match(match.partner, match.layout, place.error))
    elif stretch.admits(place.expected) is Outcome.RIGHT:
        # The nodes are right in fp32, so it is their 16 bits that do not hold the values.
        cause = stretch.run.first_infinite
        blame: Blame = "overflow" if cause else "underflow"
        return dataclasses.replace(place, blame=blame, cause=cause or place.cause), Outcome.WRONG
    return place, outcome


def _refresh(alignment: Alignment, stale: set[Node], patience: float) -> None:
    """Match the nodes that have not run since a pin changed their inputs."""
    misses = 0
    for node in alignment.steps(stale):
        stale.remove(node)
        if not alignment.other.static.issuperset(node.outputs):
            misses = 0 if any(name in alignment.matches for name in node.outputs) else misses + 1
        if misses > patience:
            return


def _without(alignment: Alignment, name: str) -> Alignment | None:
    """The alignment without a pin, if the difference there dies out by itself."""
    if not _is_pinned(alignment, name) or name in alignment.ends:
        return None
    # For each tensor that is left with no match: whether a computation that did match was lost on the way to it.
    trial, lost, healed = alignment.copy(), {name: False}, False
    trial.put(name, None)
    for node in trial.steps(alignment.after(name)):
        harms = [lost[item] for item in node.inputs if item in lost]
        for output in node.outputs if harms else ():
            if output not in trial.matches:
                lost[output] = any(harms) or alignment.is_evidence(output)
            elif not trial.matches[output].pinned:
                healed |= output not in alignment.other.static
            if (output in lost and output in trial.ends and output in alignment.matches) or (
                _is_pinned(trial, output) and any(harms)
            ):
                return None
    return trial if healed else None


def _is_pinned(alignment: Alignment, name: str) -> bool:
    return name in alignment.matches and alignment.matches[name].pinned
