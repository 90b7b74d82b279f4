"""Apply a rewrite inside the bodies of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable

import onnx
from onnx import helper, numpy_helper

from ..model.graph import Graph, Node
from .inference import InferredTensors
from .rewrite import Tensors


def in_bodies(
    node: Node, graph: Graph, tensors: Tensors, change: Callable[[Graph, Tensors], Graph | None]
) -> Node | None:
    """The node with each body changed, or None if `change` matches none of them."""
    changed = {}
    for name, proto in node.bodies.items():
        body = Graph.of(proto, graph.header, parent=node)
        if (new := change(body, InferredTensors.of_body(body, node, tensors))) is not None:
            changed[name] = _proto(new, proto.name)

    def edit(proto: onnx.NodeProto) -> None:
        for attribute in proto.attribute:
            if attribute.name in changed:
                attribute.g.CopyFrom(changed[attribute.name])

    return node.edited(edit) if changed else None


def scope_of(node: Node) -> str:
    """What the new names beside this node start with."""
    return "".join(f"{name}/" for name in node.path)


def _proto(body: Graph, name: str) -> onnx.GraphProto:
    return helper.make_graph(
        [node.proto for node in body.nodes],
        name,
        body.inputs,
        body.outputs,
        [numpy_helper.from_array(array, key) for key, array in body.weights.items()],
        value_info=[info for key, info in body.declared.items() if key in body.producer.keys() - body.output_names],
    )
