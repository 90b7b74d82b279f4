"""One exact run over all samples, which notes what each node would lose in 16 bits and what it costs."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...model import operators
from ...model.graph import Node
from ...model.values import HALF_TYPES, Value, largest
from ...reference.ranges import REDUCES, Loss, inner_peak, lost
from ...reference.walk import Hook

# About what a GPU's tensor cores do in the time that it takes to move one element.
_PRODUCTS_PER_ELEMENT = 100
_MOST_SAMPLED = 4096


@dataclass
class Range:
    """A tensor's largest magnitude and, on the sample where it is least, the median of those that are not zero.

    It is `whole` if it holds only whole numbers. It holds `shares` of one, most of them tiny and of no account, if it
    comes from a Softmax.
    """

    peak: float = 0.0
    median: float = math.inf
    whole: bool = True
    shares: bool = False

    def lost(self, dtype: np.dtype, headroom: float = 1.0) -> Loss | None:
        """One value that overflows can spoil all results. Underflow counts once it takes the typical value."""
        typical = None if self.shares else lost(min(self.median, self.peak), dtype)
        return lost(self.peak, dtype, headroom) or typical


@dataclass
class Usage:
    """`inner` is the largest value inside a node, `terms` the length of its sums, and `cancellation` how many times
    smaller a difference is than its operands. `cost` counts elements moved, over all samples and trips.
    """

    inner: float = 0.0
    terms: int = 0
    cancellation: float = 0.0
    cost: float = 0.0


class Survey(Hook):
    """Tensors and nodes are known by name, so the graph has to be flattened.

    The `decided` tensors follow from a step that rounding can tip, such as an ArgMax. Other integers are exact.
    """

    def __init__(self) -> None:
        self.ranges: dict[str, Range] = defaultdict(Range)
        self.usage: dict[str, Usage] = defaultdict(Usage)
        self.decided: set[str] = set()
        self.nodes_run = 0
        self.most_bytes = 0
        self._made: set[str] = set()

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        if node.op_type == "Cast" and outputs[0].dtype in HALF_TYPES and inputs[0] and inputs[0].is_float:
            # The reference rounds only here, and the truth should not round at all.
            outputs = [outputs[0]._replace(data=inputs[0].data.astype(np.float32))]
        self.nodes_run += 1
        self._made.update(node.outputs)
        given = [(name, value) for name, value in zip(node.slots, inputs, strict=True) if name not in self._made]
        for name, value in (*given, *zip(node.outputs, outputs, strict=True)):
            if value and value.is_float:
                self._note_range(self.ranges[name], value.data)
        source = self.ranges.get(node.slots[0]) if node.slots and node.op_type in (*operators.MOVES, "Cast") else None
        if node.op_type == "Softmax" or (source and source.shares):
            self.ranges[node.outputs[0]].shares = True
        if not self.decided.isdisjoint(node.inputs) or _decides(node, inputs, outputs):
            self.decided.update(node.outputs)
        if outputs and outputs[0].is_tensor:
            self.most_bytes = max(self.most_bytes, outputs[0].data.nbytes)
            self._note_usage(self.usage[node.name], node, inputs, outputs[0])
        return outputs

    def _note_range(self, found: Range, data: np.ndarray) -> None:
        found.peak = max(found.peak, largest(data))
        # An odd step does not keep to one channel.
        some = np.abs(data.flat[:: data.size // _MOST_SAMPLED | 1])
        some = some[(some > 0) & np.isfinite(some)]
        if some.size:
            found.whole = found.whole and _is_whole(some)
            found.median = min(found.median, float(np.partition(some, some.size // 2)[some.size // 2]))

    def _note_usage(self, usage: Usage, node: Node, inputs: list[Value | None], output: Value) -> None:
        arrays = [value.data for value in inputs if value and value.is_float]
        terms = _terms(node, arrays, output.data) if arrays and output.data.size else 0
        usage.terms = max(usage.terms, terms)
        usage.inner = max(usage.inner, inner_peak(node, inputs, output))
        usage.cost += output.data.size + sum(array.size for array in arrays)
        if node.op_type in operators.PRODUCTS:
            usage.cost += output.data.size * terms / _PRODUCTS_PER_ELEMENT
        if node.op_type in ("Add", "Sub") and arrays and (result := largest(output.data)):
            usage.cancellation = max(usage.cancellation, min(map(largest, arrays)) / result)


def _is_whole(array: np.ndarray) -> bool:
    return np.array_equal(array, np.rint(array))


def _decides(node: Node, inputs: list[Value | None], outputs: list[Value]) -> bool:
    """Whether it may turn fractions into whole numbers."""
    if node.bodies or node.op_type in operators.READS_SHAPE:
        return bool(node.bodies)
    steps = not all(value.is_float for value in outputs) or (node.op_type in operators.STEPS and node.op_type != "Cast")
    return steps and not all(_is_whole(value.data) for value in inputs if value and value.is_float)


def _terms(node: Node, arrays: list[np.ndarray], output: np.ndarray) -> int:
    if node.op_type in ("Conv", "ConvTranspose") and len(arrays) > 1:
        return int(arrays[1].size // output.shape[1])
    if node.op_type in operators.PRODUCTS:
        return int(arrays[0].shape[0 if node.attribute("transA") else -1]) if arrays[0].ndim else 1
    if node.op_type == "CumSum":
        return int(max(output.shape, default=1))
    return int(arrays[0].size // output.size) if node.op_type in REDUCES else 0
