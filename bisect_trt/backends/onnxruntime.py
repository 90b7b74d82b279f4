"""ONNX Runtime as the backend under test: one execution provider, with all optimisations on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from ..config.build import FLAGS, BuildConfig
from ..config.flag import Flag
from ..config.spellings import provider_options, session_keywords
from .runtime import BOUNDS, Bounds, Runtime

_GPU_BUILD = "pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED")


class OnnxRuntime(Runtime):
    provider: ClassVar[str]
    polygraphy_providers: ClassVar[tuple[str, ...]]
    module = "onnxruntime"
    has_builder = False

    @classmethod
    def worker_start(cls) -> dict[str, Any]:
        return {"modules": [cls.module], "provider": cls.provider}

    def has(self, flag: Flag, value: object = True) -> bool:
        return self.provider in flag.providers or bool(flag.session)

    def worker_config(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        # With no builder to take it, a level of 0, 1 or 2 is that of the graph's optimisation.
        level = config.opt_level if config.opt_level in (0, 1, 2) and not self.has_builder else None
        return {
            "provider": (self.provider, self._options(config, profile)),
            "graph_level": level,
            **session_keywords(config),
        }

    def polygraphy_line(self, config: BuildConfig, profile: Bounds, plugins: Sequence[str]) -> list[str]:
        words = [f"{name}={value}" for name, value in self._variables(config, profile).items()]
        words += ["polygraphy", "run", "repro.onnx", "--onnxrt", "--providers", *self.polygraphy_providers]
        level = self.worker_config(config, profile)["graph_level"]
        return words if level is None else [*words, "--graph-optimization-level", _LEVELS[level]]

    def _variables(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        """Polygraphy passes no provider options, so they go through the environment."""
        return {"NVIDIA_TF32_OVERRIDE": 0} if self.uses_tf32 and not config.tf32 else {}

    def _options(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        return provider_options(self.supported(config), self.provider)


class OrtCpu(OnnxRuntime):
    name = title = "ort:cpu"
    provider = "CPUExecutionProvider"
    polygraphy_providers = ("cpu",)
    install_hint = "Install it with `pip install onnxruntime`."
    uses_tf32 = has_bf16 = False


class OrtCuda(OnnxRuntime):
    name = title = "ort:cuda"
    provider = "CUDAExecutionProvider"
    polygraphy_providers = ("cuda",)
    install_hint = f"Install it with `{_GPU_BUILD}`."

    def _options(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        return {name: int(value) for name, value in super()._options(config, profile).items()}


class OrtTensorRT(OnnxRuntime):
    name = title = "ort:tensorrt"
    provider = "TensorrtExecutionProvider"
    polygraphy_providers = ("tensorrt", "cuda")
    install_hint = f"Install it with `{_GPU_BUILD} 'tensorrt<11'`."
    has_builder = builds_on_first_run = True

    @property
    def _can_type_strongly(self) -> bool:
        """From 1.18 on, the provider links TensorRT 10."""
        return tuple(map(int, self.version.split(".")[:2])) >= (1, 18)

    def has(self, flag: Flag, value: object = True) -> bool:
        return self._can_type_strongly if flag is FLAGS["strongly_typed"] else super().has(flag, value)

    def picks_types(self, config: BuildConfig) -> bool:
        """Where it can, the provider builds strongly typed unless it is allowed a narrow type."""
        narrow = config.fp16 or config.bf16 or config.int8
        return super().picks_types(config) and (narrow or not self._can_type_strongly)

    @classmethod
    def environment(cls, config: BuildConfig) -> dict[str, str]:
        """This provider has no TF32 option."""
        return super().environment(config) | ({} if config.tf32 else {"NVIDIA_TF32_OVERRIDE": "0"})

    def _variables(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        options = self._options(config, profile).items()
        given = {f"ORT_TENSORRT_{name[4:].upper()}": 1 if value is True else value for name, value in options}
        return super()._variables(config, profile) | given

    def _options(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        options = super()._options(config, profile)
        # The provider cuts a name at its first colon, so no user can give it a profile for 'x:0'.
        spellable = profile and not any(":" in name or "," in name for name in profile)
        for index, bound in enumerate(BOUNDS if spellable else ()):
            shapes = (f"{name}:{'x'.join(map(str, bounds[index]))}" for name, bounds in profile.items())
            options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
        return options
