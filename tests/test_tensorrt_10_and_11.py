"""What TensorRT 10 and 11 do differently, on TensorRT-RTX's own parser and builder or with their real messages."""

import contextlib
import dataclasses
import json
import sys
import zipfile
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import polygraphy
import polygraphy.cuda
import pytest
from conftest import run_script
from faults import FIXTURES
from graphs import chain, normal, parse

from bisect_trt.backends.child.refusal import Failed
from bisect_trt.backends.child.trt_log import make_logger
from bisect_trt.backends.child.trt_runner import inspected_layers, load_polygraphy, read_engine
from bisect_trt.backends.machine_faults import spoils_process
from bisect_trt.backends.onnxruntime import OrtCpu, OrtTensorRT
from bisect_trt.backends.pool import Pool
from bisect_trt.backends.result import Result
from bisect_trt.backends.tensorrt import TensorRTRTX
from bisect_trt.config.build import BuildConfig
from bisect_trt.core.clock import Clock
from bisect_trt.model.graph import Graph
from bisect_trt.probe.failure import Failure
from bisect_trt.probe.prober import Prober, config_for
from bisect_trt.probe.request import Request
from bisect_trt.studies.doctor import conflicts

SAID = SimpleNamespace(
    **{key: row["text"] for key, row in json.loads((FIXTURES / "messages.json").read_text()).items()}
)
PLACED = f"{SAID.no_implementation[:-1]} {SAID.raised_at})"
QUANTIZED = Graph.of_model(
    parse(
        "g (float[8] x) => (float[8] y) { q = QuantizeLinear(x, step, zero)  y = DequantizeLinear(q, step, zero) }",
        step=np.float32(1),
        zero=np.int8(0),
    )
)


def refusal(*lines, log="", op="Neg"):
    return {"effect": "build_error", "ops": [op], "message": "\n".join(lines), "log": log}


def prober_for(kind, folder, python=None):
    return contextlib.closing(Prober(Pool(kind, BuildConfig(), folder, Clock(), python and str(python))))


@pytest.fixture
def version(monkeypatch):
    """Makes a stand-in for a TensorRT module, and undoes what loading Polygraphy does to this process."""
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, "torch", None)
    return lambda name, number: SimpleNamespace(__name__=name, __version__=number)


def test_a_missing_cuda_runtime_stops_the_worker_at_its_start(version, monkeypatch):
    monkeypatch.setattr(polygraphy.cuda, "wrapper", Mock(side_effect=OSError("libcudart.so: cannot open")))
    with pytest.raises(Failed, match="pip install nvidia-cuda-runtime") as failure:
        load_polygraphy(version("tensorrt", "10.16.1.11"))
    assert failure.value.status == "environment"
    assert "nvidia-cuda-runtime" in TensorRTRTX.install_hint


@pytest.mark.parametrize(
    ("name", "number", "found", "least"),
    [
        ("tensorrt", "11.4.0.106", "0.49.26", "0.50.3"),
        ("tensorrt_rtx", "1.7.1", "0.49.26", "0.50.3"),
        ("tensorrt", "8.6.0", "0.49.9", "0.49.26"),
    ],
)
def test_an_old_polygraphy_is_refused_in_any_interpreter(version, monkeypatch, name, number, found, least):
    monkeypatch.setattr(polygraphy, "__version__", found)
    with pytest.raises(Failed, match=f"pip install 'polygraphy>={least}'"):
        load_polygraphy(version(name, number))


def test_skipped_tactics_follow_the_failure_in_its_message():
    logger = make_logger(SimpleNamespace(ILogger=type("ILogger", (), {"ERROR": 1, "WARNING": 2})))
    for line in (*[SAID.skipped_tactic] * 50, SAID.no_implementation):
        logger.log(1, line)
    assert logger.reason("").splitlines() == [SAID.no_implementation, *[SAID.skipped_tactic] * 3]


