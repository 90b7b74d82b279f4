"""What one run is asked to do, in a form that can be sent to another process."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends import backend_named
from ..core.clock import Clock
from .options import Command, Options, PathLike

if TYPE_CHECKING:
    from ..backends.pool import Pool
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

    @cached_property
    def pool(self) -> Pool:
        """The backend's processes. TensorRT takes longer to load than anything else, so they are started first."""
        return self.start_pool(self.options.python)

    def start_pool(self, python: PathLike | None) -> Pool:
        from ..backends.pool import Pool

        options, folder = self.options, Path(tempfile.mkdtemp(dir=self.scratch))
        plugins = [str(Path(path).resolve()) for path in options.plugins]
        return Pool(backend_named(options.backend), options, folder, self.clock, str(python or ""), plugins)
