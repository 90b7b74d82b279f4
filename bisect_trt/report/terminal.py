"""The progress line and the result, on a terminal or a pipe. Nothing from a model is ever read as markup."""

from __future__ import annotations

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from textwrap import shorten

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ..core.progress import Suspicion
from ..core.results import Finding, PrecisionReport, Report, Row, Workaround
from ..core.text import budget_text, counted, error_text, listing, printable, shape_text
from .names import short_names
from .precision import COLUMNS, SIMULATED, measurement_cells, weakly_typed_text
from .workaround import is_found, latency_text, runtime_of, workaround_text

STATUS_STYLES = {
    "cause": "bold red",
    "symptom": "bold magenta",
    "involved": "red",
    "suspect": "yellow",
    "overflow": "yellow",
    "underflow": "yellow",
    "inherited": "cyan",
    "ok": "green",
    "unchecked": "dim",
    "folded": "dim",
}
_VERDICT_STYLES = {"agree": "bold green", "fault": "bold red", "inconclusive": "bold yellow"}
_HEADINGS = ("node", "operator", "shape", "local", "accum.", "zeros", "NaN", "status")
_MOST_ROWS = 20
_CONTEXT = 3


def make_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextlib.contextmanager
def progress_line(console: Console) -> Iterator[Callable[[str, int], None]]:
    """A spinner on a terminal, and one line for each phase elsewhere."""
    started, spinner = time.monotonic(), Spinner("dots")
    current, built = "Starting", 0
    shown: set[str] = set()

    def line() -> str:
        return f"[{time.monotonic() - started:3.0f} s, {counted(built, 'build')}] {current}"

    def render() -> Spinner:
        spinner.update(text=Text(line(), no_wrap=True, overflow="ellipsis"))
        return spinner

    def update(phase: str, builds: int) -> None:
        nonlocal current, built
        changed = phase != current
        current, built = phase, builds
        if isinstance(phase, Suspicion):
            if phase not in shown:
                console.print(Text(line(), "bold yellow"), soft_wrap=True)
            shown.add(phase)
        elif changed and not console.is_interactive:
            console.print(line(), soft_wrap=True)

    live = Live(console=console, get_renderable=render, transient=True, redirect_stdout=False, redirect_stderr=False)
    with live if console.is_interactive else contextlib.nullcontext():
        yield update


def cells(row: Row) -> tuple[str, ...]:
    """A row's texts, in the table's order."""
    shares = (
        "-" if share is None else "<1%" if 0 < share < 0.005 else f"{share:.0%}" for share in (row.zeros, row.nonfinite)
    )
    errors = ("~" * row.simulated + error_text(error) for error in (row.local, row.accumulated))
    operator = f"{row.op_type} on {row.provider}" if row.provider else row.op_type
    return printable(row.name), printable(operator), shape_text(row.shape), *errors, *shares, printable(row.status)


def print_report(report: Report, console: Console, every_row: bool = False) -> None:
    label = report.verdict.upper()
    console.print(
        Text.assemble((f"{label}: ", _VERDICT_STYLES.get(report.verdict, "")), printable(report.summary, True))
    )
    if report.rows:
        console.print()
        _print_table(report.rows, range(len(report.rows)) if every_row else _chosen(report.rows), console)
        if any(row.simulated for row in report.rows):
            console.print(Text(SIMULATED, "dim"))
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
    console.print()
    for notice in (
        *report.notices[:10],
        *(f"The backend warned: {shorten(warning, 200)}" for warning in report.warnings[:3]),
    ):
        console.print(Text.assemble(("Note: ", "yellow"), printable(notice)))
    if report.backend:
        facts = (
            f"{report.backend} against {report.reference}: {counted(report.probes, 'build')}, {report.seconds:.1f} s."
        )
        console.print(Text(printable(facts), "dim"))
    if not every_row:
        console.print(f"Full report: bisect-trt view {printable(shlex.quote(str(report.directory)))}", soft_wrap=True)


