"""Expand a call of a local function into its nodes."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable

import onnx
from onnx import helper

from .graph import Graph, Node, subgraphs
from .rename import Names, rename_in_node


def expand_call(call: Node, function: onnx.FunctionProto, header: onnx.ModelProto, taken: Iterable[str] = ()) -> Graph:
    """The function's body as a graph that reads and writes the call's own tensors. Inner nodes keep their names.

    Inner tensors are named after the call's first output, and differ from the names that are `taken`.
    """
    fresh = functools.cache(Names(taken).fresh)
    bound = dict.fromkeys(function.input, "") | dict(zip(function.input, call.slots, strict=False))
    results = {inner: outer for inner, outer in zip(function.output, call.proto.output, strict=False) if outer}
    passed = {inner: outer for inner, outer in results.items() if inner in bound}
    names = results | bound
    attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.proto.attribute)}
    body = onnx.GraphProto(node=function.node)
    for proto in body.node:
        rename_in_node(proto, lambda name: names[name] if name in names else fresh(f"{call.outputs[0]}/{name}"))
        _bind_attributes(proto, attributes)
    body.node.extend(helper.make_node("Identity", [bound[inner]], [outer]) for inner, outer in passed.items())
    body.output.extend(onnx.ValueInfoProto(name=name) for name in call.outputs)
    return Graph.of(body, with_opsets(header, function), parent=call)


def inline_calls(graph: Graph, nodes: Iterable[Node]) -> Graph | None:
    """The graph with the calls among these nodes expanded, one level deep. None if there is none.

    An inner node keeps the name that the user knows, unless that is taken.
    """
    calls = {
        node: expand_call(node, found, graph.header, graph.producer)
        for node in nodes
        if (found := graph.function(node.proto))
    }
    if not calls:
        return None
    taken, inner = Names(node.name for node in graph.nodes), {}
    for call, body in calls.items():
        names = [taken.fresh(f"{call.name}/{node.name}" if node.name in taken else node.name) for node in body.nodes]
        inner[call] = list(map(_named, body.nodes, names))
    return dataclasses.replace(
        graph,
        nodes=[new for node in graph.nodes for new in inner.get(node, [node])],
        header=functools.reduce(with_opsets, (body.header for body in calls.values()), graph.header),
    )


def inlined(call: Node, function: onnx.FunctionProto, graph: Graph) -> Graph:
    """The expansion, with the call's name at the start of each node's, so that two can stand side by side."""
    body = expand_call(call, function, graph.header, graph.producer.keys() | graph.weights.keys())
    return dataclasses.replace(body, nodes=[_named(node, f"{call.name}/{node.name}") for node in body.nodes])


def with_opsets(header: onnx.ModelProto, function: onnx.FunctionProto | onnx.ModelProto) -> onnx.ModelProto:
    """The header, with the domains that only the function imports."""
    known = {item.domain for item in header.opset_import}
    missing = [item for item in function.opset_import if item.domain not in known]
    if not missing:
        return header
    wider = copy.deepcopy(header)
    wider.opset_import.extend(missing)
    return wider


def _named(node: Node, name: str) -> Node:
    return node.edited(lambda proto: setattr(proto, "name", name))


def _bind_attributes(proto: onnx.NodeProto, values: dict[str, onnx.AttributeProto]) -> None:
    for index, attribute in reversed(list(enumerate(proto.attribute))):
        if attribute.ref_attr_name in values:
            name = attribute.name
            attribute.CopyFrom(values[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del proto.attribute[index]
    for body in subgraphs(proto):
        for inner in body.node:
            _bind_attributes(inner, values)
