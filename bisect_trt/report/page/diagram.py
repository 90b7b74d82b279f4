"""Read a repro as the boxes and arrows of its picture."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from ...core.results import Finding, NodeRef
from ...core.text import counted, shape_text
from ...model.graph import nested_nodes, reads
from ...model.save import INVALID_MODEL

MOST_NODES = 30
_MOST_ENDS = 6
_MOST_LINES = 8
_MOST_VALUES = 8
_MOST_INFERRED_NODES = 2000
_SMALL_WEIGHT = 1024


@dataclass(eq=False)
class Box:
    """`kind` is "operator", "cause", "symptom", "end" for an input or output, or "rest" for nodes not drawn."""

    kind: str
    title: str
    name: str = ""
    lines: list[str] = field(default_factory=list)
    sources: dict[Box, str] = field(default_factory=dict)


@dataclass
class Diagram:
    """Each box comes after its sources, which map to the labels of their arrows."""

    boxes: list[Box]
    drawn: int
    total: int


def read_diagram(path: Path, finding: Finding) -> Diagram:
    model = onnx.load(path, load_external_data=False)
    weights = {tensor.name: _tensor_text(tensor) for tensor in model.graph.initializer}
    types = _types(model)
    nodes = []
    blamed = finding.cause is not None and finding.cause.op_type == "Constant"
    for node in model.graph.node:
        if node.op_type == "Constant" and node.output and node.attribute and not blamed:
            weights[node.output[0]] = _attribute_text(node.attribute[0])
        else:
            nodes.append(node)
    inputs = [reads(node) for node in nodes]
    writer = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    cause = _locate(finding.cause, nodes, finding)
    kinds = {_locate(finding.symptom, nodes, finding): "symptom", cause: "cause"}
    drawn = _nearest(len(nodes) - 1 if cause is None else cause, inputs, writer) if nodes else set()
    read_elsewhere = {name for place, names in enumerate(inputs) if place not in drawn for name in names}
    outputs = {info.name for info in model.graph.output}

    boxes: list[Box] = []
    givers: dict[str, Box] = {}
    for place in sorted(drawn):
        node = nodes[place]
        box = Box(kinds.get(place, "operator"), _text(node.op_type), _text(node.name), _lines(node, weights))
        wires = [name for name in inputs[place] if name not in weights]
        fresh = [name for name in wires if name not in givers]
        for name in fresh[:_MOST_ENDS]:
            givers[name] = Box(
                "rest" if name in writer else "end", "not drawn" if name in writer else "input", _text(name)
            )
            boxes.append(givers[name])
        box.sources = {givers[name]: types.get(name, "") for name in wires if name in givers}
        boxes.append(box)
        givers.update(dict.fromkeys(node.output, box))
        leaving = [name for name in node.output if name in outputs or name in read_elsewhere]
        for name in leaving[:_MOST_ENDS]:
            kind, title = ("end", "output") if name in outputs else ("rest", "not drawn")
            boxes.append(Box(kind, title, _text(name), sources={box: types.get(name, "")}))
        for names, noun in ((fresh, "more input"), (leaving, "more output")):
            box.lines += [f"and {counted(len(names) - _MOST_ENDS, noun)}"] if len(names) > _MOST_ENDS else []
    return Diagram(boxes, len(drawn), len(nodes))


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _locate(wanted: NodeRef | None, nodes: list[onnx.NodeProto], finding: Finding) -> int | None:
    """The place of a finding's node, or of the node whose body holds it."""
    if wanted is None:
        return None
    if finding.real_values is None:
        places = {node.name: place for place, node in enumerate(nodes) if node.name}
        for name in (wanted.name, *wanted.path):
            if name in places:
                return places[name]
    # An anonymised repro has other names, but the same operators in the same order.
    alike = [place for place, node in enumerate(nodes) if node.op_type == wanted.op_type]
    listed = [node for node in finding.nodes if node.op_type == wanted.op_type]
    if wanted in listed and len(listed) == len(alike):
        return alike[listed.index(wanted)]
    holders = [
        place
        for place, node in enumerate(nodes)
        if any(inner.op_type == wanted.op_type for inner in nested_nodes([node]))
    ]
    return holders[0] if len(holders) == 1 else None


