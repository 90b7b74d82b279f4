"""True fp16 and bf16 on the reference, which by itself computes them in fp32."""

from __future__ import annotations

import math

import numpy as np

from ..model import operators
from ..model.graph import Node
from ..model.values import FLOAT16, FLOAT32, HALF_TYPES, Value, largest
from .kernels import RunFailed
from .ranges import inner_peak, lost, running_axes
from .walk import Hook


class Overflow(RunFailed):
    def __init__(self, node: Node) -> None:
        super().__init__(node, "its values are too large for 16 bits")
        self.node = node


class HalfRounding(Hook):
    """Gives each 16-bit tensor of an explicitly typed graph the rounding and the range of its type.

    With a `headroom`, it raises Overflow at a value that would not fit if it were so many times larger.
    `most_nodes` ends a loop that rounding has made endless.
    """

    def __init__(self, headroom: float = 0.0, most_nodes: float = math.inf) -> None:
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
        data, inner = rounded(_running_total(node, inputs, value), value.dtype), inner_peak(node, inputs, value)
        if self._headroom:
            # The reference has rounded a Cast's result already.
            exact = inputs[0].data if node.op_type == "Cast" and inputs[0] else value.data
            made_infinite = np.isinf(data).any() and (np.isinf(data) & np.isfinite(exact)).any()
            if made_infinite or self._is_tight(inner, value.dtype) or self._grows_tight(inputs, data, value.dtype):
                raise Overflow(node)
        return np.full_like(data, np.nan) if lost(inner, value.dtype) == "overflow" else data

    def _is_tight(self, size: float, dtype: np.dtype) -> bool:
        return lost(size, dtype, self._headroom) == "overflow"

    def _grows_tight(self, inputs: list[Value | None], data: np.ndarray, dtype: np.dtype) -> bool:
        """An input that is as large already stems from a constant, such as a mask's, which no data makes larger."""
        given = (value.data for value in inputs if value and value.is_float and value.dtype == dtype)
        return self._is_tight(largest(data), dtype) and not any(self._is_tight(largest(a), dtype) for a in given)


def _running_total(node: Node, inputs: list[Value | None], output: Value) -> np.ndarray:
    """A sum that adds one term at a time drops the terms that are small beside its total."""
    axes = running_axes(node, inputs)
    if not axes or not inputs[0]:
        return np.asarray(output.data)
    terms = inputs[0].narrow()
    if node.op_type == "CumSum":
        order = axes if node.attribute("reverse") else ()
        total = np.flip(np.cumsum(np.flip(terms, order), axes[0], terms.dtype), order).astype(FLOAT32)
        return total - inputs[0].data if node.attribute("exclusive") else total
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
