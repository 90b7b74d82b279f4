"""Matches a node that reads or writes a constant, or a shape in a model whose inputs fix its shapes."""

import dataclasses

from ..graph import Graph, Node
from ..operators import DATA_SHAPED
from .rewrite import Tensors, rewrite


@rewrite("Folded the constants and static shapes that lead to {}.")
def fold_constants(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    data_shaped = any(node.op_type in DATA_SHAPED for node in graph.nodes)
    known = tensors.constant if tensors.graph.dynamic or data_shaped else tensors.static
    names = [
        name
        for node in nodes
        for name in (*node.inputs, *node.outputs)
        if name in known
        and name in graph.producer
        and name not in graph.output_names
        and tensors.outline(name)[1] is not None
    ]
    folded = {graph.producer[name] for name in names}
    folded = {
        node for node in folded if known.issuperset(node.outputs) and not set(node.outputs) & set(graph.output_names)
    }
    if not folded:
        return None
    weights = graph.weights | {name: tensors.lookup(name).narrow() for node in folded for name in node.outputs}
    graph = dataclasses.replace(graph, nodes=[node for node in graph.nodes if node not in folded], weights=weights)
    graph = dataclasses.replace(graph, nodes=graph.ancestors(graph.output_names))
    used = {name: array for name, array in weights.items() if name in graph.consumers or name in graph.output_names}
    return dataclasses.replace(graph, weights=used)
