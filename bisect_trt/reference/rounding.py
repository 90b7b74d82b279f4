"""True fp16 and bf16 on the reference, which by itself computes them in fp32."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from ..model import operators
from ..model.graph import Node
from ..model.values import FLOAT16, FLOAT32, HALF_TYPES, Value, largest
from .kernels import RunFailed
from .walk import Hook

REDUCES = ("ReduceL1", "ReduceMean", "ReduceSum")


class HalfRounding(Hook):
    """Gives each 16-bit tensor of an explicitly typed graph the rounding and the range of its type.

    With `headroom`, a value overflows once that many times its size would. `most_nodes` ends a loop that rounding
    has made endless.
    """

    def __init__(self, headroom: float = 1.0, most_nodes: float = math.inf) -> None:
        self._headroom = headroom
        self._nodes_left = most_nodes

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise RunFailed(node, "in 16 bits, its loop does not end")
        if node.op_type in operators.MOVES or node.bodies:
            return outputs
        with np.errstate(all="ignore"):
            return [
                value._replace(data=self._result(node, inputs, value))
                if value.is_float and value.dtype in HALF_TYPES and value.data.size
                else value
                for value in outputs
            ]

    def _result(self, node: Node, inputs: list[Value | None], value: Value) -> np.ndarray:
        data = rounded(_running_total(node, inputs, value), value.dtype)
        limit = highest(value.dtype) / self._headroom
        if inner_peak(node, inputs, value) > limit:
            return np.full_like(data, np.nan)
        if self._headroom > 1 and largest(data) > limit:
            return np.where(np.abs(data) > limit, data * FLOAT32.type(np.inf), data)
        return data


def highest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def inner_peak(node: Node, inputs: list[Value | None], output: Value) -> float:
    """The largest sum of squares inside the operators that TensorRT builds from a product and a sum."""
    if node.op_type == "ReduceL2":
        return largest(output.data) * largest(output.data)
    if node.op_type == "LpNormalization" and node.attribute("p", 2) == 2 and inputs[0]:
        return largest(np.square(inputs[0].data, dtype=np.float64).sum(node.attribute("axis", -1)))
    return 0.0


def _running_total(node: Node, inputs: list[Value | None], output: Value) -> np.ndarray:
    """A sum that adds one term at a time drops the terms that are small beside its total.

    Only sums along the last axis are safe from that, since kernels add those in a tree.
    """
    if node.op_type not in (*REDUCES, "CumSum") or not inputs[0] or not inputs[0].data.size:
        return np.asarray(output.data)
    terms, given = inputs[0].narrow(), inputs[1] if len(inputs) > 1 else None
    axes = tuple(int(axis) % terms.ndim for axis in (given.data.flat if given else node.attribute("axes", ())))
    if node.op_type == "CumSum":
        order = axes if node.attribute("reverse") else ()
        total = np.flip(np.cumsum(np.flip(terms, order), axes[0], terms.dtype), order).astype(FLOAT32)
        return total - inputs[0].data if node.attribute("exclusive") else total
    if not axes or terms.ndim - 1 in axes:
        return np.asarray(output.data)
    total = np.sum(np.abs(terms) if node.op_type == "ReduceL1" else terms, axes, terms.dtype).astype(FLOAT32)
    count = terms.size // total.size if node.op_type == "ReduceMean" else 1
    return np.asarray(total / count).reshape(output.data.shape)


def rounded(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """fp32 values as `dtype` would hold them."""
    with np.errstate(all="ignore"):
        if dtype != FLOAT16 or data.size < 4096:
            return np.asarray(data).astype(dtype).astype(FLOAT32)
        # numpy's own conversion is several times slower than adding a number that pushes the extra bits out.
        shift = (data.view(np.uint32) & np.uint32(0x7F800000)).view(FLOAT32)
        np.clip(shift, 2.0**-14, 2.0**16, out=shift)
        shift *= 1.5 * 2.0**13
        result = data + shift
        result -= shift
        result *= 2.0**112
        result *= 2.0**-112
        return np.copysign(result, data, out=result)
