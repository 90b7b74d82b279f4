"""Each row of the table of flags reaches TensorRT's real builder config, and ONNX Runtime's provider options."""

import dataclasses
import json
import operator
from unittest.mock import Mock

import onnx
import onnxruntime
import pytest
from graphs import normal, parse

from bisect_trt import InputError, Options
from bisect_trt.backends.child.ort_runner import OrtRunner
from bisect_trt.backends.child.trt_runner import TrtRunner
from bisect_trt.backends.child.wire import Job
from bisect_trt.backends.onnxruntime import OrtCuda, OrtTensorRT
from bisect_trt.backends.tensorrt import TensorRT, TensorRTRTX
from bisect_trt.config import shell
from bisect_trt.config.build import FLAGS, BuildConfig, parsed
from bisect_trt.config.spellings import our_flags, polygraphy_flags, trtexec_flags, variables

MODEL = "g (float[N, 8] x) => (float[N, 8] y) { y = Tanh(x) }"
WEAK = {name for name, row in FLAGS.items() if row.weak}


def is_set(name):
    return lambda trt, config, network: config.get_flag(getattr(trt.BuilderFlag, name))


def equals(member, value):
    return lambda trt, config, network: operator.attrgetter(member)(config) == value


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
    "int4": (True, "--int4", is_set("INT4")),
    "compute_capabilities": (
        "7.5,120",
        "--computeCapabilities=75,120",
        lambda trt, config, _: (
            config.num_compute_capabilities == 2 and config.get_compute_capability(1).name == "SM120"
        ),
    ),
    "hardware_compatibility": (
        "ampere_plus",
        "--hardwareCompatibilityLevel=ampere+",
        equals("hardware_compatibility_level.name", "AMPERE_PLUS"),
    ),
    "runtime_platform": (
        "windows_amd64",
        "--runtimePlatform=WindowsAMD64",
        equals("runtime_platform.name", "WINDOWS_AMD64"),
    ),
    "tiling_level": ("full", "--tilingOptimizationLevel=3", equals("tiling_optimization_level.name", "FULL")),
    "tiling_l2_limit": ("4096", "--l2LimitForTiling=4096", equals("l2_limit_for_tiling", 4096)),
    "max_aux_streams": (0, "--maxAuxStreams=0", equals("max_aux_streams", 0)),
    "max_tactics": (2, "--maxTactics=2", equals("max_num_tactics", 2)),
    "preview": (
        "+aliased_plugin_io_10_03",
        "--preview=+aliasedPluginIO1003",
        lambda trt, config, _: config.get_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03),
    ),
    "build_route": ("-copy_ppg=off", "--setBuildRoute=-copy_ppg=off", equals("build_route", "-copy_ppg=off")),
    "version_compatible": (True, "--versionCompatible", is_set("VERSION_COMPATIBLE")),
    "exclude_lean_runtime": (True, "--excludeLeanRuntime", is_set("EXCLUDE_LEAN_RUNTIME")),
    "weight_streaming": (True, "--allowWeightStreaming", is_set("WEIGHT_STREAMING")),
    "refit": (True, "--refit", is_set("REFIT")),
    "strip_weights": (True, "--stripWeights", is_set("STRIP_PLAN")),
    "direct_io": (True, "--directIO", is_set("DIRECT_IO")),
    "distributive_independence": (True, "--distributiveIndependence", is_set("DISTRIBUTIVE_INDEPENDENCE")),
    "restricted": (True, "--restricted", is_set("SAFETY_SCOPE")),
    "heuristic": (True, "--heuristic", is_set("ENABLE_TACTIC_HEURISTIC")),
    "disabled_tactics": ("0x1f", None, lambda trt, config, _: config.algorithm_selector is not None),
    "disabled_optimizers": ("A,B", None, None),
    "compiler_flags": ("-a=1 -b", None, None),
}
READABLE = {name for name, (_, _, read) in ROWS.items() if read}


def config_with(name):
    return parsed(Options(build_only=True, **{name: ROWS[name][0]}))


