"""The precision study's figures as texts, for the terminal, the page and the viewer alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core.formats import FP16_MAX
from ..core.results import Measurement, PrecisionReport, Report, Row
from ..core.text import scores_text, size_text

COLUMNS = ("model", "from", "score", "size", "latency")
SIMULATED = "Errors marked ~ are from a simulation of low precision on the reference, and not from the backend."
FP16_LIMITS = {"largest fp16": FP16_MAX, "least normal fp16": 2.0**-14}


class Span(NamedTuple):
    """A stretch of the table: its first row, its largest and its least typical value, and whether it is in fp32."""

    start: int
    peak: float
    median: float
    kept: bool


def measurement_cells(precision: PrecisionReport) -> list[tuple[str, ...]]:
    return [
        (
            item.name,
            item.source,
            scores_text(item.scores) or "-",
            _size(item),
            "-" if item.latency_ms is None else f"{float(f'{item.latency_ms:.3g}'):,g} ms",
        )
        for item in precision.measurements
    ]


def _size(item: Measurement) -> str:
    """The engine's or, with no engine, that of the weights."""
    if item.engine_bytes is not None:
        return size_text(item.engine_bytes)
    return f"~{size_text(item.weight_bytes)}" if item.weight_bytes else "-"


def weakly_typed_text(report: Report) -> str:
    if report.precision is None or not report.precision.files:
        return ""
    files = " or ".join(str(report.directory / name) for name in report.precision.files)
    return f"A builder that picks types itself (TensorRT 8 and 10) also has to be told of these layers: see {files}."


def spans(rows: Sequence[Row], most: int) -> list[Span]:
    """At most this many stretches, so that thinning never loses a spike. Those with no float values are left out."""
    size, found = math.ceil(len(rows) / most) or 1, []
    for start in range(0, len(rows), size):
        known = [row for row in rows[start : start + size] if row.peak]
        if known:
            peak, median = max(row.peak or 0 for row in known), min(row.median or math.inf for row in known)
            found.append(Span(start, peak, min(median, peak), any(row.kept for row in known)))
    return found
