"""Find the tensors of a recording that look like a given one, from a few elements of each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...model.case import Shape
from ...model.values import is_packed
from ...reference.recording import Recording

_SAMPLED = 64
_MOST_CANDIDATES = 6
# Distances come from a difference of squares, which cannot tell smaller ones from zero.
_RESOLUTION = 1e-6


@dataclass(frozen=True)
class Layout:
    """A tensor of `shape` has the good one's values in order, once it is reshaped to `split` and transposed.

    Its last `padding` channels only fill a block.
    """

    shape: Shape
    split: Shape = (-1,)
    order: tuple[int, ...] = (0,)
    padding: int = 0

    @property
    def plain(self) -> bool:
        return len(self.order) == 1

    def to_good(self, array: np.ndarray) -> np.ndarray:
        array = array if self.plain else array.reshape(self.split).transpose(self.order)
        return array.reshape(self.shape)[:, : -self.padding] if self.padding else array

    def from_good(self, array: np.ndarray) -> np.ndarray:
        if self.padding:
            array = np.pad(
                array.reshape(self.shape[0], -1, *self.shape[2:]), [(0, 0), (0, self.padding), (0, 0), (0, 0)]
            )
        if not self.plain:
            array = array.reshape([self.split[axis] for axis in self.order]).transpose(np.argsort(self.order))
        return array.reshape(self.shape)


def image_layouts(array: np.ndarray) -> Iterator[Layout]:
    """Converters move the channels of convolutions last or first, and ONNX Runtime into blocks, which zeros fill."""
    if array.ndim != 4 or not array.size:
        return
    batch, channels, height, width = shape = array.shape
    yield Layout(shape, shape, (0, 3, 1, 2))
    yield Layout(shape, shape, (0, 2, 3, 1))
    for block in (size for size in (8, 16) if not channels % size):
        split = batch, channels // block, height, width, block
        last = array.reshape(split)[:, -1]
        paddings = [padding for padding in range(0, block, 4) if not last[..., block - padding :].any()]
        yield from (Layout(shape, split, (0, 1, 4, 2, 3), padding) for padding in paddings)


class Lookalikes:
    """Only tensors with as many elements can be alike, whatever their shapes, and floats only like floats."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._groups: dict[tuple[int, bool], list[str]] = defaultdict(list)
        self._samples: dict[tuple[int, bool], tuple[np.ndarray, np.ndarray]] = {}
        graph = recording.graph
        self.position = {name: at for at, name in enumerate((*recording.case.feeds, *graph.weights, *graph.producer))}
        for name in self.position:
            dtype, shape = recording.outline(name)
            if shape is not None and dtype.kind != "O" and not is_packed(dtype):
                self._groups[math.prod(shape), "float" in dtype.name].append(name)

    def peers(self, array: np.ndarray) -> list[str]:
        """In the order in which they were computed."""
        return self._groups.get(_group(array), [])

    def nearest(self, array: np.ndarray, within: float = math.inf) -> dict[str, float]:
        """The closest few, with their relative distances. Equal tensors have equal distances."""
        names = self.peers(array)
        if not names or not array.size or array.dtype == object:
            return {}
        if _group(array) not in self._samples:
            rows = _squashed(np.array([_sample(self._array(name)) for name in names], np.float64))
            self._samples[_group(array)] = rows, np.einsum("ij,ij->i", rows, rows)
        (rows, squares), own = self._samples[_group(array)], _squashed(_sample(array).astype(np.float64))
        size = float(own @ own)
        gaps = np.maximum((squares - 2 * (rows @ own) + size) / (size or 1), _RESOLUTION**2)
        close = np.flatnonzero(gaps <= within**2)
        close = close[np.argsort(gaps[close], kind="stable")[:_MOST_CANDIDATES]]
        return {names[at]: float(f"{math.sqrt(gaps[at]):.4g}") for at in close}

    def _array(self, name: str) -> np.ndarray:
        weights = self._recording.graph.weights
        return weights[name] if name in weights else self._recording.lookup(name).data


def is_varied(array: np.ndarray) -> bool:
    """A mask, a count or a tensor of zeros can equal another one by chance."""
    return array.size > 2 and array.dtype != object and len(np.unique(_sample(array))) > 2


def _group(array: np.ndarray) -> tuple[int, bool]:
    return array.size, array.dtype.kind == "f"


def _sample(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.flat[_places(array.size)])


@lru_cache(maxsize=1024)
def _places(size: int) -> np.ndarray:
    return np.arange(size) if size <= _SAMPLED else np.sort(np.random.default_rng(0).integers(size, size=_SAMPLED))


def _squashed(values: np.ndarray) -> np.ndarray:
    """So that a mask's huge values, and NaN, do not drown the others."""
    return np.arcsinh(np.fmin(np.fmax(values, -1e9), 1e9))
