"""Findings and verdicts in plain words."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import numpy as np

from ..compare.metrics import difference, relative_error
from ..compare.rows import reordered
from ..core.formats import FP32
from ..core.results import Row
from ..core.text import counted, error_text, listing, printable, shape_text
from ..model.graph import Node
from ..model.origin import node_text
from ..model.values import widen
from ..probe.fault import Fault
from ..probe.outcome import Probe
from .locate.amplified import magnifier

# Past this, a reader would not believe "ordinary". It is 4e-4 in fp32, and a tenth in TF32 or fp16.
_MOST_ORDINARY_UNITS = 200

_BREAKS = {
    "parse_error": "'s parser rejects",
    "build_error": " cannot build",
    "run_error": " fails while running",
    "crash": " crashes on",
    "timeout": " hangs on",
}


def fault_summary(fault: Fault, backend: str, why: str | None) -> str:
    failure = fault.failure
    if fault.cause is None:
        what = _BREAKS[failure.kind] if failure.gave_no_output else " gives wrong results for"
        return f"{backend}{what} a group of {counted(len(fault.members), 'node')}, which was not narrowed to one."
    cause = node_text((fault.inner or fault.cause).ref())
    if fault.blame != "backend":
        effect = {"zero": "zeros", "nonfinite": "NaN or infinity"}.get(fault.kind, "wrong values")
        where = f"{node_text(fault.symptom.ref())} gives {effect}" if fault.symptom else f"the results turn to {effect}"
        return f"The model {fault.blame}s fp16 at {cause}, so {where}."
    if fault.shapes:
        got, wanted = (shape_text([None if size < 0 else size for size in shape]) for shape in fault.shapes)
        then = f", so it then fails on {node_text(fault.symptom.ref())}" if fault.symptom else ", and then fails"
        whose = _whose_sizes(fault) if failure.kind == "shape" else ""
        return f"{backend} gives {cause} the shape {got} instead of {wanted}{whose}{then}."
    others = [node.name for node in fault.members if node.position not in {fault.cause.position, *fault.companions}]
    company = f" together with {listing(others, most=4)}" if others else ""
    company += ", after an earlier sample" if fault.probe.case.before else ""
    if failure.gave_no_output:
        return f"{backend}{_BREAKS[failure.kind]} {cause}{company}: {_reason(fault.message or failure.message)}"
    verb, measure = _wrongness(fault.probe, _whose_sizes(fault))
    return f"{backend} {verb} {cause}{company}{measure}{f', {why}' if why else ''}."


def fault_notes(fault: Fault, backend: str) -> list[str]:
    notes = list(fault.notes)
    if fault.blame != "backend":
        notes.append(
            f"This is a limit of fp16, not a bug in {backend}: ONNX Runtime hides it where it computes in fp32. "
            "Keep these nodes in fp32, or rescale their input."
        )
    probe = fault.probe
    if (
        fault.failure.kind == "nonfinite"
        and probe.judgements
        and math.isinf(probe.judgements[probe.worst_output].allowed)
    ):
        notes.append("Rounding alone can do this: the reference also gives NaN here once rounding is injected.")
    if fault.inner:
        notes.append(f"That node is right by itself, and fails only inside {fault.cause!r}.")
    if fault.hidden:
        notes.append("Marking every tensor as an output hides this fault, as it does faults of fusion.")
    if fault.rate is not None:
        notes.append(f"The fault comes and goes: it showed in {fault.rate:.0%} of the runs.")
    if fault.probe.case.before:
        notes.append("The same data is right when it runs first, so the repro holds the sample before it too.")
    if fault.probe.case.profile:
        notes.append("The fault needs dynamic shapes, so the repro keeps its profile.")
    if not fault.minimal:
        notes.append("The repro is not minimal.")
    return notes


def agreement(probe: Probe, backend: str, amplified: bool, rows: Mapping[Node, Row]) -> str:
    assert probe.comparison is not None
    output, found = max(probe.judgements.items(), key=lambda item: item[1].error)
    start = f"{backend} agrees with ONNX Runtime"
    if not any(relative_error(probe.comparison.expected[name], widen(probe.actual[name])) for name in probe.judgements):
        return f"{start}: the outputs are identical."
    if not found.error:
        return f"{start}: the outputs differ only in the order of near ties."
    start += f": the outputs differ by {error_text(found.error)}"
    if probe.comparison.judge.tolerance:
        return f"{start}, within the tolerance given."
    form = probe.comparison.coarsest
    if amplified or not math.isfinite(found.allowed) or found.error > _MOST_ORDINARY_UNITS * form.unit:
        node = magnifier(probe.case.graph, rows, output)
        where = f", most of all at {node!r}" if node else ""
        return f"{start}, but every node is right on its own, and the model magnifies {form.name} rounding{where}."
    if form is FP32 or found.error < FP32.unit:
        return f"{start}, which is ordinary fp32 rounding."
    return f"{start}, which is ordinary {form.name} rounding (estimated at {error_text(found.typical)})."


def _whose_sizes(fault: Fault) -> str:
    """To follow a shape or an index of the repro, which a reader would look for in the model."""
    small, full = (
        [array.shape for array in (*case.feeds.values(), *case.graph.weights.values())]
        for case in (fault.probe.case, fault.cut)
    )
    return "" if set(small) <= set(full) else " in the shrunk repro"


def _wrongness(probe: Probe, whose: str) -> tuple[str, str]:
    """What the backend does at a node, and the quantity that shows it."""
    assert probe.failure is not None
    verbs = {"zero": "gives zeros at", "nonfinite": "gives NaN or infinity at", "shape": "gives the wrong shape at"}
    kind = probe.failure.kind
    verb = verbs.get(kind, "computes wrong values at")
    if probe.comparison is None:
        return verb, ""  # An anonymised repro that has lost its fault has no measure.
    name = probe.worst_output
    found, expected, actual = probe.judgements[name], probe.comparison.expected[name], widen(probe.actual[name])
    if kind == "shape":
        return verb, f": {shape_text(actual.shape)} instead of {shape_text(expected.shape)}{whose}"
    if kind == "nonfinite" and expected.shape == actual.shape and np.isfinite(actual[np.isfinite(expected)]).all():
        index = int(difference(expected, actual).argmax())
        wanted = "NaN" if np.isnan(expected.flat[index]) else expected.flat[index]
        return f"gives {actual.flat[index]:.6g} where the reference has {wanted} at", ""
    if kind != "mismatch" or not math.isfinite(found.error):
        return verb, ""
    if reordered(expected, actual):
        return "gives the right rows in another order at", ""
    if found.element and expected.dtype.kind in "fiu":
        index, limit = found.element
        place = [int(at) for at in np.unravel_index(index, expected.shape)]
        gap = error_text(abs(float(actual.flat[index]) - float(expected.flat[index])))
        line = "the tolerance given" if probe.comparison.judge.tolerance else "rounding"
        return verb, f": element {place}{whose} is off by {gap} where {line} allows {error_text(limit)}"
    allowed = f" where rounding allows {error_text(found.allowed)}" if 0 < found.allowed < found.error else ""
    return verb, f": off by {error_text(found.error)}{allowed}"


def _reason(message: str) -> str:
    """A runtime's message on one line, without its source locations."""
    return printable(" ".join(re.sub(r"\[\w+\.cpp[^\]]*\]| In \w+ at \S+:\d+", "", message).split()))