def _chosen(rows: Sequence[Row]) -> Sequence[int]:
    """The rows around each culprit or, in a healthy model, those with the largest errors."""
    if len(rows) <= _MOST_ROWS // 2:
        return range(len(rows))
    marked = [index for index, row in enumerate(rows) if row.status in ("cause", "symptom", "involved")][:6]
    marked = marked or [index for index, row in enumerate(rows) if row.kept][:3]
    if marked:
        return sorted(
            {near for index in marked for near in range(index - _CONTEXT, index + _CONTEXT + 1)} & {*range(len(rows))}
        )
    if len(rows) <= _MOST_ROWS:
        return range(len(rows))
    worst = sorted(range(len(rows)), key=lambda index: -(rows[index].local or 0))[: _MOST_ROWS // 2 - 2]
    return sorted({0, *worst, len(rows) - 1})


def _print_table(rows: Sequence[Row], shown: Sequence[int], console: Console) -> None:
    """Lines are padded here rather than by rich's table, which takes many seconds over thousands of rows."""
    texts = {index: cells(rows[index]) for index in shown}
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *texts.values(), strict=True)]
    while sum(widths) + len(widths) - 1 > console.width and max(widths[:3]) > 8:
        widths[max((0, 1, 2), key=lambda column: widths[column] * (0.7 if column == 0 else 1))] -= 1
    gap = "  " if sum(widths) + 2 * len(widths) - 2 <= console.width else " "

    names = short_names((rows[index].name for index in shown), widths[0], "..")
    texts = {index: (names[rows[index].name], *row[1:]) for index, row in texts.items()}

    def line(row: Sequence[str]) -> str:
        fitted = [
            text if len(text) <= width else text[: width - 2] + ".." for text, width in zip(row, widths, strict=True)
        ]
        return gap.join(
            text.rjust(widths[at]) if 3 <= at <= 6 else text.ljust(widths[at]) for at, text in enumerate(fitted)
        ).rstrip()

    lines, following = [Text(line(_HEADINGS), "bold")], 0
    for index in (*shown, len(rows)):
        if index > following:
            lines.append(Text(f"... {counted(index - following, 'node')}", "dim"))
        if index < len(rows):
            status = rows[index].status
            text = Text(line(texts[index]), "bold" if status == "cause" else "")
            text.stylize(STATUS_STYLES.get(status, ""), -len(texts[index][-1]))
            lines.append(text)
        following = index + 1
    for text in lines:
        console.print(text, soft_wrap=True)


def _print_finding(report: Report, number: int, finding: Finding, console: Console) -> None:
    several = len(report.findings) > 1
    state = "verified" if finding.verified else "NOT verified"
    title = f"Finding {number}" if several else "Repro"
    path = printable(str(report.directory / finding.repro))
    console.print(
        Text.assemble((f"\n{title}: ", "bold"), f"{path} ({counted(len(finding.nodes), 'node')}, {state})"),
        soft_wrap=True,
    )
    also = [f"The same fault is in {listing(' > '.join([*node.path, node.name]) for node in finding.also)}."]
    _print_indented(console, *([finding.summary] if several else []), *(also if finding.also else []), *finding.notes)
    if finding.retries:
        table = Table("interpreter", "runtime", "result", box=None, padding=(0, 0, 0, 2))
        for retry in finding.retries:
            table.add_row(*(Text(printable(retry[key]), overflow="fold") for key in ("python", "runtime", "result")))
        console.print(table)
    if finding.zip:
        console.print(f"  To attach: {printable(str(report.directory / finding.zip))}", soft_wrap=True)


def _print_precision(precision: PrecisionReport, console: Console) -> None:
    console.print(Text(f"\nPrecision, against a budget of {budget_text(precision.budget)}:", "bold"))
    table = Table(*COLUMNS, box=None, padding=(0, 0, 0, 2))
    for texts in measurement_cells(precision):
        table.add_row(*(Text(printable(text), overflow="fold") for text in texts))
    console.print(table)
    _print_indented(console, *precision.explanation)


def _print_workaround(report: Report, workaround: Workaround, console: Console) -> None:
    if not is_found(workaround):
        console.print(Text("\nNo workaround was found. Tried:", "bold"))
        _print_indented(console, *workaround.tried)
        return
    layers = weakly_typed_text(report)
    what = workaround_text(workaround, report.directory, bool(layers))
    console.print(Text.assemble(("\nWorkaround: ", "bold"), printable(what)), soft_wrap=True)
    for part in workaround.parts:
        console.print(printable(f"  {report.directory / part.model} runs on {runtime_of(part)}"), soft_wrap=True)
    _print_indented(console, *workaround.changes, layers, latency_text(workaround))


def _print_indented(console: Console, *paragraphs: str) -> None:
    for paragraph in filter(None, paragraphs):
        for line in Text(printable(paragraph)).wrap(console, console.width - 2):
            console.print(f"  {line.plain.rstrip()}", soft_wrap=True)
