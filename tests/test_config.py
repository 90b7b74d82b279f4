"""Each row of the table of flags reaches TensorRT's real builder config, and ONNX Runtime's provider options."""

import dataclasses
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import Mock

import onnx
import onnxruntime
import pytest
from graphs import normal, parse

from bisect_trt import InputError, Options
from bisect_trt.backends.child import trt_setup
from bisect_trt.backends.child.ort_runner import OrtRunner
from bisect_trt.backends.child.trt_runner import TrtRunner
from bisect_trt.backends.onnxruntime import OrtCuda, OrtTensorRT
from bisect_trt.backends.tensorrt import TensorRT, TensorRTRTX
from bisect_trt.config.build import FLAGS, BuildConfig, parsed
from bisect_trt.config.disabled import disabled
from bisect_trt.config.spellings import our_flags, polygraphy_flags, trtexec_flags

MODEL = "g (float[N, 8] x) => (float[N, 8] y) { y = Tanh(x) }"
WEAK = {name for name, row in FLAGS.items() if row.weak}


def is_set(name):
    return lambda trt, config, network: config.get_flag(getattr(trt.BuilderFlag, name))


# For each flag: a value, trtexec's spelling of it, and whether a builder config and a network have it.
ROWS = {
    "fp16": (True, "--fp16", is_set("FP16")),
    "bf16": (True, "--bf16", is_set("BF16")),
    "int8": (True, "--int8", is_set("INT8")),
    "fp8": (True, "--fp8", is_set("FP8")),
    "strongly_typed": (
        True,
        "--stronglyTyped",
        lambda trt, config, network: network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED),
    ),
    "tactic_shared_memory": (
        "48K",
        "--memPoolSize=tacticSharedMem:0.046875",
        lambda trt, config, network: (
            config.get_memory_pool_limit(trt.MemoryPoolType.TACTIC_SHARED_MEMORY) == 48 * 2**10
        ),
    ),
    "input_types": (
        "x:fp16",
        "--inputIOFormats=fp16:chw",
        lambda trt, _, network: network.get_input(0).dtype == trt.float16,
    ),
    "output_types": (
        "y:fp16",
        "--outputIOFormats=fp16:chw",
        lambda trt, _, network: network.get_output(0).dtype == trt.float16,
    ),
    "sparsity": (True, "--sparsity=enable", is_set("SPARSE_WEIGHTS")),
    "tactic_sources": (
        "-jit_convolutions",
        "--tacticSources=-JIT_CONVOLUTIONS",
        lambda trt, config, network: not config.get_tactic_sources() >> int(trt.TacticSource.JIT_CONVOLUTIONS) & 1,
    ),
    "timing_cache": ("t.cache", "--timingCacheFile=t.cache", None),  # Only a build shows it: see test_gpu_builds.py.
    "use_gpu": (True, "--useGpu", lambda trt, config, network: config.num_compute_capabilities == 1),
    "tf32": (False, "--noTF32", lambda trt, config, network: not config.get_flag(trt.BuilderFlag.TF32)),
    "opt_level": (
        0,
        "--builderOptimizationLevel=0",
        lambda trt, config, network: config.builder_optimization_level == 0,
    ),
    "workspace": (
        "48M",
        "--memPoolSize=workspace:48",
        lambda trt, config, network: config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 48 * 2**20,
    ),
    "precision_constraints": ("obey", "--precisionConstraints=obey", is_set("OBEY_PRECISION_CONSTRAINTS")),
    "layer_precisions": (
        "y:fp16",
        "--layerPrecisions=y:fp16",
        lambda trt, config, network: network[0].precision_is_set and network[0].precision == trt.float16,
    ),
    "layer_output_types": (
        "y:fp16",
        "--layerOutputTypes=y:fp16",
        lambda trt, config, network: network[0].output_type_is_set(0),
    ),
}


def config_with(name):
    return parsed(Options(**{name: ROWS[name][0]}))


