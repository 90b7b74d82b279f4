"""Work out, from a function's results alone, whether it is a linear map plus a constant, and which.

Axes on which it treats every item alike, such as a batch, are set aside first. What is left is the core. A small core
is read off the result for an identity matrix. A large one is sparse or of no use, and is read with combs: when only
every p-th input is set, each output sees at most one of them, so a comb of ones gives that tap's weight and a comb of
positions says which input it is. A period at which two taps collide gives a wrong map, which random inputs show.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .taps import Taps

MOST_CONSTANTS = 2**24
_MOST_PROBED = 2**29
_PERIODS = (1, 5, 11, 29, 31, 61, 67, 127, 131, 251, 257, 509, 1021)
# A function such as Clip or Shrink is linear within a range.
_SCALES = (1.0, 1e15, 1e-15)

Function = Callable[[np.ndarray], np.ndarray]


class NoResult(Exception):
    """The function does not take an input of this shape."""


@dataclass(frozen=True)
class Layout:
    """The shapes `before` and `after` the function, and the `free` axes that both share.

    An item of the last free axis may be several consecutive inputs, as a channel of Col2Im is.
    """

    before: tuple[int, ...]
    after: tuple[int, ...]
    free: tuple[int, ...]

    def order(self, shape: tuple[int, ...]) -> list[int]:
        return [*self.free, *(axis for axis in range(len(shape)) if axis not in self.free)]

    def core(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // math.prod(self.after[axis] for axis in self.free)

    def rows(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return array.transpose(self.order(shape)).reshape(-1, self.core(shape))

    def run(self, function: Function, rows: np.ndarray) -> np.ndarray:
        """The core's result for each row. They go through in one call if there is a free axis to lay them along."""
        if not self.free:
            return np.stack([function(row.reshape(self.before)).ravel() for row in rows])
        order = self.order(self.before)
        sizes = [self.before[axis] // (self.after[axis] if axis in self.free else 1) for axis in order]
        result = function(rows.reshape(-1, *sizes[1:]).transpose(np.argsort(order)))
        if result.size != len(rows) * self.core(self.after):
            raise NoResult
        return self.rows(result, self.after)


@dataclass(frozen=True)
class Dense:
    """A matrix, with a row for each input that is `used`."""

    used: np.ndarray
    matrix: np.ndarray

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.used] @ self.matrix


@dataclass(frozen=True)
class AffineMap:
    layout: Layout
    linear: Taps | Dense
    offset: np.ndarray


def affine_map(function: Function, shape: tuple[int, ...]) -> AffineMap | None:
    """None if the function is no such map at this shape, acts on each element alone, or needs too many constants."""
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32)
    try:
        with np.errstate(all="ignore"):
            y, zero = function(x), function(np.zeros_like(x))
            if not y.size or not _close(2 * y - zero, function(2 * x), zero):
                return None
            layout = Layout(shape, y.shape, _free_axes(function, x, y))
            if layout.core(shape) == layout.core(y.shape) == 1:
                return None
            offset, rows = layout.rows(zero, y.shape)[0], layout.rows(x, shape)[:3]
            trials = [(rows * scale, layout.run(function, rows * scale)) for scale in _SCALES]
            for linear in _candidates(function, layout, offset):
                if all(_close(linear.apply(given) + offset, wanted, offset) for given, wanted in trials):
                    return AffineMap(layout, linear, offset)
    except NoResult:
        pass
    return None


def _close(got: np.ndarray, wanted: np.ndarray, offset: np.ndarray) -> bool:
    fixed = ~np.isfinite(offset)
    room = 1e-4 * np.abs(np.where(fixed, 0, wanted - offset)).max() + 1e-6 * np.abs(offset)
    same = np.where(fixed, np.isclose(wanted, offset, equal_nan=True), np.abs(got - wanted) <= room)
    return bool(same.all())


def _free_axes(function: Function, x: np.ndarray, y: np.ndarray) -> tuple[int, ...]:
    """An axis is free if shuffling and repeating the input's items does the same to the output's."""
    single, grouped = list[int](), list[int]()
    for axis, (before, after) in enumerate(zip(x.shape, y.shape, strict=False)):
        if before % after:
            continue
        items, group = np.array([0, *np.random.default_rng(0).permutation(after), after - 1]), before // after
        try:
            got = function(x.take((items[:, None] * group + np.arange(group)).ravel(), axis))
        except NoResult:
            continue
        wanted = y.take(items, axis)
        if got.shape == wanted.shape and np.allclose(got, wanted, 1e-4, 1e-5, equal_nan=True):
            (single if group == 1 else grouped).append(axis)
    return (*single, *grouped[:1])


def _candidates(function: Function, layout: Layout, offset: np.ndarray) -> Iterator[Taps | Dense]:
    size, count = layout.core(layout.before), len(offset)

    def linear(rows: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(offset), layout.run(function, rows) - offset, 0)

    if size * max(size, count) <= MOST_CONSTANTS:
        identity = np.eye(size, dtype=np.float32)
        matrix, read = linear(identity), np.isnan(linear(np.where(identity, np.nan, identity)))
        used = np.flatnonzero((read | (matrix != 0)).any(1))
        # In a product, one inf or NaN spoils every output. That will do only where it spoils about all of them anyway.
        dense = len(used) > 1 and read[used].mean(1).min() > 0.75
        yield Dense(used, matrix[used]) if dense else Taps.of_matrix(matrix, read)
        return
    probed = 0
    for period in _PERIODS:
        if (probed := probed + 2 * period * (size + count)) > _MOST_PROBED:
            return
        if (taps := _combed(linear, size, count, period)) is not None:
            yield taps


def _combed(linear: Function, size: int, count: int, period: int) -> Taps | None:
    """None as soon as two taps are seen to collide, or there are too many."""
    found, lengths = [], np.zeros(count, np.int32)
    for start in range(min(period, size)):
        combs = np.zeros((2, size), np.float32)
        teeth = len(combs[0, start::period])
        combs[0, start::period], combs[1, start::period] = 1, np.arange(teeth)
        weights, moments = linear(combs)
        outputs = np.flatnonzero(weights)
        tooth = moments[outputs].astype(np.float64) / weights[outputs]
        lengths[outputs] += 1
        whole = (np.abs(tooth - tooth.round()) < 0.25) & (tooth > -0.5) & (tooth < teeth - 0.5)
        if not whole.all() or count * int(lengths.max()) > MOST_CONSTANTS:
            return None
        found.append((outputs, tooth.round().astype(np.int64) * period + start, weights[outputs]))
    return Taps.of(count, *map(np.concatenate, zip(*found, strict=True)))
