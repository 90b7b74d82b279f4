"""Measures of how two tensors differ. They are taken in float64, a block at a time, to bound memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..core.results import Kind

_BLOCK_ELEMENTS = 2**18

Block = tuple[Any, ...]


def blocks(shape: tuple[int, ...]) -> Iterator[Block]:
    """Indices that cut a tensor into pieces of its own rank, in C order."""
    if math.prod(shape) <= _BLOCK_ELEMENTS:
        yield (*(slice(None) for _ in shape), ...)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= _BLOCK_ELEMENTS)
    steps = [*[1] * axis, _BLOCK_ELEMENTS // math.prod(shape[axis + 1 :]), *shape[axis + 1 :]]
    yield from itertools.product(
        *([slice(at, at + step) for at in range(0, size, step)] for size, step in zip(shape, steps, strict=True))
    )


def by_block(measure: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """What `measure` gives for each block of these arrays of one shape, with the blocks along the last axis."""
    return np.array([measure(*(array[block] for array in arrays)) for block in blocks(arrays[0].shape)], np.float64).T


def as_numbers(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64, copy=False).reshape(-1)


def norm(flat: np.ndarray) -> float:
    return math.sqrt(np.einsum("i,i->", flat, flat))


def difference(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Flat absolute differences: zero where both hold the same NaN or infinity, infinite where only one does."""
    if expected.dtype == object or actual.dtype == object:
        return as_numbers(np.asarray(expected != actual))
    with np.errstate(all="ignore"):
        gap = np.abs(as_numbers(actual) - as_numbers(expected))
    if expected.dtype.kind in "iu" and actual.dtype.kind in "iu":
        # Integers past 2^53 can differ and still round to one double.
        return np.maximum(gap, (expected != actual).reshape(-1))
    odd = ~np.isfinite(gap)
    if odd.any():
        wanted, got = as_numbers(expected)[odd], as_numbers(actual)[odd]
        gap[odd] = np.where((wanted == got) | (np.isnan(wanted) & np.isnan(got)), 0, np.inf)
    return gap


def magnitudes(array: np.ndarray) -> np.ndarray:
    """Flat absolute values, with zero for those that are not finite."""
    if array.dtype == object:
        return np.ones(array.size)
    flat = np.abs(as_numbers(array))
    flat[~np.isfinite(flat)] = 0
    return flat


def scale_of(array: np.ndarray) -> float:
    """The L2 norm of the finite elements."""
    return norm(by_block(lambda part: norm(magnitudes(part)), array))


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The L2 norm of the difference over that of `expected`, or over that of `actual` when `expected` is all zero."""
    if expected.shape != actual.shape:
        return math.inf
    gap = norm(by_block(lambda wanted, got: norm(difference(wanted, got)), expected, actual))
    return gap and gap / (scale_of(expected) or scale_of(actual) or 1.0)


def distance(expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]) -> float:
    """A finite measure over several tensors, for asking which of two predictions comes closer to `actual`."""

    def measure(wanted: np.ndarray, got: np.ndarray) -> tuple[float, float]:
        gap = difference(wanted, got)
        if wanted.dtype != object:
            # A NaN for an infinity is the same symptom.
            gap[~np.isfinite(as_numbers(wanted)) & ~np.isfinite(as_numbers(got))] = 0
        odd = np.isinf(gap)
        return odd.sum(), norm(gap[~odd])

    total = 0.0
    for name, wanted in expected.items():
        if name not in actual:
            continue
        got = actual[name]
        if wanted.shape != got.shape:
            total += 2
        elif wanted.size:
            odd, gaps = by_block(measure, wanted, got)
            total += math.sqrt(odd.sum() / wanted.size) + norm(gaps) / (max(scale_of(wanted), scale_of(got)) or 1.0)
    return total


def carries(expected: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> bool:
    """Whether the change from `expected` to `predicted` is in `actual`, and stands out of the rest of its error."""
    if not relative_error(expected, predicted) or not relative_error(expected, actual):
        return False
    if not expected.shape == predicted.shape == actual.shape or expected.dtype == object:
        return True  # Both differ from the reference, and nothing tells them apart.

    def measure(share: float, wanted: np.ndarray, *others: np.ndarray) -> tuple[float, ...]:
        change, error = (np.nan_to_num(as_numbers(item) - as_numbers(wanted), posinf=0, neginf=0) for item in others)
        return change @ error, change @ change, np.abs(change).max(), norm(error - share * change)

    with np.errstate(all="ignore"):
        common, own, _, _ = by_block(partial(measure, 0), expected, predicted, actual)
        share = common.sum() / own.sum()
        _, _, peaks, rest = by_block(partial(measure, share), expected, predicted, actual)
        return bool(share > 0.3 and peaks.max() > 3 * norm(rest) / math.sqrt(expected.size))


def classify(expected: np.ndarray, actual: np.ndarray) -> Kind:
    """How `actual` is wrong, given that it is."""
    if expected.shape != actual.shape:
        return "shape"
    if expected.dtype == object:
        return "mismatch"

    def count(wanted: np.ndarray, got: np.ndarray) -> list[np.intp]:
        gap = difference(wanted, got)
        wrong = gap > 0.1 * magnitudes(wanted)
        counted = np.isinf(gap), wrong, wrong & (as_numbers(got) == 0), as_numbers(wanted)
        return [np.count_nonzero(item) for item in counted]

    odd, wrong, zeroed, nonzero = by_block(count, expected, actual).sum(1)
    if odd:
        return "nonfinite"
    collapsed = zeroed and zeroed >= 0.9 * wrong and zeroed >= 0.25 * nonzero
    return "zero" if collapsed and expected.dtype != bool else "mismatch"
