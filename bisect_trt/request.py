"""What one run is asked to do, in a form that can be sent to another process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .clock import Clock
from .errors import machine_errors
from .options import Options
from .results import Report

if TYPE_CHECKING:
    from .data import Source

Progress = Callable[[str, int], None]


class InterruptibleClock(Clock):
    """Ctrl-C takes effect where the time limit does, so it can never cut the writing of a file short."""

    interrupted = False

    def check(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        super().check()


@dataclass
class Request:
    model: Path
    sources: list[Source]
    options: Options
    directory: Path
    made_directory: bool
    scratch: Path
    clock: InterruptibleClock

    def execute(self, progress: Progress) -> Report:
        """Do the run in this process."""
        from .run import Run  # Importing onnx takes a moment that the supervising process can do without.

        run = Run(self.options, self.directory, self.scratch, self.clock, progress)
        with machine_errors(self.directory), contextlib.closing(run):
            return run.execute(self.model, self.sources)
