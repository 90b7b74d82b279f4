"""Questions about the table's rows: which is the culprit, which are connected, which match, and in what order."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ...core.results import Finding, Row
from ...core.text import printable

HEADINGS = ("#", "node", "operator", "shape", "local", "accum.", "zeros", "NaN", "status")
SUSPECTS = ("cause", "symptom", "involved", "suspect", "overflow", "underflow")
SEVERITY = {status: rank for rank, status in enumerate((*SUSPECTS, "inherited", "ok", "unchecked"))}
HIDDEN_FAULT = "Exposing every tensor hides this fault, so these numbers may not show it."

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


def culprit(rows: Sequence[Row]) -> int | None:
    """The first of the rows that are most to blame, if any is."""
    suspects = [index for index, row in enumerate(rows) if row.status in SUSPECTS]
    return min(suspects, key=lambda index: SEVERITY[rows[index].status], default=None)


def cause_name(finding: Finding) -> str | None:
    """The name of the cause's row. A node inside a body has none of its own, and takes that of the outermost node."""
    return [*finding.cause.path, finding.cause.name][0] if finding.cause else None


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
            return lambda index: rows[index].status.startswith(value)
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
            printable(" ".join((row.name, row.op_type, row.status, row.source, *row.outputs))).casefold()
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
