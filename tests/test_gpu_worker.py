"""What the worker does beyond one build and run, on real TensorRT. All in one process, which is slow to start."""

import contextlib

import numpy as np
import pytest
from graphs import normal, parse

from bisect_trt.backends.child.machine import describe_machine
from bisect_trt.backends.pool import Pool
from bisect_trt.backends.tensorrt import TensorRT
from bisect_trt.config.build import BuildConfig, holding_in_fp32
from bisect_trt.core.clock import Clock
from bisect_trt.model.graph import Graph
from bisect_trt.probe.prober import Prober
from bisect_trt.probe.request import Request

pytestmark = pytest.mark.gpu
TANH = Graph.of_model(parse("g (float[N, 8] x) => (float[N, 8] y) { y = Tanh(x) }"))


@pytest.fixture(scope="module")
def prober(tmp_path_factory):
    if "gpu" not in describe_machine():
        pytest.skip("needs an NVIDIA GPU")
    pool = Pool(TensorRT, BuildConfig(), tmp_path_factory.mktemp("worker"), Clock())
    with contextlib.closing(Prober(pool)) as prober:
        yield prober


@pytest.mark.parametrize("cached", [False, True])
def test_earlier_samples_of_other_shapes_run_on_the_same_engine(prober, cached):
    x, before = normal(2, 8), [{"x": normal(rows, 8)} for rows in (5, 1)]
    result = prober.run(Request(TANH, BuildConfig(opt_level=0), [{"x": x}], before=before, cached=cached, inspect=True))
    assert (result.status, bool(result.layers)) == ("ran", True), result.message
    np.testing.assert_allclose(result.outputs["y"], np.tanh(x), atol=1e-5)
    ((_, runs),) = result.variants
    assert runs == 4 if cached else runs > 4


def test_a_node_of_several_layers_is_held_in_fp32_whole(prober):
    if not prober.runtime.weakly_typed:
        pytest.skip("needs TensorRT 8 or 10")
    graph = Graph.of_model(parse("g (float[4, 64] x) => (float[1, 1] y) { [norm] y = ReduceL2(x) }"))
    layers = prober.layers_of(graph, BuildConfig(fp16=True), ["norm"])
    config = holding_in_fp32(BuildConfig(fp16=True, layer_precisions="*:fp16"), layers)
    result = prober.run(Request(graph, config, [{"x": np.full((4, 64), 300, np.float32)}]))
    assert (len(layers), result.status) == (3, "ran"), (layers, result.message)
    np.testing.assert_allclose(result.outputs["y"], 4800, rtol=1e-5)
