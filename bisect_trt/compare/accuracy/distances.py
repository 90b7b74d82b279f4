"""The measures of how far numbers have moved: l2, cosine and psnr.

A norm sees only the largest values, and one output often holds several things, such as boxes in pixels and their
scores. So the parts of an output that differ in scale are measured on their own too, and the worst counts.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from ..metrics import as_numbers, difference, magnitudes, norm, relative_error
from .measure import Measure, Outputs, Reading, changed_share, is_labels

_GAP = 8.0


class Distance(Measure):
    pooled = False

    @abstractmethod
    def between(self, expected: np.ndarray, actual: np.ndarray) -> float: ...

    @abstractmethod
    def at(self, error: float) -> float:
        """The value that goes with this relative error."""

    def read(self, expected: Outputs, actual: Outputs) -> Reading:
        (wanted,), (got,) = expected.values(), actual.values()
        if is_labels(wanted) or not wanted.size:
            return Reading(self.at(changed_share(wanted, got)))
        better, worse = (max, min) if self.best > self.worst else (min, max)
        # A part near zero has a large relative error that nobody sees, so its largest absolute error excuses it.
        parts = [better(self.between(*part), self.at(difference(*part).max())) for part in _smaller_parts(wanted, got)]
        return Reading(float(worse([self.between(wanted, got), *parts])))

    def error(self, expected: Outputs, actual: Outputs) -> float:
        return L2().read(expected, actual).value


class L2(Distance):
    example, range = "1e-2", "above 0"
    best, worst = 0.0, math.inf

    def allows(self, limit: float) -> bool:
        return 0 < limit < math.inf

    def between(self, expected: np.ndarray, actual: np.ndarray) -> float:
        return relative_error(expected, actual)

    def at(self, error: float) -> float:
        return error

    def spent(self, value: float, limit: float) -> float:
        return value / limit


class Cosine(Distance):
    example, range = "0.999", "above 0 and below 1"
    best, worst = 1.0, -1.0

    def allows(self, limit: float) -> bool:
        return 0 < limit < 1

    def between(self, expected: np.ndarray, actual: np.ndarray) -> float:
        if not difference(expected, actual).any():
            return 1.0
        scale = norm(magnitudes(expected)) * norm(magnitudes(actual))
        first, second = (np.nan_to_num(as_numbers(array), posinf=0, neginf=0) for array in (expected, actual))
        return float(first @ second / scale) if scale else 0.0

    def at(self, error: float) -> float:
        return 1 - min(error, 2) ** 2 / 2

    def spent(self, value: float, limit: float) -> float:
        return math.sqrt(super().spent(value, limit))


class Psnr(Distance):
    """The peak is the reference's largest magnitude."""

    example, range = "40", "above 0, in dB"
    best, worst = math.inf, -math.inf

    def allows(self, limit: float) -> bool:
        return 0 < limit < 1000

    def between(self, expected: np.ndarray, actual: np.ndarray) -> float:
        noise = norm(difference(expected, actual)) / math.sqrt(expected.size)
        return self.at(noise / (magnitudes(expected).max() or 1))

    def at(self, error: float) -> float:
        return -20 * math.log10(error) if error else math.inf

    def spent(self, value: float, limit: float) -> float:
        return float(10 ** ((limit - value) / 20))


def _smaller_parts(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Along each axis, the slices below each clear gap in size. All sizes up to 1 count as the same."""
    sizes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0), dtype=np.float64)
    if sizes.max() < _GAP:
        return
    for axis in range(expected.ndim):
        peaks = sizes.max(tuple(other for other in range(expected.ndim) if other != axis), initial=1)
        ranked = np.sort(peaks)
        for ceiling in ranked[:-1][ranked[1:] >= _GAP * ranked[:-1]]:
            yield expected.compress(peaks <= ceiling, axis), actual.compress(peaks <= ceiling, axis)
