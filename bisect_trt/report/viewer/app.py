"""The viewer's screen and keys. Text from a report reaches it only as rich Text, which is never read as markup."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import ClassVar

from rich.color import parse_rgb_hex
from rich.terminal_theme import TerminalTheme
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.widgets import Static

from ...core.results import Report
from ...core.text import printable, quoted
from ..rows import HEADINGS, RowIndex, culprit, finding_row, is_measured
from ..statuses import SUSPECTS
from .bars import key_hints, overview_lines, prompt_line, verdict_line
from .detail import Detail
from .ranges import ranges_text
from .sheets import Sheet, findings_text, help_text
from .table import Table

_WIDE = 160
_SORTS = ("#", "local", "accum.", "zeros", "NaN", "status", "node", "operator", "shape")
# Textual's own palette has one colour for red and magenta, which here tell a cause from a symptom.
_COLOURS = ("14171c", "ff7b72", "56d364", "e3b341", "6cb0ff", "d2a8ff", "56c8d8", "e3e7ec")
_PALETTE = TerminalTheme((18, 18, 18), (224, 224, 224), [parse_rgb_hex(colour) for colour in _COLOURS])


class Viewer(App[None]):
    TITLE = "bisect-trt"
    CSS_PATH = "viewer.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Table, VerticalScroll"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right_square_bracket", "suspect(1)"),
        Binding("left_square_bracket", "suspect(-1)"),
        Binding("x", "culprit"),
        *(Binding(str(number), f"finding({number})") for number in range(1, 10)),
        Binding("p", "neighbour('producer')"),
        Binding("c", "neighbour('consumer')"),
        Binding("a", "another"),
        Binding("b,backspace", "retrace"),
        Binding("slash", "ask('search')"),
        Binding("n", "match(1)"),
        Binding("N", "match(-1)"),
        Binding("f", "ask('filter')"),
        Binding("o", "only_suspects"),
        Binding("s", "sort(1)"),
        Binding("S", "sort(-1)"),
        Binding("r", "reverse"),
        Binding("escape", "clear"),
        Binding("enter", "enlarge"),
        Binding("v", "findings"),
        Binding("g", "ranges"),
        Binding("question_mark", "keys"),
        Binding("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
    ]

    def __init__(self, report: Report) -> None:
        # With its own palette, Textual answers NO_COLOR with shades of grey. With the terminal's, it sends none.
        super().__init__(ansi_color=bool(os.environ.get("NO_COLOR")))
        self.ansi_theme_dark = _PALETTE
        self.report = report
        self.table = Table(report.rows, numbered=len(report.findings) > 1)
        self._index = RowIndex(report.rows)
        self._order: Sequence[int] = range(len(report.rows))
        self._reversed = self._only_suspects = False
        self._queries = {"search": "", "filter": ""}
        self._asking: str | None = None
        self._asked_from: int | None = None
        self._trail: list[int] = []
        self._neighbours: tuple[str, int, list[int]] = ("", 0, [])
        self._remark: tuple[int | None, str] = (None, "")
        self._detail = Detail(report)
        self._overview = Static(id="overview", markup=False)
        self._status = Static(id="status", markup=False)
        self._hints = Static(id="hints", markup=False)
        self._panes = Container(self.table, self._detail, id="panes")

    def compose(self) -> ComposeResult:
        yield from (
            Static(verdict_line(self.report), id="verdict"),
            self._overview,
            self._panes,
            self._status,
            self._hints,
        )

    def on_mount(self) -> None:
        self.table.show(self._order, culprit(self.report.rows))
        if not any(is_measured(row) or row.status in SUSPECTS for row in self.report.rows):
            self.action_findings()

    def on_resize(self, event: events.Resize) -> None:
        lines = overview_lines(self.report, event.size.width, max(3, event.size.height // 6))
        self._overview.update(lines)
        self._overview.display = bool(lines)
        wide = event.size.width >= _WIDE
        self._panes.set_class(wide, "wide")
        # A short table leaves its spare lines to the detail pane below it.
        self.table.styles.max_height = None if wide else len(self.report.rows) + 1
        self._show_hints(event.size.width)

    def on_table_moved(self) -> None:
        table, rows, current = self.table, self.report.rows, self.table.current
        self._detail.show(None if current is None else rows[current])
        facts = [f"{table.position + 1 if table.shown else 0:,} of {len(table.shown):,}"]
        if len(table.shown) != len(rows):
            facts[0] += f" ({len(rows) - len(table.shown):,} hidden)"
        if self._remark[0] != current:
            self._remark = current, ""
        order = "in graph order" if table.sorted_by == HEADINGS[0] else f"by {table.sorted_by}"
        facts += (self._remark[1], order + (", reversed" if self._reversed else ""))
        facts += ["suspects only"] if self._only_suspects else []
        facts += (f"{name} {quoted(query)}" for name, query in self._queries.items() if query)
        self._status.update(Text(" · ".join(filter(None, facts))))

    def on_table_heading_clicked(self, event: Table.HeadingClicked) -> None:
        self._sort(event.heading, event.heading == self.table.sorted_by and not self._reversed)

    def on_key(self, event: events.Key) -> None:
        """A query is typed here. An Input would get the focus too late for keys that arrive in one burst."""
        if self._asking is None or event.key in ("up", "down", "pageup", "pagedown"):
            return
        event.prevent_default()
        query = self._queries[self._asking]
        if event.key in ("escape", "ctrl+u"):
            self._type("")
        elif event.key == "backspace":
            self._type(query[:-1])
        elif event.is_printable and event.character:
            self._type(query + event.character)
        if event.key in ("enter", "escape"):
            if self._asked_from is not None and self._asked_from != self.table.current:
                self._trail.append(self._asked_from)
            self._asking = None
            self._show_hints(self.size.width)

    def on_paste(self, event: events.Paste) -> None:
        if self._asking:
            self._type(self._queries[self._asking] + printable(event.text.strip()))

    def action_suspect(self, step: int) -> None:
        self._advance(self._suspects(self.table.shown), step, "suspect")

    def action_match(self, step: int) -> None:
        if self._queries["search"].strip():
            self._advance(self._index.matching(self._queries["search"], self.table.shown), step, "match")
        else:
            self.action_ask("search")

    def action_culprit(self) -> None:
        index = culprit(self.report.rows)
        self._jump(index, "no node is to blame" if index is None else "")

    def action_finding(self, number: int) -> None:
        index = finding_row(self.report, number) if number <= len(self.report.findings) else None
        self._jump(index, f"no finding {number} in the table" if index is None else f"finding {number}")

    def action_neighbour(self, relation: str) -> None:
        origin = self.table.current
        if origin is not None:
            found = self._index.producers(origin) if relation == "producer" else self._index.consumers(origin)
            self._neighbours = relation, origin, found
            if found:
                self._visit_neighbour(0)
            else:
                self._say(f"no {relation} in the table")

    def action_another(self) -> None:
        found, current = self._neighbours[2], self.table.current
        if current is not None and current in found:
            self._visit_neighbour((found.index(current) + 1) % len(found), remember=False)
        else:
            self._say("press p or c first")

    def action_retrace(self) -> None:
        if self._trail:
            self._jump(self._trail.pop(), "", remember=False)

    def action_ask(self, name: str) -> None:
        self._asking, self._asked_from = name, self.table.current
        self._type("")

    def action_only_suspects(self) -> None:
        self._only_suspects = not self._only_suspects
        self._filter(self.table.current)

    def action_sort(self, step: int) -> None:
        self._sort(_SORTS[(_SORTS.index(self.table.sorted_by) + step) % len(_SORTS)], False)

    def action_reverse(self) -> None:
        self._sort(self.table.sorted_by, not self._reversed)

    def action_clear(self) -> None:
        if self._panes.has_class("enlarged"):
            self.action_enlarge()
        else:
            self._queries, self._only_suspects = dict.fromkeys(self._queries, ""), False
            self._filter(self._asked_from if self.table.current is None else self.table.current)

    def action_enlarge(self) -> None:
        self._panes.toggle_class("enlarged")

    def action_findings(self) -> None:
        self.push_screen(Sheet("Findings", functools.partial(findings_text, self.report)))

    def action_ranges(self) -> None:
        self.push_screen(Sheet("Range along the graph", functools.partial(ranges_text, self.report.rows)))

    def action_keys(self) -> None:
        self.push_screen(Sheet("Keys", help_text))

    def _type(self, query: str) -> None:
        self._queries[self._asking or "search"] = query
        self._remark = None, ""
        self._filter(self._asked_from)
        if self._asking == "search" and query.strip():
            self._advance(self._index.matching(query, self.table.shown), 0, "match")
        self._show_hints(self.size.width)

    def _show_hints(self, width: int) -> None:
        asking = self._asking
        self._hints.update(prompt_line(asking, self._queries[asking], width) if asking else key_hints(width))

    def _suspects(self, among: Sequence[int]) -> list[int]:
        return [index for index in among if self.report.rows[index].status in SUSPECTS]

    def _sort(self, heading: str, reverse: bool) -> None:
        """A sort asks for the top of the list, but graph order is for seeing a node among its neighbours."""
        self.table.sorted_by, self._reversed = heading, reverse
        self._order = self._index.ordered(heading, reverse)
        self._filter(self.table.current if heading == HEADINGS[0] else None)

    def _filter(self, current: int | None) -> None:
        among = self._suspects(self._order) if self._only_suspects else self._order
        self.table.show(self._index.matching(self._queries["filter"], among), current)

    def _advance(self, found: list[int], step: int, noun: str) -> None:
        """Go to the first of `found` after the cursor, before it or (for no step) at it, wrapping around."""
        if not found:
            self._say(f"no {noun}")
            return
        shown, wanted = self.table.shown, set(found)
        passed = sum(index in wanted for index in shown[: self.table.position + (step > 0)])
        number = (passed - (step < 0)) % len(found)
        self._jump(found[number], f"{noun} {number + 1:,} of {len(found):,}", remember=step != 0)

    def _visit_neighbour(self, number: int, remember: bool = True) -> None:
        relation, origin, found = self._neighbours
        which = f" {number + 1} of {len(found)}" if len(found) > 1 else ""
        self._jump(found[number], f"{relation}{which} of #{origin + 1}{' (a: another)' if which else ''}", remember)

    def _jump(self, index: int | None, remark: str, remember: bool = True) -> None:
        table = self.table
        if index is not None:
            if remember and table.current is not None and table.current != index:
                self._trail.append(table.current)
            if index in table.shown:
                table.show(table.shown, index)
            else:
                self._queries["filter"], self._only_suspects = "", False
                self._filter(index)
        self._say(remark)

    def _say(self, remark: str) -> None:
        """The remark stays in the status line until the cursor moves."""
        self._remark = self.table.current, remark
        self.post_message(Table.Moved())
