"""Matches every integer form that ONNX Runtime's quantiser writes: Q/DQ with any zero point, QOperator and dynamic.

fp32 holds each quantised value exactly, so the rounding and saturation stay as they were.
"""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node
from ..rewrite import Tensors, rewrite
from .quantized import Requantizer


@rewrite(
    "Computed the quantisation of {} in floats, with the same rounding. That gives up INT8's speed there.",
    reach="group",
)
def quantize_in_float(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    requantizer = _InFloat(graph, tensors)
    return requantizer.apply(requantizer.group(nodes))


class _InFloat(Requantizer):
    def convert(self, tensor: gs.Variable) -> gs.Variable:
        value = self.b.value(tensor)
        return self.b.cast(tensor, np.float32) if value is None else self.b.constant(value, np.float32)

    def restore(self, tensor: gs.Variable, dtype: np.dtype) -> gs.Variable:
        return self.b.cast(tensor, dtype)

    def quantize(self, x: gs.Variable, scale: Any, zero: Any, dtype: np.dtype, axis: int = 1) -> gs.Variable:
        b = self.b
        steps = b.Round(b.Div(b.cast(x, np.float32), self._along(scale, x, axis)))
        return self._saturated(b.Add(steps, self._along(zero, x, axis)) if zero else steps, dtype)

    def dequantize(self, x: gs.Variable, scale: Any, zero: Any, axis: int = 1) -> gs.Variable:
        return self.b.Mul(self._centred(x, zero, axis), self._along(scale, x, axis))

    def compute(self, node: gs.Node) -> list[gs.Variable]:
        b = self.b
        if node.op == "DynamicQuantizeLinear":
            x = node.inputs[0]
            low, high = b.Min(b.ReduceMin(x, keepdims=0), 0), b.Max(b.ReduceMax(x, keepdims=0), 0)
            scale = b.Where(b.Greater(high, low), b.Div(b.Sub(high, low), 255), 1)
            zero = self._saturated(b.Round(b.Div(b.Neg(low), scale)), np.uint8)
            return [self._saturated(b.Add(b.Round(b.Div(x, scale)), zero), np.uint8), scale, zero]
        if node.op in ("MatMulInteger", "ConvInteger"):
            x, w, x_zero, w_zero = b.inputs(node, 4)
            operands = self._centred(x, x_zero, -2), self._centred(w, w_zero, 0 if node.op == "ConvInteger" else -1)
            # Rounded, since a convolution may be computed by a transform that is not exact.
            return [b.cast(b.Round(b.add(node.op.removesuffix("Integer"), *operands, **node.attrs)), np.int32)]
        return super().compute(node)

    def _centred(self, x: gs.Variable, zero: Any, axis: int) -> gs.Variable:
        return self.b.Sub(self.read(x), self._along(zero, x, axis)) if zero else self.read(x)

    def _saturated(self, x: gs.Variable, dtype: Any) -> gs.Variable:
        return self.b.Clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)

    def _along(self, parameter: gs.Variable, x: gs.Variable, axis: int) -> gs.Variable:
        """A scale or zero point in fp32, shaped to broadcast along an axis of `x`."""
        if len(parameter.shape) != 1:
            return self.read(parameter)
        after = 0 if parameter.shape == (1,) else len(x.shape) - 1 - axis % len(x.shape)
        return self.b.Reshape(self.read(parameter), [-1] + [1] * after)
