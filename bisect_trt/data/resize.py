"""Samples of other shapes, made by tiling and cropping real ones."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..core.text import printable
from ..model.case import Shape
from ..model.profile import holds_shape
from .dataset import Dataset


@dataclass(frozen=True)
class Dimension:
    """One size that the profile lets vary. `axes` has each input and axis that has this size."""

    name: str
    axes: tuple[tuple[str, int], ...]
    low: int
    best: int
    high: int

    def size_in(self, shapes: Mapping[str, Shape]) -> int:
        name, axis = self.axes[0]
        return shapes[name][axis]


def dimensions(cases: Dataset) -> list[Dimension]:
    """Axes of one name are one dimension. So are unnamed ones in the same place and with the same bounds."""
    groups: dict[str | tuple[int, int, int], list[tuple[str, int, int, int, int]]] = {}
    for spec in cases.specs:
        bounds = (cases.profile or {}).get(spec.name)
        if bounds and not holds_shape(spec, bounds[0]):
            for axis, (low, best, high) in enumerate(zip(*bounds, strict=True)):
                size = spec.shape[axis] if spec.shape else None
                key = size if isinstance(size, str) else (axis, low, high)
                groups.setdefault(key, []).append((spec.name, axis, low, best, high))
    found = []
    for key, members in groups.items():
        names, axes, lows, bests, highs = zip(*members, strict=True)
        label = key if isinstance(key, str) else f"{names[0]}.shape[{axes[0]}]"
        if max(lows) < min(highs):
            places = tuple(zip(names, axes, strict=True))
            found.append(Dimension(printable(label), places, max(lows), bests[0], min(highs)))
    return found


def resized(cases: Dataset, sources: list[int], sizes: Mapping[Dimension, int]) -> dict[str, np.ndarray]:
    """The first of the `sources` at these sizes. A longer batch goes on with the others, since rows that are all
    alike would hide a fault that mixes them up.
    """
    wanted = {place: size for dimension, size in sizes.items() for place in dimension.axes}
    feeds = cases[sources[0]].feeds
    shapes = {name: [wanted.get((name, axis), size) for axis, size in enumerate(a.shape)] for name, a in feeds.items()}
    rows = {
        name: [_fitted(array, [len(array), *shapes[name][1:]])] for name, array in feeds.items() if (name, 0) in wanted
    }

    def short(_: int) -> bool:
        return any(sum(map(len, pieces)) < shapes[name][0] for name, pieces in rows.items())

    for index in itertools.takewhile(short, sources[1:]):
        more = cases[index].feeds
        for name, pieces in rows.items():
            pieces.append(_fitted(more[name], [len(more[name]), *shapes[name][1:]]))
    return {
        name: _fitted(np.concatenate(rows[name]) if name in rows else array, shapes[name])
        for name, array in feeds.items()
    }


def _fitted(array: np.ndarray, shape: list[int]) -> np.ndarray:
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array
