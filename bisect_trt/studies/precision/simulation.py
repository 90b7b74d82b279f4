"""Run variants of a model on the reference, and hold their outputs to a budget."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...compare.accuracy import Budget, Outputs, Scores, magnified
from ...core.count import counting
from ...model.case import Case
from ...model.graph import Graph, Node
from ...model.values import Value
from ...reference.kernels import CannotRun
from ...reference.rounding import HalfRounding, Overflow
from ...reference.walk import Hook, Lookup, Reference
from .baseline import Baseline
from .largest import WithLargest
from .survey import Survey

# Widening 16-bit weights takes longer than a run, so the results are kept, up to this size.
_MOST_CACHED_BYTES = 2**31
# A search gets about a minute of two cores. Counting work instead of seconds gives the same plan on any machine.
_SEARCH_WORK = 2e10
_WORK_PER_NODE = 3e4
_FEWEST_TRIALS = 48
_MOST_TRIALS = 3000
_FIRST_SAMPLES = 8


@dataclass(frozen=True)
class Margin:
    """A plan must still hold if its error were `gain` times larger, and no value may overflow at `headroom` times
    its size. With a headroom of 0, any may, if the outputs bear it.
    """

    gain: float = 1.25
    headroom: float = 2.0


NO_MARGIN = Margin(1.0, 0.0)


class Simulation:
    """A search's trials run only the `hardest` samples, and `add_samples` checks its result on the rest.

    `cases` are the `given` ones and then, once there is a truth, one at their profile's largest shapes. The budget
    has to hold over them all, and over the `held_out` ones alone. `runs` counts the runs of one sample.
    """

    def __init__(
        self,
        reference: Reference,
        cases: Sequence[Case],
        budget: Budget,
        progress: Callable[[str], None] = lambda phase: None,
    ) -> None:
        self.reference = reference
        self.given = cases
        self.cases = WithLargest(cases)
        self.budget = budget
        self.progress = progress
        self.expected: list[Outputs] = []
        self.survey = Survey()
        self.runs = 0
        self.hardest = list(range(min(len(cases), _FIRST_SAMPLES)))
        self.held_out: Sequence[int] = ()
        self._exact: list[str] = []
        self._baseline: tuple[int, Baseline] | None = None
        self._seconds_per_run = self._work_per_run = 1.0
        self._widened: dict[int, tuple[np.ndarray, Value]] = {}
        self._room = _MOST_CACHED_BYTES

    @property
    def is_estimate(self) -> bool:
        """Whether the score is a share, such as top1's, of a model that was fitted to some of these samples."""
        return bool(self.held_out) and self.budget.pooled

    def hold_out(self, indices: Sequence[int]) -> None:
        self.held_out = indices
        self.hardest = list(dict.fromkeys([*indices, *self.hardest]))[:_FIRST_SAMPLES]

    def take_truth(self, graph: Graph) -> None:
        """Survey this graph, and expect its outputs unless others already are. Raises CannotRun if it does not run."""
        self.survey = survey = Survey()
        started, count = time.perf_counter(), len(self.given)
        indices = counting(self.progress, "Running the samples in fp32", range(count))
        outputs: list[Outputs] = [self.outputs(graph, index, survey) for index in indices]
        self._seconds_per_run = (time.perf_counter() - started) / count
        self._work_per_run = (survey.nodes_run * _WORK_PER_NODE + sum(u.cost for u in survey.usage.values())) / count
        if self.expected:
            for index in range(count, len(self.cases)):
                self.outputs(graph, index, survey)
            return
        self.expected = outputs + self.cases.extend(survey.most_bytes, partial(self.outputs, graph, count, survey))
        integers = (name for name, array in outputs[0].items() if array.dtype.kind in "iub")
        self._exact = [name for name in integers if name not in survey.decided]

    def most_trials(self, fewest: int = 0) -> int:
        trials = np.clip(_SEARCH_WORK / (self._work_per_run + 1), max(fewest, _FEWEST_TRIALS), _MOST_TRIALS)
        # Under a time limit, a plan that is not minimal is better than none.
        clock = self.reference.clock
        return int(min(trials, (clock.limit - clock.elapsed) / (4 * self._seconds_per_run)))

    def results(self, graph: Graph, headroom: float = 0.0) -> list[Outputs]:
        indices = counting(self.progress, "Simulating every sample", range(len(self.cases)))
        return [self.actual(graph, index, headroom) for index in indices]

    def score(self, results: Iterable[Outputs]) -> Scores:
        """Over all samples, or over those that are held out if they do worse."""
        return self._worst(dict(enumerate(results)))

    def score_each(self, results: Iterable[Outputs]) -> list[Scores]:
        """For each of the given samples."""
        return [self.score_of({index: actual}) for index, actual in zip(range(len(self.given)), results, strict=False)]

    def score_of(self, results: Mapping[int, Outputs]) -> Scores:
        return self.budget.score(self._pair(index, actual) for index, actual in results.items())

    def error_of(self, index: int, actual: Outputs) -> float:
        """Unlike some scores, this has no steps, so it can rank causes."""
        return self.budget.error([self._pair(index, actual)])

    def misses(self, scores: Scores) -> bool:
        return self.budget.spent(scores) > 1

    def meets(self, graph: Graph, margin: Margin) -> bool:
        """The sample that last missed the budget goes first, so that most misses take one run."""
        results = {}
        for index in self.hardest:
            results[index] = self.actual(graph, index, margin.headroom)
            if self._misses_alone(index, results[index], margin.gain) and self._misses_at_best(results, margin.gain):
                self.hardest.sort(key=lambda other: other != index)
                return False
        return not (self.budget.pooled and self._misses_at_best(results, margin.gain))

    def error(self, graph: Graph, like: Graph | None = None) -> float:
        """The error on one hard sample. What the graph has in common with one that it is `like` is run only once."""
        index = self.hardest[0]
        if like is None:
            return self.error_of(index, self.actual(graph, index))
        if self._baseline is None or self._baseline[1].graph is not like:
            self.runs += 1
            self._baseline = index, Baseline(self.reference, like, self.lookup(like, index), self.rounding())
        # Errors on different samples cannot be ranked against each other.
        index, baseline = self._baseline
        self.runs += 1
        try:
            return self.error_of(index, _tensors(baseline.outputs(graph, self.lookup(graph, index), self.rounding())))
        except CannotRun:
            return np.inf

    def add_samples(self, results: Sequence[Outputs], gain: float) -> bool:
        """If these results miss the budget over all samples, let later trials run the worst ones too, and say so."""
        others = sorted(set(range(len(self.cases))) - set(self.hardest))
        if not others or not self._misses_at_best(dict(enumerate(results)), gain):
            return False
        missing = {index for index in others if self._misses_alone(index, results[index], gain)}
        others.sort(key=lambda index: (index not in missing, -self.error_of(index, results[index])))
        self.hardest[:0] = others[: max(len(self.hardest), len(missing) if self.budget.pooled else 0)]
        return True

    def first_overflow(self, graph: Graph, headroom: float) -> Node | None:
        try:
            for index in range(len(self.cases)):
                self.outputs(graph, index, self.rounding(headroom))
        except CannotRun as error:
            return error.node if isinstance(error, Overflow) else None
        return None

    def outputs(self, graph: Graph, index: int, hook: Hook | None = None) -> dict[str, np.ndarray]:
        self.runs += 1
        lookup = self.lookup(graph, index)
        return _tensors(self.reference.evaluate(graph, graph.nodes, lookup, graph.output_names, hook))

    def lookup(self, graph: Graph, index: int) -> Lookup:
        feeds = self.cases[index].feeds
        return lambda name: Value.of(feeds[name]) if name in feeds else self._weight(graph.weights[name])

    def rounding(self, headroom: float = 0.0) -> HalfRounding:
        return HalfRounding(headroom, most_nodes=10 * self.survey.nodes_run + 1000)

    def actual(self, graph: Graph, index: int, headroom: float = 0.0) -> Outputs:
        try:
            return self.outputs(graph, index, self.rounding(headroom))
        except CannotRun:
            return {}  # A value has overflowed, or rounding has changed a shape, an index or a loop's trips.

    def _pair(self, index: int, actual: Outputs) -> tuple[Outputs, Outputs]:
        """An id or a count that is off by one is no small error, so no budget has room for it."""
        expected = self.expected[index]
        wrong = {name for name in self._exact if name in actual and not np.array_equal(expected[name], actual[name])}
        return expected, {name: actual[name] for name in actual if name not in wrong} if wrong else actual

    def _worst(self, results: Mapping[int, Outputs]) -> Scores:
        held_out = {index: results[index] for index in self.held_out if index in results}
        return max(map(self.score_of, [results, held_out] if held_out else [results]), key=self.budget.spent)

    def _versions(self, results: Mapping[int, Outputs], gain: float) -> Iterator[Mapping[int, Outputs]]:
        """With more error, and as they are: a score that moves in steps can be better for a larger error."""
        if gain != 1:
            yield {index: magnified(self.expected[index], actual, gain) for index, actual in results.items()}
        yield results

    def _misses_alone(self, index: int, actual: Outputs, gain: float) -> bool:
        return any(self.misses(self.score_of(version)) for version in self._versions({index: actual}, gain))

    def _misses_at_best(self, results: Mapping[int, Outputs], gain: float) -> bool:
        """Whether the budget is missed even if all other samples are right. A share, such as top1's, counts those."""
        others = dict(enumerate(self.expected)) if self.budget.pooled else {}
        return any(self.misses(self._worst({**others, **version})) for version in self._versions(results, gain))

    def _weight(self, array: np.ndarray) -> Value:
        if id(array) in self._widened:
            return self._widened[id(array)][1]
        value = Value.of(array)
        if value.data is not array and value.data.nbytes <= self._room:
            self._room -= value.data.nbytes
            self._widened[id(array)] = array, value
        return value


def _tensors(values: Mapping[str, Value]) -> dict[str, np.ndarray]:
    return {name: value.data for name, value in values.items() if value.is_tensor}
