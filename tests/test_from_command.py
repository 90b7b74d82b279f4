"""Pasted trtexec and Polygraphy lines, in the forms that bug reports show."""

import json
import random
import shlex
import zipfile

import numpy as np
import pytest
from graphs import normal, parse

from bisect_trt import InputError, Options
from bisect_trt.config import shell
from bisect_trt.config.build import FLAGS, BuildConfig, parsed
from bisect_trt.config.command import read_command
from bisect_trt.config.spellings import polygraphy_flags, trtexec_flags
from bisect_trt.config.values import TACTIC_SOURCES


def shapes(low, best=None, high=None):
    return {"min_shapes": low, "opt_shapes": best or low, "max_shapes": high or best or low}


OFF = {"tf32": False}
LINES = [
    ("trtexec --onnx=m.onnx --saveEngine=m.plan --fp16 --verbose", {"fp16": True}),
    (
        "$ sudo /usr/src/tensorrt/bin/trtexec --onnx=m.onnx --explicitBatch --workspace=4096 --useDLACore=-1 >x 2>&1",
        {"workspace": 2**32},
    ),
    (
        "&&&& FAILED TensorRT.trtexec [TensorRT v100300] # trtexec --onnx=m.onnx --noTF32 --builderOptimizationLevel=5",
        {"tf32": False, "opt_level": 5},
    ),
    (
        "./trtexec --onnx=m.onnx \\\n  --minShapes=ids:1x1,mask:1x1 \\ \r\n  --optShapes=ids:4x64,mask:4x64 \\\n"
        "  --maxShapes=ids:8x512,mask:8x512 2>&1 | tee build.log",
        shapes("ids:1x1,mask:1x1", "ids:4x64,mask:4x64", "ids:8x512,mask:8x512"),
    ),
    ("trtexec --onnx=m.onnx --shapes=\\'input_1:0\\':1x224x224x3", shapes("input_1:0:1x224x224x3")),
    ("trtexec --onnx=m.onnx --minShapes=x:1x8 --maxShapes=x:9x8 # the opt is the max", shapes("x:1x8", "x:9x8")),
    (
        'trtexec --onnx=m.onnx --fp16 --precisionConstraints=obey --layerPrecisions="/a/Conv":fp32,\\\n"/b/*":fp32 '
        "--layerOutputTypes='(Unnamed Layer* 3) [TopK]':fp32+int32",
        {
            "fp16": True,
            "precision_constraints": "obey",
            "layer_precisions": {"/a/Conv": "fp32", "/b/*": "fp32"},
            "layer_output_types": {"(Unnamed Layer* 3) [TopK]": "fp32+int32"},
        },
    ),
    ("trtexec --onnx=m.onnx --fp16 --layerPrecisions=*:fp32 --sparsity=disable", {"fp16": True}),
    ("trtexec --onnx=m.onnx &> log --saveEngine=<engine> --fp16", {"fp16": True}),
    ("trtexec --onnx=m.onnx --stronglyTyped --fp16 --fp8", {"strongly_typed": True}),
    (
        "trtexec --onnx=m.onnx --useCudaGraph --tacticSources=-cublasLt,+cublas --workspace=10240M "
        "--preview=+fasterDynamicShapes0805 >log.en",
        {"tactic_sources": {"CUBLAS_LT": False, "CUBLAS": True}, "workspace": 10 * 2**30},
    ),
    (
        "trtexec --onnx=m.onnx --best --sparsity=enable --memPoolSize=workspace:2G,tacticSharedMem:48K",
        {"fp16": True, "int8": True, "sparsity": True, "workspace": 2**31, "tactic_shared_memory": 48 * 2**10},
    ),
    (
        "trtexec --onnx=m.onnx --fp16 --inputIOFormats=fp16:chw,int32:chw --outputIOFormats=fp16:chw",
        {"fp16": True, "input_types": {"#0": "fp16", "#1": "int32"}, "output_types": {"*": "fp16"}},
    ),
    (
        "CUDA_VISIBLE_DEVICES=1 NVIDIA_TF32_OVERRIDE=0 LD_PRELOAD=a.so trtexec --onnx=m.onnx --staticPlugins=b.so "
        "--dynamicPlugins=c.so --timingCacheFile=t.cache",
        {"tf32": False, "plugins": ["a.so", "b.so", "c.so"], "timing_cache": "t.cache"},
    ),
    (
        'C:\\work> "C:\\Program Files\\TensorRT\\bin\\trtexec.exe" --onnx=m.onnx ^\r\n'
        ' --plugins="D:\\my libs\\p.dll" ^\r\n --bf16',
        {"plugins": ["D:/my libs/p.dll"], "bf16": True},
    ),
    ("PS> & .\\trtexec.exe --onnx='m.onnx' `\n  --fp16 `\n  --optShapes='x':2x8", {"fp16": True, **shapes("x:2x8")}),
    ("!trtexec \u2013onnx=\u201cm.onnx\u201d\u00a0\u2014fp16 \\ --int8", {"fp16": True, "int8": True}),
    (
        "tensorrt_rtx --onnx=m.onnx --useGpu --specializeStrategyDS=eager --runtimeCacheFile=r.cache",
        {"backend": "tensorrt-rtx", "use_gpu": True},
    ),
    ("polygraphy run m.onnx --trt --onnxrt --fp16 --atol 1e-3 --rtol 1e-3 -vv", {"fp16": True, **OFF}),
    ("polygraphy run --trt --tf32 m.onnx --pool-limit workspace:1e9 --save-outputs out.json", {"workspace": 10**9}),
    (
        "polygraphy run m.onnx --trt --trt-min-shapes x:[1,8] 'y:0:[1]' --trt-opt-shapes x:[2,8] y:0:[2] \\\n"
        "  --trt-max-shapes 'x:[4, 8]' y:0:[4] --input-shapes x:[2,8]",
        shapes("x:1x8,y:0:1", "x:2x8,y:0:2", "x:4x8,y:0:4") | OFF,
    ),
    (
        "polygraphy convert m.onnx --convert-to trt -o m.engine --fp16 --precision-constraints=prefer "
        "--layer-precisions a:float32 b:trt.float16 --tactic-sources cublas --workspace 1G",
        {
            "fp16": True,
            "precision_constraints": "prefer",
            "layer_precisions": {"a": "fp32", "b": "fp16"},
            "tactic_sources": dict.fromkeys(TACTIC_SOURCES, False) | {"CUBLAS": True},
            "workspace": 2**30,
            **OFF,
        },
    ),
    (
        "POLYGRAPHY_USE_TENSORRT_RTX=1 polygraphy run m.onnx --trt --builder-optimization-level 0 --plugins a.so b.so",
        {"backend": "tensorrt-rtx", "opt_level": 0, "plugins": ["a.so", "b.so"]},
    ),
    (
        "python3 -m polygraphy run m.onnx --onnxrt --providers CUDAExecutionProvider "
        "--graph-optimization-level ORT_ENABLE_BASIC",
        {"backend": "ort:cuda", "opt_level": 1},
    ),
    (
        "tensorrt_rtx --onnx=m.onnx --cpuOnly --computeCapabilities=75,120 --tilingOptimizationLevel=3 --vc",
        {
            "backend": "tensorrt-rtx",
            "compute_capabilities": ("75", "120"),
            "tiling_level": "full",
            "version_compatible": True,
        },
    ),
    (
        "trtexec --onnx=m.onnx --stripAllWeights --hardwareCompatibilityLevel=Ampere+ "
        "--preview=-fasterDynamicShapes0805",
        {
            "refit": True,
            "strip_weights": True,
            "hardware_compatibility": "ampere_plus",
            "preview": {"FASTER_DYNAMIC_SHAPES_0805": False},
        },
    ),
    (
        '__LUNOWUD="-peep:a=off -b=1" trtexec --onnx=m.onnx --setBuildRoute="-c=on  -d:e=2" --maxAuxStreams=0',
        {"compiler_flags": "-peep:a=off -b=1", "build_route": "-c=on -d:e=2", "max_aux_streams": 0},
    ),
    ("polygraphy run m.onnx --trt --onnxrt --trt-outputs mark all --onnx-outputs mark all", OFF),
]


