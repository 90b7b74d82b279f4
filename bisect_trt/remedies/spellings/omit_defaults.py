"""Matches an attribute that is set to its default, under a name that a parser may not know.

Opset 20 renamed GridSample's mode "bilinear" to "linear", which TensorRT 8.6 reads as "nearest".
"""

import onnx
from onnx.helper import get_attribute_value

from ...model.graph import Graph, Node, nested_nodes
from ..rewrite import Tensors, replaced, rewrite


@rewrite("Left out the attributes of {} that are set to their defaults.")
def omit_defaults(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    def omit(outer: onnx.NodeProto) -> None:
        for proto in nested_nodes([outer]):
            schema = graph.schema(Node(proto))
            for attribute in list(proto.attribute):
                declared = schema and schema.attributes.get(attribute.name)
                if declared and attribute.s and get_attribute_value(declared.default_value) == attribute.s:
                    proto.attribute.remove(attribute)

    edited = {node: node.edited(omit) for node in nodes}
    return replaced(graph, {node: [new] for node, new in edited.items() if new.proto != node.proto})
