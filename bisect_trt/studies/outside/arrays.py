"""What the tests for mistakes on the input side and on the output side have in common."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...data.dtypes import portable_type

Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays | None]
Matches = Callable[[str, np.ndarray, np.ndarray], bool]

# Fewer values than this agree by chance too easily.
FEWEST_VALUES = 4
# A mistake must bring the numbers this much closer than they were. Otherwise noise just past the tolerance would be
# "explained" by any change that the model barely feels.
CLOSER = 4


@dataclass(frozen=True)
class Mistake:
    """`clause` has no full stop, such as "'x' is in NHWC order"."""

    kind: str
    clause: str
    fix: str


@dataclass
class OutputMatcher:
    """Compares arrays of any type and shape with the caller's tolerance for each output."""

    expected: Arrays
    matches: Matches

    def agree(self, name: str, wanted: np.ndarray, got: np.ndarray) -> bool:
        if wanted.shape != got.shape:
            return False
        if kind_of(wanted) == "f" and kind_of(got) in "biuf":
            return bool(self.matches(name, wanted, got.astype(wanted.dtype)))
        if is_numeric(wanted) and is_numeric(got):
            converted = got.astype(wanted.dtype)
            return np.array_equal(converted, got) and bool(self.matches(name, wanted, converted))
        return wanted.dtype == got.dtype and bool(self.matches(name, wanted, got))

    def improves(self, name: str, before: np.ndarray, after: np.ndarray) -> bool:
        """Whether undoing a mistake, which turned `before` into `after`, gives the right values."""
        wanted = self.expected[name]
        return self.agree(name, wanted, after) and distance(wanted, after) * CLOSER <= distance(wanted, before)


def kind_of(array: np.ndarray) -> str:
    return portable_type(array.dtype).kind


def is_numeric(array: np.ndarray) -> bool:
    return kind_of(array) in "biuf"


def distance(first: np.ndarray, second: np.ndarray) -> float:
    """The L2 distance: infinite when the shapes or the places of NaN differ."""
    if first.shape != second.shape or not (is_numeric(first) and is_numeric(second)):
        return 0.0 if np.array_equal(first, second) else math.inf
    left, right = first.astype(np.float64).ravel(), second.astype(np.float64).ravel()
    finite = np.isfinite(left)
    if (finite != np.isfinite(right)).any():
        return math.inf
    return float(np.linalg.norm(left[finite] - right[finite]))


def is_constant(array: np.ndarray) -> bool:
    return array.size == 0 or bool((array == array.flat[0]).all())


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def read_as(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As many whole values of `dtype` as the bytes of `array` hold."""
    data = bytes_of(array)
    return data != 0 if dtype.kind == "b" else data[: data.size - data.size % dtype.itemsize].view(dtype)


def layouts(rank: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The orders of axes that get mixed up, each with its usual name. For low ranks, some are the same order."""
    axes = tuple(range(rank))
    if rank == 3:
        yield "HWC (channels last)", (1, 2, 0)
        yield "CHW (channels first)", (2, 0, 1)
    if rank >= 4:
        yield "NHWC (channels last)", (0, *axes[2:], 1)
        yield "NCHW (channels first)", (0, axes[-1], *axes[1:-1])
    if rank >= 2:
        yield "Fortran (column-major)", axes[::-1]
    if rank >= 3:
        yield "transposed (last two axes swapped)", (*axes[:-2], axes[-1], axes[-2])
        yield "transposed (first two axes swapped)", (1, 0, *axes[2:])
    if rank == 4:
        yield "transposed (middle axes swapped)", (0, 2, 1, 3)


def untransposed(array: np.ndarray, shape: tuple[int, ...], order: tuple[int, ...]) -> np.ndarray:
    """Take the values of `array` for a tensor of `shape` that was stored with its axes in `order`."""
    return array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def colour_axes(shape: tuple[int, ...]) -> list[int]:
    """Counted from the end. A fourth channel is alpha."""
    return [axis for axis in (-3, -1) if len(shape) >= 3 and shape[axis] in (3, 4)]


def swap_colours(array: np.ndarray, axis: int) -> np.ndarray:
    return np.take(array, [2, 1, 0, 3][: array.shape[axis]], axis)


def pixel_steps(shape: tuple[int, ...]) -> Iterator[tuple[str, dict[int, int]]]:
    """Every move by one pixel: its description, and the step along each axis."""
    if len(shape) < 3:
        if shape and shape[-1] >= FEWEST_VALUES:
            yield "one place forward", {-1: 1}
            yield "one place back", {-1: -1}
        return
    channels_last = shape[-1] in (1, 3, 4) and shape[-3] > 4
    rows, columns = (-3, -2) if channels_last else (-2, -1)
    for down, right in ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1)):
        steps = {axis: step for axis, step in ((rows, down), (columns, right)) if step}
        if all(shape[axis] >= FEWEST_VALUES for axis in steps):
            words = (("", "down", "up")[down], ("", "right", "left")[right])
            yield f"one pixel {' and '.join(filter(None, words))}", steps


def rolled(array: np.ndarray, steps: dict[int, int]) -> np.ndarray:
    return np.roll(array, tuple(steps.values()), tuple(steps))


def vacated(shape: tuple[int, ...], steps: dict[int, int]) -> np.ndarray:
    """True at the edge that a move leaves empty."""
    edge = np.zeros(shape, bool)
    for axis, step in steps.items():
        np.moveaxis(edge, axis, 0)[0 if step > 0 else -1] = True
    return edge
