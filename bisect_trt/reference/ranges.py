"""The one model of range: which magnitudes a 16-bit format loses, and how large values get inside a node.

The reference computes in fp32 and loses none. The search for a cause, the simulation and the plan all ask here.
"""

from __future__ import annotations

from collections.abc import Container
from functools import cache
from typing import Literal

import ml_dtypes
import numpy as np

from ..core.formats import FP16, FP16_MAX
from ..core.results import Blame
from ..model import operators
from ..model.graph import Node
from ..model.values import FLOAT16, HALF_TYPES, Value, element_type, largest
from .precision import Precision
from .walk import Hook

Loss = Literal["overflow", "underflow"]

REDUCES = ("ReduceL1", "ReduceMean", "ReduceSum")


@cache
def highest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


@cache
def faintest(dtype: np.dtype) -> float:
    """Below this, the type keeps fewer than five bits of a value."""
    return 16 * float(ml_dtypes.finfo(dtype).smallest_subnormal)


def lost(size: float, dtype: np.dtype = FLOAT16, headroom: float = 1.0) -> Loss | None:
    """How a type loses a value of this magnitude, if it does. With `headroom`, so many times the value has to fit."""
    if size * headroom > highest(dtype):
        return "overflow"
    return "underflow" if 0 < size < faintest(dtype) else None


def leaves_range(value: Value | None, precision: Precision) -> Blame | None:
    """How any element is lost, in a tensor that this precision may hold in fp16."""
    if value is None or not value.is_float or precision.storage(value.dtype) is not FP16:
        return None
    size = np.abs(value.data)
    return lost(largest(size)) or lost(float(np.min(size, initial=1, where=size > 0)))


def inner_peak(node: Node, inputs: list[Value | None], output: Value) -> float:
    """The largest value that a node holds in its tensors' type, on the way to its result.

    A normalisation layer squares in fp32, unless its `stash_type` says otherwise. TensorRT builds the other norms
    from a product and a sum.
    """
    if not (inputs and inputs[0] and inputs[0].is_float and output.is_float and output.data.size):
        return 0.0
    data = inputs[0].data
    if node.op_type == "ReduceL2":
        return largest(output.data) * largest(output.data)
    if node.op_type == "LpNormalization" and node.attribute("p", 2) == 2:
        return largest(np.square(data, dtype=np.float64).sum(node.attribute("axis", -1)))
    if node.op_type == "MeanVarianceNormalization" or (
        node.op_type in operators.SQUARES and node.attribute("stash_type") in map(element_type, HALF_TYPES)
    ):
        return largest(data) * largest(data)
    if node.op_type == "ReduceMean" and running_axes(node, inputs):
        return largest(output.data) * data.size / output.data.size
    return 0.0


def running_axes(node: Node, inputs: list[Value | None]) -> tuple[int, ...]:
    """The axes along which a node adds one term at a time, to a total of its tensors' type.

    A reduction that takes in the last axis has none, since kernels add that in a tree.
    """
    if node.op_type not in (*REDUCES, "CumSum") or not inputs[0] or not inputs[0].data.size:
        return ()
    rank, given = inputs[0].data.ndim or 1, inputs[1] if len(inputs) > 1 else None
    axes = tuple(int(axis) % rank for axis in (given.data.flat if given else node.attribute("axes", ())))
    return () if rank - 1 in axes and node.op_type != "CumSum" else axes


class Narrowing(Hook):
    """Holds the values of some nodes, or of all, to fp16's range.

    With `saturate`, a large input is clipped rather than made infinite, as builders and converters do to weights.
    `first` has the first node to lose a value in each way, and `inside` the first that overflows within itself.
    """

    def __init__(self, precision: Precision, nodes: Container[Node] | None = None, saturate: bool = False) -> None:
        self.first: dict[Blame, Node] = {}
        self.inside: Node | None = None
        self._precision = precision
        self._nodes = nodes
        self.saturate = saturate

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        if self._spares(node):
            return inputs
        return [value and self._narrowed(node, value, self.saturate) for value in inputs]

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        if node.op_type == "Constant" or self._spares(node):
            return outputs
        in_fp16 = outputs and self._precision.storage(outputs[0].dtype) is FP16
        if self.inside is None and in_fp16 and lost(inner_peak(node, inputs, outputs[0])) == "overflow":
            self.inside = node
        return [self._narrowed(node, value, False) for value in outputs]

    def _spares(self, node: Node) -> bool:
        return node.name in self._precision.held or (self._nodes is not None and node not in self._nodes)

    def _narrowed(self, node: Node, value: Value, saturate: bool) -> Value:
        problem = leaves_range(value, self._precision)
        if problem is None:
            return value
        self.first.setdefault(problem, node)
        # What an earlier node has made infinite stays so.
        data = (
            np.where(np.isinf(value.data), value.data, value.data.clip(-FP16_MAX, FP16_MAX)) if saturate else value.data
        )
        with np.errstate(over="ignore"):
            return value._replace(data=np.asarray(data).astype(np.float16).astype(value.data.dtype))
