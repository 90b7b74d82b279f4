"""The divergence table. Every row is in the file, but a browser lays out only one page of them at a time."""

from __future__ import annotations

import html
from collections.abc import Sequence

from ...core.results import Row
from ..terminal import cells
from ..viewer.rows import HEADINGS, SEVERITY, SUSPECTS, culprit
from .markup import escaped, section

PAGE_ROWS = 200

_CONTROLS = (
    '<div class="controls"><input id="filter" type="search" aria-label="Filter" '
    'placeholder="Filter by node, operator or status">'
    '<label><input id="suspects" type="checkbox"> Suspects only</label><span id="range" role="status"></span>'
    '<button id="previous">Previous</button><button id="next">Next</button></div>'
)


def table_section(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    start = culprit(rows) or 0
    first = start - start % PAGE_ROWS
    headings = "".join(f"<th><button>{heading}</button></th>" for heading in HEADINGS)
    lines = "\n".join(_line(index, row, first <= index < first + PAGE_ROWS) for index, row in enumerate(rows))
    settings = (
        f'data-start="{start}" data-page="{PAGE_ROWS}" '
        f'data-statuses="{" ".join(SEVERITY)}" data-suspects="{" ".join(SUSPECTS)}"'
    )
    return section(
        "Divergence table",
        _CONTROLS,
        f'<div id="frame" tabindex="0"><table id="rows" {settings}>',
        f"<thead><tr>{headings}</tr></thead><tbody>{lines}</tbody></table></div>",
    )


def _line(index: int, row: Row, visible: bool) -> str:
    # One escape for the whole row is several times quicker than one a cell. `cells` has spelt out any tab.
    texts = html.escape("\t".join(cells(row))).replace("\t", "</td><td>")
    hints = [row.source, *(f"{name} = {value}" for name, value in row.attributes.items())]
    title = "&#10;".join(escaped(hint) for hint in hints if hint)
    extras = (title and f' title="{title}"') + ("" if visible else " hidden")
    return f'<tr id="row-{index + 1}" class="{escaped(row.status)}"{extras}><td>{index + 1}</td><td>{texts}</td></tr>'
