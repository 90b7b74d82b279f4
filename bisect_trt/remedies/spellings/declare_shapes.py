"""Matches any model. ONNX Runtime's TensorRT provider needs a shape for each tensor at which it splits one."""

import dataclasses

from ...model.graph import Graph, Node
from ...model.save import tensor_info
from ..rewrite import Tensors, rewrite


@rewrite(
    "Declared the shapes that ONNX's shape inference does not find.",
    suits=lambda fault: "has no shape specified" in fault.failure.message,
    reach="model",
)
def declare_shapes(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    declared = {}
    for name in graph.producer.keys() & tensors.graph.producer.keys():
        if (shape := tensors.shape(name)) is not None:
            sizes = tuple(f"{name}_{axis}" if size is None else size for axis, size in enumerate(shape))
            declared[name] = tensor_info(name, tensors.dtype(name), sizes)
    return dataclasses.replace(graph, declared=graph.declared | dict(sorted(declared.items())))
