"""What the rewrites of quantised nodes share: which nodes go together, and each as dequantise, compute, quantise."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node
from ...model.operators import MOVES, READS_SHAPE
from ..builder import Builder
from ..rewrite import Tensors

INTEGER_TYPES = (np.int8, np.uint8, np.int16, np.uint16)
DYNAMIC = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
_STATIC = ("QuantizeLinear", "DequantizeLinear", "QGemm")
_QLINEAR = "Add AveragePool Concat Conv GlobalAveragePool LeakyRelu MatMul Mul Sigmoid Softmax Where"
_BIAS_SLOTS = {"Gemm": 6, "Conv": 8}
_COPIES = MOVES - {"Abs", "Neg", "Constant", "ConstantOfShape", "EyeLike", "OneHot", "Pad"} | READS_SHAPE


class Requantizer(ABC):
    """Gives quantised tensors another form. Nodes that pass them to each other have to change together."""

    def __init__(self, graph: Graph, tensors: Tensors) -> None:
        self.b = Builder(graph, tensors)
        self._converted: dict[str, gs.Variable] = {}

    @abstractmethod
    def convert(self, tensor: gs.Variable) -> gs.Variable:
        """One of the model's integer tensors in the new form."""

    @abstractmethod
    def restore(self, tensor: gs.Variable, dtype: np.dtype) -> gs.Variable: ...

    @abstractmethod
    def quantize(self, x: gs.Variable, scale: Any, zero: Any, dtype: np.dtype, axis: int = 1) -> gs.Variable: ...

    @abstractmethod
    def dequantize(self, x: gs.Variable, scale: Any, zero: Any, axis: int = 1) -> gs.Variable: ...

    def group(self, nodes: list[Node]) -> list[Node]:
        """The quantised nodes among these, and all that they exchange integer tensors with."""
        graph, tensors = self.b.graph, self.b.tensors
        found = {node for node in nodes if _is_quantized(node)}
        pending = list(found)
        while pending:
            node = pending.pop()
            for name in (*node.inputs, *node.outputs):
                source = graph.producer.get(name)
                if source and source.op_type != "Constant" and tensors.dtype(name) in INTEGER_TYPES:
                    near = {source, *graph.consumers.get(name, ())} - found
                    near = {item for item in near if _is_quantized(item) or item.op_type in _COPIES}
                    found |= near
                    pending += near
        return graph.ordered(found)

    def apply(self, group: list[Node]) -> Graph | None:
        """Blocked, 4-bit and 8-bit float forms are left alone."""
        for node in group:
            types = {self.b.tensors.dtype(name) for name in (*node.inputs, *node.outputs)}
            if node.attribute("block_size") or node.attribute("channels_last"):
                return None
            if any(dtype.itemsize == 1 and dtype not in (*INTEGER_TYPES, bool) for dtype in types):
                return None
        return self.b.replace(group, self._replace)

    def read(self, tensor: gs.Variable) -> gs.Variable:
        return self._converted.get(tensor.name) or self.convert(tensor)

    def _replace(self, node: gs.Node, b: Builder) -> list[gs.Variable]:
        """Each result is also restored to its old type, which is pruned unless a node outside the group reads it."""
        results = self.compute(node)
        for slot, old in enumerate(node.outputs):
            if old.dtype in INTEGER_TYPES:
                results[slot].shape = old.shape
                self._converted[old.name] = results[slot]
                results[slot] = self.restore(results[slot], old.dtype)
        return results

    def compute(self, node: gs.Node) -> list[gs.Variable]:
        b, (x, scale, zero) = self.b, self.b.inputs(node, 3)
        if node.op == "QuantizeLinear":
            return [self.quantize(x, scale, zero, node.outputs[0].dtype, node.attrs.get("axis", 1))]
        if node.op == "DequantizeLinear":
            return [b.cast(self.dequantize(x, scale, zero, node.attrs.get("axis", 1)), node.outputs[0].dtype)]
        inputs = b.inputs(node, len(node.inputs))
        if node.op in _COPIES:
            inputs = [self.read(item) if item and item.dtype in INTEGER_TYPES else item for item in inputs]
            return b.add(node.op, *inputs, outputs=len(node.outputs), **node.attrs)
        return [self._qoperator(node, inputs)]

    def _qoperator(self, node: gs.Node, inputs: list[Any]) -> gs.Variable:
        """Its inputs are a tensor, a scale and a zero point for each operand, and then the last two for the result."""
        b, op_type = self.b, node.op.removeprefix("QLinear").removeprefix("Q")
        condition = [inputs.pop(0)] if op_type == "Where" else []
        inputs = [*inputs[2:], *inputs[:2]] if op_type == "Concat" else inputs
        bias = inputs.pop(_BIAS_SLOTS[op_type]) if len(inputs) > _BIAS_SLOTS.get(op_type, np.inf) else None
        count = 2 if op_type == "Gemm" else (len(inputs) - 1) // 3
        axis = 0 if op_type == "Conv" or node.attrs.get("transB") else -1
        operands = [self.dequantize(inputs[at], inputs[at + 1], inputs[at + 2], axis) for at in range(0, 3 * count, 3)]
        if bias:
            scale = b.Mul(b.Mul(inputs[1], inputs[4]), node.attrs.get("alpha", 1))
            operands.append(b.Mul(b.cast(bias, scale.dtype), scale))
        attrs = {name: value for name, value in node.attrs.items() if name not in ("channels_last", "opset")}
        result = b.add(op_type, *condition, *operands, **attrs)
        scale, zero = [*inputs[3 * count :], None, None][:2]
        return self.quantize(result, scale, zero, node.outputs[0].dtype) if scale else result


def _is_quantized(node: Node) -> bool:
    return node.op_type in (*_STATIC, *DYNAMIC) or node.op_type.partition("QLinear")[2] in _QLINEAR.split()
