"""What each version of TensorRT and each provider is told, and what is made of its answers."""

import json
import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import chain, normal, parse

from bisect_trt import InputError
from bisect_trt.backends import repro
from bisect_trt.backends.child.machine import expose_cuda_runtime
from bisect_trt.backends.child.ort_runner import OrtRunner
from bisect_trt.backends.child.ort_setup import run_session
from bisect_trt.backends.child.process import crash_name
from bisect_trt.backends.child.refusal import Failed
from bisect_trt.backends.child.wire import Job
from bisect_trt.backends.onnxruntime import OrtCpu, OrtTensorRT
from bisect_trt.backends.result import Result
from bisect_trt.backends.tensorrt import TensorRT, TensorRTRTX
from bisect_trt.bundle.commands import Repro, polygraphy_command, trtexec_command
from bisect_trt.bundle.verify import _same_build
from bisect_trt.config.build import FLAGS, BuildConfig
from bisect_trt.model.build_config import fit_config
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.probe.outcome import Probe
from bisect_trt.studies.doctor import conflicts

STRONG = "NetworkDefinitionCreationFlag.STRONGLY_TYPED"
MEMBERS = [row.builder.format("OBEY") for name, row in FLAGS.items() if row.builder and name != "use_gpu"]
TRT8 = TensorRT("8.6", members=[name for name in MEMBERS if name != STRONG], narrows_int64=True)
TRT10 = TensorRT(
    "10.16", members=MEMBERS, dynamic_plugins=[1], tactic_sources={"CUDNN": False, "JIT_CONVOLUTIONS": True}
)
TRT11 = TensorRT("11.1", members=[row.builder for row in FLAGS.values() if row.builder and not row.weak])
HALF = Graph.of_model(parse("g (float[4] x) => (float[4] y) { h = Cast<to = 10>(x)  y = Cast<to = 1>(h) }"))


def lines(runtime, config, folder, model=None, feeds=None, profile=None, plugins=(), **result):
    case = Case(Graph.of_model(model or chain(1)), feeds or {"x": normal(2, 8)}, profile or {})
    written = Repro(Probe(case, Result("ran", **result)), {}, runtime, config, list(plugins), 1, {})
    return trtexec_command(written, folder), polygraphy_command(written, folder)


def test_tensorrt_10_can_be_strongly_typed():
    config = BuildConfig(strongly_typed=True, fp16=True, int8=True)
    told = TRT10.worker_config(config, {})
    assert (told["network_flags"], told["builder_flags"]) == ({"STRONGLY_TYPED": True}, {})
    assert (TRT10.converts(config), TRT10.converts(BuildConfig(fp16=True))) == (True, False)
    with pytest.raises(InputError, match="cannot build with --strongly-typed"):
        TRT8.check(BuildConfig(strongly_typed=True))


def test_a_repro_keeps_its_typing_on_another_version():
    assert TRT11.worker_config(BuildConfig(), {})["network_flags"] == {"STRONGLY_TYPED": True}
    first = Mock(runtime=TRT11, config=BuildConfig(fp16=True))
    assert _same_build(first, Mock(runtime=TRT10), HALF) == BuildConfig(strongly_typed=True)
    assert _same_build(first, Mock(runtime=TRT8), Graph.of_model(chain(1))) == BuildConfig()
    with pytest.raises(InputError, match="--strongly-typed"):
        _same_build(first, Mock(runtime=TRT8), HALF)


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [(np.int8, (True, False)), (ml_dtypes.float8_e4m3fn, (False, True)), (ml_dtypes.int4, (False, False))],
)
def test_a_quantized_model_gets_its_own_types_flag(dtype, flags):
    text = "g (float[2, 8] x) => (float[2, 8] y) { w = DequantizeLinear(q, step)  y = Add(x, w) }"
    config, _ = fit_config(
        BuildConfig(), Graph.of_model(parse(text, 21, q=np.ones(8, dtype), step=np.float32(1))), True
    )
    assert (config.int8, config.fp8) == flags
    assert [runtime.check(config) for runtime in (TRT10, TRT11, OrtTensorRT("1.23"))] == [[], [], []]


def test_io_types_get_their_tensors_names():
    graph = Graph.of_model(parse("g (float[4] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }"))
    config, _ = fit_config(
        BuildConfig(input_types={"#0": "fp16", "#1": "int32"}, output_types={"*": "fp32"}), graph, True
    )
    assert (config.input_types, config.output_types) == ({"x": "fp16", "at": "int32"}, None)
    for types in ({"*": "fp16"}, {"x": "int8"}, {"z": "fp16"}, dict.fromkeys(("#0", "#1", "#2"), "fp16")):
        with pytest.raises(InputError, match="--input-types"):
            fit_config(BuildConfig(input_types=types), graph, True)


