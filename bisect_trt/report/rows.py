"""The table's rows: their texts, which are to blame, which are connected, which match, and in what order."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ..core.results import Finding, NodeRef, Report, Row
from ..core.text import error_text, printable, shape_text
from .names import row_name
from .statuses import SEVERITY, SUSPECTS, labels

HEADINGS = ("#", "node", "operator", "shape", "local", "accum.", "zeros", "NaN", "status")
LEAST_MODULE_WIDTH = 12
HIDDEN_FAULT = "Exposing every tensor hides this fault, so these numbers may not show it."
REPRO_FIGURES = "A finding quotes the shapes and errors of its repro, and the table those of the whole model."

_KEYS: dict[str, Callable[[Row], Any]] = {
    "node": lambda row: row.name.casefold(),
    "operator": lambda row: row.op_type.casefold(),
    "shape": lambda row: None if row.shape is None else -math.prod(size or 0 for size in row.shape),
    "local": lambda row: _largest_first(row.local),
    "accum.": lambda row: _largest_first(row.accumulated),
    "zeros": lambda row: _largest_first(row.zeros),
    "NaN": lambda row: _largest_first(row.nonfinite),
    "status": lambda row: SEVERITY.get(row.status),
}
_MEASURES = {"local": "local", "accum": "accumulated", "zeros": "zeros", "nan": "nonfinite"}
_BOUND = re.compile(r"(local|accum|zeros|nan)\.?([<>])(.+)")


def cells(row: Row, numbered: bool = False) -> tuple[str, ...]:
    """A row's texts, under all the headings but the first. With `numbered`, the status has the row's finding."""
    shares = (
        "-" if share is None else "<1%" if 0 < share < 0.005 else f"{share:.0%}" for share in (row.zeros, row.nonfinite)
    )
    errors = ("~" * (row.simulated and error is not None) + error_text(error) for error in (row.local, row.accumulated))
    operator = f"{row.op_type} on {row.provider}" if row.provider else row.op_type
    return printable(row.name), printable(operator), shape_text(row.shape), *errors, *shares, status_text(row, numbered)


def status_text(row: Row, numbered: bool) -> str:
    return printable(", ".join(labels(row)) + (f" [{row.finding}]" if numbered and row.finding else ""))


def is_measured(row: Row) -> bool:
    return row.local is not None or row.accumulated is not None


def culprit(rows: Sequence[Row]) -> int | None:
    """The first of the rows that are most to blame, in the first finding that has one."""
    suspects = [index for index, row in enumerate(rows) if row.status in SUSPECTS]
    return min(suspects, key=lambda at: (rows[at].finding or math.inf, SEVERITY[rows[at].status]), default=None)


def row_of(rows: Sequence[Row], node: NodeRef) -> int | None:
    name = row_name(node)
    return next((index for index, row in enumerate(rows) if row.name == name), None)


def finding_row(report: Report, number: int) -> int | None:
    """The row of the finding's cause or, if it has none, of the first of its nodes."""
    rows, finding = report.rows, report.findings[number - 1]
    place = row_of(rows, finding.cause) if finding.cause else None
    return next((index for index, row in enumerate(rows) if row.finding == number), None) if place is None else place


def belongs(row: Row, number: int, finding: Finding) -> bool:
    """One node can be the cause of several findings, of which its row names the first."""
    return row.finding == number or (finding.cause is not None and row_name(finding.cause) == row.name)


def source_of(report: Report, node: NodeRef) -> str:
    """In an earlier version's folder, only the rows have one."""
    place = None if node.source else row_of(report.rows, node)
    return node.source if place is None else report.rows[place].source


def origin_text(report: Report, finding: Finding) -> str:
    """Where the cause is in the author's code, as far as the summary has not said so."""
    if finding.cause is None:
        return ""
    module = finding.cause.module and f"`{finding.cause.module}`"
    return ", ".join(filter(None, ("" if module in finding.summary else module, source_of(report, finding.cause))))


def quotes_repro(report: Report) -> bool:
    """Whether a summary has figures that were taken on a repro, which is often smaller than the model."""
    return any(
        finding.cause
        and finding.counterpart is None
        and finding.blame == "backend"
        and (finding.kind in ("mismatch", "shape") or finding.symptom != finding.cause)
        for finding in report.findings
    )


def _largest_first(measure: float | None) -> float | None:
    if measure is None:
        return None
    return -math.inf if math.isnan(measure) else -measure


class RowIndex:
    """Rows are known by their place in the graph. Each look-up table is built when it is first needed."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows

    def ordered(self, heading: str, reverse: bool) -> list[int]:
        """The worst or largest first, and names from A to Z. Rows without a value stay last either way."""
        keys = list(map(_KEYS[heading], self.rows)) if heading in _KEYS else list(range(len(self.rows)))
        known = [index for index, key in enumerate(keys) if key is not None]
        known.sort(key=keys.__getitem__, reverse=reverse)
        return known + [index for index, key in enumerate(keys) if key is None]

    def matching(self, query: str, among: Sequence[int]) -> list[int]:
        """The rows that meet every word of the query."""
        for word in query.casefold().split():
            among = list(filter(self._test(word), among))
        return list(among)

    def producers(self, index: int) -> list[int]:
        return self._worst_first([self._writer[name] for name in self.rows[index].inputs if name in self._writer])

    def consumers(self, index: int) -> list[int]:
        return self._worst_first([other for name in self.rows[index].outputs for other in self._readers.get(name, ())])

    def _worst_first(self, indices: list[int]) -> list[int]:
        """So that one key follows an error through the graph."""
        return sorted(dict.fromkeys(indices), key=lambda index: _largest_first(self.rows[index].accumulated) or 0)

    def _test(self, word: str) -> Callable[[int], bool]:
        rows = self.rows
        field, _, value = word.partition(":")
        if field == "op" and value:
            return lambda index: rows[index].op_type.casefold() == value
        if field == "status" and value:
            return lambda index: any(label.startswith(value) for label in labels(rows[index]))
        if field == "module" and value:
            return lambda index: value in rows[index].module.casefold()
        if field == "finding" and value:
            return lambda index: str(rows[index].finding) == value
        if bound := _BOUND.fullmatch(word):
            with contextlib.suppress(ValueError):
                measure, sign = _MEASURES[bound[1]], 1 if bound[2] == ">" else -1
                limit = float(bound[3][:-1]) / 100 if bound[3].endswith("%") else float(bound[3])
                return lambda index: (found := getattr(rows[index], measure)) is not None and sign * (found - limit) > 0
        texts = self._texts
        return lambda index: word in texts[index]

    @cached_property
    def _texts(self) -> list[str]:
        return [
            printable(" ".join((row.name, row.op_type, *labels(row), row.module, row.source, *row.outputs))).casefold()
            for row in self.rows
        ]

    @cached_property
    def _writer(self) -> dict[str, int]:
        return {name: index for index, row in enumerate(self.rows) for name in row.outputs if name}

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        readers: dict[str, list[int]] = {}
        for index, row in enumerate(self.rows):
            for name in filter(None, row.inputs):
                readers.setdefault(name, []).append(index)
        return readers
