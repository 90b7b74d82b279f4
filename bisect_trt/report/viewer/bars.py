"""The lines above and below the panes."""

from __future__ import annotations

from rich.text import Text

from ...core.results import Report
from ...core.text import counted, printable
from ..overview import next_step, overview, stop_text
from ..remarks import flowed
from ..workaround import is_found

_VERDICT_COLOURS = {"agree": "green", "fault": "red", "inconclusive": "yellow"}
_HINTS = {
    "]": "suspect",
    "p": "producer",
    "c": "consumer",
    "/": "search",
    "f": "filter",
    "s": "sort",
    "Enter": "detail",
    "v": "findings",
    "?": "keys",
    "q": "quit",
}
_FIRST_TO_GO = ("c", "p", "f", "s", "Enter", "/", "]", "v")


def verdict_line(report: Report) -> Text:
    label = f" {printable(report.verdict.upper())} ", f"bold reverse {_VERDICT_COLOURS.get(report.verdict, '')}"
    count = f"{counted(len(report.findings), 'finding')}. " if len(report.findings) > 1 else ""
    return Text.assemble(label, " ", (count, "bold"), flowed(report.summary))


def overview_lines(report: Report, width: int, most: int) -> Text:
    """The last line is the workaround or the next step, and always has room."""
    lines = [Text(flowed(stop), "yellow")] if (stop := stop_text(report)) else []
    lines += (Text.assemble((f"{title}: ", "bold"), text) for title, text, _ in overview(report, max(16, width - 50)))
    if not (report.workaround and is_found(report.workaround)) and (step := next_step(report)):
        lines.append(Text.assemble(("Next: ", "bold cyan"), flowed(step)))
    if len(lines) > most:
        lines[most - 2 : -1] = [Text(f"{len(lines) - most + 1} more; v shows them all", "dim")]
    return Text("\n").join(lines)


def key_hints(width: int) -> Text:
    """As many of the main keys as fit."""
    for dropped in range(len(_FIRST_TO_GO) + 1):
        keys = (key for key in _HINTS if key not in _FIRST_TO_GO[:dropped])
        line = Text("  ").join(Text.assemble((key, "bold cyan"), " ", _HINTS[key]) for key in keys)
        if len(line) < width:
            break
    return line


def prompt_line(name: str, query: str, width: int) -> Text:
    examples = "" if query else " words, op:Conv, status:suspect, module:attn, local>1e-3"
    visible = query[-max(1, width - len(name) - 4) :]
    return Text.assemble((f"{name}: ", "bold cyan"), visible, (" ", "reverse"), (examples, "dim"))
