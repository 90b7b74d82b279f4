"""The noise envelope of one tensor: how far rounding can move it, from reruns with rounding injected."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from ..core.formats import GAIN, REAL_TO_INJECTED, Format
from .judgement import WRONG_SHAPE, Judgement, over, worst_element
from .metrics import Block, as_numbers, blocks, by_block, classify, difference, magnitudes, norm, scale_of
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
    """Holds a tensor to three limits: its L2 error, each element's error, and how much of its signal is lost.

    The last catches zeros and unrelated values in a deep Q/DQ model, whose L2 limit is wide.
    """

    def __init__(self, expected: np.ndarray, storage: Format | None) -> None:
        """`storage` is None for integers and booleans, which no rounding of their own can move."""
        self.expected = expected
        self._floor = GAIN * storage.unit if storage else 0.0
        self._quantum = storage.quantum if storage else 0.0
        self._rows = RowEnvelope(expected, self._floor)
        self._spread = np.broadcast_to(np.float32(0), expected.shape)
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
        if stepped and self._runs >= 2:
            # A step flips few elements, and other ones in each run. A real run may flip as many new ones as this did.
            counts = [(np.count_nonzero(gap > limit), np.count_nonzero(gap)) for gap, limit in self._gaps(noisy)]
            strays, moved = np.sum(counts, 0)
            self._strays.append(int(strays + moved // _UNSTABLE_PER_STRAY * (not self._floor)))
        self._spread = self._spread if self._runs else np.zeros(noisy.shape, np.float32)
        self._runs += 1

        def widen_spread(wanted: np.ndarray, got: np.ndarray, spread: np.ndarray) -> float:
            gap = difference(wanted, got)
            with np.errstate(over="ignore"):
                np.maximum(spread, gap.astype(np.float32).reshape(spread.shape), out=spread)
            return norm(gap[np.isfinite(gap)])

        self._noise = max(self._noise, norm(by_block(widen_spread, self.expected, noisy, self._spread)))
        self._lost = max(self._lost, self._lost_signal(noisy))

    def reach(self) -> np.ndarray:
        """How far rounding can move each element, with no margin beyond that of the injected noise."""
        pooled = np.concatenate([levels for _, levels in self._pooled(1, 0)])
        return (pooled + self._floor * magnitudes(self.expected) + self._quantum).reshape(self.expected.shape)

    def judge(self, actual: np.ndarray) -> Judgement:
        if self.shape_varies:
            return self._rows.judge(actual)
        if self.expected.shape != actual.shape:
            return WRONG_SHAPE
        measures = by_block(self._measure, self.expected, actual, self._spread)
        whole_gap, stable_gap, scale = map(norm, measures[:3])
        unstable, widest, largest, excess = measures[3:].max(1).tolist()
        error, count = whole_gap / (scale or scale_of(actual) or 1), self.expected.size
        # Losing a whole tensor to underflow is a fault, so the step near zero counts only where it is small.
        quantum = min(self._quantum, max(0.01 * scale / math.sqrt(count or 1), 2.0**-126))
        allowed = _NORM_MARGIN * self._noise + self._floor * scale + quantum * math.sqrt(count)
        ratio, element = over(stable_gap, allowed), None
        if ratio:
            share, worst = worst_element(self._gaps(actual, stable=True), max(self._strays))
            element = worst if ratio <= 1 < share else None
            ratio = max(ratio, share)
        if allowed > _LEAST_LOST_SIGNAL * scale and not unstable:
            ratio = max(ratio, self._lost_signal(actual) / max(_LEAST_LOST_SIGNAL, _NORM_MARGIN * self._lost))
        peak = _ELEMENT_MARGIN * widest + self._floor * largest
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

    def _measure(self, wanted: np.ndarray, got: np.ndarray, spread: np.ndarray) -> tuple[float, ...]:
        """Three norms and four maxima of one block."""
        gap, size = difference(wanted, got), magnitudes(wanted)
        stable = _stable(gap, spread)
        maxima = np.isinf(spread), _finite(spread), size, stable - self._floor * size
        return norm(gap), norm(stable), norm(size), *(item.max(initial=0) for item in maxima)

    def _gaps(self, array: np.ndarray, stable: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each element's error and the error that it is allowed, block by block."""
        largest = by_block(lambda part: magnitudes(part).max(initial=0), self.expected).max()
        # An approximated function's error is absolute, so next to nothing is known of its smallest results.
        dust = self._floor * min(largest, 1.0) + self._quantum
        for block, levels in self._pooled(_ELEMENT_MARGIN, self._floor):
            gap = difference(self.expected[block], array[block])
            yield _stable(gap, self._spread[block]) if stable else gap, levels + dust

    def _pooled(self, margin: float, floor: float) -> Iterator[tuple[Block, np.ndarray]]:
        """A few runs say little about one element, so each takes the highest level among its peers.

        Its peers are the elements of at most its own size, or one slice through it, whichever group is quietest.
        So a mask's -1e9 excuses nothing in the scores beside it, nor do box coordinates in a column of their own.
        """
        expected, shape, count = self.expected, self.expected.shape, self.expected.size
        if not self._floor or not count:
            yield from ((block, margin * _finite(self._spread[block])) for block in blocks(shape))
            return
        highest, counts = np.zeros((2, 256 + _PEER_OCTAVES))
        slices = {
            axis: np.zeros(length)
            for axis, length in enumerate(shape)
            if length > 1 and count // length >= _FEWEST_PEERS_IN_SLICE
        }
        others = {axis: tuple(other for other in range(len(shape)) if other != axis) for axis in slices}
        for block in blocks(shape):
            size = magnitudes(expected[block])
            levels, octaves = margin * _finite(self._spread[block]) + floor * size, _octaves(size)
            np.maximum.at(highest, octaves, levels)
            counts += np.bincount(octaves, minlength=counts.size)
            for axis, peaks in slices.items():
                found = levels.reshape(expected[block].shape).max(others[axis])
                peaks[block[axis]] = np.maximum(peaks[block[axis]], found)
        highest = np.maximum.accumulate(highest)
        first = np.searchsorted(counts.cumsum(), min(_FEWEST_PEERS_BY_SIZE, count // 4))
        by_octave = np.maximum(highest[_PEER_OCTAVES:], highest[first])
        for block in blocks(shape):
            pooled = by_octave[_octaves(magnitudes(expected[block]))].reshape(expected[block].shape)
            for axis, peaks in slices.items():
                pooled = np.minimum(pooled, np.expand_dims(peaks[block[axis]], others[axis]))
            yield block, pooled.reshape(-1)

    def _lost_signal(self, array: np.ndarray) -> float:
        """0 for an array that is the expected one plus any unrelated noise, and 1 for zeros or for noise alone."""
        if not self._floor:
            return 0.0

        def products(*parts: np.ndarray) -> tuple[float, float]:
            wanted, got = (np.nan_to_num(as_numbers(part), posinf=0, neginf=0) for part in parts)
            return np.einsum("i,i->", wanted, got), np.einsum("i,i->", wanted, wanted)

        with np.errstate(all="ignore"):
            common, own = by_block(products, self.expected, array).sum(1)
            return float(np.nan_to_num(abs(1 - common / own)))


def _finite(spread: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(spread), np.float32(0), spread).reshape(-1)


def _stable(gap: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Without the elements that rounding alone can turn to NaN or infinity."""
    return np.where(np.isinf(spread).reshape(-1) & np.isfinite(gap), 0, gap)


def _octaves(size: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return size.astype(np.float32).view(np.uint32) >> 23
