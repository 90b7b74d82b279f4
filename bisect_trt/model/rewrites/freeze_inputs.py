"""Matches a small float input whose values decide a shape. TensorRT takes only integers for that."""

import dataclasses

from ...core.text import printable, quoted
from ..graph import Graph, Node
from ..operators import READS_SHAPE
from .rewrite import Rewrite, Tensors, rewrite, shape_operands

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


def freeze_inputs(names: list[str], tensors: Tensors) -> Rewrite:
    values = {name: tensors.sample(name) for name in names}
    listed = " and ".join(f"{quoted(name)} at {printable(str(value))}" for name, value in values.items())

    @rewrite(f"Froze the input {listed}, since it decides a shape. The model no longer takes that input.")
    def apply(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
        inputs = [info for info in graph.inputs if info.name not in values]
        whole = values and len(inputs) + len(values) == len(graph.inputs)
        return dataclasses.replace(graph, inputs=inputs, weights=graph.weights | values) if whole else None

    return apply
