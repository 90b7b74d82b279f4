"""Matches every integer form that ONNX Runtime's quantiser writes: Q/DQ with any zero point, QOperator and dynamic.

fp32 holds each quantised value exactly, so the rounding and saturation stay as they were.
"""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node
from ..rewrite import Tensors, rewrite
from .quantized import Requantizer

_EXACT_BITS = 24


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
        steps = self._rounded(b.Div(b.cast(x, np.float32), self._along(scale, x, axis)))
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
            return [self._integer_product(node, *b.inputs(node, 4))]
        if node.op in ("QLinearMatMul", "QLinearConv"):
            return [self._requantized_product(node)]
        return super().compute(node)

    def _requantized_product(self, node: gs.Node) -> gs.Variable:
        """As an integer kernel does it: the exact sum, then one multiplication by all three scales."""
        b, is_conv = self.b, "Conv" in node.op
        x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = b.inputs(node, 9)
        total = self._integer_product(node, x, w, x_zero, w_zero)
        if bias:
            total = b.Add(total, b.Reshape(bias, [-1] + [1] * (len(x.shape) - 2)))
        scales = b.Mul(self._along(x_scale, x, -2), self._along(w_scale, x, 1 if is_conv else -1))
        steps = self._rounded(b.Mul(b.cast(total, np.float32), b.Div(scales, self.read(scale))))
        return self._saturated(b.Add(steps, self.read(zero)), node.outputs[0].dtype)

    def _integer_product(self, node: gs.Node, x: gs.Variable, w: gs.Variable, x_zero: Any, w_zero: Any) -> gs.Variable:
        """In int32. Where a sum could pass the integers that fp32 holds, `x` is multiplied a few bits at a time."""
        b, is_conv = self.b, "Conv" in node.op
        rest, weights = self._centred(x, x_zero, -2), self._centred(w, w_zero, 0 if is_conv else -1)

        def product(digit: gs.Variable) -> gs.Variable:
            # Rounded, since a convolution may be computed by a transform that is not exact.
            return b.cast(self._rounded(b.add("Conv" if is_conv else "MatMul", digit, weights, **node.attrs)), np.int32)

        bits = max(1, _EXACT_BITS - self._largest_sum(w, w_zero, is_conv).bit_length())
        lower = []
        for _ in range(bits, 8, bits):
            higher = b.Floor(b.Div(rest, 2**bits))
            lower.append(product(b.Sub(rest, b.Mul(higher, 2**bits))))
            rest = higher
        total = product(rest)
        for part in reversed(lower):
            total = b.Add(b.Mul(total, 2**bits), part)
        return total

    def _largest_sum(self, w: gs.Variable, zero: Any, is_conv: bool) -> int:
        """A bound on the magnitudes of the centred weights that one output adds up."""
        values, middle = self.b.value(w), self.b.value(zero) if zero else np.zeros(1)
        if values is None or middle is None:
            magnitudes = np.full(self.b.tensors.sample(w.name).shape, 255, np.uint8)
        else:
            magnitudes = np.maximum(
                *(np.abs(values.astype(np.int16) - int(end)) for end in (middle.min(), middle.max()))
            )
        axes = tuple(range(1, magnitudes.ndim)) if is_conv else max(magnitudes.ndim - 2, 0)
        return int(magnitudes.sum(axes, dtype=np.int64).max(initial=0))

    def _rounded(self, x: gs.Variable) -> gs.Variable:
        """Halves go to the even neighbour. Opset 10 has the integer operators, and no Round."""
        b = self.b
        if b.opset >= 11:
            return b.Round(x)
        below = b.Floor(x)
        fraction, odd = b.Sub(x, below), b.Greater(b.Sub(below, b.Mul(b.Floor(b.Div(below, 2)), 2)), 0)
        up = b.Or(b.Greater(fraction, 0.5), b.And(odd, b.Not(b.Less(fraction, 0.5))))
        return b.Add(below, b.cast(up, np.float32))

    def _centred(self, x: gs.Variable, zero: Any, axis: int) -> gs.Variable:
        return self.b.Sub(self.read(x), self._along(zero, x, axis)) if zero else self.read(x)

    def _saturated(self, x: gs.Variable, dtype: Any) -> gs.Variable:
        return self.b.Clip(x, min=float(np.iinfo(dtype).min), max=float(np.iinfo(dtype).max))

    def _along(self, parameter: gs.Variable, x: gs.Variable, axis: int) -> gs.Variable:
        """A scale or zero point in fp32, shaped to broadcast along an axis of `x`."""
        if len(parameter.shape) != 1:
            return self.read(parameter)
        after = 0 if parameter.shape == (1,) else len(x.shape) - 1 - axis % len(x.shape)
        return self.b.Reshape(self.read(parameter), [-1] + [1] * after)
