"""Repair the casts that ONNX Runtime's fp16 converter adds."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import onnx
from onnx import TensorProto

from .graph import Graph, Node, subgraphs
from .rename import rename_in_node


def move_casts_into_bodies(graph: onnx.GraphProto, own: Collection[str]) -> None:
    """The converter puts all its casts at the top level, where those of a body's tensors cannot see them."""
    casts = {proto.output[0]: proto for proto in graph.node if proto.op_type == "Cast" and proto.name not in own}
    readers = defaultdict(list)
    for cast in casts.values():
        readers[cast.input[0]].append(cast)
    moved: set[str] = set()

    def casts_of(names: Iterable[str]) -> Iterator[onnx.NodeProto]:
        for cast in (cast for name in names for cast in readers.get(name, ())):
            moved.add(cast.output[0])
            yield cast
            yield from casts_of(cast.output)

    def visit(scope: onnx.GraphProto) -> None:
        for body in (body for proto in scope.node for body in subgraphs(proto)):
            visit(body)
            nodes = list(casts_of(item.name for item in (*body.input, *body.initializer)))
            nodes += [item for proto in body.node for item in (proto, *casts_of(proto.output))]
            _set_nodes(body, nodes)

    visit(graph)
    if moved:
        _set_nodes(graph, [proto for proto in graph.node if moved.isdisjoint(proto.output)])


def _set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes).node
    del graph.node[:]
    graph.node.extend(copies)


def without_round_trips(converted: Graph, original: Graph) -> Graph:
    """The converter casts down and up again between two nodes that it leaves in fp32, which loses their range."""
    own = {node.name for node in original.nodes}

    def added_cast(node: Node | None, *types: int) -> bool:
        return node is not None and node.op_type == "Cast" and node.name not in own and node.attribute("to") in types

    sources = {}
    for node in converted.nodes:
        down = converted.producer.get(node.inputs[0]) if added_cast(node, TensorProto.FLOAT) else None
        if down is not None and added_cast(down, TensorProto.FLOAT16, TensorProto.BFLOAT16):
            sources[node] = down.inputs[0]
    renames = {node.outputs[0]: name for node, name in sources.items() if node.outputs[0] not in converted.output_names}
    nodes = []
    for node in converted.nodes:
        if node in sources and node.outputs[0] not in renames:
            nodes.append(Node(onnx.helper.make_node("Identity", [sources[node]], node.outputs, node.name)))
        elif renames.keys().isdisjoint(node.inputs):
            nodes += [] if node in sources else [node]
        else:
            nodes.append(node.edited(lambda proto: rename_in_node(proto, lambda name: renames.get(name, name))))
    graph = dataclasses.replace(converted, nodes=nodes)
    used = {*graph.consumers, *graph.output_names}
    return dataclasses.replace(
        graph, nodes=[node for node in nodes if node.name in own or used.intersection(node.outputs)]
    )
