"""Recorded tensors: in memory up to a budget, and on disk past it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from ..model.case import Shape
from ..model.values import Value


class Store(Mapping[str, Value]):
    """`shapes` lists the tensors, as opposed to sequences and optionals, and `dtypes` has every value's type."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self._folder = folder
        self._budget = self._room = budget
        self._held: dict[str, Value] = {}
        self._spilled: dict[str, tuple[int, np.dtype]] = {}
        self._file: IO[bytes] | None = None

    def another(self, share: float) -> Store:
        """An empty store in the same folder, with this share of the budget."""
        return Store(self._folder, int(self._budget * share))

    def put(self, name: str, value: Value) -> None:
        self.dtypes[name] = value.dtype
        size = 0
        if value.is_tensor:
            self.shapes[name] = value.data.shape
            size = 0 if value.data.dtype == object else value.data.nbytes
        if size <= max(self._room, 256):
            self._room -= size
            self._held[name] = value
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - lives as long as the store
        self._spilled[name] = self._file.seek(0, 2), value.data.dtype
        self._file.write(np.ascontiguousarray(value.data).reshape(-1).view(np.uint8).data)

    def __getitem__(self, name: str) -> Value:
        if name in self._held:
            return self._held[name]
        offset, dtype = self._spilled[name]
        assert self._file is not None
        data = np.empty(self.shapes[name], dtype)
        self._file.seek(offset)
        self._file.readinto(data.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        return Value(data, self.dtypes[name])

    def __contains__(self, name: object) -> bool:
        return name in self.dtypes

    def __iter__(self) -> Iterator[str]:
        return iter(self.dtypes)

    def __len__(self) -> int:
        return len(self.dtypes)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.raw.close()  # type: ignore[attr-defined]  # Nothing buffered is wanted any more.