@pytest.mark.parametrize(("line", "options"), LINES)
def test_a_line_is_read(line, options):
    command = read_command(line)
    assert (command.model, command.options) == ("m.onnx", options)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("trtexec --onnx=m.onnx --useDLACore=0 --allowGPUFallback", "--useDLACore"),
        ("trtexec --onnx=m.onnx --int8 --calib=table", "--calib"),
        ("trtexec --onnx=m.onnx --sparsity=force", "--sparsity=force"),
        ("trtexec --onnx=m.onnx --memPoolSize=workspace:1,dlaSRAM:1", "--memPoolSize=dlaSRAM:1"),
        ("trtexec --onnx=m.onnx --inputIOFormats=fp16:hwc8", "fp16:hwc8"),
        ("trtexec --onnx=m.onnx --precisionConstrants=obey", "Did you mean --precisionConstraints"),
        ("trtexec --onnx=m.onnx --builderOptimizationLevel=9", "--builderOptimizationLevel cannot"),
        ("trtexec --onnx=m.onnx --minShapes=x:1 --minShapes=x:2", "several profiles"),
        ("trtexec --onnx=m.onnx --shapes=x:-1x8", "all of its sizes"),
        ("TRT_INTERNAL_OPTIONS=x trtexec --onnx=m.onnx", "TRT_INTERNAL_OPTIONS"),
        ("trtexec --onnx=m.onnx --maxAuxStreams=many", "whole number"),
        ("trtexec --onnx=m.onnx --setBuildRoute=fast", "--setBuildRoute cannot hold 'fast'"),
        ("trtexec --onnx=m.onnx $FLAGS", "FLAGS"),
        ("trtexec --onnx='m.onnx", "never closed"),
        ("trtexec --onnx=a.onnx && trtexec --onnx=b.onnx", "got 2"),
        ("python build.py", "got 0"),
        ("polygraphy surgeon sanitize m.onnx", "surgeon"),
        ("polygraphy run m.onnx --trt --data-loader-script load.py", "never runs code"),
    ],
)
def test_what_cannot_be_honoured_is_named(line, named):
    with pytest.raises(InputError, match=named):
        read_command(line)


