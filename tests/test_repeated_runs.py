"""Faults that show only in a later run, or after an earlier sample."""

import contextlib
import ctypes
import dataclasses
import itertools
import json
import zipfile
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from conftest import run_script
from graphs import chain, normal, parse

from bisect_trt.backends.child.repeats import LEAST_RUNS, MOST_RUNS, runs_again
from bisect_trt.backends.onnxruntime import OrtCpu
from bisect_trt.backends.pool import Pool
from bisect_trt.backends.repro import on_tensorrt
from bisect_trt.backends.tensorrt import TensorRTRTX
from bisect_trt.config.build import BuildConfig
from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.probe.prober import Prober
from bisect_trt.probe.request import Request

NEG = parse("g (float[N, 8] x) => (float[N, 8] y) { y = Neg(x) }")
ZEROS = {"effect": "zero", "ops": ["Neg"]}


@pytest.mark.parametrize(
    ("first", "later", "count"), [(0, 0, MOST_RUNS), (5, 0.125, 9), (0, 0.125, 9), (5, 5, LEAST_RUNS)]
)
def test_runs_fill_a_second_whatever_the_first_takes(first, later, count):
    seconds = [first]
    while runs_again(seconds):
        seconds.append(later)
    assert len(seconds) == count


def test_a_slow_first_run_does_not_cancel_the_later_ones(planted, tmp_path):
    python = planted(ZEROS | {"from_run": 2, "first_seconds": 1.05})
    with contextlib.closing(Prober(Pool(OrtCpu, BuildConfig(), tmp_path, Clock(), str(python)))) as prober:
        result = prober.run(Request(Graph.of_model(NEG), BuildConfig(), [{"x": normal(2, 8)}], cached=True))
    assert [(outputs["y"].any(), count) for outputs, count in result.variants] == [(True, 1), (False, 3)]


def test_a_fault_of_the_twentieth_run_is_found_and_verified(run):
    (finding,) = run(chain(3), None, [ZEROS | {"from_run": 20}]).findings
    assert (finding.cause.op_type, finding.verified) == ("Neg", True)


def test_earlier_samples_run_first_in_the_same_session(planted, tmp_path):
    alone = Case(Graph.of_model(NEG), {"x": normal(2, 8)})
    cases = alone, dataclasses.replace(alone, before=[{"x": normal(3, 8)}])
    python = planted(ZEROS | {"reshaped": True})
    with contextlib.closing(Prober(Pool(OrtCpu, BuildConfig(), tmp_path, Clock(), str(python)))) as prober:
        found = [prober.run(Request.of(case, BuildConfig(), cached=True)).outputs["y"] for case in cases]
    assert [(y.shape, y.any()) for y in found] == [((2, 8), True), ((2, 8), False)]


def test_a_kept_engine_serves_any_number_of_runs_and_an_equal_cut(tmp_path):
    request = Request(Graph.of_model(NEG), BuildConfig(), [{"x": normal(2, 8)}], keep=True, slot="plan")
    changes = [{}, {"runs": 1}, {"runs": 200, "timed": True}, {"graph": Graph.of_model(NEG)}]
    with contextlib.closing(Prober(Pool(OrtCpu, BuildConfig(), tmp_path, Clock()))) as prober:
        assert {prober.run(dataclasses.replace(request, **change)).status for change in changes} == {"ran"}
        assert prober.builds == 1
        prober.run(dataclasses.replace(request, config=BuildConfig(opt_level=0)))
        assert prober.builds == 2


def test_a_few_nodes_with_large_weights_are_built_once(tmp_path):
    model = parse("g (float[1, 2048] x) => (float[1, 2048] y) { y = MatMul(x, w) }", w=normal(2048, 2048))
    request = Request(Graph.of_model(model), BuildConfig(), [{"x": normal(1, 2048)}], cached=True)
    with contextlib.closing(Prober(Pool(OrtCpu, BuildConfig(), tmp_path, Clock()))) as prober:
        assert ([prober.run(request).status for _ in range(2)], prober.builds) == (["ran"] * 2, 1)


def test_the_script_replays_earlier_samples_and_needs_them(run, planted, tmp_path):
    report, folder = run(NEG, {"x": normal(2, 8)}, [ZEROS]), tmp_path / "zip"
    zipfile.ZipFile(report.directory / report.findings[0].zip).extractall(folder)
    (folder / "repro.onnx").write_bytes(NEG.SerializeToString())  # The shrunk one takes only one shape.
    script, python = folder / "repro.py", planted(ZEROS | {"reshaped": True})
    assert run_script(script, python)[0] == 0
    config = json.loads((folder / "repro.json").read_text())
    (folder / "repro.json").write_text(json.dumps(config | {"before": ["before-1.npz"]}))
    assert run_script(script, python)[0] == 2
    np.savez(folder / "before-1.npz", x=normal(5, 8))
    assert (run_script(script, python)[0], run_script(script)[0]) == (1, 0)


class HostMemory:
    """Stands in for the CUDA driver."""

    def __init__(self):
        self.blocks = []
        self.cuInit = self.cuDevicePrimaryCtxRetain = self.cuCtxSetCurrent = self.cuCtxSynchronize = lambda *_: 0
        self.cuMemcpyHtoD_v2 = self.cuMemcpyDtoH_v2 = lambda to, source, size: (
            not ctypes.memmove(to, source, size.value)
        )

    def cuMemAlloc_v2(self, address, size):
        self.blocks.append(ctypes.create_string_buffer(size.value))
        address._obj.value = ctypes.addressof(self.blocks[-1])


def test_the_script_builds_one_engine_for_all_samples_and_runs_them_in_order(monkeypatch, tmp_path):
    """The build is TensorRT-RTX's own. The engine is a stand-in that copies its input."""
    trt = pytest.importorskip("tensorrt_rtx", reason="needs the rtx extra")
    runner, memory, engine, context, shapes = on_tensorrt.Runner(trt), HostMemory(), MagicMock(), MagicMock(), []
    engine.num_io_tensors, engine.get_tensor_name = 2, "xy".__getitem__
    engine.get_tensor_mode = {"x": trt.TensorIOMode.INPUT, "y": trt.TensorIOMode.OUTPUT}.get
    engine.get_tensor_dtype.return_value, engine.is_shape_inference_io.return_value = trt.float32, False

    def execute(stream):
        shapes.append(shape := context.set_input_shape.call_args.args[1])
        output, size = context.set_output_allocator.call_args.args[1], 4 * int(np.prod(shape))
        output.notify_shape("y", shape)
        return ctypes.memmove(
            output.reallocate_output("y", 0, size), context.set_tensor_address.call_args.args[1], size
        )

    context.execute_async_v3 = execute
    monkeypatch.setattr(on_tensorrt, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: memory}))
    monkeypatch.setattr(runner.engines, "load", lambda plan, config: (engine, context))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repro.onnx").write_bytes(NEG.SerializeToString())
    config = TensorRTRTX("1.7").worker_config(BuildConfig(), {}) | {"plugins": [], "profile": {}, "run": True}
    samples = [{"x": normal(rows, 8)} for rows in (5, 1, 2)]
    for outputs in itertools.islice(runner.results(config, samples, lambda stage: None), 3):
        np.testing.assert_array_equal(outputs["y"], samples[-1]["x"])
    assert (shapes, len(memory.blocks)) == ([(5, 8), (1, 8), (2, 8), (2, 8), (2, 8)], 6)
