"""The divergence table. Every row is in the file, but a browser lays out only one page of them at a time."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Sequence

from ...core.results import Report, Row
from ..precision import SIMULATED
from ..rows import HEADINGS, REPRO_FIGURES, cells, culprit, is_measured, quotes_repro
from ..statuses import KEPT, MEANINGS, SEVERITY, SUSPECTS, labels
from .markup import code, escaped, facts, filter_link, link, section

PAGE_ROWS = 200

_CONTROLS = (
    '<div class="controls"><input id="filter" type="search" aria-label="Filter" '
    'placeholder="Words, op:Conv, status:ok, module:attn">'
    '<label><input id="suspects" type="checkbox"{checked}> Suspects only</label><span id="range" role="status"></span>'
    '<button id="previous">Previous</button><button id="next">Next</button></div>'
)
_COLUMNS = "Local is the relative error that a node adds, and accum. that of its output, with what it inherits."


def has_table(report: Report) -> bool:
    """A run that compared nothing has one only to show where its findings are."""
    return any(is_measured(row) or row.status in SUSPECTS or row.kept for row in report.rows)


def table_section(report: Report) -> str:
    if not has_table(report):
        return ""
    rows = report.rows
    start = culprit(rows)
    if start is None:
        start = next((index for index, row in enumerate(rows) if row.kept), 0)
    first = start - start % PAGE_ROWS
    extras = ["finding"] * any(row.finding for row in rows) + ["module"] * any(row.module for row in rows)
    headings = "".join(f"<th><button>{heading}</button></th>" for heading in (*HEADINGS, *extras))
    lines = "\n".join(_line(at, row, extras, first <= at < first + PAGE_ROWS) for at, row in enumerate(rows))
    settings = (
        f'data-start="{start}" data-page="{PAGE_ROWS}" '
        f'data-statuses="{" ".join(SEVERITY)}" data-suspects="{" ".join(SUSPECTS)}"'
    )
    settings += ' class="modules"' * ("module" in extras)
    remarks = (_COLUMNS, SIMULATED * any(row.simulated for row in rows), REPRO_FIGURES * quotes_repro(report))
    return section(
        "Divergence table",
        _CONTROLS.format(checked=" checked" * (not any(is_measured(row) or row.kept for row in rows))),
        f'<div id="frame" tabindex="0"><table id="rows" {settings}>',
        f"<thead><tr>{headings}</tr></thead><tbody>{lines}</tbody></table></div>",
        _legend(rows),
        f'<p class="quiet">{" ".join(filter(None, remarks))}</p>',
        anchor="table",
    )


def _legend(rows: Sequence[Row]) -> str:
    counts = Counter(label for row in rows for label in labels(row))
    items = "".join(
        f"<dt>{filter_link(f'status:{label}', label)} ({counts[label]:,})</dt><dd>{escaped(meaning)}</dd>"
        for label, meaning in MEANINGS.items()
        if counts[label]
    )
    return f'<dl id="legend">{items}</dl>'


def _line(index: int, row: Row, extras: Sequence[str], visible: bool) -> str:
    # One escape for the whole row is several times quicker than one a cell. `cells` has spelt out any tab.
    name, *texts = html.escape("\t".join(cells(row))).split("\t")
    if "finding" in extras:
        texts.append(link(f"finding-{row.finding}", str(row.finding)) if row.finding else "")
    if "module" in extras:
        texts.append(escaped(row.module))
    kind = escaped(row.status) + f" {KEPT}" * bool(row.kept)
    return (
        f'<tr id="row-{index + 1}" class="{kind}"{"" if visible else " hidden"}>'
        f"<td>{index + 1}</td><td>{_with_details(name, row)}</td><td>{'</td><td>'.join(texts)}</td></tr>"
    )


def _with_details(name: str, row: Row) -> str:
    if not (row.source or row.kept or row.attributes):
        return name
    source = row.source and f'<span class="source">{escaped(row.source)}</span>'
    attributes = ", ".join(code(f"{key} = {value}") for key, value in row.attributes.items())
    known = facts({"source": source, "kept": escaped(row.kept), "attributes": attributes})
    return f"<details><summary>{name}</summary>{known}</details>"
