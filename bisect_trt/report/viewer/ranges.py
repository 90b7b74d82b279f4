"""Each tensor's largest value along the graph, against fp16's limits, as text."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rich.text import Text

from ...core.results import Row
from ..precision import FP16_LIMITS, spans

_MARGIN = 7
# One line for each two decades, laid out so that a line ends at fp16's largest value.
_TOPS = [FP16_LIMITS["largest fp16"] * 100.0**power for power in range(3, -6, -1)]


def ranges_text(rows: Sequence[Row], width: int) -> Text:
    found = spans(rows, max(1, width - _MARGIN))
    if not found:
        return Text("This report has no ranges. They are measured for runs in fp16 or bf16.")
    lines = [Text("Each bar runs from a tensor's median magnitude to its largest, in graph order.", "dim")]
    for index, top in enumerate(_TOPS):
        upper, lower = top if index else math.inf, top / 100 if top > _TOPS[-1] else 0
        outside = lower >= FP16_LIMITS["largest fp16"] or upper < FP16_LIMITS["least normal fp16"]
        bars = "".join("█" if span.peak > lower and span.median <= upper else " " for span in found)
        lines.append(
            Text.assemble((f"{top:.0e}".rjust(_MARGIN - 1) + " ", "dim"), (bars, "red" if outside else "blue"))
        )
        if lower == FP16_LIMITS["largest fp16"]:
            lines.append(Text(" 65504 " + "─" * len(found), "yellow"))
    marks = "".join("▲" if span.kept else " " for span in found)
    lines.append(Text.assemble(("  kept ", "dim"), (marks, "green")))
    lines.append(Text("Red is outside fp16's range, and ▲ is kept in higher precision.", "dim"))
    return Text("\n").join(lines)
