"""Judge a backend's results for some nodes against the reference and its noise envelope."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..compare.accuracy import Budget
from ..compare.drawn import judge_drawn
from ..compare.envelope import Envelope
from ..compare.judgement import Judgement, Tolerance
from ..compare.metrics import classify, relative_error
from ..compare.picks import Uncertain, ranking_error, suppression_error
from ..compare.power import CLOSE, only_nan, passes_decoy, worse_than_zeros
from ..core.formats import FP32
from ..model import operators
from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.values import Value, widen
from ..reference.bias import RoundedBiases, bias_steps
from ..reference.kernels import CannotRun
from ..reference.noise import Noise, is_exact
from ..reference.precision import Precision
from ..reference.walk import Hook, Lookup, Reference, given

_SMOOTH_RUNS = 6
# After a discrete step, and for single elements, a few runs can miss what rounding does.
_MOST_RUNS = 16
# More runs widen a smooth envelope by a small factor at most, so they cannot excuse an error this far outside it.
_HOPELESS = 20.0
# A node is blamed only well outside the envelope. Between the two lines, the answer is "inconclusive".
_BLAME_RATIO = 2.0


@dataclass(frozen=True)
class Judge:
    """Tells right from wrong: by the user's `tolerance`, or else by how far `rounding` moves each tensor.

    The user's `budget` holds for a model's outputs over all samples, beside that line.
    """

    rounding: Reference
    precision: Precision
    tolerance: Tolerance | None = None
    budget: Budget | None = field(default=None, compare=False)

    @property
    def blame_ratio(self) -> float:
        return 1.0 if self.tolerance else _BLAME_RATIO

    def compare(self, case: Case, recorded: Lookup | None = None) -> Comparison:
        graph = case.graph
        return Comparison(self, graph, graph.ancestors(graph.output_names), given(case), graph.output_names, recorded)


class Comparison:
    """Raises CannotRun when the reference has no result. Noise runs are made only when a result needs them.

    `recorded` looks up the nodes' results, where the reference has computed them before.
    """

    def __init__(
        self,
        judge: Judge,
        graph: Graph,
        nodes: Sequence[Node],
        lookup: Lookup,
        names: Sequence[str],
        recorded: Lookup | None = None,
    ) -> None:
        self.judge = judge
        self.coarsest = FP32
        self.stepped = False
        self._runs = 0
        self._spare_small = False
        self._pickers = {node.outputs[-1]: node for node in nodes if _picks(node) and node.outputs[-1] in names}
        self._drawn = {name for node in nodes if node.op_type in operators.RANDOM for name in node.outputs}
        watched = [*names, *(name for node in self._pickers.values() for name in node.inputs)]
        self._walk = graph, nodes, lookup, watched
        values = {name: recorded(name) for name in watched} if recorded else judge.rounding.evaluate(*self._walk)
        self._envelopes = {
            name: Envelope(array, judge.precision.storage(values[name].dtype) if values[name].is_float else None)
            for name, array in _tensors(values).items()
        }
        self.expected = {name: self._envelopes[name].expected for name in names if name in self._envelopes}

    def rerun(self, hook: Hook) -> dict[str, np.ndarray]:
        return _tensors(self.judge.rounding.evaluate(*self._walk, hook))

    def prepare(self) -> None:
        """Make the first noise runs now, so that `typical` is known even for a result that needs none."""
        if not self._runs and not self.judge.tolerance:
            self._add_noise()

    def rate(self, actual: Mapping[str, np.ndarray]) -> dict[str, Judgement]:
        """A judgement for each tensor that both sides have."""
        arrays = {name: widen(actual[name]) for name in self.expected if name in actual}
        while True:
            found = {name: self._judge(name, array) for name, array in arrays.items()}
            if self.judge.tolerance or worst(found) <= 1 or self._runs >= self._runs_needed(found):
                return {name: self._with_power(name, arrays[name], found[name]) for name in found}
            self._add_noise()

    def _runs_needed(self, found: Mapping[str, Judgement]) -> int:
        if self.stepped or all(item.element for item in found.values() if item.ratio > 1):
            return _MOST_RUNS
        return 2 if worst(found) > _HOPELESS else _SMOOTH_RUNS

    def _with_power(self, name: str, actual: np.ndarray, found: Judgement) -> Judgement:
        expected = self.expected[name]
        tested = found.error > CLOSE and not self.judge.tolerance
        powerless = found.ratio <= 1 and (
            only_nan(expected)
            or (tested and worse_than_zeros(found, expected, actual))
            or (tested and passes_decoy(lambda decoy: self._judge(name, decoy), expected, actual))
        )
        by_biases = relative_error(expected, self._with_rounded_biases[name]) if tested and self._bias_steps else 0
        return dataclasses.replace(found, powerless=found.powerless or powerless, typical=max(found.typical, by_biases))

    def _judge(self, name: str, actual: np.ndarray) -> Judgement:
        expected = self.expected[name]
        if name in self._drawn:
            return judge_drawn(expected, actual)
        if self.judge.tolerance:
            return self.judge.tolerance.judge(expected, actual)
        ratio = self._pick_error(self._pickers[name], expected, actual) if name in self._pickers else None
        if ratio is None:
            return self._envelopes[name].judge(actual)
        error = relative_error(expected, actual)
        if ratio > 1:
            return Judgement(classify(expected, actual), ratio, error)
        return Judgement(None, ratio, min(error, 1), typical=min(error, 1), allowed=math.inf)

    def _pick_error(self, node: Node, expected: np.ndarray, actual: np.ndarray) -> float | None:
        """None where the indices have to be compared as they are."""
        sources = [self._envelopes[name] for name in node.slots if name]
        if any(source.shape_varies for source in sources) or np.array_equal(expected, actual):
            return None
        data, *others = (Uncertain(source.expected, source.reach()) for source in sources[:2])
        if node.op_type == "NonMaxSuppression":
            given = [self._envelopes[name].expected.item() if name else None for name in (*node.slots[2:], "", "", "")]
            least = -math.inf if given[2] is None else given[2]
            centred = bool(node.attribute("center_point_box"))
            return suppression_error(actual, data, others[0], given[0] or 0, given[1] or 0.0, least, centred)
        if node.op_type == "TopK":
            return ranking_error(expected, actual, data, node.attribute("axis", -1), node.attribute("sorted", 1))
        # ArgMax says which of equal values it picks, and between counts or simple fractions a tie is a real one.
        exact = is_exact(data.values, self.coarsest) if data.values.dtype.kind == "f" else True
        return None if exact else ranking_error(expected, actual, data, node.attribute("axis", 0), True)

    def _add_noise(self) -> None:
        for _ in range(2):
            noisy = self._noisy_run()
            if not self._spare_small and any(noisy[name].shape != a.shape for name, a in self.expected.items()):
                self._spare_small = True
                noisy = self._noisy_run()
            for name, envelope in self._envelopes.items():
                envelope.add(noisy[name], self.stepped)
            self._runs += 1
            del noisy  # Otherwise it is held throughout the next run.

    @cached_property
    def _bias_steps(self) -> dict[Node, np.ndarray]:
        return bias_steps(self.judge.rounding, *self._walk[:2])

    @cached_property
    def _with_rounded_biases(self) -> dict[str, np.ndarray]:
        return self.rerun(RoundedBiases(self._bias_steps))

    def _noisy_run(self) -> dict[str, np.ndarray]:
        noise = Noise(self.judge.precision, self._runs, self._spare_small, self._bias_steps, self._walk[0])
        try:
            noisy = self.rerun(noise)
        except CannotRun:
            # Rounding alone can break this graph, so any result is within its reach. No tensor has this shape.
            noisy = {name: np.empty((*item.expected.shape, 0)) for name, item in self._envelopes.items()}
        self.stepped |= noise.stepped
        self.coarsest = noise.coarsest
        return noisy


def _picks(node: Node) -> bool:
    """Whether the node's last output is indices that it picked by value."""
    outputs = {"TopK": 2, "ArgMax": 1, "ArgMin": 1, "NonMaxSuppression": 1}
    return not node.domain and len(node.outputs) == outputs.get(node.op_type)


def worst(judgements: Mapping[str, Judgement]) -> float:
    return max((judgement.ratio for judgement in judgements.values()), default=0.0)


def _tensors(values: Mapping[str, Value]) -> dict[str, np.ndarray]:
    return {name: value.data for name, value in values.items() if value.is_tensor}
