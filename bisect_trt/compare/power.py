"""Test the judge. A comparison that would also pass plainly wrong values proves nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from .judgement import Judgement
from .metrics import relative_error

# A result this close to the reference is none of the decoys, however wide the envelope is.
CLOSE = 0.01
# An error above this share of an output is not called rounding merely because a wide envelope allows it.
VISIBLE = 0.1
# Nor is one that is also this many times what rounding is known to give.
FAR_FACTOR = 3
# Shuffling a nearly constant tensor leaves it right, so a decoy counts only when it is this far off.
_PLAINLY_WRONG = 0.3


def is_blank(expected: np.ndarray) -> bool:
    """Whether the reference has no number to compare: the tensor is empty, or all NaN and infinity."""
    return not expected.size or (expected.dtype.kind == "f" and not np.isfinite(expected).any())


def only_nan(expected: np.ndarray) -> bool:
    """Whether the reference has NaN and no number to compare."""
    return expected.dtype.kind == "f" and bool(np.isnan(expected).any() and not np.isfinite(expected).any())


def worse_than_zeros(found: Judgement, expected: np.ndarray, actual: np.ndarray) -> bool:
    """Such a result is plainly wrong itself, so a judge that passes it is no judge."""
    return expected.dtype.kind == "f" and expected.shape == actual.shape and 1 < found.error < np.inf


def passes_decoy(judge: Callable[[np.ndarray], Judgement], expected: np.ndarray, actual: np.ndarray) -> bool:
    """Whether `judge` accepts zeros, noise of the same scale, or the right values shuffled."""
    like = expected if expected.size else actual
    return like.dtype.kind in "biuf" and any(
        relative_error(expected, decoy) > _PLAINLY_WRONG and judge(decoy).ratio <= 1 for decoy in _decoys(like)
    )


def _decoys(array: np.ndarray) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    finite = np.isfinite(array)
    values = array[finite].astype(np.float64)
    if not values.size:
        return
    noise = random.normal(values.mean(), values.std(), values.size).clip(values.min(), values.max())
    for wrong in (values * 0, noise, random.permutation(values)):
        decoy = array.copy()
        decoy[finite] = wrong if array.dtype.kind == "f" else np.rint(wrong)
        yield decoy
