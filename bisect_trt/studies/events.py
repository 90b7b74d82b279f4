"""What a study tells the run, as soon as it knows. The run alone decides the verdict, and writes the folder.

A study is a generator of these events. It does not catch Ctrl-C or the time limit, which pass through it to the run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..core.results import Diagnosis, Finding, PrecisionReport, Row, SampleResult, Steps, Workaround


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Agreement:
    """Evidence that the subject is right. It is the verdict only if no fault or doubt comes."""

    summary: str
    caveats: Sequence[str] = ()


@dataclass(frozen=True)
class Doubt:
    """Why the subject cannot be called right, whatever else agrees."""

    text: str


@dataclass(frozen=True)
class Miss:
    """A fault with no node and no diagnosis, such as a budget that is not met."""

    summary: str


@dataclass(frozen=True)
class Findings:
    """All findings so far, whose files are written. They replace the earlier ones."""

    findings: Sequence[Finding]


@dataclass(frozen=True)
class Table:
    """The rows, and the name of the sample that they are of. Rows may still be filled in."""

    rows: Sequence[Row]
    sample: str = ""


@dataclass(frozen=True)
class Samples:
    """A verdict for each sample. They may still change."""

    results: list[SampleResult]


@dataclass(frozen=True)
class IfStopped:
    """What to report if the run is stopped from now on. `salvage` may be stopped in turn, and is then called again."""

    salvage: Callable[[], Iterable[Event]] = tuple


Event = (
    Notice
    | Agreement
    | Doubt
    | Miss
    | Findings
    | Table
    | Samples
    | IfStopped
    | Diagnosis
    | Workaround
    | PrecisionReport
    | Steps
)
Events = Iterator[Event]
