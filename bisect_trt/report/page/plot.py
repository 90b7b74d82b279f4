"""The plots: local and accumulated error along the graph, and the error of each sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...core.results import Report, Row
from ...core.text import error_text
from ..names import short_names
from ..rows import HIDDEN_FAULT
from .axes import HEIGHT, MOST_POINTS, across, figure, level, ticks
from .markup import bullets, escaped, paragraph, section

# A log scale has no place for zero or infinity, so each has a line of its own outside it.
_INFINITY, _TOP, _BOTTOM, _ZERO = 34, 56, 236, 258
_MOST_MARKS = 24
_MOST_DECADES = 12
_LABEL_ROOM = 40  # Percent.
_MOST_LISTED = 10


class _Axes:
    def __init__(self, count: int, errors: Sequence[float]) -> None:
        self.count = count
        decades = [math.log10(error) for error in errors if 0 < error < math.inf] or [-8, 0]
        self.high = math.ceil(max(decades))
        self.low = min(max(math.floor(min(decades)), -_MOST_DECADES), self.high - 2)

    def x(self, place: float) -> float:
        return across(place, self.count)

    def y(self, error: float) -> float:
        if not 0 < error < math.inf:
            return _INFINITY if error else _ZERO
        return self.height(max(math.log10(error), self.low))

    def height(self, decade: float) -> float:
        return round(_BOTTOM - (decade - self.low) / (self.high - self.low) * (_BOTTOM - _TOP), 1)


def plot_section(report: Report) -> str:
    rows = report.rows
    span = math.ceil(len(rows) / MOST_POINTS) or 1
    local, accumulated = _peaks([row.local for row in rows], span), _peaks([row.accumulated for row in rows], span)
    if not local and not accumulated:
        return ""
    axes = _Axes(len(rows), [error for _, error in local + accumulated])
    line, dots = ([f"{axes.x(place)} {axes.y(error)}" for place, error in points] for points in (accumulated, local))
    shapes = (
        *_grid(axes, "node, in graph order"),
        *_marks(rows, axes),
        # Paths take no percentages, so this layer is stretched across.
        f'<svg viewBox="0 0 100 {HEIGHT}" preserveAspectRatio="none">',
        f'<path class="accumulated" d="M{"L".join(line)}h0"/>' if line else "",
        f'<path class="local{" sparse" * (len(rows) < 120)}" d="{"".join(f"M{dot}h0" for dot in dots)}"/>',
        "</svg>",
    )
    grouped = f" Each point is the largest of {span:,} nodes." if span > 1 else ""
    caption = (
        '<span class="key local">●</span> Local: the error that a node adds. '
        '<span class="key accumulated">━</span> Accumulated: with what it inherits. '
        f"Both are relative L2 errors.{grouped}"
    )
    return section(
        "Error along the graph",
        figure("plot", "Local and accumulated error of each node", shapes, caption, of_rows=True),
        paragraph(HIDDEN_FAULT if any(finding.hidden_by_marking for finding in report.findings) else ""),
    )


def samples_section(report: Report) -> str:
    samples = report.samples
    if len(samples) < 2:
        return ""
    # A sample that fails without any output is as wrong as can be.
    errors = [math.inf if item.error is None and item.verdict == "fault" else item.error for item in samples]
    axes = _Axes(len(samples), [error for error in errors if error is not None])
    span, radius = math.ceil(len(samples) / MOST_POINTS), 4 if len(samples) < 120 else 2.5

    def label(place: int) -> str:
        return (
            f"Sample {place + 1:,} ({samples[place].name}): {samples[place].verdict}, error {error_text(errors[place])}"
        )

    shapes, keys = list(_grid(axes, "sample")), []
    for verdict in ("agree", "inconclusive", "fault"):
        own = [error if item.verdict == verdict else None for item, error in zip(samples, errors, strict=True)]
        shapes += (
            f'<circle class="{verdict}" cx="{axes.x(place)}%" cy="{axes.y(error)}" r="{radius}">'
            f"<title>{escaped(label(place))}</title></circle>"
            for place, error in _peaks(own, span)
        )
        count = sum(item.verdict == verdict for item in samples)
        keys += [f'<span class="key {verdict}">●</span> {count:,} {verdict}'] if count else []
    grouped = f" Each point is the largest of its verdict among {span:,} samples." if span > 1 else ""
    others = [place for place, item in enumerate(samples) if item.verdict != "agree"]
    more = [f"report.json has {len(others) - _MOST_LISTED:,} more."] if len(others) > _MOST_LISTED else []
    caption = f"{' '.join(keys)}. The error is the largest relative L2 error of an output.{grouped}"
    return section(
        "Samples",
        figure("samples", "The error of each sample", shapes, caption),
        bullets([*map(label, others[:_MOST_LISTED]), *more]),
    )


def _peaks(errors: Sequence[float | None], span: int) -> list[tuple[int, float]]:
    """The largest error in each stretch of nodes and its place, so that thinning never loses a spike."""
    peaks: dict[int, tuple[int, float]] = {}
    for place, error in enumerate(errors):
        if error is not None:
            error = math.inf if math.isnan(error) else error
            if place // span not in peaks or error > peaks[place // span][1]:
                peaks[place // span] = place, error
    return list(peaks.values())


def _grid(axes: _Axes, title: str) -> Iterator[str]:
    decades = range(axes.high, axes.low - 1, -math.ceil((axes.high - axes.low) / 8))
    yield from (level(axes.height(decade), f"1e{decade}" if decade else "1") for decade in decades)
    yield from (level(_INFINITY, "inf", "grid apart"), level(_ZERO, "0", "grid apart"))
    yield from ticks(axes.count, title)


def _marks(rows: Sequence[Row], axes: _Axes) -> Iterator[str]:
    """The findings link to the same rows, so the Tab key skips these. A narrow screen has room for one name."""
    causes = [place for place, row in enumerate(rows) if row.status == "cause"]
    labelled, names = -math.inf, short_names((rows[place].name for place in causes), 28)
    for place in causes[:_MOST_MARKS]:
        x, label = axes.x(place), ""
        if x - labelled > _LABEL_ROOM:
            labelled, anchor = x, "start" if x < 33 else "end" if x > 67 else "middle"
            kind = "name" if place == causes[0] else "name minor"
            label = (
                f'<text class="{kind}" x="{x}%" y="14" text-anchor="{anchor}">{escaped(names[rows[place].name])}</text>'
            )
        line = f'<line x1="{x}%" x2="{x}%" y1="20" y2="{_ZERO}"/>'
        yield f'<a class="culprit" href="#row-{place + 1}" tabindex="-1">{line}{label}</a>'
