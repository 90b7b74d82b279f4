"""Comparisons go a block at a time, which bounds their memory and changes no result."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from graphs import normal

from bisect_trt.compare import metrics
from bisect_trt.compare.detail import describe
from bisect_trt.compare.envelope import Envelope
from bisect_trt.compare.judgement import Tolerance
from bisect_trt.core.formats import FP16


def tensors(seed):
    """An expected tensor with awkward values, noisy runs of it, and a result that is more or less wrong."""
    random = np.random.default_rng(seed)
    shape = [(), (0, 3), (50,), (7, 9), (3, 5, 11), (2, 1, 6, 7)][seed % 6]
    dtype = (np.float32, np.float32, np.float64, np.int64)[seed // 6 % 4]
    expected = np.asarray(random.standard_normal(shape) * 10.0 ** random.integers(-3, 4, shape))

    def varied(noise, odd):
        array = expected * (1 + noise * random.standard_normal(shape))
        special = random.choice([0, 1e5] if dtype is np.int64 else [0, np.nan, np.inf, 1e5], shape)
        return np.where(random.random(shape) < odd, special, array).astype(dtype)

    noise = random.choice([1e-3, 0.3])
    runs = [varied(noise, random.choice([0, 0, 0.03])) for _ in range(5)]
    return expected.astype(dtype), runs, varied(random.choice([0, 1e-3, 0.1]), random.choice([0, 0.02, 0.9]))


def measures(expected, runs, actual, stepped):
    envelope = Envelope(expected, FP16 if expected.dtype.kind == "f" else None)
    for run in runs:
        envelope.add(run, stepped)
    found = []
    for judgement in (envelope.judge(actual), Tolerance(1e-3, 1e-3).judge(expected, actual)):
        found += [*dataclasses.astuple(dataclasses.replace(judgement, element=None)), *(judgement.element or ())]
    found = [
        *found,
        *envelope.reach().reshape(-1),
        metrics.relative_error(expected, actual),
        metrics.distance({"y": expected}, {"y": actual}),
        metrics.carries(expected, runs[0], actual),
        metrics.classify(expected, actual),
        describe("y", expected, actual, True),
    ]
    return [item if isinstance(item, float) else str(item) for item in found]


@pytest.mark.parametrize("size", [1, 8, 60])
def test_the_size_of_a_block_changes_nothing(size, monkeypatch):
    whole = [measures(*tensors(seed), stepped=seed % 5 < 2) for seed in range(96)]
    monkeypatch.setattr(metrics, "_BLOCK_ELEMENTS", size)
    for seed, wanted in enumerate(whole):
        assert measures(*tensors(seed), stepped=seed % 5 < 2) == pytest.approx(wanted, nan_ok=True), seed


def test_judging_takes_no_copy_of_a_large_tensor():
    expected = normal(8, 1024, 1024)
    actual, envelope = expected * np.float32(1.1), Envelope(expected, FP16)
    envelope.add(expected * np.float32(1.001))
    tracemalloc.start()
    assert envelope.judge(actual).kind == "mismatch"
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < expected.nbytes
