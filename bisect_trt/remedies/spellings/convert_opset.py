"""Matches an operator in a form so old that a parser may have dropped it."""

import dataclasses

from onnx import version_converter

from ...model.graph import Graph, Node
from ...model.save import INVALID_MODEL, to_model, weights_of
from ..rewrite import Tensors, rewrite
from .opsets import SAFE_OPSET, with_opset

_OLDEST_OPSET = 13


@rewrite(f"Converted the model to opset {SAFE_OPSET}.")
def newer_opset(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    if graph.opsets.get("", SAFE_OPSET) >= _OLDEST_OPSET or all(node.domain for node in nodes):
        return None
    try:
        model = version_converter.convert_version(to_model(graph, large_weights=False), SAFE_OPSET)
    except (RuntimeError, version_converter.ConvertError, *INVALID_MODEL):
        return None
    converted = Graph.of_model(model, weights_of(model, graph.weights))
    originals = {node.name: node for node in graph.nodes}
    result: list[Node] = []
    position = graph.nodes[-1].position
    # The converter puts what it adds just before the node that needs it.
    for node in reversed(converted.nodes):
        old = originals.get(node.name)
        node.position = position = old.position if old else position
        result.append(old if old and (old.signature, old.slots) == (node.signature, node.slots) else node)
    header = with_opset(graph, SAFE_OPSET).header
    return dataclasses.replace(graph, nodes=result[::-1], weights=converted.weights, header=header)
