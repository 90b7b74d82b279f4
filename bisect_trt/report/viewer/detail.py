"""The detail pane."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from rich.text import Text
from textual.containers import VerticalScroll
from textual.widgets import Static

from ...core.results import Report, Row
from ...core.text import first_few, printable, shape_text
from ..terminal import STATUS_STYLES
from .charts import Block, charts
from .rows import HIDDEN_FAULT, cause_name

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
    outline = f"  {_bounded(row.op_type)}  {printable(row.dtype)} {shape_text(row.shape)}  "
    lines = [Text.assemble((_bounded(row.name), "bold"), outline, (status, STATUS_STYLES.get(row.status, "")))]
    if any(finding.hidden_by_marking and cause_name(finding) == row.name for finding in report.findings):
        lines.append(Text(HIDDEN_FAULT, "yellow"))
    if row.source:
        lines.append(_fact("source", row.source))
    if row.attributes:
        lines.append(_fact("attributes", "  ".join(f"{name}={text}" for name, text in row.attributes.items())))
    found = row.detail.get("backend_shape")
    if found is not None and row.shape is not None and found != row.shape:
        lines.append(_fact("shape", f"{shape_text(found)} from the backend, {shape_text(row.shape)} expected"))
    for block in _packed(charts(row), width):
        lines += (Text(), *block)
    if not row.detail:
        lines += (Text(), Text("No values were recorded for this node.", "dim"))
    lines += (Text(), _fact("inputs", _names(row.inputs)), _fact("outputs", _names(row.outputs)))
    if len(row.outputs) > 1 and "tensor" in row.detail:
        lines.append(_fact("shown above", row.detail["tensor"]))
    for number, finding in enumerate(report.findings, 1):
        if cause_name(finding) == row.name:
            told = [] if finding.summary == report.summary else [finding.summary]
            lines += (Text(), _fact(f"finding {number}", " ".join([*told, *finding.notes]) or finding.summary))
            lines.append(_fact("repro", finding.repro))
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
