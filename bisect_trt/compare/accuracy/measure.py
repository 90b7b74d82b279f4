"""What every measure of a budget can do."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Outputs = Mapping[str, np.ndarray]
Group = tuple[str, ...]

# Eight or sixteen bits with more levels in use than this are a picture or a sound.
_MOST_LABELS = 32


class Reading(NamedTuple):
    """A measure's value on one sample, and the number of rows or boxes behind it."""

    value: float
    weight: float = 1.0


class Measure(ABC):
    """By default a share, which is taken over all samples together. One that is not `pooled` has its worst sample's.

    It reads the outputs in groups, such as the boxes with their scores. Most groups are one output.
    """

    example = "0.99"
    range = "above 0 and at most 1"
    needs = "an output"
    best, worst = 1.0, 0.0
    pooled = True

    def allows(self, limit: float) -> bool:
        return 0 < limit <= 1

    def groups(self, expected: Outputs, names: Sequence[str], named: bool) -> list[Group]:
        """What it suits among `names`. Where the user has `named` them, it need not guess what they are."""
        return [(name,) for name in names]

    def can_read(self, expected: Outputs, actual: Outputs) -> bool:
        return all(actual[name].shape == array.shape for name, array in expected.items())

    @abstractmethod
    def read(self, expected: Outputs, actual: Outputs) -> Reading:
        """For the outputs of one group."""

    @abstractmethod
    def error(self, expected: Outputs, actual: Outputs) -> float:
        """A relative error in what the measure looks at, which grows with no steps."""

    def spent(self, value: float, limit: float) -> float:
        """The share of the limit that a value uses up, on a scale that grows with the error."""
        if value >= 1:
            return 0.0
        return (1 - value) / (1 - limit) if limit < 1 else math.inf


def is_labels(array: np.ndarray) -> bool:
    """Whether the values name things, so that one which is nearly right is wrong."""
    if array.dtype.kind in "iu" and array.itemsize <= 2:
        return len(np.unique(array)) <= _MOST_LABELS
    return array.dtype.kind in "biuOSU"


def changed_share(expected: np.ndarray, actual: np.ndarray) -> float:
    return np.count_nonzero(expected != actual) / (expected.size or 1)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def in_unit_range(array: np.ndarray) -> bool:
    return bool(((array >= 0) & (array <= 1.001)).all())


def are_probabilities(rows: np.ndarray) -> bool:
    """Whether a softmax has been applied already."""
    return in_unit_range(rows) and bool(np.allclose(rows.sum(-1), 1, atol=0.02))
