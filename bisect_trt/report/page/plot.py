"""The plots: local and accumulated error along the graph, and the error of each sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...core.results import Report, Row
from ...core.text import error_text
from ..names import short_names
from ..viewer.rows import HIDDEN_FAULT
from .markup import bullets, escaped, paragraph, section

_WIDTH, _HEIGHT = 1000, 300
_LEFT, _RIGHT = 56, 984
# A log scale has no place for zero or infinity, so each has a line of its own outside it.
_INFINITY, _TOP, _BOTTOM, _ZERO = 34, 56, 236, 258
_MOST_POINTS = 460
_MOST_MARKS = 24
_MOST_DECADES = 12
_LABEL_ROOM = 250
_MOST_LISTED = 10


class _Axes:
    def __init__(self, count: int, errors: Sequence[float]) -> None:
        self.count = count
        decades = [math.log10(error) for error in errors if 0 < error < math.inf] or [-8, 0]
        self.high = math.ceil(max(decades))
        self.low = min(max(math.floor(min(decades)), -_MOST_DECADES), self.high - 2)

    def x(self, place: float) -> float:
        return round(_LEFT + (place + 0.5) / self.count * (_RIGHT - _LEFT), 1)

    def y(self, error: float) -> float:
        if not 0 < error < math.inf:
            return _INFINITY if error else _ZERO
        return self.height(max(math.log10(error), self.low))

    def height(self, decade: float) -> float:
        return round(_BOTTOM - (decade - self.low) / (self.high - self.low) * (_BOTTOM - _TOP), 1)


def plot_section(report: Report) -> str:
    rows = report.rows
    span = math.ceil(len(rows) / _MOST_POINTS) or 1
    local, accumulated = _peaks([row.local for row in rows], span), _peaks([row.accumulated for row in rows], span)
    if not local and not accumulated:
        return ""
    axes = _Axes(len(rows), [error for _, error in local + accumulated])
    line, dots = ([f"{axes.x(place)} {axes.y(error)}" for place, error in points] for points in (accumulated, local))
    shapes = (
        *_grid(axes, "node, in graph order"),
        *_marks(rows, axes),
        f'<path class="accumulated" d="M{"L".join(line)}h0"/>' if line else "",
        f'<path class="local{" sparse" * (len(rows) < 120)}" d="{"".join(f"M{dot}h0" for dot in dots)}"/>',
    )
    grouped = f" Each point is the largest of {span:,} nodes." if span > 1 else ""
    return section(
        "Error along the graph",
        f'<figure><svg id="plot" class="plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'data-left="{_LEFT}" data-right="{_RIGHT}" role="img" '
        f'aria-label="Local and accumulated error of each node">{"".join(shapes)}</svg>'
        '<figcaption><span class="key local">●</span> Local: the error that a node adds. '
        '<span class="key accumulated">━</span> Accumulated: with what it inherits. '
        f"Both are relative L2 errors.{grouped}</figcaption></figure>",
        paragraph(HIDDEN_FAULT if any(finding.hidden_by_marking for finding in report.findings) else ""),
    )


def samples_section(report: Report) -> str:
    samples = report.samples
    if len(samples) < 2:
        return ""
    # A sample that fails without any output is as wrong as can be.
    errors = [math.inf if item.error is None and item.verdict == "fault" else item.error for item in samples]
    axes = _Axes(len(samples), [error for error in errors if error is not None])
    span, radius = math.ceil(len(samples) / _MOST_POINTS), 4 if len(samples) < 120 else 2.5

    def label(place: int) -> str:
        return (
            f"Sample {place + 1:,} ({samples[place].name}): {samples[place].verdict}, error {error_text(errors[place])}"
        )

    shapes, keys = list(_grid(axes, "sample")), []
    for verdict in ("agree", "inconclusive", "fault"):
        own = [error if item.verdict == verdict else None for item, error in zip(samples, errors, strict=True)]
        shapes += (
            f'<circle class="{verdict}" cx="{axes.x(place)}" cy="{axes.y(error)}" r="{radius}">'
            f"<title>{escaped(label(place))}</title></circle>"
            for place, error in _peaks(own, span)
        )
        count = sum(item.verdict == verdict for item in samples)
        keys += [f'<span class="key {verdict}">●</span> {count:,} {verdict}'] if count else []
    grouped = f" Each point is the largest of its verdict among {span:,} samples." if span > 1 else ""
    others = [place for place, item in enumerate(samples) if item.verdict != "agree"]
    more = [f"report.json has {len(others) - _MOST_LISTED:,} more."] if len(others) > _MOST_LISTED else []
    return section(
        "Samples",
        f'<figure><svg id="samples" class="plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="The error of each sample">{"".join(shapes)}</svg><figcaption>{" ".join(keys)}. '
        f"The error is the largest relative L2 error of an output.{grouped}</figcaption></figure>",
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
    levels = [(axes.height(decade), f"1e{decade}" if decade else "1", "") for decade in decades]
    for y, label, kind in (*levels, (_INFINITY, "inf", " apart"), (_ZERO, "0", " apart")):
        yield f'<path class="grid{kind}" d="M{_LEFT} {y}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
    steps = (digit * 10**power for power in range(12) for digit in (1, 2, 5))
    step = next(step for step in steps if axes.count <= 12 * step)
    for number in sorted({1, *range(step, axes.count + 1, step)}):
        yield f'<text x="{axes.x(number - 1)}" y="{_ZERO + 18}" text-anchor="middle">{number}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 6}" text-anchor="middle">{title}</text>'


def _marks(rows: Sequence[Row], axes: _Axes) -> Iterator[str]:
    causes = [place for place, row in enumerate(rows) if row.status == "cause"]
    labelled, names = -math.inf, short_names((rows[place].name for place in causes), 32)
    for place in causes[:_MOST_MARKS]:
        x = axes.x(place)
        label = ""
        if x - labelled > _LABEL_ROOM:
            labelled = x
            anchor = "start" if x < _LABEL_ROOM / 2 else "end" if x > _WIDTH - _LABEL_ROOM / 2 else "middle"
            label = f'<text x="{x}" y="14" text-anchor="{anchor}">{escaped(names[rows[place].name])}</text>'
        yield f'<a class="culprit" href="#row-{place + 1}"><path d="M{x} 20V{_ZERO}"/>{label}</a>'
