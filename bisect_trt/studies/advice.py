"""Say which kind of fault a finding is, and what to do next. Only a bug needs a bug report."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..compare.rows import reordered
from ..core.results import Category
from ..model.operators import is_quantizing
from ..probe.fault import Fault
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
    category: Category
    text: str


def advise(fault: Fault, backend: str) -> Advice:
    if fault.blame != "backend":
        return Advice("precision", "")  # The finding's notes explain lost range.
    category, step = _refusal(fault) if fault.failure.gave_no_output else _wrong_values(fault)
    step = step or "Try a later version with --retry-with, attach the zip to a report, and use --workaround until then."
    return Advice(category, f"{_KINDS[category].format(backend)} {step}")


def _wrong_values(fault: Fault) -> tuple[Category, str]:
    probe = fault.probe
    if probe.comparison is None or fault.cause is None:
        return "bug", ""
    if cuts_int64(probe):
        return (
            "limit",
            "Before version 10, TensorRT computes int64 in 32 bits. Upgrade, or keep the values below 2**31.",
        )
    name = probe.worst_output
    if fault.cause.op_type == "NonMaxSuppression" and reordered(probe.comparison.expected[name], probe.actual[name]):
        return "limit", "It orders the rows by score, not by class. Sort them after the model, or use --workaround."
    return "bug", ""


def _refusal(fault: Fault) -> tuple[Category, str]:
    message, cause = fault.failure.message, fault.cause
    if fault.kind in ("crash", "timeout") or fault.shapes:
        return "bug", ""
    if re.search(r"insufficient workspace|out of memory", message, re.I):
        return "limit", "Raise --workspace, or lower --max-shapes."
    if cause is None:
        return "bug", ""
    if cause.op_type in DYNAMIC or cause.op_type.startswith("DynamicQuantize"):
        return "unsupported", f"It is dynamic quantisation. {_REQUANTISE}"
    if cause.op_type.startswith(("QLinear", "QGemm")):
        return "unsupported", f"It is the QOperator form of quantisation. {_REQUANTISE}"
    if is_quantizing(cause) and re.search(r"zero.?point|type|int8|int32|Quantized constant", message, re.I):
        return "unsupported", _REQUANTISE
    if cause.op_type == "If" and re.search("rank|shape|dimension", message, re.I):
        return "export", (
            "The branches differ in shape, as they do after a `squeeze` of a dynamic axis. Index that axis instead "
            "(x[:, 0]) or drop the `squeeze`, and export again."
        )
    if cause.op_type == "TopK" and str(LARGEST_K) in message:
        return "limit", f"K can be at most {LARGEST_K:,}. Lower it, or let --workaround split the TopK."
    if "shape tensor" in message or (
        shape_operands(cause) and "ShapeAnalyzer" in message and not _REFUSAL.search(message)
    ):
        return "limit", (
            "A shape cannot depend on a float input, nor on most computed values. Make that value a constant or an "
            "integer input, or split the model there. --workaround can freeze a float input."
        )
    if cause.op_type in ("NonZero", "Compress", "Unique", "NonMaxSuppression") and _REFUSAL.search(message):
        static = "--workaround finds a static form for `y[mask] = f(x[mask])`, and there is none for other uses. "
        return "unsupported", (
            f"Its result's shape depends on the data. {static * (cause.op_type == 'NonZero')}"
            "Use a mask of fixed shape (`where`), or do this step outside the model."
        )
    internal = re.search("Internal Error|Myelin", message) and not _REFUSAL.search(message)
    if _REFUSAL.search(message) or (fault.kind == "parse_error" and not internal):
        later = "Give its library with --plugins" if cause.domain else "Try a later version with --retry-with"
        return "unsupported", f"{later}, export it in another way, or try --workaround."
    if "API Usage Error" in message and not internal:
        return "limit", "Change the node as the message says, or try --workaround."
    return "bug", ""
