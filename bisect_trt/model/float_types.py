"""The types of a graph's tensors, and which of them follow when a node computes in another float type."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto

from . import operators
from .graph import Graph, Node, nested_nodes, subgraphs
from .save import INVALID_MODEL, to_model
from .values import BFLOAT16, FLOAT16, FLOAT32, element_type

FORMAT_NAMES = {FLOAT32: "fp32", FLOAT16: "fp16", BFLOAT16: "bf16"}
_FLOATS = {element_type(dtype): dtype for dtype in FORMAT_NAMES}
# Their output's type is no input's.
_OWN_OUTPUT_TYPE = ("Cast", "ConstantOfShape", "DequantizeLinear")


@dataclass(frozen=True)
class Convertible:
    """A node that can compute in fp32 or in 16 bits, with the input slots and the tensors that then take that type.

    An If, Loop or Scan also writes its bodies' inputs, and reads their outputs.
    """

    node: Node
    slots: frozenset[int]
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class FloatTypes:
    """Sorts the nodes of a flattened graph, bodies included, into `convertible` and `fixed` ones."""

    def __init__(self, graph: Graph, half: np.dtype) -> None:
        self._graph = graph
        self._both = {"tensor(float)", f"tensor({half.name})"}
        self._codes = _element_types(graph)
        nodes = [Node(proto) for proto in nested_nodes(node.proto for node in graph.nodes)]
        sizes = _size_arithmetic(nodes, graph.weights)
        found = (self._convertible(node) for node in nodes if node not in sizes)
        self.convertible = {item.node.name: item for item in found if item is not None}
        self.fixed = [node for node in nodes if node.name not in self.convertible]
        self.names = {*self._codes, *(name for node in nodes for name in (node.name, *node.outputs))}

    def of(self, name: str) -> np.dtype | None:
        """A tensor's type, if it is fp32, fp16 or bf16."""
        return _FLOATS.get(self._codes.get(name, 0))

    def _floats(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in names if self.of(name) is not None)

    def _convertible(self, node: Node) -> Convertible | None:
        schema = self._graph.schema(node)
        if schema is None or node.domain or node.op_type in ("BitCast", *operators.READS_SHAPE):
            return None
        free = {item.type_param_str for item in schema.type_constraints if self._both <= set(item.allowed_type_strs)}
        inputs, outputs = _variables(schema.inputs, node.slots), _variables(schema.outputs, node.proto.output)
        if not node.bodies:
            # ONNX infers nothing after an operator that it does not know, but tensors of one variable have one type.
            known = {variable: self._codes[name] for _, name, variable in inputs if name in self._codes}
            for _, name, variable in (*inputs, *outputs):
                if variable in known:
                    self._codes.setdefault(name, known[variable])
        slots = {
            slot: variable
            for slot, name, variable in inputs
            if variable in free and self._floats([name]) and not _is_setting(node, slot)
        }
        reads, writes = tuple(node.slots[slot] for slot in slots), self._floats(node.outputs)
        if node.bodies:
            reads += self._floats([info.name for body in node.bodies.values() for info in body.output])
            writes += self._floats([info.name for body in node.bodies.values() for info in body.input])
            can = node.op_type in operators.CONTROL_FLOW and bool(free)
        else:
            # Each float output has to follow. Any other must be known as a tensor, since a sequence may hold floats.
            tied = free if node.op_type in _OWN_OUTPUT_TYPE else set(slots.values())
            can = all(variable in tied if name in writes else name in self._codes for _, name, variable in outputs)
        if node.op_type == "Cast":
            # It takes any type, so only a weight is worth converting first.
            slots = slots if node.slots[0] in self._graph.weights else {}
            can &= bool(writes)
        return Convertible(node, frozenset(slots), reads, writes) if can and (reads or writes) else None


def _variables(
    formals: Sequence[onnx.defs.OpSchema.FormalParameter], names: Sequence[str]
) -> list[tuple[int, str, str]]:
    """Each tensor's slot, name and type variable. The last formal parameter may be variadic."""
    return [
        (slot, name, formals[min(slot, len(formals) - 1)].type_str)
        for slot, name in enumerate(names)
        if name and formals
    ]


def _is_setting(node: Node, slot: int) -> bool:
    """BuildConfig keep their type, except for an exponent, which TensorRT wants in the type of its base."""
    return node.op_type != "Pow" and operators.is_setting(node.op_type, slot)


def _size_arithmetic(nodes: Sequence[Node], weights: Collection[str]) -> set[Node]:
    """The nodes that work out sizes and scales in floating point. Those must be exact, and known to the builder."""
    static, found = set(weights), set()
    for node in nodes:
        if node.op_type in operators.READS_SHAPE or static.issuperset(node.inputs):
            static.update(node.outputs)
    wanted: set[str] = set()
    for node in reversed(nodes):
        to_integer = node.op_type == "Cast" and node.attribute("to") in (TensorProto.INT32, TensorProto.INT64)
        if node.op_type not in operators.READS_SHAPE and not wanted.isdisjoint(node.outputs):
            found.add(node)
        wanted.update(
            name
            for slot, name in enumerate(node.slots)
            if name in static and (node in found or to_integer or _is_setting(node, slot))
        )
    return found


def _element_types(graph: Graph) -> dict[str, int]:
    """The element type of each tensor, in bodies too, where ONNX can tell it."""
    model = to_model(graph, large_weights=False)
    with contextlib.suppress(*INVALID_MODEL):
        model = onnx.shape_inference.infer_shapes(model)
    scopes = [model.graph, *(body for proto in nested_nodes(model.graph.node) for body in subgraphs(proto))]
    infos = (info for scope in scopes for info in (*scope.input, *scope.value_info, *scope.output))
    codes = {info.name: code for info in infos if (code := info.type.tensor_type.elem_type)}
    return codes | {tensor.name: tensor.data_type for tensor in model.graph.initializer}