def test_a_failure_is_known_by_the_builders_last_line():
    def failure(*lines):
        return Failure("build_error", "\n".join(lines))

    noisy = failure(SAID.skipped_tactic, SAID.skipped_tactic, SAID.no_implementation)
    assert noisy.same(failure(SAID.no_implementation))
    assert noisy.same(failure(SAID.no_implementation, SAID.other_skipped_tactic))
    assert not noisy.same(failure(SAID.skipped_tactic, SAID.skipped_tactic, SAID.unsupported_gpu))


def test_a_failure_matches_itself_across_versions():
    bare, placed = (Failure("build_error", text) for text in (SAID.no_implementation, PLACED))
    assert (bare.same(placed), placed.same(bare)) == (True, True)
    assert placed.same(Failure("build_error", PLACED.replace(".cpp:25", ".cpp:310")))
    assert not placed.same(Failure("build_error", PLACED.replace("ScopedCudaStream", "computeCosts")))


def test_the_script_knows_its_failure_on_another_version(run, planted, tmp_path):
    report = run(chain(3), None, [refusal(SAID.skipped_tactic, SAID.skipped_tactic, PLACED)])
    zipfile.ZipFile(report.directory / report.findings[0].zip).extractall(tmp_path / "zip")
    others = refusal(SAID.no_implementation), refusal(SAID.skipped_tactic, SAID.skipped_tactic, SAID.unsupported_gpu)
    assert [run_script(tmp_path / "zip/repro.py", planted(fault))[0] for fault in others] == [1, 2]


@pytest.mark.parametrize(
    "fault",
    [
        refusal(SAID.no_implementation, log=SAID.tactic_lacks_memory),
        refusal(SAID.no_implementation, log=SAID.tactic_lacks_memory_on_8),
        refusal(SAID.unsupported_gpu),
        refusal(SAID.provider_lacks_libraries),
    ],
    ids=["memory", "memory on 8", "gpu", "libraries"],
)
def test_the_machines_faults_are_no_bugs(run, fault):
    report = run(chain(3), None, [fault])
    assert (report.verdict, report.findings, "The machine is at fault" in report.summary) == ("inconclusive", [], True)


def test_a_lack_of_memory_earlier_in_the_build_does_not_excuse_a_bug(run):
    fault = refusal(SAID.no_implementation, log=f"{SAID.tactic_lacks_memory}\n{SAID.skipped_tactic}")
    assert run(chain(3), None, [fault]).findings[0].cause.op_type == "Neg"


@pytest.mark.parametrize(("number", "refused"), [("10.4.0", False), ("10.5.0", True), ("10.16.1", True)])
def test_doctor_knows_that_volta_ends_with_10_4(number, refused):
    found = conflicts({"gpu": "V100", "compute_capability": "7.0"}, {"tensorrt": number}, [])
    assert any("does not support the V100" in line for line in found) == refused


def test_layer_information_has_the_same_field_on_every_version():
    tensors = [
        {"Name": "a", "Format/Datatype": "Row major linear FP32"},
        {"Name": "b", "Format": "Row major linear", "Datatype": "Half"},
        {"Name": "c", "Datatype": "Float"},
        {"Name": "d", "Format": "CHW4", "Datatype": "Int8"},
    ]
    named, layer = inspected_layers(json.dumps({"Layers": ["a name alone", {"Outputs": tensors}]}))
    found = [tensor["Format/Datatype"] for tensor in layer["Outputs"]]
    assert found == ["Row major linear FP32", "Row major linear Half", "Float", "CHW4 vectorized Int8"]
    assert named == "a name alone"


def test_an_engine_from_ultralytics_loses_its_header(tmp_path):
    plan, metadata = b"ftrt{ and more }", json.dumps({"stride": 32, "names": {0: "person"}}).encode()
    for header in (b"", len(metadata).to_bytes(4, "little") + metadata):
        (tmp_path / "model.engine").write_bytes(header + plan)
        assert read_engine(tmp_path / "model.engine") == plan


