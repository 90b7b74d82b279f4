"""The result, on a terminal or a pipe. Nothing from a model is ever read as markup."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.results import Finding, NodeRef, PrecisionReport, Report, Workaround
from ..core.text import budget_text, counted, first_few, printable, quoted
from .excerpt import chosen_rows, legend, table_lines
from .folder import PAGE
from .names import place_text
from .overview import UNCONFIRMED, finding_entries, next_step, own_summary, run_text, steps_text, stop_text
from .precision import COLUMNS, measurement_cells, weakly_typed_text
from .progress import progress_line
from .remarks import flowed, merged_warnings, notices
from .rows import origin_text
from .workaround import is_found, latency_text, runtime_of, workaround_text

__all__ = ["make_console", "print_report", "print_results", "progress_line"]

_VERDICT_STYLES = {"agree": "bold green", "fault": "bold red", "inconclusive": "bold yellow"}
_MOST_NOTICES, _MOST_WARNINGS, _LONGEST_WARNING = 10, 3, 200
_MOST_OTHER_PLACES = 4


def make_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_report(report: Report, console: Console, every_row: bool = False) -> None:
    print_results(report, console, range(len(report.rows)) if every_row else chosen_rows(report))
    console.print()
    _print_remarks(report, console)
    if not every_row:
        console.print(f"Full report: bisect-trt view {printable(shlex.quote(str(report.directory)))}", soft_wrap=True)
        if (page := report.directory / PAGE).exists():
            console.print(f"In a browser: {printable(str(page))}", soft_wrap=True)


def print_results(report: Report, console: Console, shown: Sequence[int] = ()) -> None:
    """The verdict, these rows of the table, and then each result in full."""
    _print_lead(report, console)
    if shown:
        console.print()
        for line in table_lines(report, shown, console.width):
            console.print(line, soft_wrap=True)
        for text in _wrapped(legend(report, [report.rows[index] for index in shown]), console.width):
            console.print(Text(text, "dim"))
    for number, finding in enumerate(report.findings, 1):
        _print_finding(report, number, finding, console)
    for diagnosis in report.diagnoses:
        console.print(Text(f"\nDiagnosis: {printable(diagnosis.kind)}", "bold"))
        repeated = diagnosis.evidence in report.summary
        _print_indented(console, *([] if repeated else [diagnosis.evidence]), diagnosis.fix)
    if report.precision:
        _print_precision(report.precision, console)
    if report.workaround:
        _print_workaround(report, report.workaround, console)


def _print_lead(report: Report, console: Console) -> None:
    """What is wrong, where, and what to do."""
    style = _VERDICT_STYLES.get(report.verdict, "")
    console.print(Text.assemble((f"{report.verdict.upper()}: ", style), printable(report.summary, True)))
    if len(report.findings) > 1:
        for entry in finding_entries(report, max(16, console.width - 50)):
            _print_labelled(console, entry.title, entry.text)
    elif report.findings:
        _print_labelled(console, "Where", origin_text(report, report.findings[0]))
    if report.steps:
        _print_labelled(console, "Loop", steps_text(report.steps))
    _print_labelled(console, "Incomplete", stop_text(report), "bold yellow")
    _print_labelled(console, "Next", next_step(report, report.directory), "bold cyan")


def _print_finding(report: Report, number: int, finding: Finding, console: Console) -> None:
    several = len(report.findings) > 1
    state = ("verified" if finding.verified else "NOT verified") + ("" if finding.confirmed else f", {UNCONFIRMED}")
    title = f"Finding {number}" if several else "Repro"
    path = printable(str(report.directory / finding.repro))
    console.print(
        Text.assemble((f"\n{title}: ", "bold"), f"{path} ({counted(len(finding.nodes), 'node')}, {state})"),
        soft_wrap=True,
    )
    origin = origin_text(report, finding)
    told = [own_summary(report, finding), origin and f"Where: {origin}"] if several else []
    if finding.cause is None and finding.nodes:
        told.append(f"The nodes are {_nodes_text(finding.nodes)}.")
    if finding.counterpart is not None and quoted(finding.counterpart) not in finding.summary:
        told.append(f"It was compared with {quoted(finding.counterpart)} of the good model.")
    if finding.also:
        told.append(f"The same fault is in {_nodes_text(finding.also)}.")
    _print_indented(console, *told, *finding.notes)
    if finding.retries:
        table = Table("interpreter", "runtime", "result", box=None, padding=(0, 0, 0, 2))
        for retry in finding.retries:
            table.add_row(*(Text(flowed(retry[key]), overflow="fold") for key in ("python", "runtime", "result")))
        console.print(table)
    if finding.zip:
        console.print(f"  To attach: {printable(str(report.directory / finding.zip))}", soft_wrap=True)


def _nodes_text(nodes: list[NodeRef]) -> str:
    return first_few([place_text(node) for node in nodes], _MOST_OTHER_PLACES)


def _print_precision(precision: PrecisionReport, console: Console) -> None:
    console.print(Text(f"\nPrecision, against a budget of {budget_text(precision.budget)}:", "bold"))
    table = Table(*COLUMNS, box=None, padding=(0, 0, 0, 2))
    for item, texts in zip(precision.measurements, measurement_cells(precision), strict=True):
        style = "bold green" if item.name == precision.recommended else ""
        table.add_row(*(Text(printable(text), overflow="fold") for text in texts), style=style)
    console.print(table)
    _print_indented(console, *precision.explanation)


def _print_workaround(report: Report, workaround: Workaround, console: Console) -> None:
    if not is_found(workaround):
        console.print(Text("\nNo workaround was found." + " Tried:" * bool(workaround.tried), "bold"))
        _print_indented(console, *workaround.tried)
        return
    layers = weakly_typed_text(report)
    what = workaround_text(workaround, report.directory, short=bool(layers))
    console.print(Text.assemble(("\nWorkaround: ", "bold"), printable(what)), soft_wrap=True)
    for part in workaround.parts:
        console.print(printable(f"  {report.directory / part.model} runs on {runtime_of(part)}"), soft_wrap=True)
    _print_indented(console, *workaround.changes, layers, latency_text(workaround))


def _print_remarks(report: Report, console: Console) -> None:
    notes, warnings = notices(report), merged_warnings(report.warnings)
    shown = notes[:_MOST_NOTICES] + [
        f"The backend warned: {textwrap.shorten(warning, _LONGEST_WARNING)}{others}"
        for warning, others in warnings[:_MOST_WARNINGS]
    ]
    if rest := len(notes) + len(warnings) - len(shown):
        shown.append(f"The full report has {rest:,} more.")
    for note in shown:
        _print_labelled(console, "Note", note, "yellow")
    if report.backend:
        console.print(Text(f"{printable(run_text(report))}.", "dim"))


def _print_labelled(console: Console, label: str, text: str, style: str = "bold") -> None:
    if text:
        printed = Text("\n".join(_wrapped(f"{label}: {flowed(text)}", console.width)))
        printed.stylize(style, 0, len(label) + 1)
        console.print(printed, soft_wrap=True)


def _print_indented(console: Console, *paragraphs: str) -> None:
    for paragraph in paragraphs:
        for line in _wrapped(flowed(paragraph), console.width - 2):
            console.print(f"  {line}", soft_wrap=True)


def _wrapped(text: str, width: int) -> list[str]:
    """Lines break only at spaces, so that a path or a flag can be copied."""
    return textwrap.wrap(text, max(1, width), break_long_words=False, break_on_hyphens=False)
