"""Turn what the search found into the report's verdict, summary and table."""

from __future__ import annotations

from collections.abc import Iterator

from ..core.results import Report, Status
from ..core.text import first_few, quoted, shape_text
from ..data.dataset import Dataset
from ..studies.caveats import caveats
from ..studies.locate.investigation import Investigation
from ..studies.providers import mark_providers
from ..studies.samples import Samples
from ..studies.sentences import agreement


def conclude(
    report: Report, investigation: Investigation, cases: Dataset, build_only: bool, stopped: str | None
) -> None:
    """`stopped` says why the search ended early and how far it got, if it did."""
    _mark_rows(investigation)
    report.rows = list(investigation.rows.values())
    if investigation.whole is not None and investigation.bench.runtime.has_builder:
        report.notices += mark_providers(report.rows, investigation.whole.result)
    title, doubt = investigation.bench.runtime.title, investigation.doubt
    doubt = stopped or doubt
    if report.findings or report.diagnoses:
        report.verdict = "fault"
        report.summary = report.findings[0].summary if report.findings else report.diagnoses[0].evidence
        if len(report.findings) > 1:
            report.summary = f"{report.summary.rstrip('.')} (finding 1 of {len(report.findings)})."
        if doubt:
            report.notices.append(f"There may be more faults. {doubt}")
    elif doubt:
        report.summary = doubt
    elif build_only:
        report.verdict, report.summary = "agree", f"{title} builds the model. It was not run."
    elif investigation.checked is None:
        report.summary = (
            f"{title} builds the model, but there is no GPU to run it on, so its results are unchecked. "
            "Run this on a machine with one, or pass --build-only."
        )
    else:
        report.verdict = "agree"
        report.summary = agreement(investigation.checked, title, investigation.amplified, investigation.rows)
    if report.verdict == "agree":
        report.caveats = [*caveats(investigation, cases), *_range_caveat(cases)]
        report.summary = " ".join([report.summary, *report.caveats])


def sample_notice(samples: Samples, index: int) -> list[str]:
    """Which of several samples the report is about, and how the others did."""
    verbs = {
        "agree": ("agrees", "agree"),
        "fault": ("fails", "fail"),
        "inconclusive": ("is undecided", "are undecided"),
    }
    tally = ", ".join(f"{count:,} {forms[count > 1]}" for key, forms in verbs.items() if (count := samples.count(key)))
    role = {
        "fault": "the smallest that fails clearly",
        "inconclusive": "the one that this verdict is about",
        "agree": "the one in the table",
    }[samples.results[index].verdict]
    total = len(samples.results)
    return [f"Sample {index + 1} of {total}{samples.file_of(index)} is {role}; {tally}."] if total > 1 else []


def _range_caveat(cases: Dataset) -> Iterator[str]:
    ranges = [
        f"{quoted(name)} {shape_text(low)} to {shape_text(high)}" for name, (low, _, high) in cases.widened.items()
    ]
    if ranges:
        yield (
            f"The profile was made to cover the data ({first_few(ranges, 4)}), "
            "and another one may get other kernels: give yours with --min-shapes and --max-shapes."
        )


def _mark_rows(investigation: Investigation) -> None:
    rows = {node.position[0]: row for node, row in investigation.rows.items()}
    by_name = {row.name: row for row in rows.values()}
    for fault in reversed(investigation.faults):
        involved = fault.members if fault.cause else []
        marks: list[tuple[Status, list]] = [
            ("involved", involved),
            ("symptom", [fault.symptom]),
            ("cause", [fault.cause]),
        ]
        for status, nodes in marks:
            for row in (rows.get(node.position[0]) for node in nodes if node):
                if row is not None and row.status != "cause":
                    row.status, row.kind = status, fault.kind
        for other in fault.also:
            row = by_name.get([*other.path, other.name][0])
            if row is not None:
                row.status, row.kind = "cause", fault.kind
