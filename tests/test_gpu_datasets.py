"""Data sets and sweeps on real TensorRT."""

import pytest
from graphs import normal, parse
from test_gpu import needs_tensorrt, run  # noqa: F401 - an autouse fixture

pytestmark = pytest.mark.gpu


def test_a_hundred_samples_and_a_sweep_take_three_builds(tmp_path):
    text = "g (float[batch, length, 8] x) => (float[batch, length, 8] y) { a = MatMul(x, w)  y = Softmax(a) }"
    samples = [{"x": normal(1 + index % 4, 3 + index, 8, seed=index)} for index in range(100)]
    report = run(parse(text, w=normal(8, 8)), samples, tmp_path, sweep=True)
    assert (report.verdict, report.probes) == ("agree", 3), report.summary
    assert len(report.samples) > 110
    assert {sample.verdict for sample in report.samples} == {"agree"}
