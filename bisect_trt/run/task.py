"""What one run is asked to do, in a form that can be sent to another process."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.clock import Clock
from .options import Command, Options

if TYPE_CHECKING:
    from ..data import Source
    from ..data.eager import Eager


class InterruptibleClock(Clock):
    """Ctrl-C takes effect where the time limit does, so it can never cut the writing of a file short."""

    interrupted = False

    def check(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        super().check()


@dataclass
class Task:
    model: Path
    sources: list[Source]
    options: Options
    directory: Path
    made_directory: bool
    scratch: Path
    clock: InterruptibleClock
    command: Command = "bisect"
    # What a diff holds the model to: another model, or what a PyTorch module computed from each sample.
    good: Path | Eager | None = None
