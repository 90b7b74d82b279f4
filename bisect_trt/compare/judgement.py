"""What a comparison of one tensor comes to, and the user's own tolerance as one way to get there."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..core.results import Kind
from .metrics import blocks, by_block, classify, difference, magnitudes, norm, scale_of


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
        ratio, element = worst_element(
            (difference(expected[block], actual[block]), self.atol + self.rtol * magnitudes(expected[block]))
            for block in blocks(expected.shape)
        )
        gap = norm(by_block(lambda wanted, got: norm(difference(wanted, got)), expected, actual))
        return Judgement(
            classify(expected, actual) if ratio > 1 else None,
            ratio,
            gap / (scale_of(expected) or 1),
            atol=self.atol,
            rtol=self.rtol,
            element=element if ratio > 1 else None,
        )


def worst_element(
    pieces: Iterable[tuple[np.ndarray, np.ndarray]], excused: int = 0
) -> tuple[float, tuple[int, float] | None]:
    """The largest share of its limit that an element uses, after the `excused` worst, and its index and limit.

    `pieces` are the flat gaps and limits of a tensor's blocks, in order.
    """
    worst, start = np.empty((3, 0)), 0
    for gap, limits in pieces:
        with np.errstate(all="ignore"):
            shares = np.where(gap > 0, np.where(np.isinf(gap), np.inf, gap / limits), 0)
        top = _top(shares, excused + 1)
        worst = np.concatenate([worst, [shares[top], top + start, limits[top]]], 1)
        worst, start = worst[:, _top(worst[0], excused + 1)], start + gap.size
    if excused >= start:
        return 0.0, None
    share, index, limit = worst[:, worst[0].argmin()]
    return float(share), (int(index), float(limit))


def _top(values: np.ndarray, count: int) -> np.ndarray:
    if count >= values.size:
        return np.arange(values.size)
    return np.argpartition(values, -count)[-count:] if count > 1 else values.argmax(0, keepdims=True)


def over(value: float, limit: float) -> float:
    if not value:
        return 0.0
    return float(value / limit) if limit and math.isfinite(value) else math.inf
