"""The noise envelope of one tensor: how far rounding can move it, from reruns with rounding injected."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..results import Kind
from .formats import Format
from .metrics import classify, difference, magnitudes, norm

# Injected noise is uniform within GAIN units, which is about REAL_TO_INJECTED times what rounding to nearest gives.
GAIN = 4.0
REAL_TO_INJECTED = 5.5
_NORM_MARGIN = 2.0
_PEAK_MARGIN = 3.0
_ELEMENT_MARGIN = 10.0
_ELEMENT_SHARE = 0.02


@dataclass(frozen=True)
class Judgement:
    """`ratio` is the error over what is allowed. `error`, `typical` and `allowed` are relative L2 errors.

    `typical` is what ordinary rounding would give. `atol` and `rtol` draw the same line for a plain comparison.
    """

    kind: Kind | None
    ratio: float
    error: float
    typical: float = 0.0
    allowed: float = 0.0
    atol: float = 0.0
    rtol: float = 0.0


@dataclass(frozen=True)
class Tolerance:
    """The user's own line between right and wrong, as in numpy.isclose."""

    atol: float
    rtol: float

    def judge(self, expected: np.ndarray, actual: np.ndarray) -> Judgement:
        if expected.shape != actual.shape:
            return Judgement("shape", math.inf, math.inf, atol=self.atol, rtol=self.rtol)
        gap, size = difference(expected, actual), magnitudes(expected)
        with np.errstate(all="ignore"):
            ratio = float(np.where(gap > 0, gap / (self.atol + self.rtol * size), 0).max(initial=0))
        kind = classify(expected, actual) if ratio > 1 else None
        return Judgement(kind, ratio, norm(gap) / (norm(size) or 1), atol=self.atol, rtol=self.rtol)


class Envelope:
    def __init__(self, expected: np.ndarray, storage: Format | None) -> None:
        """`storage` is None for integers and booleans, which no rounding of their own can move."""
        self.expected = expected
        self._unit = storage.unit if storage else 0.0
        self._quantum = storage.quantum if storage else 0.0
        self._spread: np.ndarray | None = None
        self._noise = 0.0
        self._shape_varies = False

    def add(self, noisy: np.ndarray) -> None:
        if noisy.shape != self.expected.shape:
            self._shape_varies = True
            return
        gap = difference(self.expected, noisy)
        self._noise = max(self._noise, norm(gap[np.isfinite(gap)]))
        with np.errstate(over="ignore"):
            gap = gap.astype(np.float32)
        self._spread = gap if self._spread is None else np.maximum(self._spread, gap)

    def judge(self, actual: np.ndarray, elementwise: bool = True) -> Judgement:
        """`elementwise` also holds each element to its own spread, which is unsound after a discrete step."""
        if self._shape_varies:
            same = self.expected.shape == actual.shape and not difference(self.expected, actual).any()
            return Judgement(None, 0.0, 0.0 if same else 1.0, 0.0, math.inf)
        if self.expected.shape != actual.shape:
            return Judgement("shape", math.inf, math.inf)
        gap, size = difference(self.expected, actual), magnitudes(self.expected)
        scale = norm(size)
        error = norm(gap) / (scale or norm(magnitudes(actual)) or 1)
        spread = np.zeros(1, np.float32) if self._spread is None else self._spread
        unstable = np.isinf(spread)
        if unstable.any():
            gap[unstable & np.isfinite(gap)] = 0
            spread = np.where(unstable, 0, spread)
        # Losing a whole tensor to underflow is a fault, so the step near zero counts only where it is small.
        quantum = min(self._quantum, max(0.01 * scale / math.sqrt(size.size or 1), 2.0**-126))
        floor = GAIN * self._unit
        allowed_norm = _NORM_MARGIN * self._noise + floor * scale + quantum * math.sqrt(size.size)
        allowed_peak = _PEAK_MARGIN * float(spread.max(initial=0)) + floor * size.max(initial=0) + quantum
        ratio = max(_over(norm(gap), allowed_norm), _over(gap.max(initial=0), allowed_peak))
        if elementwise and self._unit and 0 < ratio < _ELEMENT_MARGIN and gap.size * _ELEMENT_SHARE > 1:
            # A few huge elements, such as a mask's, would otherwise hide any error in the rest.
            # An approximated function's error is absolute, so next to nothing is known of its smallest results.
            dust = floor * min(size.max(), 1.0) + _ELEMENT_MARGIN * self._quantum
            own = gap / (_ELEMENT_MARGIN * (spread + self._unit * _with_zeros_filled(size, gap)) + dust)
            rank = int(own.size * (1 - _ELEMENT_SHARE))
            ratio = max(ratio, float(np.partition(own, rank)[rank]))
        excess = float((gap - floor * size).max(initial=0))
        return Judgement(
            classify(self.expected, actual) if ratio > 1 else None,
            ratio,
            error,
            typical=self._noise / REAL_TO_INJECTED / (scale or 1),
            allowed=math.inf if unstable.any() else allowed_norm / (scale or 1),
            atol=float(min(allowed_peak, max(excess, 0) / 2) if ratio > 1 else allowed_peak),
            rtol=floor,
        )


def _with_zeros_filled(size: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """A kernel that works on tiles leaks rounding into exact zeros, at the scale of their neighbours."""
    zeros = size == 0
    if zeros.all() or not gap[zeros].any():
        return size
    return np.where(zeros, np.median(size[~zeros]), size)


def _over(value: float, limit: float) -> float:
    if not value:
        return 0.0
    return float(value / limit) if limit and math.isfinite(value) else math.inf
