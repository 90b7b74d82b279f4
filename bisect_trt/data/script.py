"""Samples from the user's own code, in Polygraphy's convention: `load_data()` yields one dict of arrays for each."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.clock import Clock
from ..core.errors import InputError
from ..core.user_code import UserFunction
from . import limits
from .npz import npz_entries, write_npz
from .records import Part


def run_script(given: str | os.PathLike[str], folder: Path, clock: Clock) -> list[Part]:
    """`given` is FILE or FILE:FUNCTION. The samples go to `folder`, since a second call might give other ones."""
    text = os.fsdecode(given)
    names_function = not Path(text).is_file() and ":" in text and text.rpartition(":")[2].isidentifier()
    function = UserFunction(text if names_function else f"{text}:load_data", "--data-loader-script")
    parts: list[Part] = []
    total, what = 0, str(function)
    for index, arrays in enumerate(_yielded(function)):
        clock.check()
        total += sum(array.nbytes for array in arrays.values())
        limits.check_count(what, index + 1, limits.SAMPLES, "samples or more")
        limits.check_size(f"The data of {what}", total, limits.TOTAL_BYTES)
        file = folder / f"sample-{index}.npz"
        write_npz(file, arrays, compress=False)
        label = f"{function.name}()[{index}]"
        parts.append(Part(label, npz_entries(file, label), in_memory=True))
    if not parts:
        raise InputError(f"{what} gave no samples. Check the paths that it reads, which start at the current folder.")
    return parts


def _yielded(function: UserFunction) -> Iterator[dict[str, np.ndarray]]:
    with function.running(str(function)):
        for item in function():
            if not isinstance(item, Mapping):
                raise InputError(
                    f"{function} gave a {type(item).__name__} as a sample. "
                    "It should yield, or return a list of, dicts from input names to arrays."
                )
            yield {str(key): _array(value) for key, value in item.items()}


def _array(value: Any) -> np.ndarray:
    """Polygraphy also takes PyTorch's tensors, on any device."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
