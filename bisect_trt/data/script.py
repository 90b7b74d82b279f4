"""Samples from the user's own code, in Polygraphy's convention: `load_data()` yields one dict of arrays for each."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.clock import Clock
from ..core.errors import InputError
from ..core.text import printable, quoted
from . import limits
from .npz import npz_entries, write_npz
from .records import Part


def run_script(given: str | os.PathLike[str], folder: Path, clock: Clock) -> list[Part]:
    """`given` is FILE or FILE:FUNCTION. The samples go to `folder`, since a second call might give other ones."""
    path, name = os.fsdecode(given), "load_data"
    if not Path(path).is_file() and path.rpartition(":")[2].isidentifier() and ":" in path:
        path, _, name = path.rpartition(":")
    if not Path(path).is_file():
        raise InputError(f"The --data-loader-script file {quoted(path)} does not exist. Check the path.")
    parts: list[Part] = []
    total, what = 0, f"{name}() in {quoted(path)}"
    for index, arrays in enumerate(_yielded(path, name, what)):
        clock.check()
        total += sum(array.nbytes for array in arrays.values())
        limits.check_count(what, index + 1, limits.SAMPLES, "samples or more")
        limits.check_size(f"The data of {what}", total, limits.TOTAL_BYTES)
        file = folder / f"sample-{index}.npz"
        write_npz(file, arrays, compress=False)
        parts.append(Part(f"{name}()[{index}]", npz_entries(file, f"{name}()[{index}]"), in_memory=True))
    if not parts:
        raise InputError(f"{what} gave no samples. Check the paths that it reads, which start at the current folder.")
    return parts


def _yielded(path: str, name: str, what: str) -> Iterator[dict[str, np.ndarray]]:
    folder = str(Path(path).absolute().parent)
    sys.path.insert(0, folder)  # The script may import the modules beside it.
    try:
        function = runpy.run_path(path).get(name)
        if not callable(function):
            raise InputError(f"{quoted(path)} has no function {name}(). Define it, or name another as FILE:FUNCTION.")
        for item in function():
            if not isinstance(item, Mapping):
                raise InputError(
                    f"{what} gave a {type(item).__name__} as a sample. "
                    "It should yield, or return a list of, dicts from input names to arrays."
                )
            yield {str(key): _array(value) for key, value in item.items()}
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(
            f"{quoted(path)} failed{where}: {type(error).__name__}: {printable(str(error))}. Fix the script, which "
            "runs in bisect-trt's own Python."
        ) from None
    finally:
        sys.path.remove(folder)


def _array(value: Any) -> np.ndarray:
    """Polygraphy also takes PyTorch's tensors, on any device."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
