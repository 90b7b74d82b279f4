"""Matches any inner tensor. A tensor that is an output cannot be fused away."""

import dataclasses

from ..model.graph import Graph, Node
from ..model.save import tensor_info
from .rewrite import Tensors, rewrite


@rewrite("Made the result of {} an extra output, which stops the fusion.")
def add_outputs(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    extra = []
    for name in (name for node in nodes for name in node.outputs if name in tensors.graph.producer):
        shape = tensors.shape(name)
        if shape is not None and name in graph.consumers and name not in graph.output_names:
            extra.append(tensor_info(name, tensors.dtype(name), shape))
    return dataclasses.replace(graph, outputs=[*graph.outputs, *extra]) if extra else None
