"""ONNX Runtime as the backend under test: one execution provider, with all optimisations on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from ..config.build import BuildConfig
from ..config.flag import Flag
from ..config.spellings import provider_options
from .runtime import BOUNDS, Bounds, Runtime

_GPU_BUILD = "pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"


class OnnxRuntime(Runtime):
    provider: ClassVar[str]
    module = "onnxruntime"
    has_builder = False

    @classmethod
    def worker_start(cls) -> dict[str, Any]:
        return {"modules": [cls.module], "provider": cls.provider}

    def has(self, flag: Flag, value: object = True) -> bool:
        return self.provider in flag.providers

    def worker_config(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        # With no builder to take it, a level of 0, 1 or 2 is that of the graph's optimisation.
        level = config.opt_level if config.opt_level in (0, 1, 2) and not self.has_builder else None
        return {"provider": (self.provider, self._options(config, profile)), "graph_level": level}

    script_config = worker_config

    def polygraphy_line(self, config: BuildConfig, profile: Bounds, plugins: Sequence[str]) -> list[str]:
        variables = [f"{name}={value}" for name, value in self.environment(config).items()]
        return [*variables, "polygraphy", "run", "repro.onnx", "--onnxrt", "--providers", self.name.partition(":")[2]]

    def _options(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        return provider_options(config, self.provider)


class OrtCpu(OnnxRuntime):
    name = title = "ort:cpu"
    provider = "CPUExecutionProvider"
    install_hint = "Install it with `pip install onnxruntime`."
    uses_tf32 = has_bf16 = False


class OrtCuda(OnnxRuntime):
    name = title = "ort:cuda"
    provider = "CUDAExecutionProvider"
    install_hint = f"Install it with `{_GPU_BUILD}`."

    def _options(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        return {name: int(value) for name, value in super()._options(config, profile).items()}


class OrtTensorRT(OnnxRuntime):
    name = title = "ort:tensorrt"
    provider = "TensorrtExecutionProvider"
    install_hint = f"Install it with `{_GPU_BUILD} tensorrt`."
    has_builder = builds_on_first_run = True

    @classmethod
    def environment(cls, config: BuildConfig) -> dict[str, str]:
        """This provider has no TF32 option."""
        return {} if config.tf32 else {"NVIDIA_TF32_OVERRIDE": "0"}

    def _options(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        options = super()._options(config, profile)
        for index, bound in enumerate(BOUNDS if profile else ()):
            shapes = (f"{name}:{'x'.join(map(str, bounds[index]))}" for name, bounds in profile.items())
            options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
        return options
