"""Tensors that hold random values. No two draws agree, so only what no draw would give can be called wrong."""

from __future__ import annotations

import math

import numpy as np

from .judgement import WRONG_SHAPE, Judgement

_ANY_NUMBER = float(np.finfo(np.float32).max)
# With this many distinct values in one draw, another has not just one by chance.
_LEAST_DISTINCT = 16


def judge_drawn(expected: np.ndarray, actual: np.ndarray, same_shape: bool = True) -> Judgement:
    """Without `same_shape`, only the rank has to be the same."""
    if expected.ndim != actual.ndim or (same_shape and expected.shape != actual.shape):
        return WRONG_SHAPE
    if expected.dtype.kind == "f" and np.isfinite(expected).all() and not np.isfinite(actual).all():
        return Judgement("nonfinite", math.inf, math.inf, atol=_ANY_NUMBER)
    return Judgement(None, 0.0, 0.0, allowed=math.inf, powerless=True)


def lacks_spread(expected: np.ndarray, actual: np.ndarray) -> bool:
    constant = actual.size >= _LEAST_DISTINCT and bool((actual == actual.flat[0]).all())
    return constant and np.unique(expected).size >= _LEAST_DISTINCT
