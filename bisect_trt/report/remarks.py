"""The notes and warnings that close a report."""

from __future__ import annotations

from collections.abc import Iterable

from ..core.results import Report
from ..core.text import first_few, printable
from .overview import stop_text

# Two warnings are one if at most this share of their words differ.
_NAMES_SHARE = 0.2
_MOST_NAMES = 6


def flowed(text: str) -> str:
    """Prose on one line. A backend's messages come with line breaks, which are not spelt out as those in names are."""
    return printable(text.strip("\n").replace("\n", " "))


def notices(report: Report) -> list[str]:
    """All but the one that the views show above the table."""
    lifted = stop_text(report)
    return [notice for notice in report.notices if notice != lifted]


def merged_warnings(warnings: Iterable[str]) -> list[tuple[str, str]]:
    """A warning that comes for each input or layer is told once, with a sentence that names the others."""
    groups: list[tuple[str, list[str]]] = []
    for warning in dict.fromkeys(warnings):
        for first, names in groups:
            if name := _differing_word(first.split(), warning.split()):
                names.append(name)
                break
        else:
            groups.append((warning, []))
    return [
        (flowed(first), printable(f" The same for {first_few(names, _MOST_NAMES)}.") if names else "")
        for first, names in groups
    ]


def warning_texts(report: Report) -> list[str]:
    return [warning + others for warning, others in merged_warnings(report.warnings)]


def _differing_word(first: list[str], other: list[str]) -> str | None:
    if len(first) != len(other):
        return None
    words = [word for known, word in zip(first, other, strict=True) if word != known]
    return words[0].rstrip(".,:;") if 0 < len(words) <= _NAMES_SHARE * len(first) else None
