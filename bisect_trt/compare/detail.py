"""The numbers behind one row of the table, small enough to store for every node. See docs/report.md."""

from __future__ import annotations

from typing import Any

import numpy as np

from .metrics import as_numbers, blocks, difference

_WORST = 8
_BINS = 24
_BANDS = 32
_SAMPLE = 2**15


def describe(name: str, expected: np.ndarray, actual: np.ndarray, in_full: bool) -> dict[str, Any]:
    """Statistics always, and with `in_full` the worst elements, a histogram and the error along each axis."""
    if expected.dtype == object or not expected.size or not actual.size:
        return {"tensor": name, "backend_shape": list(actual.shape)}
    wanted, got = _finite(expected), _finite(actual)
    detail: dict[str, Any] = {
        "tensor": name,
        "backend_shape": list(actual.shape),
        "reference": _statistics(wanted),
        "backend": _statistics(got),
    }
    if in_full and wanted.size + got.size:
        detail["histogram"] = _histogram(wanted, got)
    if in_full and expected.shape == actual.shape:
        # A gap is only shown, so where the tensors are fp32 it can be too.
        gap = np.empty(expected.shape, np.float32 if expected.dtype == np.float32 else np.float64)
        for block in blocks(gap.shape):
            with np.errstate(over="ignore"):
                gap[block] = difference(expected[block], actual[block]).reshape(gap[block].shape)
        detail["worst"] = [
            {
                "index": [int(position) for position in np.unravel_index(index, expected.shape)],
                "reference": expected.flat[index].item(),
                "backend": actual.flat[index].item(),
            }
            for index in _largest(gap.reshape(-1))
        ]
        detail["axes"] = [_bands(gap, axis) for axis in range(expected.ndim)]
    return detail


def _finite(array: np.ndarray) -> np.ndarray:
    flat = array.reshape(-1) if array.dtype.kind == "f" else as_numbers(array)
    finite = np.isfinite(flat)
    return flat if finite.all() else flat[finite]


def _short(number: float) -> float:
    return float(f"{number:.5g}")


def _sample(flat: np.ndarray) -> np.ndarray:
    return flat[:: flat.size // _SAMPLE | 1].astype(np.float64)


def _statistics(flat: np.ndarray) -> dict[str, float]:
    if not flat.size:
        return {}
    sample = _sample(flat)
    found = {"min": flat.min(), "max": flat.max(), "mean": sample.mean(), "std": sample.std()}
    return {name: _short(number) for name, number in found.items()}


def _histogram(wanted: np.ndarray, got: np.ndarray) -> dict[str, Any]:
    samples = {"reference": _sample(wanted), "backend": _sample(got)}
    both = np.concatenate(list(samples.values()))
    low, high = both.min(), both.max()
    counts = {
        side: np.bincount(((sample - low) / ((high - low) or 1) * _BINS).astype(int).clip(0, _BINS - 1), None, _BINS)
        for side, sample in samples.items()
    }
    return {"low": _short(low), "high": _short(high), **{side: count.tolist() for side, count in counts.items()}}


def _largest(gap: np.ndarray) -> np.ndarray:
    # Sorting only the elements above a sample's own top few keeps this linear.
    sample = np.sort(gap[:: gap.size // 1024 | 1])
    above = np.flatnonzero((gap >= sample[-min(_WORST, sample.size)]) & (gap > 0))
    return above[np.argsort(-gap[above], kind="stable")[:_WORST]]


def _bands(gap: np.ndarray, axis: int) -> list[float]:
    """The largest error in each of at most _BANDS equal stretches of an axis."""
    along = gap.max(axis=tuple(other for other in range(gap.ndim) if other != axis))
    starts = np.linspace(0, along.size, min(_BANDS, along.size), endpoint=False).astype(int)
    return [float(f"{number:.2g}") for number in np.maximum.reduceat(along, starts)]