def _nearest(centre: int, inputs: list[tuple[str, ...]], writer: dict[str, int]) -> set[int]:
    if len(inputs) <= MOST_NODES:
        return set(range(len(inputs)))
    neighbours: list[list[int]] = [[] for _ in inputs]
    for place, names in enumerate(inputs):
        for source in (writer[name] for name in names if name in writer):
            neighbours[place].append(source)
            neighbours[source].append(place)
    reached = [centre]
    for place in reached:
        for other in neighbours[place]:
            if len(reached) < MOST_NODES and other not in reached:
                reached.append(other)
    return set(reached)


def _types(model: onnx.ModelProto) -> dict[str, str]:
    """Each tensor's type and shape, inferred where the file does not say. This empties the model's large weights."""
    graph = model.graph
    infos = [*graph.value_info, *graph.input, *graph.output]
    if len(graph.node) <= _MOST_INFERRED_NODES:
        for tensor in graph.initializer:
            if math.prod(tensor.dims) > _SMALL_WEIGHT:
                tensor.ClearField("raw_data")
        # A repro is often a model that something rejects. The picture then does without the inner shapes.
        with contextlib.suppress(*INVALID_MODEL):
            graph = onnx.shape_inference.infer_shapes(model).graph
            infos = [*graph.value_info, *graph.input, *graph.output]
    return {info.name: _type_text(info.type) for info in infos}


def _element_name(element_type: int) -> str:
    try:
        return helper.tensor_dtype_to_np_dtype(element_type).name.replace("object", "string")
    except KeyError:
        return "?"


def _type_text(declared: onnx.TypeProto) -> str:
    if not declared.HasField("tensor_type"):
        return (declared.WhichOneof("value") or "").removesuffix("_type")
    tensor = declared.tensor_type
    sizes = [
        size.dim_value if size.HasField("dim_value") else _text(size.dim_param) or None for size in tensor.shape.dim
    ]
    return f"{_element_name(tensor.elem_type)} {shape_text(sizes if tensor.HasField('shape') else None)}"


def _values_text(values: list[object]) -> str:
    words = [
        f"{value:.4g}" if isinstance(value, float) else _text(value) if isinstance(value, bytes) else str(value)
        for value in values[:_MOST_VALUES]
    ]
    return ", ".join(words + ["…"] * (len(values) > _MOST_VALUES))


def _tensor_text(tensor: onnx.TensorProto) -> str:
    """A few values are usually axes, pads or a scale, and say more than their shape."""
    if math.prod(tensor.dims) <= _MOST_VALUES and tensor.data_location != onnx.TensorProto.EXTERNAL:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            values = _values_text(numpy_helper.to_array(tensor).reshape(-1).tolist())
            return f"[{values}]" if tensor.dims else values
    return f"{_element_name(tensor.data_type)} {shape_text(list(tensor.dims))}"


def _attribute_text(attribute: onnx.AttributeProto) -> str:
    if attribute.HasField("t"):
        return _tensor_text(attribute.t)
    if attribute.HasField("g"):
        operators = Counter(_text(node.op_type) for node in attribute.g.node)
        return f"{counted(len(attribute.g.node), 'node')} ({', '.join(operators)})"
    kinds = onnx.AttributeProto
    if attribute.type in (kinds.INT, kinds.FLOAT, kinds.STRING):
        return _values_text(
            [{kinds.INT: attribute.i, kinds.FLOAT: attribute.f, kinds.STRING: attribute.s}[attribute.type]]
        )
    return _values_text([*attribute.ints, *attribute.floats, *attribute.strings]) or "…"


def _lines(node: onnx.NodeProto, weights: dict[str, str]) -> list[str]:
    bodies = [item for item in node.attribute if item.HasField("g")]
    lines = [f"▣ {_text(item.name)}: {_attribute_text(item)}" for item in bodies]
    lines += (f"◆ {_text(name)}: {weights[name]}" for name in reads(node) if name in weights)
    lines += (f"{_text(item.name)} = {_attribute_text(item)}" for item in node.attribute if not item.HasField("g"))
    return (
        lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more"]
    )
