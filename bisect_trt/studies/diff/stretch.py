"""The nodes between matched tensors, and whether their rounding explains a difference in their result."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...compare.metrics import relative_error
from ...core.formats import GAIN
from ...model import operators
from ...model.graph import Graph, Node
from ...model.values import HALF_TYPES, Value
from ...probe.comparison import Comparison, Judge
from ...probe.outcome import Outcome
from ...reference.kernels import CannotRun
from ...reference.rounding import HalfRounding
from ...reference.walk import Hook, Lookup

_ON_INTEGERS = re.compile("Quant|quant|Integer$|NBits$|^Q[A-Z]")
# Values from this size on are taken for a mask's, which say nothing of the size of the others.
_MASK = 1e4
# No loss of precision in a single stretch is taken to move its result by this share.
PLAINLY_WRONG = 0.3


@dataclass
class Run:
    """There is no `result` after a `failure`. `first_infinite` is the first node to give inf or NaN in 16 bits."""

    result: np.ndarray | None = None
    first_infinite: Node | None = None
    failure: str = ""


@dataclass(frozen=True)
class Stretch:
    """`nodes` compute the tensor `name` from what `lookup` has."""

    judge: Judge
    graph: Graph
    nodes: Sequence[Node]
    lookup: Lookup
    name: str

    @cached_property
    def run(self) -> Run:
        """With real 16-bit rounding."""
        found = Run()
        try:
            for node, outputs in self.judge.rounding.walk(self.graph, self.nodes, self.lookup, HalfRounding()):
                floats = (value for value in outputs.values() if value.is_float and value.dtype in HALF_TYPES)
                if found.first_infinite is None and not all(np.isfinite(value.data).all() for value in floats):
                    found.first_infinite = node
                found.result = outputs[self.name].data if self.name in outputs else found.result
        except CannotRun as error:
            found.failure = str(error)
        return found

    @property
    def result(self) -> np.ndarray | None:
        return self.run.result

    def admits(self, *arrays: np.ndarray) -> Outcome:
        """Whether rounding and quantisation in these nodes can take their exact result to each of the arrays."""
        try:
            comparison = Comparison(self.judge, self.graph, self.nodes, self.lookup, [self.name])
            if any(map(is_quantized, self.nodes)) and all(self._within_a_step(comparison, item) for item in arrays):
                return Outcome.RIGHT
        except CannotRun:
            return Outcome.WRONG
        judgements = [comparison.rate({self.name: array})[self.name] for array in arrays]
        if any(found.ratio > self.judge.blame_ratio for found in judgements):
            return Outcome.WRONG
        return Outcome.UNDECIDED if any(found.powerless for found in judgements) else Outcome.RIGHT

    def _within_a_step(self, comparison: Comparison, array: np.ndarray) -> bool:
        """The envelope allows for how a kernel quantises. This allows for quantising at all, weights included."""
        exact = comparison.expected[self.name]
        if exact.shape != array.shape or exact.dtype.kind != "f" or not exact.size:
            return False
        if self.nodes[-1].op_type in operators.DEQUANTIZERS and relative_error(array, exact) < PLAINLY_WRONG:
            array = array.clip(exact.min(), exact.max())  # A calibration gives up the outliers on purpose.
        reach = relative_error(exact, comparison.rerun(_Dither())[self.name])
        return relative_error(exact, array) <= min(reach, PLAINLY_WRONG)


class _Dither(Hook):
    """Moves half of all quantised values by one step, which is over twice the error of rounding to the nearest."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        if not is_quantized(node):
            return inputs
        return [value and self._moved(node, slot, value) for slot, value in enumerate(inputs)]

    def _moved(self, node: Node, slot: int, value: Value) -> Value:
        data = np.asarray(value.data)
        if not (slot == 0 if node.op_type in operators.DEQUANTIZERS else data.itemsize == 1 and data.ndim > 1):
            return value
        lowest_bits = 0x11 if node.attribute("bits") == 4 else 1  # Two values share a byte.
        bits = data.view(f"u{data.itemsize}")
        moved = np.asarray(bits ^ (self._random.integers(256, size=data.shape, dtype=bits.dtype) & lowest_bits))
        return value._replace(data=np.where(np.isfinite(moved.view(data.dtype)), moved, bits).view(data.dtype))


def is_quantized(node: Node) -> bool:
    return bool(_ON_INTEGERS.search(node.op_type))


def is_close(expected: np.ndarray, actual: np.ndarray, unit: float) -> bool:
    """A quick pass for two float tensors that differ by no more than one operation's rounding in any element."""
    with np.errstate(all="ignore"):
        size = np.abs(expected).reshape(-1)
        sample = size[:: size.size // 1024 | 1]
        sample = sample[sample < _MASK]
        size += np.sqrt(sample @ sample / max(sample.size, 1))
        size *= GAIN * unit
        return bool(((np.abs(actual - expected).reshape(-1) < size) | (actual == expected).reshape(-1)).all())
