"""The two sheets that cover the table: the findings in full, and the keys."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import ClassVar

from rich.console import Console
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static

from ...core.results import Report
from ...core.text import printable
from ..names import place_text
from ..overview import run_text
from ..remarks import flowed, notices, warning_texts
from ..statuses import MEANINGS
from ..terminal import print_results

_HELP = {
    "Move": {
        "↑ ↓ j k": "one row; also PgUp, PgDn, Home, End and the mouse",
        "] [": "the next or the previous suspect",
        "x 1-9": "the culprit; that of a finding",
        "p c": "a producer or a consumer, the one with the largest error first",
        "a": "another of those producers or consumers",
        "b": "back to where the last jump began",
    },
    "Find": {
        "/ n N": "search; the next or the previous match",
        "f o": "filter; only the suspects",
        "s S r": "sort by the next or the previous column; reverse",
        "Esc": "drop the search and the filters",
        "queries": "words, op:Conv, status:ok, local>1e-3, accum<1, zeros>90%, nan>0,",
        "": "module:attn, finding:2",
    },
    "Read": {
        "Enter Tab": "enlarge the detail pane; move into it to scroll",
        "v g ? q": "the findings in full; a plot of the ranges; these keys; quit",
    },
    "Columns": {
        "local": "the relative error that this node adds",
        "accum.": "the relative error of its output, with what it inherits",
        "zeros NaN": "shares of the backend's elements that are zero, or not finite",
    },
    "Statuses": MEANINGS,
}


class Sheet(ModalScreen[None]):
    """`write` gives the text for a width."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,v,g,question_mark,enter", "dismiss")]

    def __init__(self, title: str, write: Callable[[int], Text]) -> None:
        super().__init__()
        self._heading, self._write = title, write

    def compose(self) -> ComposeResult:
        with VerticalScroll() as frame:
            frame.border_title, frame.border_subtitle = self._heading, "Esc closes"
            yield Static(markup=False)

    def on_resize(self) -> None:
        # The border, the padding and the scroll bar take five columns.
        self.query_one(Static).update(self._write(max(20, self.size.width - 5)))


def help_text(width: int) -> Text:
    lines = []
    for title, entries in _HELP.items():
        lines.append(Text(title, "bold"))
        lines += (Text.assemble((f"{keys:<10}", "cyan"), meaning) for keys, meaning in entries.items())
    return Text("\n").join(lines)


def findings_text(report: Report, width: int) -> Text:
    """What the run printed, followed by what it left out for want of room."""
    printed = io.StringIO()
    console = Console(
        file=printed,
        width=width,
        force_terminal=True,
        color_system="standard",
        markup=False,
        highlight=False,
        emoji=False,
    )
    print_results(report, console)
    sections = {
        f"The backend's words for finding {number}": (finding.log_tail or finding.message).splitlines()
        for number, finding in enumerate(report.findings, 1)
    }
    facts = {"model": report.model, "inputs": report.sample, "flags": " ".join(report.flags), **report.environment}
    if precision := report.precision:
        for title, nodes in (("In higher precision", precision.kept), ("What loses most", precision.ranking)):
            sections[title] = [f"{place_text(node)}, {node.reason}" for node in nodes]
    sections["Notes"], sections["The backend's warnings"] = list(map(flowed, notices(report))), warning_texts(report)
    facts["run"] = run_text(report)
    sections["Environment"] = [f"{name}: {value}" for name, value in facts.items() if value]
    text = Text.from_ansi(printed.getvalue().rstrip())
    for title, lines in sections.items():
        if lines:
            text.append(f"\n\n{title}", "bold")
            text.append("".join(f"\n  {printable(line)}" for line in lines))
    return text
