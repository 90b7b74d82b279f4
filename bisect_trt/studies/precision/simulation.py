"""Run variants of a model on the reference, and hold their outputs to a budget."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...compare.accuracy import Budget, Outputs, Scores, magnified
from ...model.case import Case
from ...model.graph import Graph
from ...model.values import Value
from ...reference.kernels import CannotRun
from ...reference.rounding import HalfRounding
from ...reference.walk import Hook, Lookup, Reference
from .survey import Survey

# Widening 16-bit weights takes longer than a run, so the results are kept, up to this size.
_MOST_CACHED_BYTES = 2**31
# A search gets about a minute of two cores. Counting work instead of seconds gives the same plan on any machine.
_SEARCH_WORK = 2e10
_WORK_PER_NODE = 3e4
_FEWEST_TRIALS = 48
_MOST_TRIALS = 3000
_FIRST_SAMPLES = 8
_L2 = Budget({"l2": 1.0})


@dataclass(frozen=True)
class Margin:
    """A plan must still hold if its error were `gain` times larger, and its 16-bit values `headroom` times larger."""

    gain: float = 1.25
    headroom: float = 2.0


NO_MARGIN = Margin(1.0, 1.0)


class Simulation:
    """A search's trials run only the hardest samples, and `add_samples` checks its result on the rest.

    `runs` counts the runs of one sample.
    """

    def __init__(self, reference: Reference, cases: Sequence[Case], budget: Budget) -> None:
        self.reference = reference
        self.cases = cases
        self.budget = budget
        self.expected: list[Outputs] = []
        self.survey = Survey()
        self.runs = 0
        self._hardest = list(range(min(len(cases), _FIRST_SAMPLES)))
        self._last = 0
        self._seconds_per_run = 1.0
        self._widened: dict[int, tuple[np.ndarray, Value]] = {}
        self._room = _MOST_CACHED_BYTES

    def take_truth(self, graph: Graph) -> None:
        """Survey this graph, and expect its outputs unless others already are. Raises CannotRun if it does not run."""
        self.survey, started = Survey(), time.perf_counter()
        outputs = [self.outputs(graph, index, self.survey) for index in range(len(self.cases))]
        self._seconds_per_run = (time.perf_counter() - started) / len(self.cases)
        self.expected = self.expected or list(outputs)

    @property
    def most_trials(self) -> int:
        work = self.survey.nodes_run * _WORK_PER_NODE + sum(usage.cost for usage in self.survey.usage.values())
        trials = np.clip(_SEARCH_WORK * len(self.cases) / (work + 1), _FEWEST_TRIALS, _MOST_TRIALS)
        # Under a time limit, a plan that is not minimal is better than none.
        clock = self.reference.clock
        return int(min(trials, (clock.limit - clock.elapsed) / (4 * self._seconds_per_run)))

    def results(self, graph: Graph) -> list[Outputs]:
        return [actual for _, actual in self._pairs(graph, range(len(self.cases)), NO_MARGIN)]

    def score(self, results: Iterable[Outputs]) -> Scores:
        return self.budget.score(zip(self.expected, results, strict=False))

    def score_each(self, results: Iterable[Outputs]) -> list[Scores]:
        return [self.budget.score([pair]) for pair in zip(self.expected, results, strict=False)]

    def meets(self, graph: Graph, margin: Margin) -> bool:
        """The sample that last missed the budget goes first, so that most misses take one run."""
        met = self.budget.spent(self.budget.score(self._pairs(graph, self._hardest, margin), give_up=1)) <= 1
        if not met:
            self._hardest.sort(key=lambda index: index != self._last)
        return met

    def error(self, graph: Graph, margin: Margin = NO_MARGIN) -> float:
        """The relative L2 error on one hard sample. Unlike some metrics, it has no steps, so it can rank causes."""
        return _L2.score(self._pairs(graph, self._hardest[:1], Margin(1.0, margin.headroom)))["l2"]

    def add_samples(self, graph: Graph, margin: Margin) -> bool:
        """If the graph misses the budget over all samples, let later trials run the worst ones too, and say so."""
        others = sorted(set(range(len(self.cases))) - set(self._hardest))
        pairs = list(self._pairs(graph, range(len(self.cases)), margin)) if others else []
        if self.budget.spent(self.budget.score(pairs)) <= 1:
            return False
        others.sort(key=lambda index: -_L2.score([pairs[index]])["l2"])
        self._hardest[:0] = others[: len(self._hardest)]
        return True

    def outputs(self, graph: Graph, index: int, hook: Hook | None = None) -> dict[str, np.ndarray]:
        self.runs += 1
        values = self.reference.evaluate(graph, graph.nodes, self.lookup(graph, index), graph.output_names, hook)
        return {name: value.data for name, value in values.items() if value.is_tensor}

    def lookup(self, graph: Graph, index: int) -> Lookup:
        feeds = self.cases[index].feeds
        return lambda name: Value.of(feeds[name]) if name in feeds else self._weight(graph.weights[name])

    def rounding(self, headroom: float = 1.0) -> HalfRounding:
        return HalfRounding(headroom, most_nodes=10 * self.survey.nodes_run + 1000)

    def _pairs(self, graph: Graph, indices: Iterable[int], margin: Margin) -> Iterator[tuple[Outputs, Outputs]]:
        for index in indices:
            self._last = index
            try:
                actual = self.outputs(graph, index, self.rounding(margin.headroom))
            except CannotRun:
                actual = {}  # Rounding has changed a shape, an index or the number of a loop's trips.
            yield self.expected[index], magnified(self.expected[index], actual, margin.gain)

    def _weight(self, array: np.ndarray) -> Value:
        if id(array) in self._widened:
            return self._widened[id(array)][1]
        value = Value.of(array)
        if value.data is not array and value.data.nbytes <= self._room:
            self._room -= value.data.nbytes
            self._widened[id(array)] = array, value
        return value
