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

from ..backends.runtime import BOUNDS, Runtime
from ..backends.script import SOURCE
from ..config.build import BuildConfig
from ..config.spellings import trtexec_flags
from ..core.text import shape_text
from ..model.case import Shape
from ..model.spec import TensorSpec
from ..probe.checker import Probe

_START_SECONDS = 300
_TRTEXEC_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Repro:
    """How a written repro is built and judged. `config` has no precision flag where the graph was converted."""

    probe: Probe
    expected: Mapping[str, np.ndarray]
    runtime: Runtime
    config: BuildConfig
    plugins: list[str]
    tries: int
    timeouts: Mapping[str, float]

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


def write_script(repro: Repro, folder: Path) -> None:
    runtime, probe = repro.runtime, repro.probe
    config: dict[str, object] = {
        "failure": _recorded(probe),
        "module": runtime.module,
        "environment": runtime.environment(repro.config),
        **runtime.script_config(repro.config, probe.case.profile),
        "profile": probe.case.profile,
        "plugins": repro.plugins,
        "run": repro.runs,
        # Only the outputs that were wrong: rounding in another one is not this failure.
        "tolerances": {
            output: None if found.kind == "shape" else repro.tolerances[output]
            for output, found in probe.judgements.items()
            if found.ratio > 1
        },
        "tries": repro.tries,
        "timeouts": {"start": _START_SECONDS, **repro.timeouts},
    }
    (folder / "repro.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (folder / "repro.py").write_bytes(SOURCE.read_bytes())


def _recorded(probe: Probe) -> dict[str, str] | None:
    """The failure as repro.py words it, or None for an anonymised repro on which it was never seen."""
    failure = probe.failure
    if failure is None or not (failure.message or probe.judgements):
        return None
    if not failure.gave_no_output:
        return {"kind": "wrong result", "message": ""}
    how = f"of {failure.signal}" if failure.signal else "with no signal"
    messages = {
        "crash": f"the process died {how} during the {failure.stage}",
        "timeout": f"no answer during the {failure.stage}",
    }
    # Polygraphy follows a CUDA error with advice of its own.
    start = "\n".join(failure.message.partition(" To figure out what")[0].splitlines()[:2])
    return {"kind": failure.kind, "message": messages.get(failure.kind, start)}


def polygraphy_command(repro: Repro, folder: Path) -> str:
    """Write the JSON files that Polygraphy reads, and return its command."""
    feeds = repro.probe.case.feeds
    words = repro.runtime.polygraphy_line(repro.config, repro.profile, repro.plugins)
    if feeds:
        (folder / "inputs.json").write_text(json.dumps([{name: _encoded(array) for name, array in feeds.items()}]))
        words += ["--load-inputs", "inputs.json"]
    if repro.tolerances:
        outputs = {name: _tagged("LazyArray", values=_encoded(array)) for name, array in repro.expected.items()}
        result = _tagged("IterationResult", outputs=outputs, runtime=None, runner_name="reference")
        (folder / "expected.json").write_text(json.dumps(_tagged("RunResults", lst=[["reference", [result]]])))
        words += ["--load-outputs", "expected.json"]
        for index, flag in enumerate(("--atol", "--rtol")):
            words += [flag, *(f"{name}:{limits[index]:g}" for name, limits in repro.tolerances.items())]
    return shlex.join(words)


def trtexec_command(repro: Repro, folder: Path) -> str:
    """Write the raw files that trtexec reads, in the types that the engine binds, and return its command."""
    runtime, feeds = repro.runtime, repro.probe.case.feeds
    words = [runtime.trtexec, "--onnx=repro.onnx"]
    words += trtexec_flags(repro.config) + [f"--staticPlugins={plugin}" for plugin in repro.plugins]
    shapes = {f"--{bound}Shapes": {n: b[index] for n, b in repro.profile.items()} for index, bound in enumerate(BOUNDS)}
    shapes["--shapes"] = {
        name: feeds[name].shape if feeds[name].ndim == len(bounds[0]) else tuple(feeds[name].reshape(-1).tolist())
        for name, bounds in repro.profile.items()
    }
    for flag, given in shapes.items():
        if given:
            words.append(f"{flag}={','.join(f'{_key(name)}:{shape_text(shape)}' for name, shape in given.items())}")
    narrow = {"float64": "float32", **({"int64": "int32"} if runtime.narrows_int64 else {})}
    arrays = {name: a.astype(narrow.get(a.dtype.name, a.dtype)) for name, a in feeds.items() if a.dtype != object}
    types = [_TRTEXEC_TYPES.get(array.dtype.name, array.dtype.name) for array in arrays.values()]
    if {"fp16", "bf16"} & set(types) and runtime.weakly_typed:
        # For a weakly typed network, trtexec's inputs are fp32 unless it is told otherwise.
        words.append(f"--inputIOFormats={','.join(f'{name}:chw' for name in types)}")
    for index, array in enumerate(arrays.values()):
        (folder / f"input-{index}.bin").write_bytes(array.tobytes())
    if arrays:
        words.append(f"--loadInputs={','.join(f'{_key(name)}:input-{i}.bin' for i, name in enumerate(arrays))}")
    return shlex.join([*words, "--dumpOutput", "--verbose"])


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
