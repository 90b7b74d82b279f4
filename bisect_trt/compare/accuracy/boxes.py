"""The measure of a detector: the share of the reference's confident boxes that are found again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .detections import CONFIDENT, Detections, layouts
from .measure import Group, Measure, Outputs, Reading

# This is below CONFIDENT, so that a score which wobbles around that line loses no box.
_STILL_FOUND = 0.35
_SAME_PLACE = 0.5
_DUPLICATE = 0.7
_STRAY_BOXES = 5


class Boxes(Measure):
    example = "0.95"
    needs = (
        "detections: logits beside boxes as in DETR, one tensor as in YOLO, boxes beside labels and scores as in "
        "torchvision, or rows of x1, y1, x2, y2, score and class"
    )

    def groups(self, expected: Outputs, names: Sequence[str], named: bool) -> list[Group]:
        return [layout.outputs for layout in layouts(expected) if set(layout.outputs) & set(names)]

    def can_read(self, expected: Outputs, actual: Outputs) -> bool:
        """Only the number of boxes may differ, and alike in all the outputs."""
        count = next(layouts(expected)).columns(expected)[1].shape[-1]
        sizes = (zip(array.shape, actual[name].shape, strict=True) for name, array in expected.items())
        change, *others = {tuple((old, new) for old, new in pairs if old != new) for pairs in sizes}
        return not others and [old for old, _ in change] in ([], [count])

    def read(self, expected: Outputs, actual: Outputs) -> Reading:
        """Each box is matched once, by class and IoU. A flood of boxes would match anything, so it counts as misses."""
        layout = next(layouts(expected))
        before, after = layout.read(expected, actual)
        wanted, found = _confident(before, layout.dense), after.take(after.scores >= _STILL_FOUND)
        free = np.ones(len(found.scores), bool)
        for row in range(len(wanted.scores)):
            overlaps = _overlaps(wanted, row, found) * free
            if overlaps.max(initial=0) >= _SAME_PLACE:
                free[overlaps.argmax()] = False
        usual = 2 * np.count_nonzero(before.scores >= _STILL_FOUND) + _STRAY_BOXES
        total = len(wanted.scores) + max(int(np.count_nonzero(after.scores >= CONFIDENT) - usual), 0)
        return Reading(np.count_nonzero(~free) / total if total else self.best, total)

    def error(self, expected: Outputs, actual: Outputs) -> float:
        """How far a confident box is from its nearest, in IoU and in score."""
        layout = next(layouts(expected))
        before, after = layout.read(expected, actual)
        wanted = _confident(before, layout.dense)
        gaps = [
            (1 - _overlaps(wanted, row, after) + np.abs(after.scores - score)).min(initial=2)
            for row, score in enumerate(wanted.scores)
        ]
        return float(np.mean(gaps)) if gaps else 0.0


def _confident(boxes: Detections, dense: bool) -> Detections:
    """The best first, and one for each object."""
    boxes = boxes.take(boxes.scores >= CONFIDENT)
    boxes = boxes.take(np.argsort(-boxes.scores, kind="stable"))
    kept = np.ones(len(boxes.scores), bool)
    for row in range(len(kept) if dense else 0):
        if kept[row]:
            kept[row + 1 :] &= _overlaps(boxes, row, boxes)[row + 1 :] < _DUPLICATE
    return boxes.take(kept)


def _overlaps(boxes: Detections, row: int, others: Detections) -> np.ndarray:
    """The IoU of one box with each of the others, or zero for those of another class or image."""
    box, corners = boxes.boxes[row], others.boxes
    shared = (np.minimum(box[2:], corners[:, 2:]) - np.maximum(box[:2], corners[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (corners[:, 2:] - corners[:, :2]).clip(0).prod(1) - shared
    # A box with no area is matched by an equal one.
    overlaps = np.divide(shared, union, out=(corners == box).all(1).astype(float), where=shared > 0)
    return overlaps * (others.images == boxes.images[row]) * (others.classes == boxes.classes[row])
