import math
import pickle

import numpy as np
import pytest

from bisect_trt import InputError
from bisect_trt.compare.accuracy import Budget
from bisect_trt.core.text import scores_text

ALL = Budget.parse(["l2=0.1", "cosine=0.9", "psnr=20, TOP1 = 0.5"])


def pairs(*samples):
    return [({"y": np.array(expected)}, {"y": np.array(actual)}) for expected, actual in samples]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def score(text, expected, actual, functions=()):
    """The value of the first limit. An array stands for an only output."""
    pair = [side if isinstance(side, dict) else {"y": np.array(side)} for side in (expected, actual)]
    return next(iter(Budget.parse([text], functions).score([pair]).values()))


def misses(text, expected, actual):
    budget = Budget.parse([text])
    return budget.spent(budget.score(pairs((expected, actual)))) > 1


def test_each_metric_has_its_textbook_value():
    scores = ALL.score(pairs(([[3.0, 4.0]], [[4.0, 3.0]])))
    assert scores == pytest.approx({"l2": 2**0.5 / 5, "cosine": 24 / 25, "psnr": 20 * math.log10(4), "top1": 0})


def test_the_worst_sample_counts_except_for_top1_which_pools_rows():
    scores = ALL.score(pairs(([[1.0, 0]] * 3, [[1.0, 0]] * 3), ([[1.0, 0]], [[0, 1.0]])))
    assert (scores["l2"], scores["top1"]) == (2**0.5, 0.75)


@pytest.mark.parametrize("actual", [[1.0, np.nan], [1.0, np.inf], [1.0]])
def test_a_broken_output_meets_no_budget(actual):
    for metric, limit in ALL.limits.items():
        budget = Budget({metric: limit})
        assert budget.spent(budget.score(pairs(([1.0, 0.0], actual)))) > 1


@pytest.mark.parametrize("values", [[0.0, 0.0], [1.0, -np.inf], [3, 1], [True], []])
def test_equal_outputs_spend_nothing(values):
    assert ALL.spent(ALL.score(pairs((values, values)))) == 0


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["mse=1"], "no metric 'mse'. Give one of these: l2=1e-2, cosine=0.999"),
        (["l2"], "such as l2=1e-2"),
        (["l2=nan"], "above 0"),
        (["top1=99"], "at most 1, such as top1=0.99"),
        (["l2=1", "l2=2"], "two limits"),
        (["y:kl=0"], "above 0, such as kl=1e-3"),
        ([""], "no metric ''"),
    ],
)
def test_a_bad_budget_is_refused(texts, words):
    with pytest.raises(InputError, match=words):
        Budget.parse(texts)


DISTANCES = ["l2=1e-2", "cosine=0.999", "psnr=40"]


@pytest.mark.parametrize("text", [*DISTANCES, "top1=0.99", "top5=0.99"])
def test_a_label_that_is_nearly_right_is_wrong(text):
    ids = 11503 + 2002 * np.arange(8)
    assert misses(text, ids, ids + (ids == 11503))
    assert not misses(text, ids, ids)


def test_the_error_of_labels_is_the_share_that_changed():
    mask = np.zeros(1000, np.uint8)
    assert score("l2=1", mask, np.where(np.arange(1000) < 3, 200, mask)) == 0.003
    assert score("l2=1", [True, False], [True, True]) == 0.5


def test_a_picture_in_eight_bits_is_no_labels():
    picture = np.arange(250, dtype=np.uint8)
    assert not any(misses(text, picture, picture + 1) for text in DISTANCES)


@pytest.mark.parametrize("text", DISTANCES)
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5), (4, 0, 1, 5, 2, 3)])
@pytest.mark.parametrize("axis", [1, 2])
def test_scores_are_not_hidden_by_the_boxes_beside_them(text, order, axis):
    right = np.random.default_rng(0).random((1, 100, 6)) * [640, 640, 640, 640, 1, 1]
    lost = np.where(np.arange(6) < 4, right, 0.5)
    right, lost = (rows[..., order].swapaxes(axis, 2) for rows in (right, lost))
    assert misses(text, right, lost)
    assert not misses(text, right, right.astype(np.float16))


@pytest.mark.parametrize("text", DISTANCES)
def test_values_near_zero_may_have_a_large_relative_error(text):
    rows = normal(1, 100, 6) * [640, 640, 640, 640, 1e-5, 0]
    assert not misses(text, rows, rows + 1e-3 * normal(1, 100, 6, seed=1))
    for seed in range(20):
        logits = 10 * normal(1, 1000, seed=seed)
        assert not misses(text, logits, logits + 0.05 * normal(1, 1000, seed=99))


@pytest.mark.parametrize(
    ("text", "shape"),
    [("top1=1", (1, 64, 1)), ("top1=1", (8, 1)), ("top1=1", (1, 1, 8, 8)), ("kl=1", ()), ("top5=1", (8, 5))],
)
def test_a_choice_between_too_few_classes_is_refused(text, shape):
    with pytest.raises(InputError, match=r"would prove nothing of 'y'.*classes or more\. Choose another metric"):
        score(text, normal(*shape), normal(*shape))


@pytest.mark.parametrize(
    ("other", "shape"), [("present.0.key", (1, 2, 4, 8)), ("out1", (1, 2, 4, 8)), ("pred_boxes", (1, 9, 4))]
)
def test_top1_leaves_out_what_is_no_scores_and_says_so(other, shape):
    expected = {"out0": normal(1, 4, 10), other: normal(*shape)}
    actual = expected | {other: normal(*shape, seed=1)}
    assert score("top1=1", expected, actual) == 1
    assert score(f"{other}:top1=1", expected, actual) < 1
    assert score("top1=1", expected, expected | {other: np.full(shape, np.nan)}) == 0
    assert f"does not measure '{other}'" in Budget.parse(["top1=1"]).check([expected])[0]