@pytest.mark.parametrize("line", ["trtexec --loadEngine=m.plan --iterations=9", "polygraphy run m.plan --trt --tf32"])
def test_an_engine_that_the_line_loads_is_our_engine(line):
    command = read_command(line)
    assert (command.model, command.options) == (None, {"engine": "m.plan"})


def test_an_engine_that_cannot_run_here_is_only_built():
    assert parsed(Options(strip_weights=True, build_only=True)).strip_weights
    with pytest.raises(InputError, match="add --build-only"):
        parsed(Options(runtime_platform="windows_amd64"))


def random_config(seed):
    draw = random.Random(seed)
    names = ["/a/Conv", "b:0", "(Unnamed Layer* 3) [Shuffle]", "*", "\u00e9 $x;y"]
    layers = lambda: {name: draw.choice(["fp32", "fp16", "bf16"]) for name in draw.sample(names, 2)}  # noqa: E731
    values = {
        "opt_level": draw.randrange(6),
        "workspace": draw.randrange(1, 2 ** draw.randrange(4, 40)),
        "tactic_shared_memory": draw.randrange(1, 2**18),
        "precision_constraints": draw.choice(["prefer", "obey"]),
        "layer_precisions": layers(),
        "layer_output_types": layers(),
        "input_types": {"#0": "fp16", "#1": "int32"},
        "output_types": {"*": "fp16"},
        "tactic_sources": {name: draw.random() < 0.5 for name in TACTIC_SOURCES},
        "timing_cache": "my files/t.cache",
        "compute_capabilities": ("75", "120"),
        "hardware_compatibility": draw.choice(["ampere_plus", "same_compute_capability"]),
        "tiling_level": draw.choice(["fast", "moderate", "full"]),
        "preview": {"ALIASED_PLUGIN_IO_10_03": True},
        "build_route": "-a:b=off -c=2",
        **dict.fromkeys(("tiling_l2_limit", "max_aux_streams", "max_tactics"), draw.randrange(3)),
    }
    chosen = {
        name: values[name] if row.parse else not getattr(BuildConfig, name)
        for name, row in FLAGS.items()
        if row.trtexec and not row.build_only and draw.random() < 0.4
    }
    if "strongly_typed" in chosen:
        return {name: value for name, value in chosen.items() if not FLAGS[name].weak}
    return (
        chosen | {"precision_constraints": "obey"}
        if {"layer_precisions", "layer_output_types"} & set(chosen)
        else chosen
    )


