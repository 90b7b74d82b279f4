"""Outputs that pass are an agreement only if they could have failed.

Where a decoy would pass too, the scan can stand in: every node passed its own check, and the marked build's outputs
are CLOSE to the untouched one's. A VISIBLE error that is far beyond both the estimate and the marked build's is in
doubt. If discrete steps make the envelope that wide, the model is checked again without them.
"""

from __future__ import annotations

import numpy as np

from ...compare.metrics import relative_error
from ...compare.power import CLOSE, FAR_FACTOR, VISIBLE, is_blank, only_nan
from ...core.formats import FP32
from ...core.text import error_text, quoted
from ...model.graph import Node
from ...model.values import Value, widen
from ...probe.outcome import Probe
from ...reference.recording import Recording
from .amplified import discrete_steps
from .inquiry import Inquiry
from .scan import Scan

# An error below this needs no estimate of rounding beside it.
_FP32_NOISE = 1e-5


def weigh_pass(inquiry: Inquiry, recording: Recording, probe: Probe, scan: Scan) -> list[Node]:
    """Note any doubt about a probe that did not fail. Returns the nodes without which it could be settled."""
    comparison = probe.comparison
    assert comparison is not None
    if any(found.error > _FP32_NOISE for found in probe.judgements.values()):
        comparison.prepare()
        probe.judgements = comparison.rate(probe.actual)
    wanted = set(inquiry.recording.graph.output_names) - inquiry.witnessed
    nothing = [name for name in probe.doubtful if only_nan(comparison.expected[name])]
    if nothing := nothing or [name for name in probe.blank if name in wanted]:
        inquiry.doubt = _nothing_to_compare(recording, nothing[0])
        return []
    name = next((name for name in probe.doubtful if not _scan_vouches(scan, probe, name)), None)
    if name is None:
        inquiry.amplified |= any(found.powerless for found in probe.judgements.values())
        return []
    found = probe.judgements[name]
    steps = discrete_steps(recording) if comparison.stepped else []
    if steps and not (found.powerless and found.error > VISIBLE):
        inquiry.amplified = True
        return steps
    how = "a plainly wrong result would pass too" if found.powerless else "a fault cannot be ruled out"
    step = "Try other inputs" if comparison.coarsest is FP32 else "Run again with --no-tf32 and without --fp16"
    inquiry.doubt = (
        f"The output {quoted(name)} is off by {error_text(found.error)}. This model magnifies rounding so much "
        f"that {how}. {step}, or set the line with --atol and --rtol."
    )
    return []


def _scan_vouches(scan: Scan, probe: Probe, name: str) -> bool:
    """Local errors can stand in for an output's: those of a scan that checked every node, and came to a like result."""
    assert probe.comparison is not None
    if not scan.checked_all or name not in scan.marked:
        return False
    found, marked = probe.judgements[name], scan.marked[name].data
    if found.powerless:
        return relative_error(marked, widen(probe.actual[name])) <= CLOSE
    return found.error <= FAR_FACTOR * relative_error(probe.comparison.expected[name], marked)


def _nothing_to_compare(recording: Recording, name: str) -> str:
    value = recording.lookup(name)
    if not value.is_tensor:
        return (
            f"The output {quoted(name)} is no tensor, so it could not be compared, and no other output shows all of "
            "its nodes. Export the model with tensors as its outputs."
        )
    if only_nan(value.data):
        state, start = "all NaN", recording.first_nan(name)
    else:
        state = "all infinite" if value.data.size else "empty"
        nodes = recording.graph.ancestors([name])
        start = next((repr(node) for node in nodes if _leads_to(recording, node, value)), "the input")
    return (
        f"The output {quoted(name)} is {state} on ONNX Runtime too, starting at {start}, so there is nothing to "
        "compare. Give data that suits the model."
    )


def _leads_to(recording: Recording, node: Node, output: Value) -> bool:
    """Whether the node gives a tensor that is blank as the output is. An empty constant is only an unused setting."""
    values = [recording.lookup(name) for name in node.outputs if name not in recording.constant]
    arrays: list[np.ndarray] = [value.data for value in values if value.is_tensor]
    return any(is_blank(array) and bool(array.size) == bool(output.data.size) for array in arrays)