def test_a_node_is_held_by_all_its_layers_and_no_others(rtx, tmp_path):
    """The second node has the name that the parser gives to the first one's second layer."""
    text = """g (float[4, 8] x) => (float[1, 1] y) {
        [N] a = LpNormalization(x)  [N_0] b = Relu(a)  [L] c = ReduceL2(b)  [last] y = Neg(c) }"""
    graph = Graph.of_model(parse(text, 18))
    with prober_for(TensorRTRTX, tmp_path) as prober:
        prober.expect(graph, run=False)
        norm, l2 = (prober.layers_of(graph, BuildConfig(), [name]) for name in ("N", "L"))
        network = prober.run(Request(graph, BuildConfig(), [{}], until="parse", inspect=True)).network
    (relu,) = (layer["name"] for layer in network if layer["outputs"] == ["b"])
    assert (len(l2), all(name.startswith("L") for name in l2)) == (3, True)
    assert {"N", "N_0", "N_1"} <= set(norm)
    assert not {relu, "last", *l2} & set(norm)
    assert prober.whole_builds == 0


@pytest.mark.parametrize(("log", "restarts"), [(SAID.sticky_error, True), (SAID.skipped_tactic, False)])
def test_a_sticky_error_in_a_build_ends_the_worker(planted, tmp_path, log, restarts):
    request = Request(Graph.of_model(chain(3)), BuildConfig(), [{"x": normal(2, 8)}])
    with prober_for(OrtCpu, tmp_path, planted(refusal(SAID.no_implementation, log=log))) as prober:
        assert [prober.run(request).status for _ in range(2)] == ["build_error"] * 2
    assert len(list(tmp_path.glob("worker-*.log"))) == 1 + restarts


@pytest.mark.parametrize(("stage", "spoils"), [("parse", False), ("build", True)])
def test_a_library_that_the_parser_misses_costs_no_restart(stage, spoils):
    message = "libnvinfer_vc_plugin.so.8: cannot open shared object file"
    assert spoils_process(Result(status="environment", stage=stage, message=message)) == spoils


def test_only_what_reaches_the_builder_is_a_whole_build(rtx, tmp_path):
    refused = Graph.of_model(parse("g (float[2, 2] x) => (float y) { y = Det(x) }"))
    taken = Graph.of_model(parse("g (float[2, 2] x) => (float[2, 2] y) { y = Relu(x) }"))
    with prober_for(TensorRTRTX, tmp_path) as prober:
        prober.expect(taken, run=False)
        steps = [(refused, "build"), (refused, "parse"), (taken, "parse"), (taken, "build")]
        for graph, until in steps:
            prober.run(Request(graph, BuildConfig(), [{"x": normal(2, 2)}], until=until))
    assert (prober.builds, prober.whole_builds) == (4, 1)


def test_the_whole_models_engine_outlives_the_builds_of_the_search(rtx, tmp_path):
    whole, cut = (Request(Graph.of_model(chain(size)), BuildConfig(), [{"x": normal(2, 8)}]) for size in (3, 2))
    whole = dataclasses.replace(whole, keep=True)
    with prober_for(TensorRTRTX, tmp_path) as prober:
        for request in (whole, cut, whole):
            prober.run(request)
    assert prober.builds == 2


def test_the_provider_gets_no_flag_that_would_change_its_typing():
    def options(number, **flags):
        runtime = OrtTensorRT(number)
        return sorted(runtime.worker_config(config_for(runtime, QUANTIZED, BuildConfig(**flags)), {})["provider"][1])

    assert options("1.23.2") == options("1.23.2", fp16=True, strongly_typed=True) == []
    assert options("1.23.2", fp16=True) == ["trt_fp16_enable", "trt_int8_enable"]
    assert options("1.17.1") == ["trt_int8_enable"]
    assert [OrtTensorRT(number).picks_types(BuildConfig()) for number in ("1.17.1", "1.18.0")] == [True, False]


def test_a_cut_with_no_quantizer_is_built_without_int8():
    runtime, config = OrtTensorRT("1.17.1"), BuildConfig(int8=True)
    assert [config_for(runtime, graph, config).int8 for graph in (QUANTIZED, Graph.of_model(chain(1)))] == [True, False]
