"""The detail pane."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from rich.text import Text
from textual.containers import VerticalScroll
from textual.widgets import Static

from ...core.results import Report, Row
from ...core.text import first_few, printable, shape_text
from ..overview import UNCONFIRMED, own_summary
from ..remarks import flowed
from ..rows import HIDDEN_FAULT, belongs
from ..statuses import MEANINGS, STYLES
from .charts import Block, charts

_GAP = 3
_MOST_TENSORS = 12
_LONGEST_TEXT = 600


class Detail(VerticalScroll):
    """It keeps its scroll position from row to row, so that one chart can be followed along the graph."""

    def __init__(self, report: Report) -> None:
        self._text = Static(id="detail", markup=False)
        super().__init__(self._text)
        self._report = report
        self._row: Row | None = None

    def show(self, row: Row | None) -> None:
        self._row = row
        if row is not None:
            self._text.update(describe_row(self._report, row, self.scrollable_content_region.width))
        else:
            self._text.update("No node matches. Esc drops the filter." if self._report.rows else "There is no table.")

    def on_resize(self) -> None:
        self.show(self._row)


def describe_row(report: Report, row: Row, width: int) -> Text:
    """The numbers come before the node's wiring, so that a short pane shows them without scrolling."""
    status = printable(row.status + (f": {row.kind}" if row.kind else ""))
    status += f", finding {row.finding}" if row.finding else ""
    findings = {number: item for number, item in enumerate(report.findings, 1) if belongs(row, number, item)}
    in_diff = any(finding.counterpart is not None for finding in report.findings)
    outline = f"  {_bounded(row.op_type)}  {printable(row.dtype)} {shape_text(row.shape)}  "
    lines = [Text.assemble((_bounded(row.name), "bold"), outline, (status, STYLES.get(row.status, "")))]
    if row.status == "cause" and any(finding.hidden_by_marking for finding in findings.values()):
        lines.append(Text(HIDDEN_FAULT, "yellow"))
    known = {"module": row.module, "source": row.source, "kept": row.kept}
    lines += (_fact(label, text) for label, text in known.items() if text)
    if row.attributes:
        lines.append(_fact("attributes", "  ".join(f"{name}={text}" for name, text in row.attributes.items())))
    found = row.detail.get("backend_shape")
    if found is not None and row.shape is not None and found != row.shape:
        side = "the other model" if in_diff else "the backend"
        lines.append(_fact("shape", f"{shape_text(found)} from {side}, {shape_text(row.shape)} expected"))
    for block in _packed(charts(row, in_diff), width):
        lines += (Text(), *block)
    if not row.detail:
        lines += (Text(), Text("No values were recorded for this node.", "dim"))
    lines += (Text(), _fact("inputs", _names(row.inputs)), _fact("outputs", _names(row.outputs)))
    if len(row.outputs) > 1 and "tensor" in row.detail:
        lines.append(_fact("shown above", row.detail["tensor"]))
    if row.status in MEANINGS:
        lines.append(_fact(row.status, MEANINGS[row.status]))
    for number, finding in findings.items():
        told = " ".join(filter(None, [own_summary(report, finding), *finding.notes]))
        lines += (Text(), _fact(f"finding {number}", flowed(told or finding.summary)))
        lines.append(_fact("repro", finding.repro + ("" if finding.confirmed else f", {UNCONFIRMED}")))
        if finding.counterpart is not None:
            lines.append(_fact("compared with", finding.counterpart))
    return Text("\n").join(lines)


def _bounded(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…")


def _fact(label: str, text: str) -> Text:
    return Text.assemble((f"{label}: ", "dim"), _bounded(text))


def _names(names: Sequence[str]) -> str:
    return first_few(names, _MOST_TENSORS) or "none"


def _packed(blocks: list[Block], width: int) -> Iterator[Block]:
    """Put neighbours side by side for as long as they fit."""
    joined: Block = []
    for block in blocks:
        used, needed = (max((line.cell_len for line in part), default=0) for part in (joined, block))
        if joined and used + _GAP + needed <= width:
            pairs = itertools.zip_longest(joined, block, fillvalue=Text())
            joined = [Text.assemble(left, " " * (used + _GAP - left.cell_len), right) for left, right in pairs]
            continue
        if joined:
            yield joined
        joined = block
    if joined:
        yield joined