def test_a_config_written_as_a_line_reads_back_equal():
    for chosen in map(random_config, range(300)):
        line = shlex.join(["trtexec", "--onnx=m.onnx", *trtexec_flags(BuildConfig(**chosen))])
        assert parsed(Options(**read_command(line).options)) == BuildConfig(**chosen), line
        config = BuildConfig(
            **{
                name: value
                for name, value in chosen.items()
                if FLAGS[name].polygraphy and not name.endswith("put_types")
            }
        )
        line = shlex.join(["polygraphy", "run", "m.onnx", "--trt", *polygraphy_flags(config)])
        assert parsed(Options(**read_command(line).options)) == config, line


def test_windows_gets_its_own_quoting(monkeypatch):
    words = ["NAME=0", "trtexec", "--plugins=C:/my libs/p.dll", "--shapes='x:0':1x8"]
    monkeypatch.setattr(shell.sys, "platform", "win32")
    assert shell.join(words) == """set "NAME=0" && trtexec "--plugins=C:/my libs/p.dll" --shapes='x:0':1x8"""


MODEL = "g (float[N, 8] x) => (float[N, 8] y) { square = Mul(x, x)  y = Neg(square) }"


def test_the_line_alone_runs_and_its_files_stay_as_they_are(command, saved, tmp_path):
    normal(3, 8).tofile(tmp_path / "x.bin")
    for name in ("m.plan", "t.cache"):
        (tmp_path / name).write_text("mine")
    line = (
        f"trtexec --onnx={saved(parse(MODEL))} --saveEngine=m.plan --timingCacheFile=t.cache --loadInputs='x':x.bin "
        "--minShapes=x:1x8 --optShapes=x:2x8 --maxShapes=x:4x8 --shapes=x:3x8 --builderOptimizationLevel=2; touch ran"
    )
    status, out, err = command("--from-command", line, "--backend", "ort:cpu", "--opt-level", "1", "--json")
    report = json.loads(out)
    assert (status, report["flags"]) == (0, ["--opt-level=1", "--timing-cache=t.cache"])
    assert "--max-shapes=x:4x8" in err and "Ignored: --saveEngine" in " ".join(report["notices"])
    assert json.loads((tmp_path / "bisect-trt-report/table.json").read_text())[0]["shape"] == [3, 8]
    assert [(tmp_path / name).read_text() for name in ("m.plan", "t.cache")] == ["mine", "mine"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("word", "ours"),
    [("--minShapes=x:1x8", "--min-shapes"), ("--noTF32", "--no-tf32"), ("--memPoolSize=workspace:1", "--workspace")],
)
def test_another_tools_spelling_names_ours(command, word, ours):
    status, _, err = command("m.onnx", word)
    assert (status, ours in err, "--from-command" in err) == (2, True, True)


def test_a_bare_workspace_is_bytes_with_a_warning(run):
    report = run(parse(MODEL), workspace="4096")
    assert report.flags == ["--workspace=4096"]
    assert any("trtexec would read" in notice for notice in report.notices)


def test_layer_names_are_checked_and_wildcards_hold_nodes_in_fp32(run, planted):
    data, strict = {"x": np.full((2, 8), 300, np.float32)}, planted({"strict": True, "ops": []})
    assert run(parse(MODEL), data, python=strict, fp16=True).verdict == "fault"
    report = run(parse(MODEL), data, python=strict, fp16=True, layer_precisions="sq*:fp32,y:fp32,sqare:fp32")
    assert report.verdict == "agree", report.summary
    assert any("called 'sqare'." in notice for notice in report.notices)


def test_an_anonymous_zip_has_the_layers_under_their_new_names(run, tmp_path):
    model = parse("g (float[2, 8] x) => (float[2, 8] y) { secret = Neg(x)  y = Tanh(secret) }")
    fault = {"effect": "zero", "ops": ["Neg"]}
    report = run(model, None, [fault], anonymize=True, layer_precisions="secr*:fp32", timing_cache=tmp_path / "secret")
    with zipfile.ZipFile(report.directory / report.findings[0].zip) as archive:
        assert not any(b"secr" in archive.read(name) for name in archive.namelist())
        assert "--layerPrecisions=n0:fp32" in archive.read("report.md").decode()