@pytest.mark.parametrize("kind", ["FP8 Q/DQ layers require hardware with FP8", "BF16 requires hardware with BF16"])
def test_a_type_that_the_gpu_lacks_is_not_blamed_on_a_node(run, kind):
    fault = {"effect": "build_error", "ops": ["Neg"], "message": f"Error Code 9: Networks with {kind} support."}
    report = run(chain(3), None, [fault])
    assert (report.verdict, "Use a GPU that has this type" in report.summary) == ("inconclusive", True)


def test_a_library_that_lacks_a_symbol_is_not_blamed_on_a_node(run):
    message = "SymbolAddress for cublasGetProperty could not be loaded, check function name against library symbol"
    report = run(chain(3), None, [{"effect": "build_error", "ops": ["Neg"], "message": message}])
    assert (report.verdict, "The machine is at fault" in report.summary) == ("inconclusive", True)


def test_a_timing_cache_is_saved_and_read_and_no_other_file_is_replaced(run, rtx, monkeypatch, tmp_path):
    """TensorRT-RTX times nothing, but has the whole API and its file format."""
    monkeypatch.setattr(TensorRTRTX, "supported", TensorRT.supported)
    cache = tmp_path / "timing.cache"
    options = {"backend": "tensorrt-rtx", "build_only": True, "timing_cache": cache}
    assert [(run(chain(3), None, **options).verdict, cache.stat().st_size > 0) for _ in range(2)] == [
        ("agree", True)
    ] * 2
    cache.write_bytes(cut_short := cache.read_bytes()[:40])
    report = run(chain(3), None, **options)
    assert (report.verdict, cache.read_bytes()) == ("agree", cut_short)
    assert report.warnings[0].startswith("The timing cache 'timing.cache' was not used.")
    cache.write_bytes(b"notes " * 100)
    with pytest.raises(InputError, match="no timing cache"):
        run(chain(3), None, **options)
    assert cache.read_bytes() == b"notes " * 100


def test_each_trtexec_gets_only_what_it_takes(tmp_path):
    assert "--int8" not in lines(TRT11, BuildConfig(int8=True), tmp_path)[0]
    model = parse("g (float16[4] x, bool[4] keep) => (float16[4] y) { y = Where(keep, x, x) }")
    feeds = {"x": normal(4, dtype=np.float16), "keep": np.ones(4, bool)}
    found = [
        "bool:chw" in lines(runtime, BuildConfig(fp16=True), tmp_path, model, feeds)[0] for runtime in (TRT8, TRT10)
    ]
    assert found == [False, True]
    assert (
        "--staticPlugins=a.so --dynamicPlugins=b.so"
        in lines(TRT10, BuildConfig(), tmp_path, plugins=["a.so", "b.so"])[0]
    )


def test_both_lines_have_shape_tensors_layers_and_tactic_sources(tmp_path):
    model = parse("g (float[8] x, int64[1] n) => (float[?] y) { to = Abs(n)  y = Reshape(x, to) }")
    config = BuildConfig(layer_precisions={"*": "fp32"}, tactic_sources={"CUDNN": True, "CUBLAS": False})
    trtexec, polygraphy = lines(TRT10, config, tmp_path, model, {"x": normal(8), "n": np.array([8])}, shape_inputs=[1])
    assert "*:fp32' --tacticSources=+CUDNN --minShapes=n:8 --optShapes=n:8 --maxShapes=n:8 --shapes=n:8" in trtexec
    assert "--layer-precisions y:float32 --tactic-sources CUDNN JIT_CONVOLUTIONS --trt-min-shapes 'n:[8]'" in polygraphy


def test_polygraphy_is_told_the_whole_build_on_every_backend(tmp_path):
    config, profile = BuildConfig(fp16=True, opt_level=1), {"x": ((1, 8), (2, 8), (4, 8))}
    line = lines(OrtTensorRT("1.23"), config, tmp_path, profile=profile)[1]
    assert line.startswith("ORT_TENSORRT_FP16_ENABLE=1 ORT_TENSORRT_BUILDER_OPTIMIZATION_LEVEL=1 ")
    assert "ORT_TENSORRT_PROFILE_MAX_SHAPES=x:4x8 polygraphy" in line
    assert "--graph-optimization-level ORT_ENABLE_BASIC" in lines(OrtCpu("1.23"), config, tmp_path)[1]
    turing = TensorRTRTX("1.7", members=TRT11.members, machine={"compute_capability": "7.5"})
    trtexec, polygraphy = lines(turing, BuildConfig(tf32=False), tmp_path)
    assert ("NVIDIA_TF32_OVERRIDE=0" in polygraphy, "--use-gpu" in polygraphy, "--useGpu" in trtexec) == (True,) * 3


