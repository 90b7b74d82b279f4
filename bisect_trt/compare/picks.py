"""The indices that TopK, ArgMax, ArgMin and NonMaxSuppression pick.

Between near ties, any pick is right. So an index is judged by the value that it picks: that has to be within rounding
of the right one. Each function gives the error as a share of what rounding can do.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .judgement import worst_element
from .metrics import difference

# The multiples of rounding at which a result of NonMaxSuppression is tested.
_SHARES = (0.25, 1.0, 1.5, 4.0)


class Uncertain(NamedTuple):
    """Values, and how far rounding can move each."""

    values: np.ndarray
    reach: np.ndarray


def ranking_error(expected: np.ndarray, actual: np.ndarray, data: Uncertain, axis: int, ordered: bool) -> float:
    """For indices into `data` along `axis`."""
    if expected.shape != actual.shape or ((actual < 0) | (actual >= data.values.shape[axis])).any():
        return math.inf
    picks = [
        item if item.ndim == data.values.ndim else np.expand_dims(item, axis)
        for item in (expected.astype(np.int64), actual.astype(np.int64))
    ]
    if not np.diff(np.sort(picks[1], axis), axis=axis).all():
        return math.inf
    values = [np.take_along_axis(data.values, item, axis) for item in picks]
    reach = sum(np.take_along_axis(data.reach, item, axis) for item in picks)
    gap = difference(*(values if ordered else (np.sort(item, axis) for item in values)))
    return worst_element([(gap, np.reshape(reach, -1))])[0]


def suppression_error(
    actual: np.ndarray, boxes: Uncertain, scores: Uncertain, most: int, overlap: float, least: float, centred: bool
) -> float:
    """For rows of batch, class and box. `overlap` and `least` are the thresholds for IoU and for the score."""
    if actual.shape[1:] != (3,) or ((actual < 0) | (actual >= scores.values.shape)).any():
        return math.inf
    groups = np.ravel_multi_index((actual[:, 0], actual[:, 1]), scores.values.shape[:2])
    if (np.diff(groups) < 0).any():
        return math.inf
    first, second = np.split(boxes.values.astype(np.float64), 2, -1)
    ends = np.sort([first - second / 2, first + second / 2] if centred else [first, second], 0)
    slack = (1 + centred) * boxes.reach.max(-1, keepdims=True)

    def possible(share: float) -> bool:
        return all(
            _is_greedy(
                actual[groups == group, 2],
                (scores.values[at] - share * scores.reach[at], scores.values[at] + share * scores.reach[at]),
                (ends[0, at[0]], ends[1, at[0]], share * slack[at[0]]),
                (most, overlap, least),
            )
            for group, at in enumerate(np.ndindex(scores.values.shape[:2]))
        )

    return next(filter(possible, _SHARES), math.inf)


def _is_greedy(
    picks: np.ndarray,
    scores: tuple[np.ndarray, np.ndarray],
    boxes: tuple[np.ndarray, np.ndarray, np.ndarray],
    settings: tuple[int, float, float],
) -> bool:
    """Whether some scores between the low and the high ones, and some boxes within their slack, give these picks."""
    (low, high), (starts, ends, slack), (most, overlap, least) = scores, boxes, settings
    if len(picks) > most or len(set(picks.tolist())) < len(picks) or (high[picks] < least).any():
        return False

    def overlaps(pick: int, others: np.ndarray, sign: int) -> np.ndarray:
        """The largest IoU that the slack allows or, with a negative sign, the smallest."""
        grown = sign * slack
        shared = np.minimum(ends[pick] + grown[pick], ends[others] + grown[others])
        shared -= np.maximum(starts[pick] - grown[pick], starts[others] - grown[others])
        inner = shared.clip(0).prod(-1)
        areas = [(ends[at] - starts[at] - 2 * grown[at]).clip(0).prod(-1) for at in (pick, others)]
        return np.asarray(inner / np.maximum(areas[0] + areas[1] - inner, 1e-300))

    # The boxes that are surely above the threshold, and that no pick so far may have suppressed.
    waiting = np.flatnonzero(low > least)
    for place, pick in enumerate(picks):
        later = picks[place + 1 :]
        if (low[waiting] > high[pick]).any() or (low[later] > high[pick]).any():
            return False
        with np.errstate(all="ignore"):
            if (overlaps(pick, later, -1) > overlap).any():
                return False
            waiting = waiting[(waiting != pick) & ~(overlaps(pick, waiting, 1) > overlap)]
    return len(picks) == most or not waiting.size
