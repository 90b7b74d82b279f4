"""The same repro for other tools: repro.py's settings, and `polygraphy run` and `trtexec` lines with their files."""

from __future__ import annotations

import base64
import io
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..model.case import Shape
from ..model.spec import TensorSpec
from ..runtime.backend import RUN_TIMEOUT, Runtime
from ..runtime.child.providers import PROVIDERS, provider_environment, provider_options
from ..runtime.script import SOURCE, module_of
from ..search.oracle import Probe
from ..settings import Settings
from ..text import shape_text

_START_SECONDS = 300
_BOUNDS = ("min", "opt", "max")
_TRTEXEC_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Recipe:
    """How a written repro is built and judged. `settings` has no precision flag where the graph was converted.

    `timeout` is the limit in seconds for each stage but the run.
    """

    probe: Probe
    expected: Mapping[str, np.ndarray]
    runtime: Runtime
    settings: Settings
    plugins: list[str]
    tries: int
    timeout: float
    run_timeout: float = RUN_TIMEOUT

    @property
    def runs(self) -> bool:
        failure = self.probe.failure
        return failure is None or failure.needs_run

    @property
    def tolerances(self) -> dict[str, tuple[float, float]]:
        return {name: (float(found.atol), float(found.rtol)) for name, found in self.probe.judgements.items()}

    @property
    def profile(self) -> dict[str, tuple[Shape, Shape, Shape]]:
        case = self.probe.case
        dynamic = [spec.name for spec in map(TensorSpec.of, case.graph.inputs) if spec.dynamic]
        return {name: (case.feeds[name].shape,) * 3 for name in dynamic} | case.profile


def write_script(recipe: Recipe, folder: Path) -> None:
    name, settings, probe = recipe.runtime.name, recipe.settings, recipe.probe
    flags = {flag.upper(): True for flag in recipe.runtime.precision_flags if getattr(settings, flag)}
    config: dict[str, object] = {
        "failure": _recorded(probe),
        "module": module_of(name),
        "builder_flags": flags | ({} if settings.tf32 else {"TF32": False}),
        "environment": provider_environment(name, settings.tf32),
        "opt_level": settings.opt_level,
        "workspace": settings.workspace,
        "profile": probe.case.profile,
        "plugins": recipe.plugins,
        "run": recipe.runs,
        # Only the outputs that were wrong: rounding in another one is not this failure.
        "tolerances": {
            output: None if found.kind == "shape" else recipe.tolerances[output]
            for output, found in probe.judgements.items()
            if found.ratio > 1
        },
        "tries": recipe.tries,
        "timeouts": {"start": _START_SECONDS, "build": recipe.timeout, "run": recipe.run_timeout},
    }
    if name in PROVIDERS:
        config["provider"] = PROVIDERS[name], provider_options(name, vars(settings), probe.case.profile)
    (folder / "repro.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (folder / "repro.py").write_bytes(SOURCE.read_bytes())


def _recorded(probe: Probe) -> dict[str, str] | None:
    """The failure as repro.py words it, or None for an anonymised repro on which it was never seen."""
    failure = probe.failure
    if failure is None or not (failure.message or probe.judgements):
        return None
    if not failure.breaks:
        return {"kind": "wrong result", "message": ""}
    how = f"of {failure.signal}" if failure.signal else "with no signal"
    messages = {
        "crash": f"the process died {how} during the {failure.stage}",
        "timeout": f"no answer during the {failure.stage}",
    }
    # Polygraphy follows a CUDA error with advice of its own.
    start = "\n".join(failure.message.partition(" To figure out what")[0].splitlines()[:2])
    return {"kind": failure.kind, "message": messages.get(failure.kind, start)}


def polygraphy_command(recipe: Recipe, folder: Path) -> str:
    """Write the JSON files that Polygraphy reads, and return its command."""
    runtime, settings, feeds = recipe.runtime, recipe.settings, recipe.probe.case.feeds
    words = ["polygraphy", "run", "repro.onnx"]
    if runtime.is_tensorrt:
        # Polygraphy turns TF32 off unless told otherwise, except on TensorRT-RTX.
        switches = {"--tf32": settings.tf32, "--fp16": settings.fp16, "--bf16": settings.bf16, "--int8": settings.int8}
        words += ["--trt", *(flag for flag, on in switches.items() if on and runtime.precision_flags)]
        words += ["--tf32"] if settings.tf32 and runtime.name == "tensorrt" and not runtime.precision_flags else []
        words += [] if settings.opt_level is None else ["--builder-optimization-level", str(settings.opt_level)]
        words += [] if settings.workspace is None else ["--pool-limit", f"workspace:{settings.workspace}"]
        words += ["--plugins", *recipe.plugins] if recipe.plugins else []
        for index, bound in enumerate(_BOUNDS if recipe.profile else ()):
            shapes = (f"{name}:[{','.join(map(str, bounds[index]))}]" for name, bounds in recipe.profile.items())
            words += [f"--trt-{bound}-shapes", *shapes]
    else:
        words += ["--onnxrt", "--providers", runtime.name.removeprefix("ort:")]
    if feeds:
        (folder / "inputs.json").write_text(json.dumps([{name: _encoded(array) for name, array in feeds.items()}]))
        words += ["--load-inputs", "inputs.json"]
    if recipe.tolerances:
        outputs = {name: _tagged("LazyArray", values=_encoded(array)) for name, array in recipe.expected.items()}
        result = _tagged("IterationResult", outputs=outputs, runtime=None, runner_name="reference")
        (folder / "expected.json").write_text(json.dumps(_tagged("RunResults", lst=[["reference", [result]]])))
        words += ["--load-outputs", "expected.json"]
        for index, flag in enumerate(("--atol", "--rtol")):
            words += [flag, *(f"{name}:{limits[index]:g}" for name, limits in recipe.tolerances.items())]
    variables = provider_environment(runtime.name, settings.tf32)
    variables |= {"POLYGRAPHY_USE_TENSORRT_RTX": "1"} if runtime.name == "tensorrt-rtx" else {}
    return shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])


