"""ONNX Runtime's execution providers, and the build settings as their options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

PROVIDERS = {
    "ort:cpu": "CPUExecutionProvider",
    "ort:cuda": "CUDAExecutionProvider",
    "ort:tensorrt": "TensorrtExecutionProvider",
}


def provider_options(backend: str, settings: Mapping[str, Any], profile: Mapping[str, Any]) -> dict[str, Any]:
    if backend == "ort:cuda":
        return {"use_tf32": int(settings["tf32"])}
    if backend == "ort:cpu":
        return {}
    options: dict[str, Any] = {f"trt_{name}_enable": True for name in ("fp16", "bf16", "int8") if settings[name]}
    if settings["opt_level"] is not None:
        options["trt_builder_optimization_level"] = settings["opt_level"]
    if settings["workspace"] is not None:
        options["trt_max_workspace_size"] = settings["workspace"]
    for index, bound in enumerate(("min", "opt", "max") if profile else ()):
        shapes = (f"{name}:{'x'.join(map(str, bounds[index]))}" for name, bounds in profile.items())
        options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
    return options


def provider_environment(backend: str, tf32: bool) -> dict[str, str]:
    """The TensorRT provider has no TF32 option."""
    return {"NVIDIA_TF32_OVERRIDE": "0"} if backend == "ort:tensorrt" and not tf32 else {}
