"""The Python entry point."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .clock import Clock
from .errors import SetupError
from .options import Options, PathLike, check_options
from .report.folder import claim_folder
from .results import Report
from .runtime.child.machine import DISK_FULL
from .supervisor import NEW_FOLDER, scratch_folder
from .text import quoted

if TYPE_CHECKING:
    from .data import Source


def bisect(
    model: PathLike,
    inputs: Source | Sequence[Source] | None = None,
    output: PathLike | None = None,
    options: Options | None = None,
    progress: Callable[[str, int], None] | None = None,
) -> Report:
    """Find where a backend gets `model` wrong, write the report folder `output`, and return the report.

    `inputs` is a path, a mapping of names to arrays, or a list of those; with none, seeded random data is used.
    `progress` is called with each phase and the number of builds so far.

    Raises InputError for a model, data or options that cannot be used, and SetupError for a missing runtime, GPU,
    memory or disk space. Ctrl-C ends the search early and still returns a report.
    """
    clock = Clock()
    from .run import Run  # Importing onnx takes a moment that --help and the viewer can do without.

    options = options or Options()
    check_options(options)
    sources = (
        []
        if inputs is None
        else [inputs]
        if isinstance(inputs, Mapping | str) or not isinstance(inputs, Sequence)
        else inputs
    )
    directory, made = claim_folder(None if output is None else Path(output))
    NEW_FOLDER.write(str(directory) if made else "")
    try:
        with scratch_folder() as scratch:
            run = Run(options, directory, scratch, clock, progress or (lambda phase, builds: None))
            with contextlib.closing(run):
                return run.execute(Path(model), sources)
    except MemoryError as error:
        raise SetupError("This process ran out of memory. Lower --memory-budget, or use smaller inputs.") from error
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise SetupError(
            f"The disk is full. Free space in {quoted(tempfile.gettempdir())} and {quoted(str(directory))}, "
            "or point TMPDIR and -o at a larger disk."
        ) from error
    finally:
        if made and not any(directory.iterdir()):
            shutil.rmtree(directory)
