"""Matches a refused node that has a type which TensorRT does not compute in.

No tensor of such a type may lie between two layers, so all that are connected to the node change with it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from ...core.text import listing
from ...model.graph import Graph, Node
from ...model.operators import MOVES, RANKS
from ...model.rename import Names, rename_in_node
from ...model.save import is_consistent
from ...model.spec import TensorSpec
from ...model.values import FLOAT32, HALF_TYPES, element_type
from ..bodies import in_bodies, scope_of
from ..builder import Builder
from ..inference import InferredTensors
from ..rewrite import Tensors, is_breakdown, rewrite
from .opsets import type_name

_INT32, _UINT8 = np.dtype(np.int32), np.dtype(np.uint8)
_CARRIERS: dict[np.dtype, np.dtype] = {
    **dict.fromkeys(map(np.dtype, (np.int8, np.uint8, np.int16, np.uint16)), _INT32),
    np.dtype(np.uint32): np.dtype(np.int64),
    np.dtype(np.float64): FLOAT32,
}
# Their results cannot leave the range of their inputs, and are the same in any type that holds those.
_SELECTING = (
    (MOVES - {"Abs", "Neg"})
    | RANKS
    | {"Equal", "Greater", "GreaterOrEqual", "If", "Less", "LessOrEqual", "Loop", "NonZero", "Scan", "Sign"}
)
_ONLY_FLOAT = ("MaxPool", "Resize")
_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "stash_type", "to")


def _describe(before: Graph, after: Graph) -> str:
    old, new = ([TensorSpec.of(info) for info in (*graph.inputs, *graph.outputs)] for graph in (before, after))
    changed = {b.name: (a.dtype, b.dtype) for a, b in zip(old, new, strict=True) if a.dtype != b.dtype}
    sentence = "Computed {} in a type that TensorRT has. Integers wrap as before, and float64 becomes float32."
    for was, now in set(changed.values()):
        sentence = f"The model's interface changes from {was} to {now} at {listing(changed)}. {sentence}"
    return sentence


@rewrite(_describe, suits=is_breakdown)
def widen_types(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    tensors = InferredTensors.of_rewritten(graph, tensors)
    dtype = next((item for node in nodes for item in _types(node, graph, tensors) if item in _CARRIERS), None)
    if dtype is None:
        return None
    # Only 8-bit integers have another use, in quantisation.
    seeds = [node for node in (nodes if dtype.itemsize == 1 else graph.nodes) if dtype in _types(node, graph, tensors)]
    region = _connected(graph, seeds, dtype, tensors)
    if any(_needs_own_type(proto) for proto in graph.reached(node.proto for node in region)):
        return None
    selects = all(proto.op_type in {*_SELECTING, "Cast"} for proto in graph.reached(node.proto for node in region))
    carrier = FLOAT32 if selects and dtype.itemsize == 1 else _CARRIERS[dtype]
    return _if_typed(_Carrier(dtype, carrier).model(graph, region, tensors), graph)


@rewrite("Computed {} in a wider type, and cast the result back.", suits=is_breakdown)
def widen_operands(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    """For bool and 16-bit floats, which TensorRT has, though not for every operator."""
    plain = [
        node for node in nodes if not (node.domain or node.bodies or "Cast" in node.op_type) and graph.schema(node)
    ]
    plain = [node for node in plain if not _needs_own_type(node.proto)]
    return _if_typed(Builder(graph, tensors).replace(plain, _in_wider_type), graph)


def _if_typed(result: Graph | None, original: Graph) -> Graph | None:
    """An operator may not take the wider type, or may give a type of its own."""
    return result if result and (is_consistent(result) or not is_consistent(original)) else None


def _in_wider_type(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    schema = onnx.defs.get_schema(node.op, b.opset)
    wider = {}
    for slot, tensor in enumerate(node.inputs):
        formal = schema.inputs[min(slot, len(schema.inputs) - 1)]
        as_number = tensor.dtype == bool and node.op in _SELECTING
        wide = _INT32 if as_number else FLOAT32 if tensor.dtype in HALF_TYPES else None
        if tensor.name and wide is not None and type_name(element_type(wide)) in formal.types:
            node.inputs[slot], wider[formal.type_str] = b.cast(tensor, wide), wide
    if not wider:
        return None
    results = b.keep(node)
    for slot, result in enumerate(results):
        if result.name and (kind := schema.outputs[min(slot, len(schema.outputs) - 1)].type_str) in wider:
            dtype, result.dtype = result.dtype, wider[kind]
            # The largest of no integers is negative, and the largest of no booleans is false.
            results[slot] = b.Greater(result, 0) if dtype.kind == "b" else b.cast(result, dtype)
    return results


def _types(node: Node, graph: Graph, tensors: Tensors) -> list[np.dtype]:
    """Of the node's tensors, and of those in its bodies."""
    found = [tensors.dtype(name) for name in (*node.inputs, *node.outputs)]
    for proto in node.bodies.values():
        body = Graph.of(proto, graph.header, parent=node)
        inner = InferredTensors.of_body(body, node, tensors)
        found += [dtype for item in body.nodes for dtype in _types(item, body, inner)]
    return [dtype for dtype in found if dtype is not None]


