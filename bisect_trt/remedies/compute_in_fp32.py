"""Matches a node with 16-bit inputs or outputs."""

import dataclasses

import onnx
from onnx import helper

from ..model.graph import Graph, Node
from ..model.rename import rename_in_node
from ..model.values import HALF_TYPES, element_type
from .rewrite import Tensors


def compute_in_fp32(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph:
    """Cast the nodes' 16-bit inputs up, pass fp32 between them, and cast back what anything else reads."""
    chosen = {node for node in nodes if not node.bodies and not node.op_type.startswith(("Cast", "Constant"))}
    known = {*tensors.graph.producer, *tensors.graph.consumers}
    wide: set[str] = set()
    result: list[Node] = []

    def is_half(name: str) -> bool:
        return name in known and tensors.dtype(name) in HALF_TYPES

    def cast(source: str, target: str, to: int, near: Node) -> Node:
        return Node(helper.make_node("Cast", [source], [target], f"{target}/cast", to=to), near.position)

    for node in graph.nodes:
        halves = [name for name in (*node.inputs, *node.outputs) if is_half(name)]
        if node not in chosen or not halves:
            result.append(node)
            continue
        for name in node.inputs:
            if name in halves and name not in wide:
                result.append(cast(name, f"{name}/fp32", onnx.TensorProto.FLOAT, node))
        wide.update(halves)
        result.append(node.edited(lambda proto: rename_in_node(proto, lambda n: f"{n}/fp32" if is_half(n) else n)))
        for name in node.outputs:
            if name in halves and (name in graph.output_names or not chosen.issuperset(graph.consumers.get(name, ()))):
                result.append(cast(f"{name}/fp32", name, element_type(tensors.dtype(name)), node))
    return dataclasses.replace(graph, nodes=result) if wide else graph
