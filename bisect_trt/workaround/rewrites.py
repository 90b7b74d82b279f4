"""Rewrites around the faulty nodes: extra outputs, casts and folded constants."""

from __future__ import annotations

import dataclasses

import onnx
from onnx import helper

from ..model.graph import Graph, Node
from ..model.operators import DATA_SHAPED
from ..model.rename import rename_in_node
from ..model.save import tensor_info
from ..model.values import HALF_TYPES, element_type
from ..search.recording import Recording


def expose(graph: Graph, nodes: list[Node], recording: Recording) -> Graph | None:
    extra = []
    for name in (
        name for node in nodes for name in node.outputs if name in graph.consumers and name in recording.values
    ):
        dtype, shape = recording.outline(name)
        if shape is not None and name not in graph.output_names:
            extra.append(tensor_info(name, dtype, (None,) * len(shape) if graph.dynamic else shape))
    return dataclasses.replace(graph, outputs=[*graph.outputs, *extra]) if extra else None


def fold_constants(graph: Graph, nodes: list[Node], recording: Recording) -> Graph | None:
    """Shapes are folded only in a model whose inputs fix them."""
    data_shaped = any(node.op_type in DATA_SHAPED for node in graph.nodes)
    known = recording.constant if recording.graph.dynamic or data_shaped else recording.static
    names = [
        name
        for node in nodes
        for name in (*node.inputs, *node.outputs)
        if name in known
        and name in graph.producer
        and name not in graph.output_names
        and recording.outline(name)[1] is not None
    ]
    folded = {graph.producer[name] for name in names}
    folded = {
        node for node in folded if known.issuperset(node.outputs) and not set(node.outputs) & set(graph.output_names)
    }
    if not folded:
        return None
    weights = graph.weights | {name: recording.lookup(name).narrow() for node in folded for name in node.outputs}
    graph = dataclasses.replace(graph, nodes=[node for node in graph.nodes if node not in folded], weights=weights)
    graph = dataclasses.replace(graph, nodes=graph.ancestors(graph.output_names))
    used = {name: array for name, array in weights.items() if name in graph.consumers or name in graph.output_names}
    return dataclasses.replace(graph, weights=used)


def compute_in_fp32(graph: Graph, nodes: list[Node], recording: Recording) -> Graph:
    """Cast the nodes' 16-bit inputs up, pass fp32 between them, and cast back what anything else reads."""
    chosen = {node for node in nodes if not node.bodies and not node.op_type.startswith(("Cast", "Constant"))}
    known = {*recording.values, *recording.graph.weights, *recording.case.feeds}
    wide: set[str] = set()
    result: list[Node] = []

    def is_half(name: str) -> bool:
        return name in known and recording.outline(name)[0] in HALF_TYPES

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
                result.append(cast(f"{name}/fp32", name, element_type(recording.outline(name)[0]), node))
    return dataclasses.replace(graph, nodes=result) if wide else graph
