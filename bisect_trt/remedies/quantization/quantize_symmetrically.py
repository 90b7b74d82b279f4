"""Matches Q/DQ and QOperator nodes that are symmetric in all but form: int8 around 0, or uint8 around 128."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node
from ..rewrite import Tensors, rewrite
from .quantized import DYNAMIC, Requantizer


@rewrite("Wrote {} as symmetric int8 Q/DQ, which keeps INT8's speed.", reach="group")
def quantize_symmetrically(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    requantizer = _Symmetric(graph, tensors)
    group = requantizer.group(nodes)
    result = None if any(node.op_type in DYNAMIC for node in group) else requantizer.apply(group)
    same = all(not node.op_type.startswith(("QLinear", "QGemm")) for node in group) and not requantizer.shifted
    return result if requantizer.symmetric and not same else None


class _Symmetric(Requantizer):
    symmetric = True
    shifted = False

    def convert(self, tensor: gs.Variable) -> gs.Variable:
        if tensor.dtype != np.uint8:
            return tensor
        if (value := self.b.value(tensor)) is not None:
            return self.b.constant(value.astype(np.int16) - 128, np.int8)
        return self.b.cast(self.b.Sub(self.b.cast(tensor, np.float32), 128), np.int8)

    def restore(self, tensor: gs.Variable, dtype: np.dtype) -> gs.Variable:
        return (
            self.b.cast(self.b.Add(self.b.cast(tensor, np.float32), 128), dtype)
            if dtype == np.uint8
            else self.b.Identity(tensor)
        )

    def quantize(self, x: gs.Variable, scale: Any, zero: Any, dtype: np.dtype, axis: int = 1) -> gs.Variable:
        return self.b.QuantizeLinear(x, scale, **self._arguments("y", scale, zero, dtype, axis))

    def dequantize(self, x: gs.Variable, scale: Any, zero: Any, axis: int = 1) -> gs.Variable:
        axis = axis + len(x.shape) if axis < 0 else axis
        result = self.b.DequantizeLinear(self.read(x), scale, **self._arguments("x", scale, zero, x.dtype, axis))
        result.dtype = scale.dtype
        return result

    def _arguments(self, name: str, scale: Any, zero: Any, dtype: np.dtype, axis: int) -> dict[str, Any]:
        middle = 128 if dtype == np.uint8 else 0
        self.symmetric &= dtype.itemsize == 1 and bool(np.all((self.b.value(zero) if zero else 0) == middle))
        self.shifted |= dtype == np.uint8
        zero = self.b.constant(np.zeros(self.b.tensors.sample(scale.name).shape, np.int8))
        return {f"{name}_zero_point": zero, **({"axis": axis} if self.b.opset >= 13 else {})}
