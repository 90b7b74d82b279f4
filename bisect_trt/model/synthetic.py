"""Made-up values that can stand in for real ones."""

from __future__ import annotations

import math

import numpy as np

from .values import largest


def synthetic_like(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Random values that share only the array's type, shape, sign and power of two."""
    if array.dtype == object:
        return np.full(array.shape, "text", object)
    if array.dtype == bool:
        return np.asarray(random.random(array.shape) < 0.5)
    numbers = array if array.dtype.kind in "iu" else array.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    negative, positive = bool((finite < 0).any()), bool((finite > 0).any())
    if array.dtype.kind in "iu" or array.dtype.name.startswith(("int", "uint")):
        # Staying at or under the largest value keeps indices valid.
        top = 2 ** (max(int(largest(numbers)), 1).bit_length() - 1) if negative or positive else 0
        top = min(top, 2**62)
        low, high = (-top if negative else 0), (top if positive else 0)
        return np.asarray(random.integers(low, high, array.shape, endpoint=True)).astype(array.dtype)
    typical = float(np.abs(finite).mean()) if finite.size else 1.0
    scale = 2.0 ** round(math.log2(typical)) if 0 < typical < math.inf else 1.0
    if negative and positive:
        values = random.standard_normal(array.shape)
    else:
        values = random.uniform(0.25, 1.75, array.shape) * (-1 if negative else 1)
    with np.errstate(over="ignore"):
        return np.asarray(np.clip(values * scale, -3e38, 3e38)).astype(array.dtype)
