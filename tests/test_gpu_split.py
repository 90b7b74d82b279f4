"""A split model's script, on real TensorRT."""

import subprocess

import numpy as np
import pytest
from graphs import normal, parse
from rewriting import results
from test_gpu import PYTHON, needs_tensorrt  # noqa: F401
from test_split import W, split  # noqa: F401


@pytest.mark.gpu
def test_the_script_runs_engines_beyond_their_profile(split, tmp_path):  # noqa: F811
    text = """g (float[N, 4, 4] x) => (float[N] y, int64[N] best) { a = MatMul(x, w)  b = Det(a)  y = Tanh(b)
        flat = Flatten(x)  best = ArgMax<axis = 1, keepdims = 0>(flat) }"""
    found, _ = split(
        model := parse(text, **W), ["b"], {"x": normal(2, 4, 4)}, backend="tensorrt", python=PYTHON, tf32=False
    )
    assert (found.verified, found.checked) == (True, "run")
    np.savez(tmp_path / "in.npz", x=(x := normal(7, 4, 4, seed=3)))
    subprocess.run([PYTHON, "out/run_parts.py", "in.npz", "got.npz"], cwd=tmp_path, check=True)
    for got, expected in zip(np.load(tmp_path / "got.npz").values(), results(model, {"x": x}), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-3, strict=True)
