"""The rows of a diff: one for each node of the other model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...compare.detail import describe
from ...compare.metrics import classify, relative_error
from ...core.results import Row
from ...model.graph import Node
from ..locate.table import blank_rows, set_outline
from .alignment import Alignment
from .places import Place

# Describing a tensor takes longer than most nodes do, so only the faults and the largest errors get charts.
_MOST_DESCRIBED = 64
_NEGLIGIBLE = 1e-5


def diff_rows(alignment: Alignment, findings: Sequence[Sequence[Place]] = ()) -> list[Row]:
    """`findings` has the places of each. A node with no match is "ok" if it is part of a stretch that has one."""
    graph, other, matches = alignment.graph, alignment.other, alignment.matches
    rows, shown = blank_rows(other), {}
    places = {place.stretch.name: place for group in findings for place in group}
    tainted = set(graph.descendants(graph.producer[name] for name in places if matches[name].pinned))
    for node in graph.ancestors(name for name, match in matches.items() if not match.pinned):
        if node in rows:
            rows[node].status = "ok"
    for node, row in rows.items():
        if matched := [name for name in node.outputs if name in matches]:
            shown[node] = name = max(matched, key=lambda name: (name in places, matches[name].error))
            if matches[name].pinned:
                row.status = "unchecked"
            row.local = places[name].error if name in places else None if matches[name].pinned else matches[name].error
            if name not in other.guessed:
                _fill(row, alignment, name, node in tainted)
    causes = {graph.producer[name] for name in places}
    for node in sorted(shown, key=lambda node: (node not in causes, -(rows[node].local or 0)))[:_MOST_DESCRIBED]:
        if (name := shown[node]) not in other.guessed:
            rows[node].detail = describe(name, alignment.expected(name), other.lookup(name).data, in_full=True)
    for number, group in reversed(list(enumerate(findings, 1))):
        for place in group:
            _mark(rows, place, number)
    return list(rows.values())


def _fill(row: Row, alignment: Alignment, name: str, tainted: bool) -> None:
    expected, actual = alignment.expected(name), alignment.other.lookup(name).data
    if len(row.outputs) > 1:
        set_outline(row, alignment.other, name)
    row.accumulated = 0.0 if np.array_equal(expected, actual) else relative_error(expected, actual)
    if tainted and row.accumulated > max(3 * (row.local or 0), _NEGLIGIBLE):
        row.status, row.kind = "inherited", "mismatch" if row.accumulated < 0.5 else classify(expected, actual)
    if actual.size and actual.dtype != object:
        row.zeros = 1 - np.count_nonzero(actual) / actual.size
        row.nonfinite = 1 - np.count_nonzero(np.isfinite(actual)) / actual.size


def _mark(rows: dict[Node, Row], place: Place, number: int) -> None:
    for node in place.stretch.nodes:
        if node in rows and (node is place.cause or rows[node].status != "cause"):
            rows[node].status = "cause" if node is place.cause else "involved"
            rows[node].kind, rows[node].finding = place.kind, number
