"""One line for each finding, diagnosis and the workaround, with which the page and the viewer open."""

from __future__ import annotations

from collections.abc import Iterator

from ..core.results import Report
from ..core.text import counted, printable
from .names import short_names
from .workaround import is_found, workaround_text


def overview(report: Report, name_width: int) -> Iterator[tuple[str, str]]:
    """Each line's title and text, ready to print."""
    paths = {
        at: " > ".join([*item.cause.path, item.cause.name]) for at, item in enumerate(report.findings) if item.cause
    }
    names = short_names(paths.values(), name_width)
    for at, finding in enumerate(report.findings):
        where = f"{names[paths[at]]} ({finding.cause.op_type})" if finding.cause else "no one node"
        what = finding.kind.replace("_", " ") if finding.blame == "backend" else f"fp16 {finding.blame}"
        more = f" and {counted(len(finding.also), 'more place')}" if finding.also else ""
        yield f"Finding {at + 1}", printable(f"{what} at {where}{more}{'' if finding.verified else ', not verified'}")
    for diagnosis in report.diagnoses:
        yield "Diagnosis", printable(f"{diagnosis.kind}. {diagnosis.fix}")
    found = report.workaround
    if found and is_found(found):
        yield "Workaround", printable(workaround_text(found))
    elif report.findings:
        yield "Workaround", "none was found" if found else "run again with --workaround to look for one"
