import math

import numpy as np
import pytest

from bisect_trt import InputError
from bisect_trt.compare.accuracy import Budget

ALL = Budget.parse(["l2=0.1", "cosine=0.9", "psnr=20, TOP1 = 0.5"])


def pairs(*samples):
    return [({"y": np.array(expected)}, {"y": np.array(actual)}) for expected, actual in samples]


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
    ],
)
def test_a_bad_budget_is_refused(texts, words):
    with pytest.raises(InputError, match=words):
        Budget.parse(texts)