def in_a_new_process(kind):
    """Polygraphy picks between TensorRT and TensorRT-RTX once, when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(check_read_back, kind).result()


def check_read_back(kind):
    """Returns the flags that this runtime has. Each is off in a default config, and on once it is asked for."""
    runner = TrtRunner(kind.module, kind.worker_start()["classes"], [], has_gpu=not issubclass(kind, TensorRTRTX))
    runtime, trt = kind(**runner.describe()), runner.trt

    def read(config, name):
        told = runtime.worker_config(config, {})
        network = trt_setup.create_network(trt, runner.builder, told)
        assert trt.OnnxParser(network, runner.logger).parse(parse(MODEL).SerializeToString())
        return ROWS[name][2](
            trt, runner._config({"config": told | disabled(config), "unfused": False}, network), network
        )

    present = {name for name in ROWS if runtime.supported(config_with(name)) != BuildConfig()} - {"timing_cache"}
    present -= set() if runtime.weakly_typed else {"strongly_typed"}
    assert {name: (read(BuildConfig(), name), read(config_with(name), name)) for name in present} == dict.fromkeys(
        present, (False, True)
    )
    return present


def test_each_flag_is_read_back_from_tensorrt_rtx(rtx):
    assert in_a_new_process(TensorRTRTX) == ROWS.keys() - WEAK - {"timing_cache", "strongly_typed"}


@pytest.mark.gpu
def test_each_flag_is_read_back_from_tensorrt():
    not_in_all = {"bf16", "fp8", "strongly_typed", "tactic_shared_memory", "timing_cache", "use_gpu"}
    weak = hasattr(pytest.importorskip("tensorrt").BuilderFlag, "FP16")
    assert in_a_new_process(TensorRT) >= ROWS.keys() - not_in_all - (set() if weak else WEAK)


def test_every_flag_has_a_row_here():
    assert ROWS.keys() == FLAGS.keys()


@pytest.mark.parametrize("name", ROWS)
def test_each_flag_is_spelt_for_the_command_and_for_trtexec(command, saved, name):
    config = config_with(name)
    assert trtexec_flags(config) == [ROWS[name][1]]
    if name not in ("bf16", "int8"):
        _, out, err = command(saved(parse(MODEL)), "--backend", "ort:cpu", "--json", *our_flags(config))
        implied = ["--precision-constraints=obey"] * name.startswith("layer_")
        assert json.loads(out)["flags"] == implied + our_flags(config), err


def test_polygraphy_is_told_of_tf32_since_it_turns_that_off():
    assert polygraphy_flags(BuildConfig(fp16=True, opt_level=0)) == [
        "--fp16",
        "--tf32",
        "--builder-optimization-level",
        "0",
    ]
    assert polygraphy_flags(BuildConfig(tf32=False)) == []


@pytest.mark.parametrize("given", [{"layer_precisions": "y"}, {"precision_constraints": "none"}, {"opt_level": "two"}])
def test_a_bad_value_names_its_flag(given):
    with pytest.raises(InputError, match=FLAGS[next(iter(given))].ours):
        parsed(Options(**given))


def test_options_keep_their_fields():
    fields = {field.name: field.default for field in dataclasses.fields(Options)}
    released = {"fp16": False, "bf16": False, "int8": False, "tf32": True, "opt_level": None, "workspace": None}
    assert released.items() <= fields.items()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (OrtCuda, {"use_tf32": 0}),
        (
            OrtTensorRT,
            {
                "trt_fp16_enable": True,
                "trt_int8_enable": True,
                "trt_builder_optimization_level": 1,
                "trt_max_workspace_size": 2**30,
                "trt_profile_min_shapes": "x:1x8",
                "trt_profile_opt_shapes": "x:2x8",
                "trt_profile_max_shapes": "x:4x8",
            },
        ),
    ],
)
def test_the_provider_is_given_its_options(monkeypatch, tmp_path, kind, options):
    (tmp_path / "profile").write_text("[]")
    session = Mock(return_value=Mock(get_providers=lambda: [kind.provider], end_profiling=lambda: tmp_path / "profile"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [kind.provider])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    onnx.save(parse(MODEL), tmp_path / "model.onnx")
    config = BuildConfig(fp16=True, int8=True, tf32=False, opt_level=1, workspace=2**30)
    told = json.loads(json.dumps(kind("1.0").worker_config(config, {"x": ((1, 8), (2, 8), (4, 8))})))
    job = {
        "model": str(tmp_path / "model.onnx"),
        "config": told,
        "results": "",
        "run": True,
        "keep": False,
        "cached": False,
        "inspect": False,
    }
    with OrtRunner(kind.provider, [], has_gpu=True).prepare(job, {"x": (normal(2, 8), "float32")}, lambda stage: None):
        _, session_options, providers = session.call_args.args
    assert providers == [(kind.provider, options)]
    assert int(session_options.graph_optimization_level) == (99 if kind.has_builder else 1)


def test_one_engine_runs_many_samples(run):
    samples = [{"x": normal(2, 8, seed=seed)} for seed in range(5)]
    assert [run(parse(MODEL), samples, fp16=fp16).probes for fp16 in (False, True)] == [2, 2]