def test_top1_of_a_hidden_state_alone_has_to_be_named():
    outputs = {"last_hidden_state": normal(1, 4, 8)}
    with pytest.raises(InputError, match="name it, as in OUTPUT:top1"):
        score("top1=1", outputs, outputs)


@pytest.mark.parametrize("axis", [1, 3])
def test_a_map_has_a_class_for_each_pixel(axis):
    right = np.zeros((1, 3, 8, 8))
    right[:, 0] = 1
    wrong = right.copy()
    wrong[0, 2, :2] = 2
    assert score("top1=1", np.moveaxis(right, 1, axis), np.moveaxis(wrong, 1, axis)) == 0.75


def test_top5_asks_for_the_best_class_among_five():
    right = np.tile(np.arange(10.0), (3, 1))
    wrong = right.copy()
    wrong[0, 9], wrong[1, 9], wrong[2] = 4.5, 3.5, 0
    assert score("top5=1", right, wrong) == pytest.approx(1 / 3)


def test_kl_takes_logits_or_probabilities():
    first, second = np.array([[0.5, 0.5, 0]]), np.array([[0.25, 0.75, 0]])
    textbook = 0.5 * math.log(2) + 0.5 * math.log(2 / 3)
    assert score("kl=1", first, second) == pytest.approx(textbook)
    with np.errstate(divide="ignore"):
        assert score("kl=1", np.log(first) + 3, np.log(second) - 2) == pytest.approx(textbook)


def test_the_most_specific_limit_holds_for_an_output_and_a_miss_names_it():
    expected = {name: np.ones(4) for name in ("Out:0", "Out:1", "a,b[0]", "rest")}
    actual = {"Out:0": np.full(4, 1.5), "Out:1": np.full(4, 1.25), "a,b[0]": np.full(4, 3.0), "rest": np.ones(4)}
    budget = Budget.parse(["L2=1e-3, Out:*:l2=0.1", "Out:0:L2=0.6,a,b[0]:l2=1"])
    scores = pickle.loads(pickle.dumps(budget.score([(expected, actual)])))
    assert scores == {"l2": 0, "Out:*:l2": 0.25, "Out:0:l2": 0.5, "a,b[0]:l2": 2}
    assert budget.spent(scores) == 2.5
    assert scores_text(scores) == "l2=0.0e+00, Out:*:l2=2.5e-01 in 'Out:1', Out:0:l2=5.0e-01, a,b[0]:l2=2.0e+00"


def test_a_limit_for_no_output_is_refused():
    with pytest.raises(InputError, match=r"names 'Y', which is no output\. The outputs are 'y'"):
        score("Y:l2=1", [1.0], [1.0])


def test_a_share_at_its_limit_meets_it():
    budget, labels = Budget.parse(["top1=0.99"]), np.arange(100)
    for cut in range(1, 100):
        found = pairs(*zip(np.split(labels, [cut]), np.split(labels.clip(1), [cut]), strict=True))
        assert budget.spent(budget.score(found)) <= 1


def test_the_guiding_error_has_a_slope_where_the_score_has_none():
    budget, expected = Budget.parse(["top1=1"]), {"logits": 5 * normal(4, 10), "present": normal(1, 2, 4, 8)}
    moved = [
        {"logits": expected["logits"] + by * normal(4, 10, seed=1), "present": np.zeros((1, 2, 4, 8))}
        for by in (1e-3, 2e-3)
    ]
    assert [budget.spent(budget.score([(expected, actual)])) for actual in moved] == [0, 0]
    small, large = (budget.error([(expected, actual)]) for actual in moved)
    assert 0 < 2 * small == pytest.approx(large, rel=0.01)


@pytest.fixture
def metric(tmp_path):
    def write(body):
        (tmp_path / "mine.py").write_text(f"import numpy as np\ndef Near(expected, actual):\n    {body}\n")
        return [f"{tmp_path / 'mine.py'}:Near"]

    return write


def test_the_users_function_is_held_to_its_mean(metric):
    functions = metric("expected['y'] -= actual['y']; return np.mean(abs(expected['y']) < 0.5)")
    found = pairs(([1.0, 2.0], [1.0, 2.0]), ([1.0, 2.0], [1.0, 3.0]))
    for limit, met in [(0.75, True), (0.8, False), (2, False), (-1, True)]:
        budget = Budget.parse([f"Near={limit}"], functions)
        scores = budget.score(found)
        assert (scores["Near"], budget.spent(scores) <= 1) == (0.75, met)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return actual['z']", r"Near\(\) in '.*mine.py' failed at line 3: KeyError: 'z'"),
        ("raise SystemExit", r"Near\(\) in .* failed"),
        ("pass", r"Near\(\) in .* returned None"),
        ("return '1'", "returned '1'"),
        ("return np.nan", "returned nan"),
        ("return actual['y']", "returned array"),
        ("return (", "mine.py' failed: SyntaxError"),
    ],
)
def test_a_function_that_gives_no_score_is_named(metric, body, words):
    with pytest.raises(InputError, match=words):
        score("Near=1", [1.0, 2.0], [1.0, 2.0], metric(body))


def test_a_bad_metric_flag_is_refused(metric):
    (given,) = metric("return 1")
    for flag, words in [
        (given, "has no limit"),
        (f"{given}er", r"has no function Nearer\(\)"),
        ("absent.py:f", "does not exist"),
        ("mine.py", "Write it as FILE.py:FUNCTION"),
    ]:
        with pytest.raises(InputError, match=words):
            Budget.parse([], [flag])
