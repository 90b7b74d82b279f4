"""The noise envelope of one tensor: how far rounding can move it, from reruns with rounding injected."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from ..core.formats import GAIN, REAL_TO_INJECTED, Format
from .judgement import WRONG_SHAPE, Judgement, over, worst_element
from .metrics import as_numbers, classify, difference, magnitudes, norm
from .rows import RowEnvelope

_NORM_MARGIN = 2.0
_ELEMENT_MARGIN = 3.0
_LEAST_LOST_SIGNAL = 0.25
# An element's peers by size are up to 2^3 times larger than it is.
_PEER_OCTAVES = 3
_FEWEST_PEERS_BY_SIZE = 16
_FEWEST_PEERS_IN_SLICE = 4
_UNSTABLE_PER_STRAY = 20


class Envelope:
    """Holds a tensor to three limits: its L2 error, each element's error, and how much of its signal is lost."""

    def __init__(self, expected: np.ndarray, storage: Format | None) -> None:
        """`storage` is None for integers and booleans, which no rounding of their own can move."""
        self.expected = expected
        self._floor = GAIN * storage.unit if storage else 0.0
        self._quantum = storage.quantum if storage else 0.0
        self._rows = RowEnvelope(expected, self._floor)
        self._spread: np.ndarray | None = None
        self._noise = 0.0
        self._lost = 0.0
        self._runs = 0
        self._strays: deque[int] = deque([0], maxlen=4)

    @property
    def shape_varies(self) -> bool:
        return self._rows.shape_varies

    def add(self, noisy: np.ndarray, stepped: bool = False) -> None:
        """`stepped` says that the run went through a discrete step, such as a threshold or a quantiser."""
        self._rows.add(noisy, stepped)
        if noisy.shape != self.expected.shape:
            return
        gap = difference(self.expected, noisy)
        if stepped and self._runs >= 2:
            # A step flips few elements, and other ones in each run. A real run may flip as many new ones as this did.
            strays = np.count_nonzero(gap > self._limits(magnitudes(self.expected)))
            self._strays.append(int(strays + np.count_nonzero(gap) // _UNSTABLE_PER_STRAY * (not self._floor)))
        self._runs += 1
        self._noise = max(self._noise, norm(gap[np.isfinite(gap)]))
        self._lost = max(self._lost, self._lost_signal(noisy))
        with np.errstate(over="ignore"):
            gap = gap.astype(np.float32)
        self._spread = gap if self._spread is None else np.maximum(self._spread, gap)

    def reach(self) -> np.ndarray:
        """How far rounding can move each element, with no margin beyond that of the injected noise."""
        size = magnitudes(self.expected)
        reach = self._pooled(self._finite_spread(), size) + self._floor * size + self._quantum
        return reach.reshape(self.expected.shape)

    def judge(self, actual: np.ndarray) -> Judgement:
        if self.shape_varies:
            return self._rows.judge(actual)
        if self.expected.shape != actual.shape:
            return WRONG_SHAPE
        gap, size = difference(self.expected, actual), magnitudes(self.expected)
        scale = norm(size)
        error = norm(gap) / (scale or norm(magnitudes(actual)) or 1)
        unstable = self._spread is not None and bool(np.isinf(self._spread).any())
        if self._spread is not None and unstable:
            gap[np.isinf(self._spread) & np.isfinite(gap)] = 0
        # Losing a whole tensor to underflow is a fault, so the step near zero counts only where it is small.
        quantum = min(self._quantum, max(0.01 * scale / math.sqrt(size.size or 1), 2.0**-126))
        allowed = _NORM_MARGIN * self._noise + self._floor * scale + quantum * math.sqrt(size.size)
        ratio, element = over(norm(gap), allowed), None
        if ratio:
            limits = self._limits(size)
            share, index = worst_element(gap, limits, max(self._strays))
            element = (index, float(limits[index])) if ratio <= 1 < share else None
            ratio = max(ratio, share)
        if allowed > _LEAST_LOST_SIGNAL * scale and not unstable:
            ratio = max(ratio, self._lost_signal(actual) / max(_LEAST_LOST_SIGNAL, _NORM_MARGIN * self._lost))
        peak = _ELEMENT_MARGIN * float(self._finite_spread().max(initial=0)) + self._floor * size.max(initial=0)
        excess = float((gap - self._floor * size).max(initial=0))
        return Judgement(
            classify(self.expected, actual) if ratio > 1 else None,
            ratio,
            error,
            typical=self._noise / REAL_TO_INJECTED / (scale or 1),
            allowed=math.inf if unstable else allowed / (scale or 1),
            atol=float(min(peak + quantum, excess / 2) if ratio > 1 else peak + quantum),
            rtol=self._floor,
            element=element,
        )

    def _finite_spread(self) -> np.ndarray:
        if self._spread is None:
            return np.zeros(self.expected.size, np.float32)
        return np.where(np.isinf(self._spread), np.float32(0), self._spread)

    def _limits(self, size: np.ndarray) -> np.ndarray:
        """The error that each element is allowed."""
        # An approximated function's error is absolute, so next to nothing is known of its smallest results.
        dust = self._floor * min(size.max(initial=0), 1.0) + self._quantum
        return self._pooled(_ELEMENT_MARGIN * self._finite_spread() + self._floor * size, size) + dust

    def _pooled(self, levels: np.ndarray, size: np.ndarray) -> np.ndarray:
        """A few runs say little about one element, so each takes the highest level among its peers.

        Its peers are the elements of at most its own size, or one slice through it, whichever group is quietest.
        So a mask's -1e9 excuses nothing in the scores beside it, nor do box coordinates in a column of their own.
        """
        shape = self.expected.shape
        if not self._floor or not size.size:
            return levels
        with np.errstate(over="ignore"):
            octaves = size.astype(np.float32).view(np.uint32) >> 23
        highest = np.zeros(256 + _PEER_OCTAVES, levels.dtype)
        np.maximum.at(highest, octaves, levels)
        highest = np.maximum.accumulate(highest)
        first = np.searchsorted(np.bincount(octaves).cumsum(), min(_FEWEST_PEERS_BY_SIZE, size.size // 4))
        pooled = np.maximum(highest[_PEER_OCTAVES:], highest[first])[octaves].reshape(shape)
        for axis, length in enumerate(shape):
            if length > 1 and size.size // length >= _FEWEST_PEERS_IN_SLICE:
                others = tuple(other for other in range(len(shape)) if other != axis)
                pooled = np.minimum(pooled, levels.reshape(shape).max(others, keepdims=True))
        return pooled.reshape(-1)

    def _lost_signal(self, array: np.ndarray) -> float:
        """0 for an array that is the expected one plus any unrelated noise, and 1 for zeros or for noise alone."""
        if not self._floor:
            return 0.0
        wanted, got = (np.nan_to_num(as_numbers(item), posinf=0, neginf=0) for item in (self.expected, array))
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(abs(1 - wanted @ got / (wanted @ wanted))))
