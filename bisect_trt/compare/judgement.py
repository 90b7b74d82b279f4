"""What a comparison of one tensor comes to, and the user's own tolerance as one way to get there."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..core.results import Kind
from .metrics import classify, difference, magnitudes, norm


@dataclass(frozen=True)
class Judgement:
    """`ratio` is the error over what is allowed, so above 1 is wrong.

    `error`, `typical` and `allowed` are relative L2 errors: the tensor's, that of ordinary rounding, and the limit.
    `element` is the flat index and the limit of the worst element, where that decided and the L2 error did not.
    `atol` and `rtol` draw the same line for a plain comparison.
    `powerless` marks a pass that proves nothing, since plainly wrong values would have passed too.
    """

    kind: Kind | None
    ratio: float
    error: float
    typical: float = 0.0
    allowed: float = 0.0
    atol: float = 0.0
    rtol: float = 0.0
    element: tuple[int, float] | None = None
    powerless: bool = False


WRONG_SHAPE = Judgement("shape", math.inf, math.inf)


@dataclass(frozen=True)
class Tolerance:
    """The user's own line between right and wrong, as in numpy.isclose."""

    atol: float
    rtol: float

    def judge(self, expected: np.ndarray, actual: np.ndarray) -> Judgement:
        if expected.shape != actual.shape:
            return Judgement("shape", math.inf, math.inf, atol=self.atol, rtol=self.rtol)
        gap, size = difference(expected, actual), magnitudes(expected)
        limits = self.atol + self.rtol * size
        ratio, index = worst_element(gap, limits)
        return Judgement(
            classify(expected, actual) if ratio > 1 else None,
            ratio,
            norm(gap) / (norm(size) or 1),
            atol=self.atol,
            rtol=self.rtol,
            element=(index, float(limits[index])) if ratio > 1 else None,
        )


def worst_element(gap: np.ndarray, limits: np.ndarray, excused: int = 0) -> tuple[float, int]:
    """The largest share of its limit that an element uses, after the `excused` worst, and that element's index."""
    if excused >= gap.size:
        return 0.0, 0
    with np.errstate(all="ignore"):
        shares = np.where(gap > 0, np.where(np.isinf(gap), np.inf, gap / limits), 0)
    index = int(np.argpartition(shares, -1 - excused)[-1 - excused] if excused else shares.argmax())
    return float(shares[index]), index


def over(value: float, limit: float) -> float:
    if not value:
        return 0.0
    return float(value / limit) if limit and math.isfinite(value) else math.inf
