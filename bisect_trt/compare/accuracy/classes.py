"""The measures of a choice between classes or tokens: top1, top5 and kl."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from ..metrics import relative_error
from .measure import Group, Measure, Outputs, Reading, are_probabilities, changed_share, is_labels, softmax

SCORE_NAME = re.compile("logit|prob|score|conf|class|label", re.IGNORECASE)
_OTHER_NAME = re.compile(
    "present|past|cache|state|hidden|embed|feature|attention|attn|pooler|box|(?<![a-z])(kv|keys?|values?)(?![a-z])",
    re.IGNORECASE,
)
_LEAST_PROBABILITY = 1e-12
# Logits are clipped to this, so that masked ones stay numbers and can be squared.
_LARGEST_LOGIT = 1e100
_CONTENDERS = 5


class Choice(Measure):
    fewest_classes = 2
    takes_labels = True

    def groups(self, expected: Outputs, names: Sequence[str], named: bool) -> list[Group]:
        """A cache, a state or a box has a largest element too, but nobody picks it."""
        fitting = [name for name in names if self._fits(expected[name])]
        if not named:
            fitting = [name for name in fitting if SCORE_NAME.search(name) or not _OTHER_NAME.search(name)]
            # Beside rows of scores, a tensor of four axes that is not called scores is a cache or a feature map.
            maps = {name for name in fitting if expected[name].ndim > 3 and not is_labels(expected[name])}
            if len(maps) < len(fitting):
                fitting = [name for name in fitting if name not in maps or SCORE_NAME.search(name)]
        return [(name,) for name in fitting]

    def error(self, expected: Outputs, actual: Outputs) -> float:
        """How far the best few classes have moved against each other."""
        (wanted,), (got,) = expected.values(), actual.values()
        if is_labels(wanted) or not wanted.size:
            return changed_share(wanted, got)
        logits = _logits(wanted, got)
        count = min(_CONTENDERS, logits[0].shape[1])
        best = np.argpartition(logits[0], -count)[:, -count:]
        first, second = (np.take_along_axis(rows, best, 1) for rows in logits)
        return relative_error(first - first.mean(1, keepdims=True), second - second.mean(1, keepdims=True))

    def _fits(self, array: np.ndarray) -> bool:
        if is_labels(array):
            return self.takes_labels
        return not array.size or (array.ndim > 0 and array.shape[_class_axis(array.shape)] >= self.fewest_classes)


class Top(Choice):
    """The share of rows in which the reference's best class is among the best `count`."""

    def __init__(self, count: int) -> None:
        self.count, self.fewest_classes = count, count + 1
        self.needs = f"labels, or scores of {count + 1} classes or more"

    def read(self, expected: Outputs, actual: Outputs) -> Reading:
        (wanted,), (got,) = expected.values(), actual.values()
        if is_labels(wanted) or not wanted.size:
            kept = np.asarray(wanted == got)
        else:
            best, rows = _rows(wanted).argmax(1)[:, None], _rows(got)
            own = np.take_along_axis(rows, best, 1)
            ahead = (rows > own) | ((rows == own) & (np.arange(rows.shape[1]) < best))
            kept = ahead.sum(1) < self.count
        return Reading(float(kept.mean()) if kept.size else self.best, kept.size)


class Divergence(Choice):
    """The mean Kullback-Leibler divergence of a row from the reference's, in nats."""

    example, range = "1e-3", "above 0"
    needs = "scores of 2 classes or more"
    best, worst = 0.0, math.inf
    takes_labels = False

    def allows(self, limit: float) -> bool:
        return 0 < limit < math.inf

    def read(self, expected: Outputs, actual: Outputs) -> Reading:
        (wanted,), (got,) = expected.values(), actual.values()
        if not wanted.size:
            return Reading(self.best, 0)
        first, second = (softmax(rows).clip(np.finfo(float).tiny) for rows in _logits(wanted, got))
        return Reading(max(float((first * np.log(first / second)).sum(1).mean()), 0.0), len(first))

    def spent(self, value: float, limit: float) -> float:
        return math.sqrt(value / limit)


def _class_axis(shape: tuple[int, ...]) -> int:
    """The last, except in a map such as NCHW. A map has its classes last if that axis is plainly no width."""
    if len(shape) < 4:
        return -1
    is_square = shape[1] == shape[2] != shape[-1]
    return -1 if is_square or 2 * shape[-1] < min(shape[1:-1]) else 1


def _rows(scores: np.ndarray) -> np.ndarray:
    moved = np.moveaxis(scores, _class_axis(scores.shape), -1)
    return moved.reshape(-1, moved.shape[-1])


def _logits(expected: np.ndarray, actual: np.ndarray) -> list[np.ndarray]:
    both = [np.nan_to_num(_rows(scores).astype(np.float64)) for scores in (expected, actual)]
    if are_probabilities(both[0]):
        return [np.log(rows.clip(_LEAST_PROBABILITY)) for rows in both]
    return [rows.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT) for rows in both]
