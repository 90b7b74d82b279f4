"""The precision study on the page: its figures, and each tensor's range along the graph against fp16's limits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.results import KeptNode, PrecisionReport, Report, Row
from ..precision import COLUMNS, FP16_LIMITS, measurement_cells, spans
from ..statuses import KEPT
from .axes import MOST_POINTS, figure, level, ticks
from .markup import bullets, escaped, facts, file_link, filter_link, folded, prose, section
from .nodes import NodeLinks

_TOP, _BOTTOM = 12, 260
# A mask's 3e38 would squeeze all the rest into a corner.
_LOWEST, _HIGHEST = -9, 12


def precision_section(report: Report, nodes: NodeLinks) -> str:
    found = report.precision
    if found is None:
        return ""

    def listed(kept: Sequence[KeptNode], tag: str) -> str:
        items = "".join(f"<li>{nodes.one(node)}, {prose(node.reason)}</li>" for node in kept)
        return items and f"<{tag}>{items}</{tag}>"

    in_table = filter_link(f"status:{KEPT}", "show them in the table") * any(row.kept for row in report.rows)
    return section(
        "Precision",
        _measurements(found),
        bullets(found.explanation),
        facts({"For TensorRT 8 and 10": ", ".join(map(file_link, found.files)), "Kept nodes": in_table}),
        folded(f"Each of the {len(found.kept):,} in higher precision", listed(found.kept, "ul")),
        folded(f"The {len(found.ranking):,} that were ranked, the worst first", listed(found.ranking, "ol")),
        anchor="precision",
    )


def _measurements(found: PrecisionReport) -> str:
    lines = ["".join(f"<th>{heading}</th>" for heading in (*COLUMNS, ""))]
    for item, cells in zip(found.measurements, measurement_cells(found), strict=True):
        remarks = file_link(item.file), "<strong>recommended</strong>" * (item.name == found.recommended)
        lines.append("".join(f"<td>{text}</td>" for text in (*map(escaped, cells), " ".join(remarks).strip())))
    return f'<div class="figures"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def range_section(rows: Sequence[Row]) -> str:
    found = spans(rows, MOST_POINTS)
    if not found:
        return ""
    low = max(_LOWEST, min(-5, math.floor(math.log10(min(span.median for span in found)))))
    high = min(_HIGHEST, max(6, math.ceil(math.log10(max(span.peak for span in found)))))
    step = 100 / len(rows)
    width = step * math.ceil(len(rows) / MOST_POINTS)

    def y(value: float) -> float:
        return round(_BOTTOM - (min(max(math.log10(value), low), high) - low) / (high - low) * (_BOTTOM - _TOP), 1)

    shapes = [level(y(10.0**decade), f"1e{decade}") for decade in range(low + low % 2, high + 1, 2)]
    for span in found:
        box = f'x="{span.start * step:.2f}%" width="{width:.2f}%"'
        kind = "outside" if span.peak > FP16_LIMITS["largest fp16"] else "inside"
        title = f"<title>{escaped(rows[span.start].name)}: {span.median:.2g} to {span.peak:.2g}</title>"
        shapes += [f'<rect class="island" {box} y="{_TOP}" height="{_BOTTOM - _TOP}"/>'] if span.kept else []
        height = y(span.median) - y(span.peak) + 2
        shapes.append(f'<rect class="{kind}" {box} y="{y(span.peak) - 1}" height="{height:.1f}">{title}</rect>')
    for label, limit in FP16_LIMITS.items():
        shapes += level(y(limit), kind="limit"), f'<text class="limit" x="4" y="{y(limit) - 4}">{label}</text>'
    shapes += ticks(len(rows), "node, in graph order")
    caption = (
        "Each bar runs from a tensor's median magnitude to its largest, over all samples in fp32. "
        '<span class="key outside">■</span> Too large for fp16. <span class="key island">■</span> Kept in higher '
        "precision. bf16 has the range of fp32."
    )
    return section("Range along the graph", figure("ranges", "The range of each node", shapes, caption, of_rows=True))
