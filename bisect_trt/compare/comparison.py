"""Judge a backend's results for some nodes against the reference and its noise envelope."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.values import Value, widen
from ..runtime.kernels import CannotRun
from ..runtime.reference import Hook, Lookup, Reference, given
from .envelope import Envelope, Judgement, Tolerance
from .formats import FP32, Precision
from .noise import Noise

_SMOOTH_RUNS = 6
_STEPPED_RUNS = 16
# More runs widen a smooth envelope by a small factor at most, so they cannot excuse an error this far outside it.
_HOPELESS = 20.0
# A node is blamed only well outside the envelope. Between the two lines, the answer is "inconclusive".
_BLAME_RATIO = 2.0


@dataclass(frozen=True)
class Judge:
    reference: Reference
    precision: Precision
    tolerance: Tolerance | None = None

    @property
    def blame_ratio(self) -> float:
        return 1.0 if self.tolerance else _BLAME_RATIO

    def compare(self, case: Case, expected: Mapping[str, Value] | None = None) -> Comparison:
        graph = case.graph
        return Comparison(self, graph, graph.ancestors(graph.output_names), given(case), graph.output_names, expected)


class Comparison:
    """Raises CannotRun when the reference has no result. Noise runs are made only when a result needs them."""

    def __init__(
        self,
        judge: Judge,
        graph: Graph,
        nodes: Sequence[Node],
        lookup: Lookup,
        names: Sequence[str],
        expected: Mapping[str, Value] | None = None,
    ) -> None:
        self.judge = judge
        self.coarsest = FP32
        self._walk = graph, nodes, lookup, names
        self._runs = 0
        self.stepped = False
        self._spare_small = False
        values = {name: expected[name] for name in names} if expected else judge.reference.evaluate(*self._walk)
        self.expected = _tensors(values)
        self._envelopes = {
            name: Envelope(array, judge.precision.storage(values[name].dtype) if values[name].is_float else None)
            for name, array in self.expected.items()
        }

    def rerun(self, hook: Hook) -> dict[str, np.ndarray]:
        return _tensors(self.judge.reference.evaluate(*self._walk, hook))

    def prepare(self) -> None:
        """Make the first noise runs now, so that `typical` is known even for a result that needs none."""
        if not self._runs and not self.judge.tolerance:
            self._add_noise()

    def rate(self, actual: Mapping[str, np.ndarray]) -> dict[str, Judgement]:
        """A judgement for each tensor that both sides have."""
        arrays = {name: widen(actual[name]) for name in self.expected if name in actual}
        if self.judge.tolerance:
            return {name: self.judge.tolerance.judge(self.expected[name], array) for name, array in arrays.items()}
        while True:
            found = {name: self._envelopes[name].judge(array, not self.stepped) for name, array in arrays.items()}
            ratio = worst(found)
            most = _STEPPED_RUNS if self.stepped else 2 if ratio > _HOPELESS else _SMOOTH_RUNS
            if ratio <= 1 or self._runs >= most:
                return found
            self._add_noise()

    def _add_noise(self) -> None:
        for _ in range(2):
            noisy = self._noisy_run()
            if not self._spare_small and any(noisy[name].shape != a.shape for name, a in self.expected.items()):
                self._spare_small = True
                noisy = self._noisy_run()
            for name, envelope in self._envelopes.items():
                envelope.add(noisy[name])
            self._runs += 1

    def _noisy_run(self) -> dict[str, np.ndarray]:
        noise = Noise(self.judge.precision, self._runs, self._spare_small)
        try:
            noisy = self.rerun(noise)
        except CannotRun:
            # Rounding alone can break this graph, so any result is within its reach. No tensor has this shape.
            noisy = {name: np.empty((*array.shape, 0)) for name, array in self.expected.items()}
        self.stepped |= noise.stepped
        self.coarsest = noise.coarsest
        return noisy


def worst(judgements: Mapping[str, Judgement]) -> float:
    return max((judgement.ratio for judgement in judgements.values()), default=0.0)


def _tensors(values: Mapping[str, Value]) -> dict[str, np.ndarray]:
    return {name: value.data for name, value in values.items() if value.is_tensor}
