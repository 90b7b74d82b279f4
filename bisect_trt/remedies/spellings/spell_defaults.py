"""Matches a node that leaves out an attribute with a default, which a parser may default wrongly.

TensorRT 8.6 cannot take a convolution's `kernel_shape` from weights that a DequantizeLinear gives.
"""

from functools import partial

import numpy as np
import onnx

from ...model.graph import Graph, Node, nested_nodes
from ..rewrite import Tensors, is_breakdown, replaced, rewrite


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


@rewrite("Gave {} the condition that it left out.", suits=is_breakdown)
def spell_loop_condition(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    """TensorRT-RTX cannot parse a body that reads the condition of a Loop that has none."""
    true = {
        node: f"{node.name}/condition" for node in nodes if node.op_type == "Loop" and _passes_on_no_condition(node)
    }

    def spell(proto: onnx.NodeProto, name: str) -> None:
        proto.input[1:2] = [name]

    spelt = {node: [node.edited(partial(spell, name=name))] for node, name in true.items()}
    return replaced(graph, spelt, dict.fromkeys(true.values(), np.array(True)))


def _passes_on_no_condition(loop: Node) -> bool:
    body = loop.bodies["body"]
    copies = [
        proto.output[0] for proto in body.node if proto.op_type == "Identity" and proto.input[0] == body.input[1].name
    ]
    return not any(loop.slots[1:2]) and body.output[0].name in (body.input[1].name, *copies)