def read_back(kind, folder, skipped=frozenset()):
    """Returns the flags that this runtime has. Each is off in a default config, and on once it is asked for."""
    runner = TrtRunner(kind.module, kind.worker_start()["classes"], [], has_gpu=not issubclass(kind, TensorRTRTX))
    runtime = kind(**runner.describe())
    onnx.save(parse(MODEL), folder / "model.onnx")

    def read(config, name):
        told = runtime.worker_config(config, {})
        network = runner.engines.parse(folder / "model.onnx", told)
        return ROWS[name][2](runner.trt, runner.engines.configure(network, told), network)

    present = {name for name in READABLE - skipped if runtime.supported(config_with(name)) != BuildConfig()}
    present -= set() if runtime.weakly_typed else {"strongly_typed"}
    present -= set() if runtime.build_routes else {"build_route"}
    present -= set() if "ALIASED_PLUGIN_IO_10_03" in dir(runner.trt.PreviewFeature) else {"preview"}
    assert {name: (read(BuildConfig(), name), read(config_with(name), name)) for name in present} == dict.fromkeys(
        present, (False, True)
    )
    return present


def test_each_flag_is_read_back_from_tensorrt_rtx(rtx, tmp_path):
    lacking = {"strongly_typed", "heuristic", "build_route", "disabled_tactics"}
    in_name_only = {"hardware_compatibility", "runtime_platform", "exclude_lean_runtime"}
    assert read_back(TensorRTRTX, tmp_path, in_name_only) == READABLE - WEAK - lacking - in_name_only


@pytest.mark.gpu
def test_each_flag_is_read_back_from_tensorrt(tmp_path):
    in_all = {"tf32", "opt_level", "workspace", "sparsity", "tactic_sources", "refit", "direct_io", "max_aux_streams"}
    in_all |= {"version_compatible", "exclude_lean_runtime", "hardware_compatibility"}
    weak = WEAK - {"bf16", "fp8", "int4"} if hasattr(pytest.importorskip("tensorrt").BuilderFlag, "FP16") else set()
    assert read_back(TensorRT, tmp_path) >= in_all | weak


def test_the_compilers_flags_reach_the_builders_process_and_the_lines():
    config = config_with("compiler_flags")
    assert [kind.environment(config) for kind in (TensorRT, OrtTensorRT, OrtCuda)] == [{"__LUNOWUD": "-a=1 -b"}] * 2 + [
        {}
    ]
    assert TensorRT("10.16").check(config) == []
    assert shell.join(["trtexec"], variables(config)) == "__LUNOWUD='-a=1 -b' trtexec"


def test_disabled_optimizers_reach_the_session():
    runtime, config = OrtCuda("1.0"), config_with("disabled_optimizers")
    assert (runtime.check(config), runtime.worker_config(config, {})["disabled_optimizers"]) == ([], ["A", "B"])


def test_every_flag_has_a_row_here():
    assert ROWS.keys() == FLAGS.keys()


@pytest.mark.parametrize("name", ROWS)
def test_each_flag_is_spelt_for_trtexec(name):
    assert trtexec_flags(config_with(name)) == list(filter(None, [ROWS[name][1]]))


@pytest.mark.parametrize(
    "names",
    [["layer_precisions"], ["layer_output_types"], [name for name in FLAGS if name not in ("bf16", "int8")]],
    ids=lambda names: names[0],
)
def test_each_flag_is_spelt_for_the_command(command, saved, names):
    flags = [flag for name in names for flag in our_flags(config_with(name))]
    _, out, err = command(saved(parse(MODEL)), "--backend", "ort:cpu", "--json", "--build-only", *flags)
    assert json.loads(out)["flags"] == ["--precision-constraints=obey"] * (len(names) == 1) + flags, err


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
    job, samples = Job(str(tmp_path / "model.onnx"), told), [{"x": (normal(2, 8), "float32")}]
    with OrtRunner(kind.provider, [], has_gpu=True).prepare(job, samples, lambda stage: None):
        _, session_options, providers = session.call_args.args
    assert providers == [(kind.provider, options)]
    assert int(session_options.graph_optimization_level) == (99 if kind.has_builder else 1)


def test_one_engine_runs_many_samples(run):
    samples = [{"x": normal(2, 8, seed=seed)} for seed in range(5)]
    assert [run(parse(MODEL), samples, fp16=fp16).probes for fp16 in (False, True)] == [2, 2]
