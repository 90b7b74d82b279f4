"""The precision study on the page: its figures, and each tensor's range along the graph against fp16's limits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.results import Report, Row
from ..precision import COLUMNS, FP16_LIMITS, SIMULATED, measurement_cells, spans
from .markup import bullets, escaped, facts, file_link, paragraph, section

_WIDTH, _HEIGHT = 1000, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 984, 12, 260
_MOST_SPANS = 460
# A mask's 3e38 would squeeze all the rest into a corner.
_LOWEST, _HIGHEST = -9, 12


def precision_section(report: Report) -> str:
    found = report.precision
    if found is None:
        return ""
    lines = [f"<tr>{''.join(f'<td>{escaped(text)}</td>' for text in cells)}</tr>" for cells in measurement_cells(found)]
    table = f"<table><tr>{''.join(f'<th>{heading}</th>' for heading in COLUMNS)}</tr>{''.join(lines)}</table>"
    kept = bullets(f"{' > '.join([*node.path, node.name])} ({node.op_type}), {node.reason}" for node in found.kept)
    return section(
        "Precision",
        table,
        bullets(found.explanation),
        facts({"For TensorRT 8 and 10": ", ".join(map(file_link, found.files))}),
        kept and f"<details><summary>Each of the {len(found.kept):,} in higher precision</summary>{kept}</details>",
    )


def range_section(rows: Sequence[Row]) -> str:
    found = spans(rows, _MOST_SPANS)
    if not found:
        return ""
    low = max(_LOWEST, min(-5, math.floor(math.log10(min(span.median for span in found)))))
    high = min(_HIGHEST, max(6, math.ceil(math.log10(max(span.peak for span in found)))))
    step = (_RIGHT - _LEFT) / len(rows)
    width = round(step * math.ceil(len(rows) / _MOST_SPANS), 2)

    def y(value: float) -> float:
        return round(_BOTTOM - (min(max(math.log10(value), low), high) - low) / (high - low) * (_BOTTOM - _TOP), 1)

    shapes = []
    for decade in range(low + low % 2, high + 1, 2):
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(10.0**decade)}H{_RIGHT}"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(10.0**decade) + 4}" text-anchor="end">1e{decade}</text>')
    for span in found:
        box = f'x="{_LEFT + span.start * step:.1f}" width="{width}"'
        kind = "outside" if span.peak > FP16_LIMITS["largest fp16"] else "inside"
        title = f"<title>{escaped(rows[span.start].name)}: {span.median:.2g} to {span.peak:.2g}</title>"
        bar = f'<rect class="{kind}" {box} y="{y(span.peak) - 1}" height="{y(span.median) - y(span.peak) + 2:.1f}">'
        shapes += [f'<rect class="island" {box} y="{_TOP}" height="{_BOTTOM - _TOP}"/>'] if span.kept else []
        shapes.append(f'<a href="#row-{span.start + 1}">{bar}{title}</rect></a>')
    for label, limit in FP16_LIMITS.items():
        shapes.append(f'<path class="limit" d="M{_LEFT} {y(limit)}H{_RIGHT}"/>')
        shapes.append(f'<text class="limit" x="{_LEFT + 4}" y="{y(limit) - 4}">{label}</text>')
    for number in sorted({1, *(math.ceil(len(rows) * part / 8) for part in range(1, 9))}):
        x = _LEFT + (number - 0.5) * step
        shapes.append(f'<text x="{x:.1f}" y="{_BOTTOM + 16}" text-anchor="middle">{number}</text>')
    shapes.append(
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 6}" text-anchor="middle">node, in graph order</text>'
    )
    return section(
        "Range along the graph",
        paragraph(SIMULATED if any(row.simulated for row in rows) else ""),
        f'<figure><svg id="ranges" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="The range of each node\'s values">{"".join(shapes)}</svg>'
        "<figcaption>Each bar runs from a tensor's median magnitude to its largest, over all samples in fp32. "
        '<span class="key outside">■</span> Too large for fp16. <span class="key island">■</span> Kept in higher '
        "precision. bf16 has the range of fp32.</figcaption></figure>",
    )
