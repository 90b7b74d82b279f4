"""Matches a node that reads or writes a constant that the model computes, such as a dequantised int32 bias."""

from __future__ import annotations

import numpy as np
from onnx import helper

from ...model.graph import Graph, Node
from ...model.operators import is_quantizing
from ..bodies import in_bodies
from ..rewrite import Tensors, replaced, rewrite

# A constant that is computed from much less, such as a mask, would swell the file.
_MOST_ADDED_BYTES = 2**26


@rewrite("Folded the constants in and around the bodies of {}.")
def fold_into_bodies(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    return fold_constants.apply(graph, [node for node in nodes if node.bodies], tensors)


@rewrite("Folded the constants and static shapes that lead to {}.")
def fold_constants(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    result = folded(graph, _with_producers(graph, nodes), tensors, inside=nodes)
    return result if result and _operators(result) != _operators(graph) else None


@rewrite("Stored the quantised weights of {} as floats, which gives up INT8's speed there.", reach="group")
def dequantize_weights(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    return _stored(graph, [n for n in _with_producers(graph, nodes) if _narrow_weights(n, tensors)], tensors, {})


def folded(graph: Graph, nodes: list[Node], tensors: Tensors, inside: list[Node] | None = None) -> Graph | None:
    """With weights for those of `nodes` that are constant, and for all that is in the bodies of `inside`."""

    def fold_all(body: Graph, inner: Tensors) -> Graph | None:
        return folded(body, body.nodes, inner)

    containers = nodes if inside is None else inside
    changed = {node: [new] for node in containers if (new := in_bodies(node, graph, tensors, fold_all)) is not None}
    return _stored(graph, [node for node in nodes if not _narrow_weights(node, tensors)], tensors, changed)


def _stored(graph: Graph, nodes: list[Node], tensors: Tensors, changed: dict[Node, list[Node]]) -> Graph | None:
    weights: dict[str, np.ndarray] = {}
    for node in nodes:
        values = {name: value for name in node.outputs if (value := tensors.constant(name)) is not None}
        stays = node.op_type == "Constant" and node.outputs[0] in graph.output_names
        if stays or len(values) < len(node.outputs) or _swells(node, values, tensors):
            continue
        changed[node] = []
        for name, value in values.items():
            if name in graph.output_names:
                # An output has to come from a node.
                copy = helper.make_node("Identity", [f"{name}/folded"], [name], f"{node.name}/{name}")
                changed[node].append(Node(copy, node.position, node.path))
            weights[f"{name}/folded" if name in graph.output_names else name] = value
    return replaced(graph, changed, weights)


def _swells(node: Node, values: dict[str, np.ndarray], tensors: Tensors) -> bool:
    size = sum(value.nbytes for value in values.values())
    read = (value.nbytes for name in node.inputs if (value := tensors.constant(name)) is not None)
    return size > _MOST_ADDED_BYTES and size > 8 * sum(read)


def _with_producers(graph: Graph, nodes: list[Node]) -> list[Node]:
    return graph.ordered({*nodes, *(graph.producer[n] for node in nodes for n in node.inputs if n in graph.producer)})


def _operators(graph: Graph) -> list[str]:
    """A parser reads a Constant as it reads a weight, so folding only those changes nothing for it."""
    return [item.op_type for item in graph.reached(node.proto for node in graph.nodes) if item.op_type != "Constant"]


def _narrow_weights(node: Node, tensors: Tensors) -> bool:
    types = (tensors.dtype(name) for name in (*node.slots[:1], *node.outputs))
    return is_quantizing(node) and any(dtype is None or dtype.itemsize == 1 for dtype in types)
