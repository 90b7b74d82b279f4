"""What a row's status means, how bad it is, and its colour on a terminal."""

from __future__ import annotations

from typing import NamedTuple

from ..core.results import Row


class _Status(NamedTuple):
    style: str
    meaning: str


# From the worst down.
_STATUSES = {
    "cause": _Status("bold red", "the node at fault"),
    "symptom": _Status("bold magenta", "where the fault shows"),
    "involved": _Status("red", "part of a finding's repro"),
    "suspect": _Status("yellow", "looked wrong, but no repro shows it"),
    "overflow": _Status("yellow", "too large for fp16"),
    "underflow": _Status("yellow", "too small for fp16"),
    "inherited": _Status("cyan", "off because its input is"),
    "ok": _Status("green", "right, given its input"),
    "unchecked": _Status("dim", "not judged"),
    "folded": _Status("dim", "arithmetic on constants and shapes, which the builder does"),
}
SEVERITY = {status: rank for rank, status in enumerate(_STATUSES)}
SUSPECTS = tuple(_STATUSES)[: SEVERITY["inherited"]]
STYLES = {status: known.style for status, known in _STATUSES.items()}
KEPT = "kept"
MEANINGS = {status: known.meaning for status, known in _STATUSES.items()} | {KEPT: "held in higher precision"}


def labels(row: Row) -> tuple[str, ...]:
    """The keys of MEANINGS that apply to the row."""
    return (row.status, KEPT) if row.kept else (row.status,)
