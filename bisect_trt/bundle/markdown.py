"""report.md: the bug report, in the order of NVIDIA's issue template."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import numpy_helper

from ..compare.detail import describe
from ..config.spellings import our_flags
from ..core.results import Finding, NodeRef
from ..core.text import counted, printable, shape_text
from ..model.graph import Graph
from ..model.save import to_model
from ..model.values import widen
from .commands import Repro

_MOST_TEXT_LINES = 80
_MOST_LOG_LINES = 8
# An error in the log of TensorRT or of ONNX Runtime.
_ERROR = re.compile(r"\[[EF][]:]")
_MOST_TITLE_OPERATORS = 4
_FAILURES = {
    "mismatch": "gives wrong values",
    "zero": "gives zeros",
    "nonfinite": "gets NaN or infinity wrong",
    "shape": "gives the wrong shape",
    "parse_error": "fails to parse",
    "build_error": "fails to build",
    "run_error": "fails to run",
    "crash": "crashes",
    "timeout": "hangs",
}
_LABELS = {
    "backend": "Runtime",
    "gpu": "NVIDIA GPU",
    "compute_capability": "Compute capability",
    "driver": "NVIDIA driver",
    "driver_cuda": "CUDA (driver)",
    "os": "Operating system",
    "python": "Python",
    "reference": "Reference",
}


def bug_report(
    finding: Finding,
    more_places: int,
    repro: Repro,
    graph: Graph,
    environment: Mapping[str, str],
    commands: Sequence[str],
    log: str,
) -> str:
    """`finding` is as the bundle may tell it, and `graph` is the repro as it was written."""
    facts = {label: environment.get(key, "none found") for key, label in _LABELS.items()}
    facts |= {key: value for key, value in environment.items() if key not in _LABELS}
    model = to_model(graph, large_weights=False)
    facts["Opset"] = ", ".join(f"{item.domain or 'ai.onnx'} {item.version}" for item in model.opset_import)
    facts["Build flags"] = " ".join(our_flags(repro.config)) or "the defaults"
    files = "`inputs.npz` has the inputs" + (", `expected.npz` ONNX Runtime's outputs" if repro.expected else "")
    parts = [
        f"# {escaped(_title(finding, environment))}",
        "## Description",
        escaped(finding.summary),
        _origin(finding.cause),
        *map(escaped, finding.notes),
        f"The model has the same fault in {counted(more_places, 'more place')}." if more_places else "",
        "`repro.py` was run from this zip, and showed the fault."
        if finding.verified
        else "**The repro has not been confirmed from these files.**",
        fenced(finding.message) if finding.message else _worst_elements(repro),
        f"{escaped(environment['reference'])} runs the repro without error." if repro.expected else "",
        _table(("Runtime", "Result"), ((item["runtime"], item["result"]) for item in finding.retries)),
        "## Environment",
        _table(("Item", "Version"), facts.items()),
        "## Relevant Files",
        f"{files}, and `build.log` the verbose log. This is `repro.onnx`:",
        fenced(_shortened(_as_text(model), _MOST_TEXT_LINES)),
        "## Steps To Reproduce",
        "The fault shows only after the same engine has run the inputs in `before-*.npz`, which only `repro.py` does."
        if repro.probe.case.before
        else "",
        "In the unpacked folder, with numpy and the runtime installed. It exits with 1 for this fault, with 0 once "
        "that is gone, and with 2 if it cannot tell:",
        fenced("python repro.py", "sh"),
        "With Polygraphy:",
        fenced(commands[0], "sh"),
        "With trtexec, which prints the outputs but does not compare them:"
        if repro.runtime.is_tensorrt
        else "To try the same graph on TensorRT:",
        fenced(commands[1], "sh"),
        _log_excerpt(finding, log),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _title(finding: Finding, environment: Mapping[str, str]) -> str:
    """It names operators rather than nodes, since those are what the next user with this fault will search for."""
    operators = list(dict.fromkeys(node.op_type for node in finding.nodes if node.op_type != "Constant"))
    few = finding.cause is not None and len(operators) <= _MOST_TITLE_OPERATORS
    subject = " + ".join(operators) if few else finding.cause.op_type if finding.cause else "A model"
    what = _FAILURES[finding.kind] if finding.blame == "backend" else f"{finding.blame}s in fp16"
    gpu = f" on {environment['gpu']}" if "gpu" in environment else ""
    return f"{subject} {what} with {environment['backend']}{gpu}"


def _origin(cause: NodeRef | None) -> str:
    facts = {"module": cause.module, "source line": cause.source} if cause else {}
    return " ".join(f"The node's {label} in PyTorch: {escaped(text)}." for label, text in facts.items() if text)


def _log_excerpt(finding: Finding, log: str) -> str:
    """The last lines before a crash or a hang. Otherwise, the errors that the report does not have yet."""
    lines = log.splitlines()
    if finding.kind in ("crash", "timeout"):
        shown = lines[-_MOST_LOG_LINES:]
    else:
        errors = dict.fromkeys(line for line in lines if _ERROR.search(line))
        shown = [line for line in errors if line.partition("] ")[2] not in finding.message][:_MOST_LOG_LINES]
    return "From `build.log`:\n\n" + fenced("\n".join(shown)) if any(shown) else ""


def escaped(text: str) -> str:
    """Text that no Markdown renderer turns into markup, HTML, a link or a mention."""
    text = re.sub(r"([\\`*\[\]|~$#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9]))", r"\\\1", printable(text))
    for plain, entity in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("@", "@&#8203;"), ("://", ":&#8203;//")):
        text = text.replace(plain, entity)
    return text.replace("www.", "www&#8203;.")


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{printable(text, keep_lines=True)}\n{fence}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(escaped, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(headings)} |", "|" + " --- |" * len(headings), *lines]) if lines else ""


def _worst_elements(repro: Repro) -> str:
    probe = repro.probe
    if not probe.judgements:
        return ""
    name = probe.worst_output
    worst = describe(name, repro.expected[name], widen(probe.actual[name]), in_full=True).get("worst", [])
    rows = ((f"{name}{item['index']}", f"{item['reference']:.7g}", f"{item['backend']:.7g}") for item in worst[:5])
    return _table(("Element", "ONNX Runtime", repro.runtime.title), rows)


def _as_text(model: onnx.ModelProto) -> str:
    """The model in ONNX's text format. Weights too large to read are shown as inputs."""
    large = [
        tensor for tensor in model.graph.initializer if tensor.data_location or numpy_helper.to_array(tensor).size > 16
    ]
    listed = {info.name for info in model.graph.input}
    for tensor in (tensor for tensor in large if tensor.name not in listed):
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    comments = [f"# {tensor.name} is a weight of shape {shape_text(tensor.dims)}." for tensor in large]
    for tensor in large:
        model.graph.initializer.remove(tensor)
    return "\n".join([*comments[:8], onnx.printer.to_text(model)])


def _shortened(text: str, most: int) -> str:
    lines = [line if len(line) <= 400 else line[:400] + " ..." for line in text.splitlines()]
    return "\n".join(lines[:most] + ([f"... {len(lines) - most:,} more lines"] if len(lines) > most else []))
