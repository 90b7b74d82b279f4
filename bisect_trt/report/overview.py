"""What every view opens with: whether the search ended, a line for each result, and the one next step."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..core.results import Finding, Measurement, Report, Steps
from ..core.text import counted, printable, quoted
from .names import module_text, node_path, place_text, short_names
from .workaround import is_found, leaves_tensorrt, workaround_text

# Folders of every version have why a search ended early in the notice that starts so.
MORE_FAULTS = "There may be more faults."
UNCONFIRMED = "not yet confirmed in the untouched model"


class Entry(NamedTuple):
    """`anchor` names the part of the page that tells more."""

    title: str
    text: str
    anchor: str


def stop_text(report: Report) -> str:
    """Why the findings may not be all. With nothing found, the summary says so itself."""
    if notice := next((notice for notice in report.notices if notice.startswith(MORE_FAULTS)), None):
        return notice
    if not report.complete and (report.findings or report.diagnoses):
        return f"{MORE_FAULTS} The run was stopped, or has not ended yet."
    return ""


def overview(report: Report, name_width: int) -> Iterator[Entry]:
    """Ready to print. The workaround comes last."""
    yield from finding_entries(report, name_width)
    for number, diagnosis in enumerate(report.diagnoses, 1):
        yield Entry("Diagnosis", printable(f"{diagnosis.kind}. {diagnosis.fix}"), f"diagnosis-{number}")
    if report.steps:
        yield Entry("Loop", steps_text(report.steps), "")
    if best := _recommendation(report):
        yield Entry("Recommended", printable(_model_text(best, Path())), "precision")
    if found := report.workaround:
        text = printable(workaround_text(found)) if is_found(found) else "none was found"
        yield Entry("Workaround", text, "workaround")


def finding_entries(report: Report, name_width: int) -> Iterator[Entry]:
    names = short_names((node_path(finding.cause) for finding in report.findings if finding.cause), name_width, "..")
    for number, finding in enumerate(report.findings, 1):
        text = finding.kind.replace("_", " ") if finding.blame == "backend" else f"fp16 {finding.blame}"
        if cause := finding.cause:
            text += f" at {names[node_path(cause)]} ({cause.op_type}){module_text(cause)}"
        else:
            text += f" in a group of {counted(len(finding.nodes), 'node')}"
        text += f" and {counted(len(finding.also), 'more place')}" if finding.also else ""
        text += "" if finding.verified else ", not verified"
        text += "" if finding.confirmed else f", {UNCONFIRMED}"
        yield Entry(f"Finding {number}", printable(text), f"finding-{number}")


def own_summary(report: Report, finding: Finding) -> str:
    """Empty for the finding that the headline tells of."""
    return "" if report.summary.startswith(finding.summary.rstrip(".")) else finding.summary


def run_text(report: Report) -> str:
    """The two sides, and what comparing them took. A diff builds nothing."""
    sides = report.backend and f"{report.backend} against {report.reference}: "
    builds = f"{counted(report.probes, 'build')}, " if report.probes else ""
    return f"{sides}{builds}{report.seconds:.1f} s"


def steps_text(steps: Steps) -> str:
    count = counted(steps.count, "step")
    if steps.first_difference is None:
        return f"{count}, with no difference."
    margin = "" if steps.margin is None else f", where the best two tokens are {steps.margin:.2g} apart"
    return f"{count}. The first difference is at step {steps.first_difference:,}{margin}."


def next_step(report: Report, folder: Path = Path()) -> str:
    """The one thing to do now, if the summary does not say it. Files are named from `folder`."""
    workaround, first = report.workaround, next(iter(report.findings), None)
    best = None if first or report.verdict == "inconclusive" else _recommendation(report)
    if best and not (workaround and best.file and best.file == workaround.model):
        return f"Use {_model_text(best, folder)}, the smallest that meets the budget."
    if workaround and is_found(workaround) and not leaves_tensorrt(workaround):
        return f"{'Use' if workaround.verified else 'Try'} {workaround_text(workaround, folder, short=True)}."
    if first is None:
        return report.diagnoses[0].fix if report.diagnoses and workaround is None else ""
    if first.cause and first.counterpart is not None:
        return f"See how the conversion wrote {place_text(first.cause)}: it should give {quoted(first.counterpart)}."
    # A run that did not end may have been given --workaround, and not have got to it.
    if not report.complete:
        return "Run again, and let the search end."
    if workaround is None:
        return "Run again with --workaround, to look for a model that works."
    lost = "No part of the model could stay on TensorRT. " if leaves_tensorrt(workaround) else ""
    return lost + _without_workaround(first, folder)


def _without_workaround(finding: Finding, folder: Path) -> str:
    if finding.cause is None:
        return f"Run again on {folder / finding.repro}, to narrow the fault to one node."
    if finding.category == "bug" and finding.zip:
        return f"Attach {folder / finding.zip} to a bug report, and try a later version with --retry-with."
    if finding.blame != "backend":
        return f"Rescale the input of {place_text(finding.cause)}, or build in fp32."
    return f"Change {place_text(finding.cause)} in the model, as the finding says, and export again."


def _recommendation(report: Report) -> Measurement | None:
    precision = report.precision
    named = [item for item in precision.measurements if item.name == precision.recommended] if precision else []
    return named[-1] if named else None


def _model_text(model: Measurement, folder: Path) -> str:
    return f"{model.name} ({folder / model.file})" if model.file else model.name
