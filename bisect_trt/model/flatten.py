"""Give a graph one namespace, so that a name finds any node or tensor, however deep it lies."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..core.results import NodeRef
from .graph import Graph, Node
from .inline import expand_call, with_opsets
from .rename import Names


def flatten(graph: Graph) -> tuple[Graph, dict[str, NodeRef]]:
    """Inline local functions, make names unique across bodies, and turn all float constants into top-level weights.

    The top level keeps its names. The second result says which of the user's nodes each node is.
    """
    header = graph.header
    for function in header.functions:
        header = with_opsets(header, function)
    tensors = Names({*graph.weights, *graph.producer, *(info.name for info in graph.inputs)})
    node_names = Names(node.name for node in graph.nodes)
    weights = dict(graph.weights)
    origins: dict[str, NodeRef] = {}

    def nodes_of(scope: Graph, names: Mapping[str, str], prefix: str = "") -> Iterator[onnx.NodeProto]:
        for node in scope.nodes:
            if (function := graph.function(node.proto)) is not None:
                call = expand_call(node, function, header)
                inner = {name: tensors.fresh(name) for name in call.producer if name not in node.outputs}
                yield from nodes_of(call, {**names, **inner}, f"{prefix}{node.name}/")
            elif (value := _float_constant(node)) is not None and node.outputs[0] not in scope.output_names:
                weights[names.get(node.outputs[0], node.outputs[0])] = value
            else:
                proto = onnx.NodeProto()
                proto.CopyFrom(node.proto)
                proto.name = node.name if scope is graph else node_names.fresh(prefix + node.name)
                origins[proto.name] = node.ref()
                for slots in (proto.input, proto.output):
                    slots[:] = [names.get(name, name) for name in slots]
                for attribute in proto.attribute:
                    if attribute.HasField("g"):
                        body = Graph.of(_with_own_outputs(attribute.g, tensors), header, parent=node)
                        own = (*(info.name for info in body.inputs), *body.weights, *body.producer)
                        inner = {**names, **{name: tensors.fresh(name) for name in own}}
                        weights.update((inner[name], array) for name, array in body.weights.items())
                        attribute.g.CopyFrom(proto_of(body, inner, attribute.g.name, prefix))
                yield proto

    def proto_of(scope: Graph, names: Mapping[str, str], title: str, prefix: str = "") -> onnx.GraphProto:
        declared = [info for name, info in scope.declared.items() if name not in scope.output_names]
        proto = onnx.GraphProto(name=title, input=scope.inputs, output=scope.outputs, value_info=declared)
        proto.node.extend(nodes_of(scope, names, prefix))
        for info in (*proto.input, *proto.output, *proto.value_info):
            info.name = names.get(info.name, info.name)
        return proto

    plain = copy.deepcopy(header)
    del plain.functions[:]
    return Graph.of(proto_of(graph, {}, "graph"), plain, weights), origins


def _with_own_outputs(body: onnx.GraphProto, tensors: Names) -> onnx.GraphProto:
    """Give a node to each output that is a weight or a captured value."""
    own = {info.name for info in body.input} | {name for proto in body.node for name in proto.output}
    for info in body.output:
        if info.name not in own:
            source, info.name = info.name, tensors.fresh(f"{info.name}/output")
            body.node.append(helper.make_node("Identity", [source], [info.name]))
    return body


def _float_constant(node: Node) -> np.ndarray | None:
    if node.op_type != "Constant" or node.domain or len(node.proto.attribute) != 1:
        return None
    name = node.proto.attribute[0].name
    if name in ("value_float", "value_floats"):
        return np.array(node.attribute(name), np.float32)
    array = numpy_helper.to_array(node.attribute(name)) if name == "value" else None
    return array if array is not None and "float" in array.dtype.name else None
