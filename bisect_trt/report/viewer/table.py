"""The table widget. It draws only the lines on screen, so its cost does not grow with the model."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ...core.results import Row
from ...core.text import printable, shape_text
from ..names import short_names
from ..rows import HEADINGS, LEAST_MODULE_WIDTH, cells, status_text
from ..statuses import STYLES, SUSPECTS

_NODE, _OPERATOR, _SHAPE, _STATUS = 1, 2, 3, 8
_NUMBERS = (0, 4, 5, 6, 7)
_BAR_DECADES = 8
_WIDEST_MODULE = 40


class Table(ScrollView, can_focus=True):
    """`shown` lists the rows on display by their place in the graph, and `position` is the cursor's place in it."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "step(-1)", show=False),
        Binding("down,j", "step(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown,space", "page(1)", show=False),
        Binding("home", "edge(False)", show=False),
        Binding("end,G", "edge(True)", show=False),
    ]

    class Moved(Message):
        """The cursor is on another row, or other rows are shown."""

    class HeadingClicked(Message):
        def __init__(self, heading: str) -> None:
            super().__init__()
            self.heading = heading

    def __init__(self, rows: Sequence[Row], numbered: bool) -> None:
        super().__init__()
        self.shown: Sequence[int] = range(len(rows))
        self.position = 0
        self.sorted_by = HEADINGS[0]
        self._table_rows = rows
        self._wanted_widths = _natural_widths(rows, numbered)
        self._numbered = numbered
        self._module_width = min(_WIDEST_MODULE, max((cell_len(row.module) for row in rows if row.module), default=0))
        self._modules = functools.lru_cache(1)(lambda width: short_names((row.module for row in rows), width))
        self._names = functools.lru_cache(1)(lambda width: short_names((row.name for row in rows), width))

    @property
    def current(self) -> int | None:
        return self.shown[self.position] if self.shown else None

    def show(self, shown: Sequence[int], current: int | None) -> None:
        """Display these rows, with the cursor on `current` where it is among them."""
        self.shown = shown
        self.virtual_size = Size(0, len(shown) + 1)
        self.move(shown.index(current) if current is not None and current in shown else 0, centre=True)

    def move(self, position: int, centre: bool = False) -> None:
        self.position = max(0, min(position, len(self.shown) - 1))
        self._reveal(centre)
        self.refresh()
        self.post_message(self.Moved())

    def action_step(self, step: int) -> None:
        self.move(self.position + step)

    def action_page(self, step: int) -> None:
        self.move(self.position + step * self._page)

    def action_edge(self, last: bool) -> None:
        self.move(len(self.shown) if last else 0)

    def on_resize(self) -> None:
        self.call_after_refresh(self._reveal, True)

    def on_click(self, event: events.Click) -> None:
        if event.y:
            self.move(self.scroll_offset.y + event.y - 1)
            return
        widths, gap, _ = self._columns()
        ends = itertools.accumulate(width + gap for width in widths)
        heading = next((heading for heading, end in zip(HEADINGS, ends, strict=True) if event.x <= end), None)
        if heading:
            self.post_message(self.HeadingClicked(heading))

    def render_line(self, y: int) -> Strip:
        widths, gap, spare = self._columns()
        base, position = self.rich_style, self.scroll_offset.y + y - 1
        # The module has first claim on the spare room.
        room = min(spare - gap, max(self._module_width, len("module"))) if spare > LEAST_MODULE_WIDTH else 0
        room = room if self._module_width else 0
        spare -= room and room + gap
        if y == 0:
            base += Style(bold=True)
            marker, texts, bar = " ", list(HEADINGS), "accum., log scale" if spare >= 17 else ""
            module = "module"
            styles = ["underline" if heading == self.sorted_by else "" for heading in (*HEADINGS, None)]
        elif position < len(self.shown):
            row = self._table_rows[self.shown[position]]
            marker, texts = " ", [str(self.shown[position] + 1), *cells(row, self._numbered)]
            module = self._modules(room)[row.module] if room else ""
            texts[_NODE] = self._names(widths[_NODE])[row.name]
            bar, colour = _bar(row.accumulated, min(spare, 24) if spare >= 8 else 0), STYLES.get(row.status, "")
            plain = colour if row.status in (*SUSPECTS, "unchecked", "folded") else ""
            styles = ["dim", *[plain] * (_STATUS - 1), colour, colour]
            if position == self.position:
                # Reverse video and a marker, as neither depends on colour.
                base += Style(reverse=True, bold=True)
                marker, styles = ">", [""] * len(styles)
        else:
            return Strip.blank(self.size.width, base)
        segments = [Segment(marker, base)]
        for column, (text, width) in enumerate(zip(texts, widths, strict=True)):
            segments += (
                Segment(_fitted(text, width, column), base + Style.parse(styles[column])),
                Segment(" " * gap, base),
            )
        if room:
            segments.append(Segment(set_cell_size(module, room + gap), base))
        segments.append(Segment(bar, base + Style.parse(styles[-1])))
        return Strip(segments).adjust_cell_length(self.size.width, base)

    @property
    def _page(self) -> int:
        return max(1, self.size.height - 1)

    def _reveal(self, centre: bool) -> None:
        top = self.scroll_offset.y
        if centre:
            top = self.position - self._page // 2
        top = min(self.position, max(top, self.position - self._page + 1))
        self.scroll_to(y=max(0, top), animate=False, immediate=True, force=True)

    def _columns(self) -> tuple[list[int], int, int]:
        """The columns' widths, the gap between them, and the room that is left for the module and the bar."""
        widths, room = list(self._wanted_widths), self.scrollable_content_region.width - 1
        gap = 2 if sum(widths) + 2 * len(widths) <= room else 1
        for _ in range(sum(widths) + gap * (len(widths) - 1) - room):
            widest = max((_NODE, _OPERATOR, _SHAPE), key=lambda column: widths[column] / (2 if column == _NODE else 1))
            widths[widest] = max(4, widths[widest] - 1)
        spare = room - sum(widths) - gap * len(widths)
        return widths, gap, max(0, spare)


def _natural_widths(rows: Sequence[Row], numbered: bool) -> list[int]:
    def widest(texts: set[str], most: int) -> int:
        return min(most, max((len(text) if text.isascii() else cell_len(text) for text in texts), default=0))

    shapes = {None if row.shape is None else tuple(row.shape) for row in rows}
    widths = (
        len(str(len(rows))),
        widest({printable(row.name) for row in rows}, 80),
        widest({printable(row.op_type) for row in rows}, 24),
        widest(set(map(shape_text, shapes)), 24),
        *[7 + any(row.simulated for row in rows)] * 2,
        *(4, 4),
        widest({status_text(row, numbered) for row in rows}, 20),
    )
    return [max(width, len(heading)) for width, heading in zip(widths, HEADINGS, strict=True)]


def _fitted(text: str, width: int, column: int) -> str:
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + "…"
    return text.rjust(width) if column in _NUMBERS else set_cell_size(text, width)


def _bar(error: float | None, width: int) -> str:
    """Empty at 1e-8, which is below the rounding of float32, and full at 1."""
    if not error:
        return ""
    share = 1 + math.log10(error) / _BAR_DECADES if error < 1 else 1
    return "━" * math.ceil(share * width)
