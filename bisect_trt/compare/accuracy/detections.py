"""Read a detector's outputs as boxes, scores and classes.

No model says how its outputs are laid out, so the layout is told from the reference's shapes and values. Both sides are
then read in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .classes import SCORE_NAME
from .measure import Group, Outputs, are_probabilities, in_unit_range, softmax

CONFIDENT = 0.5
# Where there is no object, a class score is near zero, unless it is to be multiplied by an objectness.
_BACKGROUND = 0.05


class Detections(NamedTuple):
    """A row for each box. `images` has its place in the batch, and `boxes` its corners."""

    images: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    def take(self, rows: np.ndarray) -> Detections:
        return Detections(*(column[rows] for column in self))


class Layout(NamedTuple):
    """`columns` gives the boxes, the scores and the classes. A `dense` detector has many boxes for each object."""

    outputs: Group
    columns: Callable[[Outputs], tuple[np.ndarray, np.ndarray, np.ndarray]]
    dense: bool = False

    def read(self, expected: Outputs, actual: Outputs) -> tuple[Detections, Detections]:
        wanted, got = self.columns(expected), self.columns(actual)
        boxes = wanted[0]
        centred = int(np.count_nonzero(boxes[..., 2:] < boxes[..., :2])) > 0.01 * boxes.size
        return _detections(*wanted, centred), _detections(*got, centred)


def layouts(expected: Outputs) -> Iterator[Layout]:
    """Each set of outputs that holds detections in a known layout."""
    tables = [name for name, array in expected.items() if array.dtype.kind == "f" and array.ndim in (2, 3)]
    used: set[str] = set()
    for name in sorted(tables, key=lambda name: (expected[name].shape[-1] != 4, -expected[name].ndim)):
        find = _beside if expected[name].shape[-1] == 4 else _within
        if name not in used and (layout := find(name, expected)):
            used.update(layout.outputs)
            yield layout


def _beside(name: str, expected: Outputs) -> Layout | None:
    """Boxes whose scores are another output: one for each box as in torchvision, or for each class as in DETR."""
    each_box = _one_for_each(name, expected)
    fractions = [other for other in each_box if expected[other].dtype.kind == "f" and in_unit_range(expected[other])]
    if scores := _choose([other for other in fractions if not _is_whole(expected[other])] or fractions[-1:]):
        labels = [other for other in each_box if other != scores and _is_whole(expected[other])][:1]
        return Layout(
            (name, scores, *labels), lambda found: (found[name], found[scores], _classes(found, labels, found[scores]))
        )
    rows = expected[name].shape[:-1]
    others = [other for other, array in expected.items() if array.dtype.kind == "f" and array.shape[:-1] == rows]
    table = _choose([other for other in others if other != name])
    if table is None or (expected[table].shape[-1] == 4 and not SCORE_NAME.search(table)):
        return None
    as_scores = _class_scores(expected[table])
    return Layout((name, table), lambda found: (found[name], *_best(as_scores(found[table]))))


def _within(name: str, expected: Outputs) -> Layout | None:
    """One tensor with the box first: rows of six after NonMaxSuppression, or YOLO's scores in either orientation."""
    array = expected[name]
    if array.shape[-1] == 6 and in_unit_range(array[..., 4]) and _is_whole(array[..., 5]):
        return Layout((name,), lambda found: (found[name][..., :4], found[name][..., 4], found[name][..., 5]))
    labels = [other for other in _one_for_each(name, expected) if _is_whole(expected[other])][:1]
    if array.shape[-1] == 5 and labels and in_unit_range(array[..., 4]):
        return Layout((name, *labels), lambda found: (found[name][..., :4], found[name][..., 4], found[labels[0]]))
    axes = [axis for axis in (-1, -2) if array.ndim == 3 and _holds_scores(array.swapaxes(axis, -1))]
    if not axes or are_probabilities(array):
        return None
    axis = min(axes, key=lambda axis: array.shape[axis])
    objectness = _has_objectness(array.swapaxes(axis, -1)[..., 4:])

    def columns(found: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = found[name].swapaxes(axis, -1)
        return rows[..., :4], *_best(rows[..., 4:5] * rows[..., 5:] if objectness else rows[..., 4:])

    return Layout((name,), columns, dense=True)


def _holds_scores(rows: np.ndarray) -> bool:
    """Whether each row is a box and then scores."""
    if rows.shape[-1] < 5 or not rows.size:
        return False
    return in_unit_range(rows[..., 4:]) and bool((rows[..., 2:4] >= 0).all())


def _has_objectness(scores: np.ndarray) -> bool:
    """With it, an object has two high scores, and the background still has a likeliest class."""
    if scores.shape[-1] < 2:
        return False
    first, best = scores[..., 0], scores[..., 1:].max(-1)
    return bool((first * best >= CONFIDENT).any() or np.median(best) > max(_BACKGROUND, 10 * np.median(first)))


def _class_scores(table: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """How to get each class's score, with none for "no object"."""
    if table.size and are_probabilities(table) and table.shape[-1] > 1:
        background = 0 if table[..., 0].sum() > table[..., -1].sum() else -1
        return lambda scores: np.delete(scores, background, -1)
    if in_unit_range(table):
        return lambda scores: scores
    # Most queries find nothing. With a sigmoid all their logits are low, and with a softmax the last one is high.
    if table.shape[-1] == 1 or np.median(table.max(-1)) < 0:
        return lambda logits: (1 + np.tanh(logits / 2)) / 2
    return lambda logits: softmax(logits)[..., :-1]


def _one_for_each(name: str, expected: Outputs) -> list[str]:
    return [other for other, array in expected.items() if array.shape == expected[name].shape[:-1]]


def _choose(names: list[str]) -> str | None:
    """The only one, or the only one that is called scores."""
    names = [name for name in names if SCORE_NAME.search(name)] or names
    return names[0] if len(names) == 1 else None


def _is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind in "iuf" and bool((array == np.round(array)).all())


def _classes(found: Outputs, labels: list[str], scores: np.ndarray) -> np.ndarray:
    return found[labels[0]] if labels else np.zeros_like(scores)


def _best(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return scores.max(-1), scores.argmax(-1)


def _detections(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, centred: bool) -> Detections:
    images = np.indices(scores.shape)[0] * (scores.ndim > 1)
    first, second = np.split(boxes.reshape(-1, 4).astype(np.float64), 2, 1)
    corners = np.hstack([first - second / 2, first + second / 2] if centred else [first, second])
    return Detections(images.reshape(-1), corners, scores.reshape(-1), classes.reshape(-1))
