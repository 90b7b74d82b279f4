"""Matches a small float input whose values decide a shape. TensorRT takes only integers for that."""

import dataclasses

from ...core.text import printable, quoted
from ...model.graph import Graph, Node
from ...model.operators import READS_SHAPE
from ..rewrite import Tensors, is_breakdown, rewrite, shape_operands

# TensorRT's largest shape tensor.
_MOST_ELEMENTS = 64


def float_shape_inputs(tensors: Tensors) -> list[str]:
    graph = tensors.graph
    deciding = {name for node in graph.nodes for name in shape_operands(node)}
    for node in reversed(graph.nodes):
        if node.op_type not in READS_SHAPE and not deciding.isdisjoint(node.outputs):
            deciding.update(node.inputs)
    floats = [info.name for info in graph.inputs if info.name in deciding and tensors.dtype(info.name).kind == "f"]
    return [name for name in floats if tensors.sample(name).ndim < 2 and tensors.sample(name).size <= _MOST_ELEMENTS]


def _frozen(before: Graph, after: Graph) -> str:
    names = [info.name for info in before.inputs if info.name in after.weights]
    listed = " and ".join(f"{quoted(name)} at {printable(str(after.weights[name]))}" for name in names)
    return f"Froze the input {listed}, since it decides a shape. The model no longer takes that input."


@rewrite(_frozen, suits=is_breakdown, reach="model", costly=True)
def freeze_inputs(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    if all(tensors.follows_shapes(name) for node in nodes for name in shape_operands(node)):
        return None
    values = {name: tensors.sample(name) for name in float_shape_inputs(tensors)}
    inputs = [info for info in graph.inputs if info.name not in values]
    whole = values and len(inputs) + len(values) == len(graph.inputs)
    return dataclasses.replace(graph, inputs=inputs, weights=graph.weights | values) if whole else None
