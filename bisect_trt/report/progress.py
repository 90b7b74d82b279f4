"""What a run is doing: one moving line on a terminal, and a line for each phase elsewhere."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ..core.count import Count
from ..core.progress import Progress, Suspicion
from ..core.text import counted

_BAR_WIDTH = 20
_SECONDS_BETWEEN_COUNTS = 5


class _ProgressLine:
    def __init__(self, console: Console, now: Callable[[], float]) -> None:
        self._console, self._now = console, now
        self._started = self._printed = now()
        self._phase, self._builds = "Starting", 0
        self._suspicions: set[str] = set()
        self._spinner = Spinner("dots")

    def update(self, phase: str, builds: int) -> None:
        changed = phase != self._phase
        self._phase, self._builds = phase, builds
        if isinstance(phase, Suspicion):
            if phase not in self._suspicions:
                self._print("bold yellow")
            self._suspicions.add(phase)
        elif changed and not self._console.is_interactive:
            too_soon = isinstance(phase, Count) and self._now() - self._printed < _SECONDS_BETWEEN_COUNTS
            if not too_soon:
                self._print("")

    def render(self) -> RenderableType:
        phase, line = self._phase, Table.grid(padding=(0, 1))
        bar = [ProgressBar(phase.total, phase.done, _BAR_WIDTH)] if isinstance(phase, Count) else []
        line.add_row(self._spinner, Text(self._text(), no_wrap=True, overflow="ellipsis"), *bar)
        return line

    def _text(self) -> str:
        return f"[{self._now() - self._started:3.0f} s, {counted(self._builds, 'build')}] {self._phase}"

    def _print(self, style: str) -> None:
        self._printed = self._now()
        self._console.print(Text(self._text(), style), soft_wrap=True)


@contextlib.contextmanager
def progress_line(console: Console, now: Callable[[], float] = time.monotonic) -> Iterator[Progress]:
    line = _ProgressLine(console, now)
    live = Live(
        console=console, get_renderable=line.render, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    with live if console.is_interactive else contextlib.nullcontext():
        yield line.update
