"""Matches an operator that changed in a recent opset, whose new form a parser may not know."""

import copy
import dataclasses

import onnx
from onnx import version_converter

from ...model.graph import Graph, Node
from ...model.save import INVALID_MODEL, to_model, weights_of
from ..rewrite import Rewrite, Tensors, rewrite

_OLDEST_OPSET = 13
# Opset 20 renamed these modes of GridSample, and ONNX's converter cannot rename them back.
_OLD_GRID_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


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


def older_opset(changes_back: int) -> Rewrite:
    @rewrite(lambda before, after: f"Converted the model to opset {after.opsets['']}.")
    def convert(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
        opsets = other_opsets(graph, nodes)
        if changes_back >= len(opsets):
            return None
        opset = opsets[changes_back]
        model = to_model(graph, large_weights=False)
        held = {}
        for proto in model.graph.node:
            # The converter lets through an operator that it does not know, so this one is hidden from it.
            if proto.op_type == "GridSample" and opset < 20 <= graph.opsets[""]:
                held[proto.name] = copy.deepcopy(proto)
                for mode in (item for item in held[proto.name].attribute if item.name == "mode"):
                    mode.s = _OLD_GRID_MODES.get(mode.s, mode.s)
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
