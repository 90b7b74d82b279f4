"""Run variants of a model on the reference, over all samples, and hold their outputs to a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ...compare.accuracy import Budget, Outputs, Scores
from ...model.graph import Graph
from ...model.values import Value
from ...reference.kernels import CannotRun
from ...reference.rounding import HalfRounding
from ...reference.walk import Hook, Reference
from .survey import Survey

Feeds = Mapping[str, np.ndarray]

# Widening 16-bit weights takes longer than a run, so the results are kept, up to this size.
_MOST_CACHED_BYTES = 2**31
# The search gets about a minute of two cores. Counting work instead of seconds gives the same plan on any machine.
_SEARCH_WORK = 2e10
_WORK_PER_NODE = 3e4
_FEWEST_TRIALS = 48
_MOST_TRIALS = 3000
_L2 = Budget({"l2": 1.0})


class Simulation:
    """`runs` counts the runs of one sample."""

    def __init__(self, reference: Reference, samples: Sequence[Feeds], budget: Budget) -> None:
        self.expected: list[Outputs] = []
        self.runs = 0
        self.budget = budget
        self.survey = Survey()
        self._reference = reference
        self._samples = samples
        self._order = list(range(len(samples)))
        self._widened: dict[int, tuple[np.ndarray, Value]] = {}
        self._room = _MOST_CACHED_BYTES

    def take_truth(self, graph: Graph) -> None:
        """Survey this graph, and expect its outputs unless others already are. Raises CannotRun if it does not run."""
        self.survey = Survey()
        outputs = [self.outputs(graph, feeds, self.survey) for feeds in self._samples]
        self.expected = self.expected or list(outputs)

    @property
    def most_trials(self) -> int:
        work = self.survey.nodes_run * _WORK_PER_NODE + sum(usage.cost for usage in self.survey.usage.values())
        return int(np.clip(_SEARCH_WORK * len(self._samples) / (work + 1), _FEWEST_TRIALS, _MOST_TRIALS))

    def scores(self, graph: Graph, headroom: float = 1.0) -> Scores:
        return self.budget.score(self._runs(graph, headroom))

    def meets(self, graph: Graph, share: float, headroom: float = 1.0) -> bool:
        """Whether the graph spends at most this share of the budget. The sample that last missed it goes first."""
        tried: list[int] = []
        spent = self.budget.spent(self.budget.score(self._runs(graph, headroom, tried.append), give_up=share))
        if spent > share:
            self._order.sort(key=lambda index: index != tried[-1])
        return spent <= share

    def error(self, graph: Graph, headroom: float = 1.0) -> float:
        """The relative L2 error on one hard sample. Unlike some metrics, it has no steps, so it can rank causes."""
        return _L2.score([next(self._runs(graph, headroom))])["l2"]

    def outputs(self, graph: Graph, feeds: Feeds, hook: Hook | None = None) -> dict[str, np.ndarray]:
        def lookup(name: str) -> Value:
            return self._value(feeds[name] if name in feeds else graph.weights[name])

        self.runs += 1
        values = self._reference.evaluate(graph, graph.nodes, lookup, graph.output_names, hook)
        return {name: value.data for name, value in values.items() if value.is_tensor}

    def rounding(self, headroom: float = 1.0) -> HalfRounding:
        return HalfRounding(headroom, most_nodes=10 * self.survey.nodes_run + 1000)

    def _runs(
        self, graph: Graph, headroom: float, started: Callable[[int], None] = lambda index: None
    ) -> Iterator[tuple[Outputs, Outputs]]:
        for index in self._order:
            started(index)
            try:
                actual = self.outputs(graph, self._samples[index], self.rounding(headroom))
            except CannotRun:
                actual = {}  # Rounding has changed a shape, an index or the number of a loop's trips.
            yield self.expected[index], actual

    def _value(self, array: np.ndarray) -> Value:
        if id(array) in self._widened:
            return self._widened[id(array)][1]
        value = Value.of(array)
        if value.data is not array and value.data.nbytes <= self._room:
            self._room -= value.data.nbytes
            self._widened[id(array)] = array, value
        return value
