"""Where in the author's PyTorch code a node came from, and how to say so."""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx

from ..core.results import NodeRef
from ..core.text import first_few, printable, quoted

_FRAME = re.compile(
    r'File "(?P<file>.+?)", line (?P<line>\d+).*(?:\n\s+(?!File ")(?P<code>.+))?|(?P<old>\S+\.py\(\d+\): .+)'
)
# A project or an environment may be called torch too, so the folder below it counts.
_LIBRARY = re.compile(r"[/\\]torch[/\\](?:_|(?:amp|ao|autograd|export|functional|fx|jit|nn|onnx|utils)\b)|^<")
_SCOPE = re.compile(r"""(['"])(.*?)\1""")
# What the exporter records for the size arithmetic that it adds by itself.
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
_MOST_GROUPS = 4


def origin_of(proto: onnx.NodeProto) -> tuple[str, str]:
    """The node's module and source line. Each is empty where the exporter did not record it."""
    added = _NO_MODULE in _metadata(proto, "name_scopes")
    return module_of(proto), "" if added else _source_line(_metadata(proto, "stack_trace") or proto.doc_string)


def module_of(proto: onnx.NodeProto) -> str:
    """The innermost module's name in `named_modules()`, which for the model itself is empty."""
    if scopes := _SCOPE.findall(_metadata(proto, "name_scopes")):
        module = scopes[-2][1] if len(scopes) > 1 else ""  # The last one is the operation.
        return "" if module == _NO_MODULE else module
    return _module_in_path(proto.name) if proto.name.startswith("/") else ""


def node_text(node: NodeRef) -> str:
    """For a sentence, as in "'node_softmax' (Softmax) in `layers.3.attention` (net.py:41)"."""
    text = f"{quoted(node.name)} ({printable(node.op_type)})"
    text += f" inside {quoted(' > '.join(node.path))}" if node.path else ""
    text += f" in `{printable(node.module)}`" if node.module else ""
    place = re.match(r"(?:.*?[/\\])?([^/\\]+?)[:(](\d+)", node.source)
    return f"{text} ({printable(place[1])}:{place[2]})" if place else text


def modules_text(nodes: Iterable[NodeRef]) -> str:
    """Many nodes in few words, as in "the 13 `layer_norm` modules, `head`". A node with no module goes by its name."""
    groups: dict[str, dict[str, None]] = {}
    loose: dict[str, None] = {}
    for node in nodes:
        if node.module:
            groups.setdefault(_role(node.module), {})[node.module] = None
        else:
            loose[quoted(node.name)] = None
    for role in list(groups):
        # A "final_layer_norm" is one more "layer_norm".
        if wider := next((other for other in groups if role.endswith(f"_{other}") and len(groups[other]) > 1), None):
            groups[wider] |= groups.pop(role)
    phrases = [
        f"the {len(modules):,} `{printable(role)}` modules" if len(modules) > 1 else f"`{printable(min(modules))}`"
        for role, modules in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    return first_few([*phrases, *loose], _MOST_GROUPS)


def _role(module: str) -> str:
    """What the modules of repeated layers have in common: "act" for "layers.3.act", and "mlp.0" for "h.3.mlp.0"."""
    parts = module.split(".")
    last = max((at for at, part in enumerate(parts) if not part.isdigit()), default=0)
    return ".".join(parts[last:])


def _metadata(proto: onnx.NodeProto, key: str) -> str:
    return next((str(item.value) for item in proto.metadata_props if item.key == f"pkg.torch.onnx.{key}"), "")


def _module_in_path(name: str) -> str:
    """The TorchScript exporter calls a node of "layer1.0.conv1" "/layer1/layer1.0/conv1/Conv"."""
    parts = [part for part in name.split("/") if part]
    # Optimisers append parts of their own, after the operator's.
    end = max((at for at, part in enumerate(parts) if onnx.defs.has(part.partition("_")[0])), default=-1)
    scopes = parts[:end]
    inner = [*scopes[1:], ""]
    return ".".join(scope for scope, child in zip(scopes, inner, strict=False) if not child.startswith(f"{scope}."))


def _source_line(stack: str) -> str:
    """The innermost line that is not PyTorch's own. For a module of `torch.nn`, that is the line that calls it."""
    frames = list(_FRAME.finditer(stack))
    own = [frame for frame in frames if not _LIBRARY.search(frame["file"] or frame["old"])] or frames
    if not own:
        return ""
    # The TorchScript exporter lists the innermost frame first, and the newer one last.
    if own[0]["old"]:
        return own[0]["old"]
    return f"{own[-1]['file']}:{own[-1]['line']}: {own[-1]['code'] or ''}".rstrip(": ")
