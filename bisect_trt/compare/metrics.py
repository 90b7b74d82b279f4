"""Measures of how two tensors differ."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from ..core.results import Kind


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


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The L2 norm of the difference over that of `expected`, or over that of `actual` when `expected` is all zero."""
    if expected.shape != actual.shape:
        return math.inf
    gap = norm(difference(expected, actual))
    return gap and gap / (norm(magnitudes(expected)) or norm(magnitudes(actual)) or 1.0)


def distance(expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]) -> float:
    """A finite measure over several tensors, for asking which of two predictions comes closer to `actual`."""
    total = 0.0
    for name, wanted in expected.items():
        if name not in actual:
            continue
        got = actual[name]
        if wanted.shape != got.shape:
            total += 2
        elif wanted.size:
            gap = difference(wanted, got)
            if wanted.dtype != object:
                # A NaN for an infinity is the same symptom.
                gap[~np.isfinite(as_numbers(wanted)) & ~np.isfinite(as_numbers(got))] = 0
            odd = np.isinf(gap)
            scale = max(norm(magnitudes(wanted)), norm(magnitudes(got))) or 1.0
            total += math.sqrt(odd.mean()) + norm(gap[~odd]) / scale
    return total


def carries(expected: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> bool:
    """Whether the change from `expected` to `predicted` is in `actual`, and stands out of the rest of its error."""
    if not relative_error(expected, predicted) or not relative_error(expected, actual):
        return False
    if not expected.shape == predicted.shape == actual.shape or expected.dtype == object:
        return True  # Both differ from the reference, and nothing tells them apart.
    with np.errstate(all="ignore"):
        change, error = (
            np.nan_to_num(as_numbers(array) - as_numbers(expected), posinf=0, neginf=0) for array in (predicted, actual)
        )
        share = change @ error / (change @ change)
        return bool(share > 0.3 and np.abs(change).max() > 3 * norm(error - share * change) / math.sqrt(error.size))


def classify(expected: np.ndarray, actual: np.ndarray) -> Kind:
    """How `actual` is wrong, given that it is."""
    if expected.shape != actual.shape:
        return "shape"
    if expected.dtype == object:
        return "mismatch"
    wanted, got = as_numbers(expected), as_numbers(actual)
    gap = difference(expected, actual)
    if np.isinf(gap).any():
        return "nonfinite"
    wrong = gap > 0.1 * magnitudes(expected)
    zeroed = np.count_nonzero(wrong & (got == 0))
    collapsed = zeroed and zeroed >= 0.9 * wrong.sum() and zeroed >= 0.25 * np.count_nonzero(wanted)
    return "zero" if collapsed and expected.dtype != bool else "mismatch"
