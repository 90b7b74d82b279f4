"""The divergence table's rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import onnx

from ...core.results import Row, Status
from ...model.graph import Graph, Node
from ...probe.fault import Fault
from ...reference.recording import Recording


def blank_rows(recording: Recording) -> dict[Node, Row]:
    """A row for each node but the constants, with nothing compared yet."""
    rows = {}
    for node in recording.graph.nodes:
        if node.op_type != "Constant" and node.outputs:
            attributes = {attribute.name: _attribute_text(attribute) for attribute in node.proto.attribute}
            rows[node] = Row(node.name, node.op_type, list(node.inputs), list(node.outputs), attributes=attributes)
            rows[node].module, rows[node].source = node.ref().module, node.ref().source
            if node.outputs[0] not in recording.guessed:
                set_outline(rows[node], recording, node.outputs[0])
    return rows


def unchecked_rows(table: Mapping[Node, Row], graph: Graph) -> dict[Node, Row]:
    """The table's unchecked rows, by their nodes in a repaired graph. An operator that was replaced has none."""
    rows = {row.outputs[0]: row for row in table.values() if row.status == "unchecked"}
    nodes = {graph.producer[name]: row for name, row in rows.items() if name in graph.producer}
    return {node: row for node, row in nodes.items() if node.op_type == row.op_type}


def marked(table: Mapping[Node, Row], faults: Sequence[Fault]) -> list[Row]:
    """A copy of the rows, in which each that takes part in a fault says how, and in which."""
    rows = {node.position[0]: dataclasses.replace(row) for node, row in table.items()}
    by_name = {row.name: row for row in rows.values()}
    for number, fault in reversed(list(enumerate(faults, 1))):
        marks: list[tuple[Status, Row | None]] = [("involved", rows.get(node.position[0])) for node in fault.members]
        marks += [("symptom", rows.get(node.position[0])) for node in [fault.symptom] if node]
        marks += [("cause", rows.get(node.position[0])) for node in [fault.cause] if node]
        marks += [("cause", by_name.get([*other.path, other.name][0])) for other in fault.also]
        for status, row in marks:
            if row is not None and (status == "cause" or row.status != "cause"):
                row.status, row.kind, row.finding = status, fault.kind, number
    return list(rows.values())


def set_outline(row: Row, recording: Recording, name: str) -> None:
    dtype, shape = recording.outline(name)
    row.dtype, row.shape = dtype.name, None if shape is None else list(shape)


def _attribute_text(attribute: onnx.AttributeProto) -> str:
    if attribute.HasField("g"):
        return f"a graph of {len(attribute.g.node)} nodes"
    if attribute.HasField("t"):
        return f"a tensor of shape {list(attribute.t.dims)}"
    value = onnx.helper.get_attribute_value(attribute)
    items = value if isinstance(value, list) else [value]
    words = [
        item.decode(errors="replace")
        if isinstance(item, bytes)
        else f"{item:g}"
        if isinstance(item, float)
        else str(item)
        for item in items[:16]
    ]
    return ", ".join(words)[:200] + (", ..." if len(items) > 16 else "")