def trtexec_command(recipe: Recipe, folder: Path) -> str:
    """Write the raw files that trtexec reads, in the types that the engine binds, and return its command."""
    runtime, feeds = recipe.runtime, recipe.probe.case.feeds
    words = ["tensorrt_rtx" if runtime.name == "tensorrt-rtx" else "trtexec", "--onnx=repro.onnx"]
    words += trtexec_flags(recipe.settings) + [f"--staticPlugins={plugin}" for plugin in recipe.plugins]
    shapes = {
        f"--{bound}Shapes": {n: b[index] for n, b in recipe.profile.items()} for index, bound in enumerate(_BOUNDS)
    }
    shapes["--shapes"] = {
        name: feeds[name].shape if feeds[name].ndim == len(bounds[0]) else tuple(feeds[name].reshape(-1).tolist())
        for name, bounds in recipe.profile.items()
    }
    for flag, given in shapes.items():
        if given:
            words.append(f"{flag}={','.join(f'{_key(name)}:{shape_text(shape)}' for name, shape in given.items())}")
    narrow = {"float64": "float32", **({"int64": "int32"} if runtime.narrows_int64 else {})}
    arrays = {name: a.astype(narrow.get(a.dtype.name, a.dtype)) for name, a in feeds.items() if a.dtype != object}
    types = [_TRTEXEC_TYPES.get(array.dtype.name, array.dtype.name) for array in arrays.values()]
    if {"fp16", "bf16"} & set(types) and runtime.precision_flags:
        # For a weakly typed network, trtexec's inputs are fp32 unless it is told otherwise.
        words.append(f"--inputIOFormats={','.join(f'{name}:chw' for name in types)}")
    for index, array in enumerate(arrays.values()):
        (folder / f"input-{index}.bin").write_bytes(array.tobytes())
    if arrays:
        words.append(f"--loadInputs={','.join(f'{_key(name)}:input-{i}.bin' for i, name in enumerate(arrays))}")
    return shlex.join([*words, "--dumpOutput", "--verbose"])


def trtexec_flags(settings: Settings) -> list[str]:
    switches = {
        "--noTF32": not settings.tf32,
        "--fp16": settings.fp16,
        "--bf16": settings.bf16,
        "--int8": settings.int8,
    }
    words = [flag for flag, on in switches.items() if on]
    words += [] if settings.opt_level is None else [f"--builderOptimizationLevel={settings.opt_level}"]
    # With no suffix, trtexec reads the size in MiB.
    return words + ([] if settings.workspace is None else [f"--memPoolSize=workspace:{settings.workspace / 2**20:g}"])


def _key(name: str) -> str:
    return f"'{name}'" if ":" in name else name


def _tagged(polygraphy_class: str, **fields: object) -> dict[str, object]:
    """An object in Polygraphy's JSON. Its own encoder imports PyTorch where that is installed, which takes seconds."""
    return {**fields, "polygraphy_class": polygraphy_class}


def _encoded(array: np.ndarray) -> dict[str, object]:
    """Polygraphy stores arrays as .npy, which has neither bf16 nor objects."""
    if array.dtype == object or array.dtype.type.__module__ == "ml_dtypes":
        array = array.astype(str if array.dtype == object else np.float32)
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return _tagged("ndarray", array=base64.b64encode(stream.getvalue()).decode())
