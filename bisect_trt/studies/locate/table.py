"""The divergence table's rows."""

from __future__ import annotations

import onnx

from ...core.results import Row
from ...model.graph import Node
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
