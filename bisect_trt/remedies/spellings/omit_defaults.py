"""Matches an attribute that is set to its default, under a name that a parser may not know.

Opset 20 renamed GridSample's mode "bilinear" to "linear", which TensorRT 8.6 reads as "nearest".
"""

import onnx

from ...model.graph import Graph, Node, nested_nodes
from ..rewrite import Tensors, replaced, rewrite
from .opsets import SAFE_OPSET, with_opset


@rewrite("Left out the attributes of {} that are set to their defaults.")
def omit_defaults(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    older = with_opset(graph, SAFE_OPSET)

    def omit(outer: onnx.NodeProto) -> None:
        for proto in nested_nodes([outer]):
            now, before = (_defaults(item.schema(Node(proto))) for item in (graph, older))
            for attribute in list(proto.attribute):
                if now.get(attribute.name) == attribute.s != before.get(attribute.name, attribute.s):
                    proto.attribute.remove(attribute)

    edited = {node: node.edited(omit) for node in nodes}
    return replaced(graph, {node: [new] for node, new in edited.items() if new.proto != node.proto})


def _defaults(schema: onnx.defs.OpSchema | None) -> dict[str, bytes]:
    attributes = schema.attributes if schema else {}
    return {name: item.default_value.s for name, item in attributes.items() if item.default_value.s}
