"""Matches a call of a local function, or an operator that ONNX defines by a function body."""

import onnx
from onnx import helper

from ...model.graph import Graph, Node
from ...model.inline import expand_call
from ...model.values import element_type
from ..rewrite import Tensors, replaced, rewrite


@rewrite("Inlined the local functions around {}.")
def inline_functions(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    calls = {node: function for node in nodes if (function := graph.function(node.proto)) is not None}
    return replaced(graph, {node: _inlined(node, function, graph) for node, function in calls.items()})


@rewrite("Expanded {} into the operators of its ONNX function body.")
def expand_bodies(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    bodies = {node: body for node in nodes if (body := _function_body(node, graph, tensors)) is not None}
    return replaced(graph, {node: _inlined(node, body, graph) for node, body in bodies.items()})


def _inlined(node: Node, function: onnx.FunctionProto, graph: Graph) -> list[Node]:
    inner = expand_call(node, function, graph.header).nodes
    return [item.edited(lambda proto: setattr(proto, "name", f"{node.name}/{proto.name}")) for item in inner]


def _function_body(node: Node, graph: Graph, tensors: Tensors) -> onnx.FunctionProto | None:
    schema, opset = graph.schema(node), graph.opsets.get(node.domain, 0)
    if schema is None:
        return None
    fixed = [version for version in schema.function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    typed = [version for version in schema.context_dependent_function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    if typed:
        outlines = [(tensors.dtype(name), tensors.shape(name)) if name else None for name in node.slots]
        types = [helper.make_tensor_type_proto(element_type(o[0]), o[1]) if o else onnx.TypeProto() for o in outlines]
        content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(typed), node.proto.SerializeToString(), [item.SerializeToString() for item in types]
        )
    elif fixed:
        content = schema.get_function_with_opset_version(max(fixed))  # type: ignore[attr-defined]
    else:
        return None
    function = onnx.FunctionProto.FromString(content)
    function.attribute_proto.extend(
        item.default_value for item in schema.attributes.values() if item.default_value.name
    )
    return function if function.node else None
