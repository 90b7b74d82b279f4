"""The user's own build on a real GPU: pasted lines, plugins and ONNX Runtime's TensorRT provider.

BISECT_TRT_EP_PYTHON names an interpreter in which that provider works, and BISECT_TRT_INCLUDE a folder with
TensorRT's and CUDA's headers.
"""

import contextlib
import importlib.util
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from faults import files
from graphs import normal, parse

from bisect_trt import InputError, Options, bisect
from bisect_trt.backends.child.machine import describe_machine
from bisect_trt.backends.pool import Pool
from bisect_trt.backends.tensorrt import TensorRT
from bisect_trt.config.build import BuildConfig, parsed
from bisect_trt.config.command import read_command
from bisect_trt.core.clock import Clock
from bisect_trt.model.build_config import fit_config
from bisect_trt.model.graph import Graph
from bisect_trt.probe.prober import Prober
from bisect_trt.probe.request import Request

pytestmark = pytest.mark.gpu
DET = "g (float[N, 2, 2] x) => (float[N] y) { r = Tanh(x)  d = Det(r)  y = Sigmoid(d) }"
# A build with any plugin loads these libraries unless it is told not to, and this plugin needs neither.
NO_LIBRARIES = "-CUBLAS,-CUBLAS_LT,-CUDNN"
DET_DATA = {"x": normal(32, 2, 2)}
EMPTY_CACHE_BYTES = 256


@pytest.fixture(autouse=True)
def needs_gpu():
    if "gpu" not in describe_machine():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def weakly_typed():
    if not hasattr(pytest.importorskip("tensorrt").BuilderFlag, "FP16"):
        pytest.skip("needs TensorRT 8 or 10")


@pytest.fixture
def plugin(tmp_path):
    if not pytest.importorskip("tensorrt").__version__.startswith("8."):
        pytest.skip("later parsers refuse Det before they look for a plugin")
    if "BISECT_TRT_INCLUDE" not in os.environ:
        pytest.skip("needs BISECT_TRT_INCLUDE")
    package = Path(importlib.util.find_spec("tensorrt").origin).parent
    linked = sorted(package.parent.glob("tensorrt*/libnvinfer.so.*"))[:1] or ["-lnvinfer"]

    def build(*defines):
        source, library = Path(__file__).with_name("det_plugin.cpp"), tmp_path / "det.so"
        words = ["-shared", "-fPIC", "-w", *defines, "-I", os.environ["BISECT_TRT_INCLUDE"], source, *linked, "-ldl"]
        subprocess.run(["g++", *words, "-static-libstdc++", "-o", library], check=True)
        return library

    return build


@pytest.fixture
def provider(saved, tmp_path):
    if "BISECT_TRT_EP_PYTHON" not in os.environ:
        pytest.skip("needs BISECT_TRT_EP_PYTHON")

    def run(model, inputs, **options):
        sides = {"backend": "ort:tensorrt", "python": os.environ["BISECT_TRT_EP_PYTHON"], "reference": "cpu"}
        return bisect(saved(model), inputs, tmp_path / "report", Options(tf32=False, **sides, **options))

    return run


def test_pasted_layer_precisions_cure_what_the_bare_flags_get_wrong(weakly_typed, tmp_path):
    """With --fp16 alone this model gives zeros, as test_gpu.py shows."""
    model, inputs = files("zero_rmsnorm_fp16")
    held = "square:fp32,reducemean*:fp32,add_4:fp32,sqrt_5:fp32,normalize:fp32"
    line = (
        f"trtexec --onnx={model} --fp16 --precisionConstraints=obey --layerPrecisions={held} --layerOutputTypes={held}"
    )
    report = bisect(None, inputs, tmp_path / "report", Options(from_command=line, backend="tensorrt"))
    assert report.verdict == "agree", report.summary
    assert "happened to" not in report.summary


