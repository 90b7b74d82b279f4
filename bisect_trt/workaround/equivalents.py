"""Other ways to write the same operator, for one that the backend misreads or lacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import onnx
from onnx import helper, version_converter

from ..model.graph import Graph, Node, nested_nodes
from ..model.inline import expand_call
from ..model.save import INVALID_MODEL, to_model, weights_of
from ..model.values import element_type
from ..search.explain import with_attribute
from ..search.recording import Recording

_OLDEST_OPSET = 13
# Opset 20 renamed these modes of GridSample, and ONNX's converter cannot rename them back.
_OLD_GRID_MODES = {b"linear": "bilinear", b"cubic": "bicubic", b"nearest": "nearest"}


def _replaced(graph: Graph, replacements: dict[Node, list[Node]]) -> Graph | None:
    nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    return dataclasses.replace(graph, nodes=nodes) if replacements else None


def spell_defaults(graph: Graph, nodes: list[Node], recording: Recording) -> Graph | None:
    def spell(outer: onnx.NodeProto) -> None:
        for proto in list(nested_nodes([outer])):
            schema = graph.schema(Node(proto))
            given = {attribute.name for attribute in proto.attribute}
            for name, declared in schema.attributes.items() if schema else ():
                if name not in given and declared.default_value.name:
                    proto.attribute.append(declared.default_value)

    spelt = {node: node.edited(spell) for node in nodes}
    return _replaced(graph, {node: [new] for node, new in spelt.items() if new.proto != node.proto})


def inline_functions(graph: Graph, nodes: list[Node], recording: Recording) -> Graph | None:
    calls = {node: function for node in nodes if (function := graph.function(node.proto)) is not None}
    return _replaced(graph, {node: _inlined(node, function, graph) for node, function in calls.items()})


def expand_bodies(graph: Graph, nodes: list[Node], recording: Recording) -> Graph | None:
    bodies = {node: body for node in nodes if (body := _function_body(node, graph, recording)) is not None}
    return _replaced(graph, {node: _inlined(node, body, graph) for node, body in bodies.items()})


def _inlined(node: Node, function: onnx.FunctionProto, graph: Graph) -> list[Node]:
    inner = expand_call(node, function, graph.header).nodes
    return [item.edited(lambda proto: setattr(proto, "name", f"{node.name}/{proto.name}")) for item in inner]


def _function_body(node: Node, graph: Graph, recording: Recording) -> onnx.FunctionProto | None:
    schema, opset = graph.schema(node), graph.opsets.get(node.domain, 0)
    if schema is None:
        return None
    fixed = [version for version in schema.function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    typed = [version for version in schema.context_dependent_function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    if typed:
        outlines = [recording.outline(name) if name else None for name in node.slots]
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


def pad_explicitly(graph: Graph, nodes: list[Node], recording: Recording) -> Graph | None:
    """State a window's padding outright, so that the output's size is left to no rounding rule."""
    replacements = {}
    for node in nodes:
        implicit = node.attribute("ceil_mode") or node.attribute("auto_pad", b"NOTSET").startswith(b"SAME")
        if node.op_type not in ("MaxPool", "AveragePool", "LpPool", "Conv") or not implicit or recording.graph.dynamic:
            continue
        before, after, *weight = (
            (recording.outline(name)[1] or ())[2:] for name in (node.slots[0], node.outputs[0], *node.slots[1:2])
        )
        rank, ones = len(before), [1] * len(before)
        kernel = node.attribute("kernel_shape") or weight[0]
        steps = zip(
            before, after, kernel, node.attribute("strides", ones), node.attribute("dilations", ones), strict=True
        )
        totals = [
            (out - 1) * stride + (size - 1) * dilation + 1 - given for given, out, size, stride, dilation in steps
        ]
        starts = {
            b"SAME_UPPER": [max(total, 0) // 2 for total in totals],
            b"SAME_LOWER": [(max(total, 0) + 1) // 2 for total in totals],
        }.get(node.attribute("auto_pad"), node.attribute("pads", [0] * rank)[:rank])
        ends = [max(total - start, 0) for total, start in zip(totals, starts, strict=True)]
        new = with_attribute(with_attribute(node, "pads", [*starts, *ends]), "auto_pad", "NOTSET")
        replacements[node] = [with_attribute(new, "ceil_mode", 0) if node.attribute("ceil_mode") else new]
    return _replaced(graph, replacements)


def other_opsets(graph: Graph, nodes: list[Node]) -> list[int]:
    """The opsets just before each change to these operators, newest first."""
    found: set[int] = set()
    for op_type in {node.op_type for node in nodes if not node.domain and graph.schema(node)}:
        opset = graph.opsets[""]
        while opset >= _OLDEST_OPSET:
            try:
                opset = onnx.defs.get_schema(op_type, opset).since_version - 1
                onnx.defs.get_schema(op_type, opset)
            except onnx.defs.SchemaError:
                break
            found.add(opset)
    older = sorted((opset for opset in found if opset >= _OLDEST_OPSET), reverse=True)
    return older if graph.opsets.get("", 17) >= _OLDEST_OPSET else [17]


def to_opset(opset: int) -> Callable[[Graph, list[Node], Recording], Graph | None]:
    def convert(graph: Graph, nodes: list[Node], recording: Recording) -> Graph | None:
        model = to_model(graph, large_weights=False)
        held = {}
        for proto in model.graph.node:
            # The converter lets through an operator that it does not know, so this one is hidden from it.
            if proto.op_type == "GridSample" and opset < 20 <= graph.opsets[""]:
                node = Node(proto)
                held[proto.name] = with_attribute(
                    node, "mode", _OLD_GRID_MODES[node.attribute("mode", b"linear")]
                ).proto
                proto.domain = "held"
        model.opset_import.add(domain="held", version=1)
        try:
            model = version_converter.convert_version(model, opset)
        except (RuntimeError, version_converter.ConvertError, *INVALID_MODEL):
            return None
        for proto in model.graph.node:
            if proto.domain == "held":
                proto.CopyFrom(held[proto.name])
        converted = Graph.of_model(model, weights_of(model, graph.weights))
        positions = {node.name: node.position for node in graph.nodes}
        for node in converted.nodes:
            node.position = positions.get(node.name, (-1,))
        return dataclasses.replace(converted, inputs=graph.inputs, outputs=graph.outputs, declared=graph.declared)

    return convert
