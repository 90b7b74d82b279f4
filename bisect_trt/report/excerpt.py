"""The divergence table on a terminal: the few rows that matter, in the width that there is."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence

from rich.text import Text

from ..core.results import Report, Row
from ..core.text import counted
from .names import short_names
from .precision import SIMULATED
from .rows import HEADINGS, LEAST_MODULE_WIDTH, REPRO_FIGURES, cells, finding_row, is_measured, quotes_repro, row_of
from .statuses import MEANINGS, STYLES, labels

_SHORT_TABLE, _SHORT_HEALTHY_TABLE = 10, 20
_MOST_PLACES = 4
_MOST_WORST = 5
_STATUS = len(HEADINGS) - 2


def chosen_rows(report: Report) -> Sequence[int]:
    """The rows around each finding's first place or, in a healthy model, those with the largest errors."""
    rows = report.rows
    measured = [index for index, row in enumerate(rows) if is_measured(row)]
    if not measured:
        return []
    places = _places(report) or [index for index, row in enumerate(rows) if row.kept][:_MOST_PLACES]
    if len(rows) <= (_SHORT_TABLE if places else _SHORT_HEALTHY_TABLE):
        return range(len(rows))
    if not places:
        worst = heapq.nlargest(_MOST_WORST, measured, lambda at: (rows[at].local or 0, rows[at].accumulated or 0))
        return sorted({*worst, measured[-1]})
    reach = 3 if len(places) == 1 else 1
    near = {index for place in places for index in range(place - reach, place + reach + 1)}
    return sorted({*places, *near.intersection(measured)})


def _places(report: Report) -> list[int]:
    findings = report.findings
    causes = (finding_row(report, number) for number in range(1, len(findings) + 1))
    symptoms = (row_of(report.rows, finding.symptom) for finding in findings if finding.symptom)
    found = (place for place in itertools.chain(causes, symptoms) if place is not None)
    return list(dict.fromkeys(found))[:_MOST_PLACES]


def table_lines(report: Report, shown: Sequence[int], width: int) -> Iterator[Text]:
    """Lines are padded here rather than by rich's table, which takes many seconds over thousands of rows."""
    rows, headings = report.rows, HEADINGS[1:]
    texts = {index: cells(rows[index], len(report.findings) > 1) for index in shown}
    widths = [max(map(len, column)) for column in zip(headings, *texts.values(), strict=True)]
    while sum(widths) + len(widths) - 1 > width and max(widths[:3]) > 8:
        widths[max((0, 1, 2), key=lambda column: widths[column] * (0.7 if column == 0 else 1))] -= 1
    has_modules = any(rows[index].module for index in shown)
    gap = 2 if sum(widths) + 2 * len(widths) + (LEAST_MODULE_WIDTH if has_modules else -2) <= width else 1
    spare = width - sum(widths) - gap * len(widths)
    has_modules &= spare >= LEAST_MODULE_WIDTH
    names = short_names((rows[index].name for index in shown), widths[0], "..")
    modules = short_names((rows[index].module for index in shown), spare, "..") if has_modules else {}

    def line(row: Sequence[str], module: str, status_style: str = "") -> Text:
        fitted = [_fitted(text, widths[at], 3 <= at < _STATUS) for at, text in enumerate(row)]
        text = Text(" " * gap).join([*map(Text, fitted[:_STATUS]), Text(fitted[_STATUS], status_style), Text(module)])
        text.rstrip()
        return text

    heading = line(headings, "module" * has_modules)
    heading.style = "bold"
    yield heading
    following = 0
    for index in (*shown, len(rows)):
        if index > following:
            yield Text(f"... {counted(index - following, 'node')}", "dim")
        if index < len(rows):
            row = rows[index]
            text = line((names[row.name], *texts[index][1:]), modules.get(row.module, ""), STYLES.get(row.status, ""))
            text.style = "bold" if row.status == "cause" else ""
            yield text
        following = index + 1


def legend(report: Report, shown: Sequence[Row]) -> str:
    """What the reader needs for these rows, and no more."""
    seen = {label for row in shown for label in labels(row)} - {"ok"}
    sentences = [f"{label}: {meaning}." for label, meaning in MEANINGS.items() if label in seen]
    if len(report.findings) > 1 and any(row.finding for row in shown):
        sentences.append("The finding's number is in brackets.")
    sentences += [SIMULATED] if any(row.simulated for row in shown) else []
    sentences += [REPRO_FIGURES] if quotes_repro(report) else []
    return " ".join(sentences)


def _fitted(text: str, width: int, is_number: bool) -> str:
    text = text if len(text) <= width else text[: width - 2] + ".."
    return text.rjust(width) if is_number else text.ljust(width)