def test_pasted_flags_reach_the_engine(plugin, tmp_path):
    """All in one process, since TensorRT is slow to start."""
    with contextlib.closing(Prober(Pool(TensorRT, BuildConfig(), tmp_path, Clock(), None, [str(plugin())]))) as prober:

        def build(model, feeds, flags="", file=None):
            graph = Graph.of_model(model)
            config = fit_config(parsed(Options(**read_command(f"trtexec -v {flags}").options)), graph, True)[0]
            return prober.run(Request(graph, config, [feeds], file=file))

        found = build(parse(DET), DET_DATA, f"--tacticSources={NO_LIBRARIES}").outputs["y"]
        assert np.allclose(found, 1 / (1 + np.exp(-np.linalg.det(np.tanh(DET_DATA["x"])))), atol=1e-5)

        square, x = parse("g (float[64] x) => (float[64] y) { y = Mul(x, x) }"), {"x": np.full(64, 300, np.float32)}
        obey = "--fp16 --precisionConstraints=obey"
        assert build(square, x, f"{obey} --layerPrecisions=*:fp32").outputs["y"][0] == 90000
        assert build(square, x, f"{obey} --layerPrecisions=y:fp16 --layerOutputTypes=y:fp16").outputs["y"][0] == np.inf
        halved = build(square, {"x": x["x"] / 100}, "--fp16 --inputIOFormats=fp16:chw --outputIOFormats=fp16:chw")
        assert (halved.outputs["y"].dtype, halved.outputs["y"][0]) == (np.float16, 9)

        reshape = parse("g (float[8] x, int64[2] to) => (float[?, ?] y) { y = Reshape(x, to) }")
        onnx.save(reshape, tmp_path / "mod\u00e8le.onnx")
        result = build(reshape, {"x": normal(8), "to": np.array([2, 4])}, file=tmp_path / "mod\u00e8le.onnx")
        assert (result.status, result.shape_inputs) == ("ran", [1])

        cache, sizes, image = tmp_path / "timing.cache", [], {"x": normal(1, 16, 16, 16)}
        text, flags = (
            "g (float[1, 16, 16, 16] x) => (float[1, ?, 14, 14] y) { y = Conv(x, w) }",
            f"--timingCacheFile={cache}",
        )
        for width in (16, 32, 32):
            conv = parse(text, w=normal(width, 16, 3, 3))
            assert build(conv, image, flags).status == "ran"
            sizes.append(cache.stat().st_size)
        assert 0 < sizes[0] < sizes[1] == sizes[2]
        assert build(conv, image, "--tacticSources=-CUDNN,-CUBLAS --sparsity=enable").status == "ran"
        cache.write_bytes(b"notes " * 100)
        with pytest.raises(InputError, match="no timing cache"):
            build(conv, image, flags)
        assert cache.read_bytes() == b"notes " * 100


def test_two_runs_and_their_workers_share_a_timing_cache(saved, tmp_path):
    """The scan ends first and times nothing. The untouched model's timings must still reach the file."""
    pytest.importorskip("tensorrt")
    text = """g (float[1, 16, 16, 16] x) => (float[1, 16, 14, 14] y) {
        c = Conv(x, w)  n = LayerNormalization(c, scale)  y = MatMul(n, v) }"""
    model = saved(parse(text, w=normal(16, 16, 3, 3), scale=normal(14), v=normal(14, 14)))
    options = Options(backend="tensorrt", tf32=False, timing_cache=tmp_path / "timing.cache")
    for name in ("first", "second"):
        report = bisect(model, {"x": normal(1, 16, 16, 16)}, tmp_path / name, options)
        assert report.verdict == "agree", report.summary
        assert not any("timing cache" in warning for warning in report.warnings)
        assert options.timing_cache.stat().st_size > EMPTY_CACHE_BYTES


def test_a_fault_in_a_plugin_that_exports_its_creator(plugin, saved, tmp_path):
    options = Options(backend="tensorrt", plugins=[plugin("-DEXPORTED")], tactic_sources=NO_LIBRARIES)
    report = bisect(saved(parse(DET)), DET_DATA, tmp_path / "report", options)
    assert [(found.cause.name, found.verified) for found in report.findings] == [("d", True)], report.summary
    assert report.findings[0].kind == "mismatch"
    assert "--dynamicPlugins=" in (report.directory / "finding-1/report.md").read_text()


def test_the_provider_agrees_on_a_model_that_it_splits(provider):
    report = provider(parse(DET), DET_DATA, max_shapes="x:64x2x2")
    assert report.verdict == "agree", report.summary
    assert [row.provider for row in report.rows] == ["TensorRT", "CPU", "TensorRT"]


def test_the_provider_does_not_say_that_a_split_model_builds(provider):
    report = provider(parse(DET), DET_DATA, build_only=True)
    assert (report.verdict, "Det on CPU" in report.summary) == ("inconclusive", True), report.summary


def test_the_provider_finds_lstm_clip(provider):
    report = provider(*files("lstm_clip"))
    assert [(found.cause.name, found.verified) for found in report.findings] == [("lstm_b", True)], report.summary


def test_the_provider_is_cured_by_shape_inference(provider):
    model = parse(
        """g (float[N, 4] x) => (float[N] y) {
            size = Shape(x)  rows = Slice(size, zero, one)  to = Concat<axis = 0>(rows, two, two)
            r = Reshape(x, to)  d = Det(r)  y = Sigmoid(d)
        }""",
        zero=[0],
        one=[1],
        two=[2],
    )
    report = provider(model, {"x": normal(32, 4)}, workaround=True)
    assert "has no shape specified" in report.findings[0].message, report.summary
    assert report.workaround.verified, report.workaround.tried
    assert "shape inference" in " ".join(report.workaround.changes)
