"""The same repro for other tools: repro.py's settings, and `polygraphy run` and `trtexec` lines with their files."""

from __future__ import annotations

import base64
import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ..backends import repro as script
from ..backends.runtime import BOUNDS, Runtime
from ..config import shell
from ..config.build import BuildConfig, Types
from ..config.spellings import trtexec_flags, variables
from ..config.values import parse_types
from ..core.text import shape_text
from ..model.build_config import FLOAT_TYPES, io_type, spelt_out
from ..model.case import Profile
from ..model.profile import full_profile
from ..model.spec import TensorSpec
from ..probe.outcome import Probe
from ..probe.prober import config_for

_START_SECONDS = 300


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
    def built_with(self) -> BuildConfig:
        return config_for(self.runtime, self.probe.case.graph, self.config)

    @property
    def runs(self) -> bool:
        failure = self.probe.failure
        return failure is None or failure.needs_run

    @property
    def tolerances(self) -> dict[str, tuple[float, float]]:
        return {name: (float(found.atol), float(found.rtol)) for name, found in self.probe.judgements.items()}

    @property
    def profile(self) -> Profile:
        """The other tools need the values of shape tensors too."""
        case = self.probe.case
        names = [case.graph.inputs[index].name for index in self.probe.result.shape_inputs]
        values = {name: (tuple(map(int, case.feeds[name].reshape(-1))),) * 3 for name in names}
        return full_profile(case.graph, values | case.profile, case.feeds)


def write_script(repro: Repro, folder: Path) -> None:
    runtime, probe = repro.runtime, repro.probe
    config: dict[str, object] = {
        "failure": _recorded(probe),
        "module": runtime.module,
        "environment": runtime.environment(repro.config),
        **runtime.worker_config(repro.built_with, probe.case.profile and repro.profile),
        "profile": probe.case.profile,
        "before": [f"before-{number}.npz" for number, _ in enumerate(probe.case.before, 1)],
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
    (folder / "repro.py").write_bytes(script.source(runtime.module))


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
    start = script.headline(failure.message.partition(" To figure out what")[0])
    return {"kind": failure.kind, "message": messages.get(failure.kind, start)}


def polygraphy_command(repro: Repro, folder: Path) -> str:
    """Write the JSON files that Polygraphy reads, and return its command."""
    feeds = repro.probe.case.feeds
    config = spelt_out(repro.built_with, repro.probe.case.graph)  # Polygraphy has no wildcards for layers.
    profile = repro.profile if repro.runtime.is_tensorrt or repro.probe.case.profile else {}
    words = repro.runtime.polygraphy_line(config, profile, repro.plugins)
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
    return shell.join(words, variables(repro.config))


def trtexec_command(repro: Repro, folder: Path) -> str:
    """Write the raw files that trtexec reads, in the types that the engine binds, and return its command."""
    runtime, case, feeds = repro.runtime, repro.probe.case, repro.probe.case.feeds
    inputs = _bound_types(repro, case.graph.inputs, repro.config.input_types)
    outputs = _bound_types(repro, case.graph.outputs, repro.config.output_types) if repro.config.output_types else {}
    config = dataclasses.replace(repro.config, input_types=None, output_types=None)
    words = [runtime.trtexec, "--onnx=repro.onnx", *runtime.trtexec_flags(config, repro.plugins)]
    shape_inputs = {case.graph.inputs[index].name for index in repro.probe.result.shape_inputs}
    shapes = {f"--{bound}Shapes": {n: b[index] for n, b in repro.profile.items()} for index, bound in enumerate(BOUNDS)}
    shapes["--shapes"] = {
        name: tuple(map(int, feeds[name].reshape(-1)))
        if name in shape_inputs or feeds[name].ndim != len(bounds[0])
        else feeds[name].shape
        for name, bounds in repro.profile.items()
    }
    for flag, given in shapes.items():
        if given:
            words.append(f"{flag}={','.join(f'{_key(name)}:{shape_text(shape)}' for name, shape in given.items())}")
    if not runtime.picks_types(config) or not (repro.config.input_types or {"fp16", "bf16"} & set(inputs.values())):
        inputs = {}
    words += trtexec_flags(BuildConfig(input_types=inputs or None, output_types=outputs or None))
    narrow = {"float64": "float32", **({"int64": "int32"} if runtime.narrows_int64 else {})}
    types = {name: FLOAT_TYPES.get(kind, kind) for name, kind in inputs.items()}
    arrays = {
        n: a.astype(types.get(n, narrow.get(a.dtype.name, a.dtype))) for n, a in feeds.items() if a.dtype != object
    }
    for index, array in enumerate(arrays.values()):
        (folder / f"input-{index}.bin").write_bytes(array.tobytes())
    if arrays:
        words.append(f"--loadInputs={','.join(f'{_key(name)}:input-{i}.bin' for i, name in enumerate(arrays))}")
    return shell.join([*words, "--dumpOutput", "--verbose"], variables(repro.config))


def _bound_types(repro: Repro, infos: Sequence[onnx.ValueInfoProto], given: Types) -> dict[str, str]:
    """The type of each tensor, or none where trtexec 8 has no name for one. It then takes those of the model."""
    types = {spec.name: parse_types(given).get(spec.name, io_type(spec)) for spec in map(TensorSpec.of, infos)}
    if not repro.runtime.narrows_int64:
        return types
    types = {name: "int32" if kind == "int64" else kind for name, kind in types.items()}
    return {} if {"bool", "uint8"} & set(types.values()) else types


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