def _connected(graph: Graph, nodes: list[Node], dtype: np.dtype, tensors: Tensors) -> list[Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        for name in _having(dtype, [pending.pop()], tensors):
            linked = {*graph.consumers.get(name, ()), *filter(None, [graph.producer.get(name)])}
            pending += linked - found
            found |= linked
    return graph.ordered(found)


def _having(dtype: np.dtype, nodes: Iterable[Node], tensors: Tensors) -> set[str]:
    names = (name for node in nodes for name in (*node.inputs, *node.outputs))
    return {name for name in names if (own := tensors.dtype(name)) is not None and own == dtype}


def _needs_own_type(proto: onnx.NodeProto) -> bool:
    """The type is part of what these compute."""
    return bool(proto.domain) or any(
        word in proto.op_type for word in ("uantize", "QLinear", "Integer", "BitCast", "BitShift")
    )


@dataclasses.dataclass
class _Carrier:
    """Holds the values of `dtype` in `wide`, under their own names."""

    dtype: np.dtype
    wide: np.dtype

    def model(self, graph: Graph, region: list[Node], tensors: Tensors) -> Graph:
        names = _having(self.dtype, region, tensors)
        result = self._scope(graph, region, names, tensors)
        # TensorRT takes uint8 at the ends of a model, but casts it only to and from floats.
        outer = _UINT8 if self.dtype == _UINT8 else _CARRIERS[self.dtype]
        inputs, outputs = (
            [_typed(i, outer) if i.name in names else i for i in s] for s in (graph.inputs, graph.outputs)
        )
        if outer == self.wide:
            return dataclasses.replace(result, inputs=inputs, outputs=outputs)
        fed = [info.name for info in inputs if info.name in names]
        given = [name for name in graph.output_names if name in names and name in graph.producer]
        taken = Names({*result.producer, *result.weights, *fed})
        ends = {name: taken.fresh(f"{name}/wide") for name in (*fed, *given)}
        rename = partial(rename_in_node, rename=lambda name: ends.get(name, name))
        nodes = [n if ends.keys().isdisjoint((*n.inputs, *n.outputs)) else n.edited(rename) for n in result.nodes]
        first = [new for name in fed for new in _casts(name, ends[name], outer, self.wide, graph.consumers[name][0])]
        last = [new for name in given for new in _casts(ends[name], name, self.wide, outer, graph.producer[name])]
        return dataclasses.replace(result, nodes=[*first, *nodes, *last], inputs=inputs, outputs=outputs)

    def _scope(self, graph: Graph, nodes: list[Node], names: set[str], tensors: Tensors) -> Graph:
        builder = Builder(graph, tensors, scope_of(nodes[0]))
        changed = {}
        for node in nodes:
            new = self._with_wide_attributes(in_bodies(node, graph, tensors, self._body) or node)
            changed[node] = (not node.bodies and builder.replacement(new, self._computed)) or [new]
        weights = {name: array.astype(self.wide) if name in names else array for name, array in graph.weights.items()}
        return dataclasses.replace(
            graph,
            nodes=[new for node in graph.nodes for new in changed.get(node, [node])],
            weights=weights | builder.weights,
            declared={name: info for name, info in graph.declared.items() if name not in names},
        )

    def _body(self, body: Graph, tensors: Tensors) -> Graph:
        names = _having(self.dtype, body.nodes, tensors)
        names.update(
            spec.name
            for spec in map(TensorSpec.of, (*body.inputs, *body.outputs))
            if str(spec.dtype) == str(self.dtype)
        )
        nodes = [node for node in body.nodes if self.dtype in _types(node, body, tensors)]
        inputs, outputs = (
            [_typed(i, self.wide) if i.name in names else i for i in s] for s in (body.inputs, body.outputs)
        )
        return dataclasses.replace(
            self._scope(body, nodes, names, tensors) if nodes else body, inputs=inputs, outputs=outputs
        )

    def _with_wide_attributes(self, node: Node) -> Node:
        def edit(proto: onnx.NodeProto) -> None:
            for item in proto.attribute:
                if item.name in _TYPE_ATTRIBUTES and item.i == element_type(self.dtype):
                    item.i = element_type(self.wide)
                elif item.t.data_type == element_type(self.dtype):
                    item.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(item.t).astype(self.wide)))

        new = node.edited(edit)
        return node if new.proto == node.proto else new

    def _computed(self, node: gs.Node, b: Builder) -> Any:
        """None for a node that computes the same in the wider type."""
        if self.dtype.kind == "f":
            return None
        narrow = [
            tensor
            for tensor in (*node.inputs, *node.outputs)
            if tensor.dtype is not None and tensor.dtype == self.dtype
        ]
        for tensor in narrow:
            tensor.dtype = self.wide
        wraps = any(tensor is node.outputs[0] for tensor in narrow)
        if node.op in ("Cast", "CastLike"):
            return self._cast(b, node.inputs[0], node.outputs[0].dtype, wraps)
        if node.op in _ONLY_FLOAT and self.wide != FLOAT32:
            node.inputs[0], node.outputs[0].dtype = b.cast(node.inputs[0], FLOAT32), FLOAT32
            result, *rest = b.keep(node)
            return [self._cast(b, result, self.wide, wraps=False), *rest]
        if node.op in _SELECTING or not wraps:
            return None
        result, *rest = b.keep(node)
        return [self._wrapped(b, result), *rest]

    def _cast(self, b: Builder, x: gs.Variable, dtype: np.dtype, wraps: bool) -> gs.Variable:
        if wraps and x.dtype != bool:
            whole = x if x.dtype == np.int64 else b.cast(x, _CARRIERS[self.dtype])
            return b.cast(self._wrapped(b, whole), dtype)
        # A float that is out of an integer's range does not wrap.
        return b.cast(
            b.cast(x, _INT32) if dtype in _CARRIERS and dtype.kind != "f" and x.dtype == FLOAT32 else x, dtype
        )

    def _wrapped(self, b: Builder, x: gs.Variable) -> gs.Variable:
        limits = np.iinfo(self.dtype)
        span = limits.max - limits.min + 1
        return b.Add(b.Mod(b.Sub(x, limits.min), span), limits.min) if limits.min else b.Mod(x, span)


def _typed(info: onnx.ValueInfoProto, dtype: np.dtype) -> onnx.ValueInfoProto:
    new = onnx.ValueInfoProto()
    new.CopyFrom(info)
    new.type.tensor_type.elem_type = element_type(dtype)
    return new


def _casts(source: str, target: str, before: np.dtype, after: np.dtype, beside: Node) -> Iterator[Node]:
    steps = [(target, after)] if FLOAT32 in (before, after) else [(f"{target}/float", FLOAT32), (target, after)]
    for name, dtype in steps:
        yield Node(helper.make_node("Cast", [source], [name], f"{name}/cast", to=element_type(dtype)), beside.position)
        source = name
