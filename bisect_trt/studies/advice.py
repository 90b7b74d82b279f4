"""Say which kind of fault a finding is, and what to do next. Only a bug needs a bug report."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..compare.rows import reordered
from ..core.results import Category
from ..core.text import counted, error_text, printable
from ..model.graph import Node
from ..model.operators import is_quantizing
from ..probe.fault import Fault
from ..remedies.contrib import is_fused
from ..remedies.quantization.quantized import DYNAMIC
from ..remedies.replacements.split_top_k import LARGEST_K
from ..remedies.rewrite import shape_operands
from .explain import cuts_int64

_REQUANTISE = (
    "Quantise again as symmetric int8 Q/DQ with float biases. In ONNX Runtime, that is quantize_static with "
    "QuantFormat.QDQ, QInt8 and extra_options={'ActivationSymmetric': True, 'QuantizeBias': False}."
)
_KINDS = {
    "unsupported": "This is not supported by this version of {}, so it needs no bug report.",
    "limit": "This is a documented limit of {}, so it needs no bug report.",
    "export": "This comes from how the model was exported, so it needs no bug report.",
    "bug": "This looks like a bug in {}.",
}
_REFUSAL = re.compile(r"unsupported|not support|only support|not implemented|not found in|no runners|no importer", re.I)


class Advice(NamedTuple):
    """A fault that was not narrowed to a cause has no `category`, unless the backend's message gives one."""

    category: Category | None
    text: str


class _Step(NamedTuple):
    """`remedy` is for a user who has not asked for a workaround yet."""

    category: Category | None
    text: str
    remedy: str = ""


_REPORT = _Step(
    "bug", "Try a later version with --retry-with, and attach the zip to a report.", "Use --workaround until then."
)


def advise(fault: Fault, backend: str, workaround: bool = False) -> Advice:
    """`workaround` says whether --workaround was given."""
    if fault.blame != "backend":
        return Advice("precision", "")  # The finding's notes explain lost range.
    step = _refusal(fault) if fault.failure.gave_no_output else _wrong_values(fault)
    kind = _KINDS[step.category].format(backend) if step.category else ""
    return Advice(step.category, " ".join(filter(None, (kind, step.text, "" if workaround else step.remedy))))


def _unnarrowed(fault: Fault) -> _Step:
    probe, nodes = fault.probe, counted(len(fault.members), "node")
    if probe.judgements:
        error = error_text(probe.judgements[probe.worst_output].error)
        what = f"Together, these {nodes} are off the reference by {error}"
    else:
        what = f"Together, these {nodes} fail"
    return _Step(
        None,
        f"{what}, but the search did not narrow that to one of them, so it is not known whether this is a bug. "
        "Run again on the finding's repro.onnx, with more time, or try a later version with --retry-with.",
        "--workaround may still find a way around it.",
    )


def _wrong_values(fault: Fault) -> _Step:
    probe = fault.probe
    if fault.cause is None:
        return _unnarrowed(fault)
    if probe.comparison is None:
        return _REPORT
    if cuts_int64(probe):
        return _Step(
            "limit", "Before version 10, TensorRT computes int64 in 32 bits. Upgrade, or keep the values below 2**31."
        )
    name = probe.worst_output
    if fault.cause.op_type == "NonMaxSuppression" and reordered(probe.comparison.expected[name], probe.actual[name]):
        return _Step(
            "limit", "It orders the rows by score, not by class. Sort them after the model.", "--workaround sorts them."
        )
    return _REPORT


def _refusal(fault: Fault) -> _Step:
    message, cause = fault.failure.message, fault.cause
    broke_down = fault.kind in ("crash", "timeout") or fault.shapes
    if not broke_down and re.search(r"insufficient workspace|out of memory", message, re.I):
        return _Step("limit", "Raise --workspace, or lower --max-shapes.")
    if cause is None:
        return _unnarrowed(fault)
    if broke_down:
        return _REPORT
    return _of_foreign_form(cause, message) or _of_shapes(cause, message) or _by_message(fault, cause)


def _of_foreign_form(cause: Node, message: str) -> _Step | None:
    if cause.op_type in DYNAMIC or cause.op_type.startswith("DynamicQuantize"):
        return _Step("unsupported", f"It is dynamic quantisation. {_REQUANTISE}")
    if cause.op_type.startswith(("QLinear", "QGemm")):
        return _Step("unsupported", f"It is the QOperator form of quantisation. {_REQUANTISE}")
    if is_quantizing(cause) and re.search(r"zero.?point|type|int8|int32|Quantized constant", message, re.I):
        return _Step("unsupported", _REQUANTISE)
    if is_fused(cause):
        return _Step(
            "unsupported",
            f"{printable(cause.op_type)} is one of ONNX Runtime's own fused operators, which its optimisers and "
            "quantisers write. Give TensorRT the model as it was before that step.",
            "--workaround writes most of them in standard operators.",
        )
    return None


def _of_shapes(cause: Node, message: str) -> _Step | None:
    if cause.op_type == "If" and re.search("rank|shape|dimension", message, re.I):
        return _Step(
            "export",
            "The branches differ in shape, as they do after a `squeeze` of a dynamic axis. Index that axis instead "
            "(x[:, 0]) or drop the `squeeze`, and export again.",
        )
    if cause.op_type == "TopK" and str(LARGEST_K) in message:
        return _Step("limit", f"K can be at most {LARGEST_K:,}. Lower it.", "--workaround splits the TopK.")
    if "shape tensor" in message or (
        shape_operands(cause) and "ShapeAnalyzer" in message and not _REFUSAL.search(message)
    ):
        return _Step(
            "limit",
            "A shape cannot depend on a float input, nor on most computed values. Make that value a constant or an "
            "integer input, or split the model there.",
            "--workaround can freeze a float input, or make the split.",
        )
    if cause.op_type in ("NonZero", "Compress", "Unique", "NonMaxSuppression") and _REFUSAL.search(message):
        return _Step(
            "unsupported",
            "Its result's shape depends on the data. Use a mask of fixed shape (`where`), or do this step outside "
            "the model.",
            "--workaround finds a static form for `y[mask] = f(x[mask])`, and as there is none for other uses, "
            "splits the model."
            if cause.op_type == "NonZero"
            else "--workaround splits the model there.",
        )
    return None


def _by_message(fault: Fault, cause: Node) -> _Step:
    message, remedy = fault.failure.message, "Or try --workaround."
    internal = re.search("Internal Error|Myelin", message) and not _REFUSAL.search(message)
    if _REFUSAL.search(message) or (fault.kind == "parse_error" and not internal):
        custom = cause.domain and not cause.domain.startswith("ai.onnx")
        later = "Give its library with --plugins" if custom else "Try a later version with --retry-with"
        return _Step("unsupported", f"{later}, or export it in another way.", remedy)
    if "API Usage Error" in message and not internal:
        return _Step("limit", "Change the node as the message says.", remedy)
    return _REPORT
