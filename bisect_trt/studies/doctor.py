"""`bisect-trt doctor`: what is installed, what conflicts, and whether each runtime gets a tiny model right."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx.parser

from ..backends import BACKENDS, backend_named
from ..backends.pool import Pool
from ..config.build import BuildConfig
from ..core.clock import Clock
from ..core.errors import SetupError
from ..core.results import Checkup
from ..model.graph import Graph
from ..probe.prober import Prober
from ..probe.request import Request
from ..reference.walk import Reference

_MODEL = """<ir_version: 8, opset_import: ["" : 17]>
doctor (float[2, 32] x, float[32, 32] w) => (float[2, 32] y) { product = MatMul(x, w) y = Relu(product) }"""
# The oldest compute capability that TensorRT runs on, from each of these releases on.
_OLDEST_GPU = {(8, 0): 5.0, (10, 0): 7.0, (10, 5): 7.5}


def examine(python: str | None) -> Checkup:
    checkup, clock = Checkup(), Clock()
    try:
        checkup.runtimes["reference"] = Reference("auto", clock).label
    except SetupError as error:
        checkup.runtimes["reference"] = "not installed"
        checkup.problems.append(str(error))
    with tempfile.TemporaryDirectory(prefix="bisect-trt-") as scratch, contextlib.ExitStack() as stack:
        backends = {
            name: stack.enter_context(
                contextlib.closing(
                    Prober(Pool(kind, BuildConfig(), Path(tempfile.mkdtemp(dir=scratch)), clock, python))
                )
            )
            for name, kind in BACKENDS.items()
        }
        for name, backend in backends.items():
            started = backend.start_message()
            checkup.machine = started.get("machine", checkup.machine)
            checkup.packages = started.get("packages", checkup.packages)
            _try_backend(checkup, name, backend)
        warnings = [warning for backend in backends.values() for warning in backend.warnings]
    if all(checkup.runtimes[name] == "not installed" for name in BACKENDS):
        checkup.problems.append(f"No backend is installed. {backend_named(None).install_hint}")
    checkup.problems += conflicts(checkup.machine, checkup.packages, warnings)
    return checkup


def _try_backend(checkup: Checkup, name: str, backend: Prober) -> None:
    try:
        runtime = backend.runtime
    except SetupError as error:
        absent = re.search(rf"No module named '{backend.kind.module}'|has no \w+Provider", str(error))
        checkup.runtimes[name] = "not installed" if absent else "cannot start"
        checkup.problems += [] if absent else [str(error)]
        return
    random = np.random.default_rng(0)
    feeds = {"x": random.standard_normal((2, 32), np.float32), "w": random.standard_normal((32, 32), np.float32)}
    result = backend.run(Request(Graph.of_model(onnx.parser.parse_model(_MODEL)), BuildConfig(), [feeds], runs=1))
    backend.warnings.update(dict.fromkeys(result.warnings))
    if result.status == "built":
        state = "builds a tiny model; there is no GPU to run it on"
    elif result.status == "ran" and np.allclose(result.outputs["y"], np.maximum(feeds["x"] @ feeds["w"], 0), atol=0.05):
        state = "builds and runs a tiny model"
    else:
        reason = " ".join(result.message.split())[:300] or "its result is wrong"
        state = f"fails on a tiny model: {reason}"
        backend.warnings[result.message] = None  # For `conflicts`, which may know the cure.
        # onnxruntime-gpu always lists its TensorRT provider, though few of its users have the libraries for it.
        if runtime.is_tensorrt or not runtime.has_builder:
            checkup.problems.append(f"{runtime.label} fails on a tiny model. Reinstall it for this GPU and driver.")
    checkup.runtimes[name] = f"{runtime.version}, {state}"


def conflicts(machine: Mapping[str, str], packages: Mapping[str, str], warnings: list[str]) -> Iterator[str]:
    if "onnxruntime" in packages and "onnxruntime-gpu" in packages:
        yield (
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run "
            "`pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`."
        )
    majors = {int(match[1]): name for name in packages if (match := re.search(r"-cu(\d\d)\b", name))}
    if "nvidia-cuda-runtime" in packages:
        majors[int(packages["nvidia-cuda-runtime"].split(".")[0])] = "nvidia-cuda-runtime"
    majors.pop(0, None)
    if len(majors) > 1:
        mixed = " and ".join(f"{name} (CUDA {major})" for major, name in sorted(majors.items()))
        yield f"Packages for several CUDA majors are installed: {mixed}. Keep those of one major."
    if "driver_cuda" in machine and majors and max(majors) > float(machine["driver_cuda"]):
        yield (
            f"{majors[max(majors)]} needs CUDA {max(majors)}, but the driver supports only {machine['driver_cuda']}. "
            "Update the driver, or install the packages for its CUDA major."
        )
    capability = float(machine.get("compute_capability", "inf"))
    version = next((found for name, found in packages.items() if re.fullmatch(r"tensorrt(-cu\d+)?", name)), None)
    release = tuple(map(int, version.split(".")[:2])) if version else ()
    if any(release >= since and capability < oldest for since, oldest in _OLDEST_GPU.items()):
        yield f"TensorRT {version} does not support the {machine['gpu']}. Use an older TensorRT, or a newer GPU."
    if version and "onnxruntime-gpu" in packages:
        linked = 10 if tuple(map(int, packages["onnxruntime-gpu"].split(".")[:2])) >= (1, 18) else 8
        if not version.startswith(f"{linked}."):
            yield (
                f"onnxruntime-gpu's TensorRT provider needs libnvinfer.so.{linked}, but TensorRT is {version}. "
                f"For --backend ort:tensorrt, run `pip install 'tensorrt=={linked}.*'`. The other backends work."
            )
    said = "\n".join(warnings)
    if "CUDAExecutionProvider did not load" in said:
        yield "ONNX Runtime cannot find its CUDA and cuDNN libraries. Run `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
    if re.search("libcudart|CUDA runtime library", said):
        wheel = "nvidia-cuda-runtime" + "-cu12" * (12 in majors)
        yield f"No engine can run without the CUDA runtime library (libcudart). Run `pip install {wheel}`."
    if "tensorrt-rtx" in packages and (capability < 7.5 or capability in (9.0, 10.0)):
        yield f"TensorRT-RTX does not support the {machine['gpu']}. Use --backend tensorrt on this GPU."
    for warning in dict.fromkeys(warnings):
        if re.search(r"linked against .* but loaded", warning):
            yield f"{warning} Put the version that it was linked against first on the library path."
