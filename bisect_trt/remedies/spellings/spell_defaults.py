"""Matches a node that leaves out an attribute with a default, which a parser may default wrongly.

TensorRT 8.6 cannot take a convolution's `kernel_shape` from weights that a DequantizeLinear gives.
"""

import onnx

from ...model.graph import Graph, Node, nested_nodes
from ..rewrite import Tensors, replaced, rewrite


@rewrite("Spelt out the default attributes of {}.")
def spell_defaults(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    def spell(outer: onnx.NodeProto) -> None:
        if outer.op_type in ("Conv", "ConvTranspose") and Node(outer).attribute("kernel_shape") is None:
            kernel = (tensors.shape(outer.input[1]) or ())[2:]
            if kernel and None not in kernel:
                outer.attribute.append(onnx.helper.make_attribute("kernel_shape", kernel))
        for proto in list(nested_nodes([outer])):
            schema = graph.schema(Node(proto))
            given = {attribute.name for attribute in proto.attribute}
            for name, declared in schema.attributes.items() if schema else ():
                if name not in given and declared.default_value.name:
                    proto.attribute.append(declared.default_value)

    spelt = {node: node.edited(spell) for node in nodes}
    return replaced(graph, {node: [new] for node, new in spelt.items() if new.proto != node.proto})
