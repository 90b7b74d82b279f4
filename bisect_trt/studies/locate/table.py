"""The divergence table's rows."""

from __future__ import annotations

import re

import onnx

from ...core.results import Row
from ...model.graph import Node
from ...reference.recording import Recording

_FRAME = re.compile(
    r'File "(?P<file>.+?)", line (?P<line>\d+).*(?:\n\s+(?!File ")(?P<code>.+))?|(?P<old>\S+\.py\(\d+\): .+)'
)
_LIBRARY = re.compile(r"[/\\]torch[/\\]")


def blank_rows(recording: Recording) -> dict[Node, Row]:
    """A row for each node but the constants, with nothing compared yet."""
    rows = {}
    for node in recording.graph.nodes:
        if node.op_type != "Constant" and node.outputs:
            attributes = {attribute.name: _attribute_text(attribute) for attribute in node.proto.attribute}
            rows[node] = Row(node.name, node.op_type, list(node.inputs), list(node.outputs), attributes=attributes)
            rows[node].source = source_line(node)
            if node.outputs[0] not in recording.guessed:
                set_outline(rows[node], recording, node.outputs[0])
    return rows


def set_outline(row: Row, recording: Recording, name: str) -> None:
    dtype, shape = recording.outline(name)
    row.dtype, row.shape = dtype.name, None if shape is None else list(shape)


def source_line(node: Node) -> str:
    """The user's line of PyTorch behind a node, where the exporter recorded a stack."""
    stacks = [item.value for item in node.proto.metadata_props if item.key == "pkg.torch.onnx.stack_trace"]
    frames = list(_FRAME.finditer(stacks[0] if stacks else node.proto.doc_string))
    own = [frame for frame in frames if not _LIBRARY.search(frame["file"] or frame["old"])] or frames
    if not own:
        return ""
    # The TorchScript exporter lists the innermost frame first, and the newer one last.
    if own[0]["old"]:
        return own[0]["old"]
    return f"{own[-1]['file']}:{own[-1]['line']}: {own[-1]['code'] or ''}".rstrip(": ")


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
