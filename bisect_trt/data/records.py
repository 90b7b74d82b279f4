"""What the readers hand to the loader, and what the loader hands on."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..core.errors import InputError

Source = str | os.PathLike | Mapping[str, np.ndarray]
Role = Literal["input", "output"]


@dataclass
class Sample:
    """The arrays of one run, in the model's order, with a sentence for everything that was assumed or converted."""

    label: str
    arrays: dict[str, np.ndarray]
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """One stored array, not yet loaded: an unwanted or oversized one must cost nothing.

    `position` orders it among the unnamed arrays of a file, and `slot` is its index among the model's tensors. When
    `raw`, `load` gives untyped bytes as uint8, and `shape` is None unless the file's name tells it. When `loose`, the
    key is only a file's name, which need not be a tensor's. When `text`, the numbers never had a type.
    """

    key: str
    origin: str
    shape: tuple[int, ...] | None
    size_in_bytes: int
    load: Callable[[], np.ndarray]
    position: int | None = None
    slot: int | None = None
    raw: bool = False
    loose: bool = False
    text: bool = False

    @classmethod
    def of(cls, key: str, origin: str, array: np.ndarray, text: bool = False) -> Entry:
        return cls(key, origin, array.shape, array.nbytes, lambda: array, text=text)

    @classmethod
    def refused(cls, key: str, origin: str, message: str, position: int | None = None) -> Entry:
        """Something that is an error only if the model turns out to need it."""

        def refuse() -> np.ndarray:
            raise InputError(message)

        return cls(key, origin, None, 0, refuse, position)


@dataclass
class Part:
    """Arrays that were stored together: a whole sample, or a piece of one. `runner` is Polygraphy's name for a side.

    `files` are the parts of a folder, each of which is a sample if none is named after a tensor. `left_out` are the
    paths beside it that hold no data. A `stray` part lies beside a folder's samples in another form, and may be none.
    """

    label: str
    entries: list[Entry]
    runner: str | None = None
    notices: list[str] = field(default_factory=list)
    files: list[Part] = field(default_factory=list)
    in_memory: bool = False
    left_out: list[str] = field(default_factory=list)
    stray: bool = False
