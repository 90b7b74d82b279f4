"""Where in the author's PyTorch code a node came from."""

from __future__ import annotations

import re

import onnx

_FRAME = re.compile(
    r'File "(?P<file>.+?)", line (?P<line>\d+).*(?:\n\s+(?!File ")(?P<code>.+))?|(?P<old>\S+\.py\(\d+\): .+)'
)
_LIBRARY = re.compile(r"[/\\]torch[/\\]")


def origin_of(proto: onnx.NodeProto) -> tuple[str, str]:
    """The node's module and source line. Each is empty where the exporter did not record it."""
    return "", source_line(proto)


def source_line(proto: onnx.NodeProto) -> str:
    """The user's line of PyTorch behind a node, where the exporter recorded a stack."""
    stacks = [item.value for item in proto.metadata_props if item.key == "pkg.torch.onnx.stack_trace"]
    frames = list(_FRAME.finditer(stacks[0] if stacks else proto.doc_string))
    own = [frame for frame in frames if not _LIBRARY.search(frame["file"] or frame["old"])] or frames
    if not own:
        return ""
    # The TorchScript exporter lists the innermost frame first, and the newer one last.
    if own[0]["old"]:
        return own[0]["old"]
    return f"{own[-1]['file']}:{own[-1]['line']}: {own[-1]['code'] or ''}".rstrip(": ")