def test_a_model_with_external_data_builds_from_a_path_that_is_not_ascii(run, rtx, tmp_path):
    (folder := tmp_path / "\u6a21\u578b").mkdir()
    model = parse("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(model, folder / "mod\u00e8le.onnx", save_as_external_data=True, location="weights")
    assert run(folder / "mod\u00e8le.onnx", backend="tensorrt-rtx", build_only=True).verdict == "agree"


def test_an_output_that_onnx_runtime_leaves_unwritten_is_named():
    session = Mock(get_outputs=lambda: [SimpleNamespace(name="y", type="tensor(float)")], get_inputs=list)
    session.run.return_value = [None]
    with pytest.raises(Failed, match="no value for the output 'y'"):
        run_session(onnxruntime, session, {})


def test_crashes_on_windows_have_names():
    names = [crash_name(status) for status in (0xC0000005, 0xC0000409, 0xE06D7363, -11, 139, 1)]
    assert names == [
        "STATUS_ACCESS_VIOLATION",
        "STATUS_STACK_BUFFER_OVERRUN",
        "EXCEPTION_E06D7363",
        "SIGSEGV",
        "SIGSEGV",
        None,
    ]


def test_a_zips_script_has_only_its_own_runtime():
    scripts = [repro.source(module).decode() for module in ("onnxruntime", "tensorrt")]
    assert [("InferenceSession" in text, "OnnxParser" in text) for text in scripts] == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("packages", "said", "cure"),
    [
        ({"tensorrt": "11.1.0", "onnxruntime-gpu": "1.32.0"}, [], "tensorrt==10.*"),
        ({}, ["CUDAExecutionProvider did not load, and"], "onnxruntime-gpu[cuda,cudnn]"),
        ({"tensorrt-cu12": "10.5"}, ["libcudart.so: cannot open shared object file"], "nvidia-cuda-runtime-cu12`"),
    ],
)
def test_doctor_knows_the_cure_for_each_clash_of_a_pip_install(packages, said, cure):
    (found,) = conflicts({}, packages, said)
    assert cure in found


def test_polygraphy_finds_the_cuda_runtime_in_cuda_13s_wheel(monkeypatch, tmp_path):
    library, info = tmp_path / "nvidia/cu13/lib/libcudart.so.13", tmp_path / "nvidia_cuda_runtime-13.0.dist-info"
    for folder in (library.parent, info):
        folder.mkdir(parents=True)
    library.touch()
    (info / "RECORD").write_text("nvidia/cu13/lib/libcudart.so.13,,")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine")
    expose_cuda_runtime()
    assert os.environ["LD_LIBRARY_PATH"] == f"/mine:{library.parent}"


@pytest.fixture
def provider(monkeypatch, tmp_path):
    """Runs the worker's runner on a stand-in for the TensorRT provider, which put each operator where it is told."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [OrtTensorRT.provider])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setitem(sys.modules, "tensorrt", None)

    def call(places, run=True, errors=(), run_error=None, profile=None):
        arguments = [{"op_name": op, "provider": f"{place}ExecutionProvider"} for op, place in places.items()]
        events = [
            {"name": f"n{i}_kernel_time", "args": a | {"output_type_shape": [{"float": [99]}]}}
            for i, a in enumerate(arguments)
        ]
        (tmp_path / "profile").write_text(json.dumps(events))
        session = Mock(get_providers=lambda: [OrtTensorRT.provider], get_inputs=list, get_outputs=list)
        session.run, session.end_profiling = Mock(return_value=[], side_effect=run_error), lambda: tmp_path / "profile"
        monkeypatch.setattr(onnxruntime, "InferenceSession", opened := Mock(side_effect=[*errors, session]))
        config = OrtTensorRT("1.23").worker_config(BuildConfig(), profile or {})
        runner = OrtRunner(OrtTensorRT.provider, [], has_gpu=True)
        runner.timing_folder = str(tmp_path)
        with runner.prepare(Job("", config, run=run, cached=True), [{}], Mock()):
            return runner, opened.call_args.args[2][0][1]

    return call


def test_a_split_model_is_judged_but_one_that_fell_back_whole_proves_nothing(provider):
    runner, options = provider({"TRTKernel": "Tensorrt", "Det": "CPU"})
    assert (runner.facts["providers"][1], "message" in runner.facts) == (("n1", "Det", "CPUExecutionProvider"), False)
    assert options["trt_timing_cache_enable"]
    assert "would prove nothing" in provider({"Det": "CPU"})[0].facts["message"]


def test_build_only_sees_a_fallback_and_an_engine_that_was_put_off(provider):
    with pytest.raises(Failed, match="Det on CPU"):
        provider({"TRTKernel": "Tensorrt", "Det": "CPU"}, run=False)
    with pytest.raises(Failed) as failure:
        provider({}, run=False, run_error=RuntimeError("TensorRT EP failed to create engine from network."))
    assert failure.value.status == "build_error"


def test_a_profile_that_the_provider_cannot_take_is_left_to_the_data(provider):
    bounds, refusal = (
        ((1,), (2,), (4,)),
        RuntimeError("Following input(s) has no associated shape profiles provided: d"),
    )
    assert provider({}, profile={"x": bounds})[1]["trt_profile_max_shapes"] == "x:4"
    assert "trt_profile_max_shapes" not in provider({}, profile={"x:0": bounds})[1]
    runner, options = provider({}, errors=[refusal], profile={"x": bounds})
    assert ("trt_profile_max_shapes" in options, "refused the profile" in runner.take_warnings()[0]) == (False, True)
