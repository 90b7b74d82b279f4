"""Matches a node that reads or writes a constant that the model computes, such as a dequantised int32 bias."""

from collections.abc import Callable

from ...model.graph import Graph, Node
from ...model.operators import is_quantizing
from ..rewrite import Tensors, replaced, rewrite


@rewrite("Folded the constants and static shapes that lead to {}.")
def fold_constants(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    return _fold(graph, nodes, tensors, lambda node: not _narrow_weights(node, tensors))


@rewrite("Stored the quantised weights of {} as floats, which gives up INT8's speed there.", reach="group")
def dequantize_weights(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    return _fold(graph, nodes, tensors, lambda node: _narrow_weights(node, tensors))


def _narrow_weights(node: Node, tensors: Tensors) -> bool:
    return is_quantizing(node) and any(tensors.dtype(name).itemsize == 1 for name in (node.slots[0], *node.outputs))


def _fold(graph: Graph, nodes: list[Node], tensors: Tensors, wanted: Callable[[Node], bool]) -> Graph | None:
    names = (name for node in nodes for name in (*node.inputs, *node.outputs))
    folded: dict[Node, list[Node]] = {}
    weights = {}
    for node in {graph.producer[name] for name in names if name in graph.producer}:
        values = {name: value for name in node.outputs if (value := tensors.constant(name)) is not None}
        if len(values) == len(node.outputs) and wanted(node):
            folded[node] = []
            weights.update(values)
    return replaced(graph, folded, weights)
