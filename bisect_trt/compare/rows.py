"""Tensors whose number of rows depends on the data, such as the boxes that NonMaxSuppression keeps.

Rounding can add or drop a row, which moves every later one. So each row is compared with the nearest on the other side.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .judgement import WRONG_SHAPE, Judgement, over
from .metrics import classify, relative_error

_DISTANCE_MARGIN = 4.0
_COUNT_MARGIN = 1.5
_MOST_PAIRS = 2**22


class _Match(NamedTuple):
    """`distances` has each row's to its nearest, both ways. `shift` is the median distance between their places."""

    distances: np.ndarray
    shift: float
    surplus: int

    def unmatched(self, limit: float) -> int:
        return int(np.count_nonzero(self.distances > limit)) + self.surplus


class RowEnvelope:
    def __init__(self, expected: np.ndarray, floor: float) -> None:
        self._expected = expected
        self._floor = floor
        self._runs: list[np.ndarray] = []
        self._matches: list[_Match] = []

    @property
    def shape_varies(self) -> bool:
        return any(run.shape != self._expected.shape for run in self._runs)

    def add(self, noisy: np.ndarray, stepped: bool) -> None:
        if noisy.shape != self._expected.shape or (stepped and noisy.nbytes < _MOST_PAIRS):
            self._runs.append(noisy)

    def judge(self, actual: np.ndarray) -> Judgement:
        expected, error = self._expected, relative_error(self._expected, actual)
        axes = {axis for run in self._runs for axis in _differing_axes(expected, run)}
        if not error or len(axes) > 1 or expected.dtype == object:
            return Judgement(None, 0.0, error, allowed=math.inf)
        (axis,) = axes
        if _differing_axes(expected, actual) - axes:
            return WRONG_SHAPE
        if np.isfinite(expected).all() and not np.isfinite(actual).all():
            return Judgement("nonfinite", math.inf, math.inf)
        self._matches += [_match(expected, run, axis) for run in self._runs[len(self._matches) :]]
        found, noise = _match(expected, actual, axis), self._matches
        medians = [float(np.median(match.distances)) for match in noise if match.distances.size]
        limit = _DISTANCE_MARGIN * max(filter(math.isfinite, medians), default=0) + self._floor
        ratio = max(
            over(found.unmatched(limit), _COUNT_MARGIN * max(match.unmatched(limit) for match in noise) + 1),
            over(found.shift, _DISTANCE_MARGIN * max(match.shift + match.surplus for match in noise)),
        )
        if ratio > 1:
            return Judgement(classify(expected, actual), ratio, error, atol=0.0, rtol=self._floor)
        error = min(error, math.sqrt(np.mean(np.minimum(found.distances, 1) ** 2)))
        return Judgement(None, ratio, error, typical=error, allowed=math.inf)


def reordered(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Whether `actual` has exactly the expected rows along some axis, in another order."""

    def sorted_rows(array: np.ndarray, axis: int) -> np.ndarray:
        rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
        return rows[np.lexsort(rows.T)]

    if expected.shape != actual.shape or expected.dtype == object or not expected.size:
        return False
    pairs = ((sorted_rows(expected, axis), sorted_rows(actual, axis)) for axis in range(expected.ndim))
    return any(np.array_equal(*pair, equal_nan=expected.dtype.kind == "f") for pair in pairs)


def _differing_axes(first: np.ndarray, second: np.ndarray) -> set[int]:
    if first.ndim != second.ndim:
        return {-1, -2}
    return {axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]}


def _rows(array: np.ndarray, axis: int) -> np.ndarray:
    moved = np.moveaxis(array, axis, 0).astype(np.float64)
    return np.nan_to_num(moved.reshape(len(moved), math.prod(moved.shape[1:])), posinf=0, neginf=0)


def _match(expected: np.ndarray, other: np.ndarray, axis: int) -> _Match:
    first, second = _rows(expected, axis), _rows(other, axis)
    surplus = abs(len(first) - len(second))
    if not (first.size and second.size):
        return _Match(np.full(surplus, np.inf), 0, surplus)
    # Each column is measured by its own size, so that a score counts as much as a coordinate.
    scale = np.sqrt(np.mean(first**2, 0))
    scale[scale == 0] = scale.max() or 1
    first, second = first / scale, second / scale
    (there, shifts), (back, _) = _nearest(first, second), _nearest(second, first)
    return _Match(np.concatenate([there, back]), float(np.median(shifts)), surplus)


def _nearest(rows: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, or for a sample of very many: the distance to the nearest other, and how many places away it is."""
    places = np.arange(0, len(rows), 1 + min(len(rows) * len(others) // _MOST_PAIRS, len(rows) // 16))
    away = np.abs(places[:, None] - np.arange(len(others)))
    squares = np.sum(others**2, 1) - 2 * rows[places] @ others.T
    nearest = (squares + away * (1e-10 / len(others))).argmin(1)
    return np.sqrt(np.mean((rows[places] - others[nearest]) ** 2, 1)), np.abs(places - nearest)
