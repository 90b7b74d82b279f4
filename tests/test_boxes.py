"""The measure `boxes`, on the same detections in each layout."""

import numpy as np
import pytest

from bisect_trt import InputError
from bisect_trt.compare.accuracy import Budget

BUDGET = Budget.parse(["boxes=0.95"])
CLASSES, QUERIES = 7, 40
# x1, y1, x2, y2, score and class.
OBJECTS = np.array(
    [
        [10, 20, 110, 90, 0.9, 0],
        [300, 40, 380, 200, 0.8, 3],
        [200, 300, 260, 420, 0.7, 3],
        [500, 500, 600, 560, 0.52, 6],
    ]
)


def dense(objects, background):
    """A centre, a size and a score for each class, with rows that hold nothing after the objects."""
    boxes = np.random.default_rng(0).uniform([100, 100, 10, 10], [600, 600, 90, 90], (QUERIES, 4))
    boxes[: len(objects)] = np.hstack([(objects[:, :2] + objects[:, 2:4]) / 2, objects[:, 2:4] - objects[:, :2]])
    scores = np.full((QUERIES, CLASSES), background)
    scores[np.arange(len(objects)), objects[:, 5].astype(int)] = objects[:, 4]
    return boxes[None], scores[None]


def detr(objects):
    boxes, scores = dense(objects, 1e-4)
    logits = np.log(np.concatenate([scores, 1 - scores.sum(-1, keepdims=True)], -1)) + 5
    return {"logits": logits, "pred_boxes": boxes / 640, "last_hidden_state": np.full((1, QUERIES, 16), -2.5)}


def rt_detr(objects):
    boxes, scores = dense(objects, 1e-2)
    return {"out0": boxes / 640, "out1": np.log(scores / (1 - scores))}


def yolo_v8(objects):
    duplicates = objects * [1, 1, 1.01, 1.01, 0.99, 1]
    return {"output0": np.concatenate(dense(np.vstack([objects, duplicates]), 1e-4), -1).swapaxes(1, 2)}


def yolo_v5(objects):
    boxes, scores = dense(objects, 1e-4)
    objectness = scores.max(-1, keepdims=True)
    return {"output0": np.concatenate([boxes, objectness, scores / objectness], -1)}


def torchvision(objects):
    return {"3001": objects[:, :4], "3002": objects[:, 5].astype(np.int64), "3003": objects[:, 4]}


def turned(layout):
    return lambda objects: {name: array.swapaxes(1, 2) for name, array in layout(objects).items()}


LAYOUTS = {
    "detr": detr,
    "rt_detr": rt_detr,
    "yolo_v8": yolo_v8,
    "yolo_v8_turned": turned(yolo_v8),
    "yolo_v5": yolo_v5,
    "yolo_v5_turned": turned(yolo_v5),
    "torchvision": torchvision,
    "rows_of_six": lambda objects: {"rows": objects},
    "batch_of_rows": lambda objects: {"rows": objects[None]},
    "mmdeploy": lambda objects: {"dets": objects[None, :, :5], "labels": objects[None, :, 5].astype(np.int64)},
}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


def changed(column, value, row=1):
    objects = OBJECTS.copy()
    objects[row, column] = value
    return objects


def test_boxes_are_matched_by_class_and_place(layout):
    for objects, share in [
        (OBJECTS[::-1] + np.array([2, 1, 2, 1, -0.04, 0]), 1),
        (np.vstack([OBJECTS, [0, 0, 9, 9, 0.6, 1]]), 1),
        (OBJECTS[1:], 0.75),
        (changed(5, 4), 0.75),
        (changed(4, 0.1), 0.75),
        (changed(3, 100), 0.75),
        (OBJECTS[:0], 0),
    ]:
        assert BUDGET.score([(layout(OBJECTS), layout(objects))])["boxes"] == share


def test_boxes_are_pooled_over_samples_of_which_some_have_none(layout):
    empty, full = layout(OBJECTS[:0]), layout(OBJECTS)
    assert BUDGET.score([(empty, empty), (full, full), (full, layout(OBJECTS[1:]))])["boxes"] == 7 / 8
    BUDGET.check([empty, full])
    with pytest.raises(InputError, match="no confident box"):
        BUDGET.check([empty, empty])


def test_the_guiding_error_grows_before_a_box_is_lost(layout):
    errors = [BUDGET.error([(layout(OBJECTS), layout(changed(3, 200 + by)))]) for by in (1, 2, 4)]
    assert 0 < errors[0] < errors[1] < errors[2] < 0.01


def test_one_box_matches_one_and_only_in_its_own_image():
    twice = OBJECTS[[0, 0]]
    assert BUDGET.score([({"y": twice}, {"y": twice[:1]})])["boxes"] == 0.5
    batch = OBJECTS.reshape(2, 2, 6)
    assert BUDGET.score([({"y": batch}, {"y": batch[::-1]})])["boxes"] == 0


def test_a_flood_of_boxes_is_a_miss():
    flood = np.vstack([OBJECTS, np.tile([0, 0, 9, 9, 0.6, 1], (50, 1))])
    assert BUDGET.score([({"y": OBJECTS}, {"y": flood})])["boxes"] < 0.5


@pytest.mark.parametrize("name", ["logits", "pred_*"])
def test_naming_one_output_finds_the_other(name):
    scores = Budget.parse([f"{name}:boxes=1"]).score([(detr(OBJECTS), detr(OBJECTS[1:]))])
    assert scores[f"{name}:boxes"] == 0.75


@pytest.mark.parametrize(
    "outputs",
    [
        {"y": np.linspace(-3, 3, 1000)[None]},
        {"y": np.full((1, 20, 10), 0.1)},
        {"y": OBJECTS[:, :4]},
        {"y": OBJECTS[:, [5, 4, 0, 1, 2, 3]]},
        {"y": np.ones((1, 255, 20, 20))},
    ],
)
def test_another_layout_is_refused(outputs):
    with pytest.raises(InputError, match=r"'boxes' would prove nothing of 'y'.*as in DETR.*--metric"):
        BUDGET.score([(outputs, outputs)])


def test_outputs_that_disagree_on_the_number_of_boxes_match_none():
    right = torchvision(OBJECTS)
    assert BUDGET.score([(right, right | {"3003": OBJECTS[1:, 4]})])["boxes"] == 0
