"""TensorRT and TensorRT-RTX. Versions 8 and 10 are weakly typed; 11 and RTX are strongly typed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..config.build import BuildConfig
from ..config.flag import Flag
from ..config.spellings import builder_member, builder_settings, create_config_keywords, polygraphy_flags
from .runtime import BOUNDS, Bounds, Runtime

# The classes of TensorRT's API that the table of flags refers to, and their sections in repro.json.
_SECTIONS = {
    "BuilderFlag": "builder_flags",
    "IBuilderConfig": "builder_settings",
    "MemoryPoolType": "memory_pools",
    "ILayer": "layers",
}


class TensorRT(Runtime):
    name, title, module = "tensorrt", "TensorRT", "tensorrt"
    install_hint = "Install it with `pip install tensorrt polygraphy`."
    is_tensorrt = True

    @classmethod
    def worker_start(cls) -> dict[str, Any]:
        return {"modules": [cls.module], "classes": list(_SECTIONS)}

    def has(self, flag: Flag, value: object = True) -> bool:
        return builder_member(flag, value) in self.members and (self.weakly_typed or "ILayer" not in flag.builder)

    @property
    def weakly_typed(self) -> bool:
        return "BuilderFlag.FP16" in self.members

    def worker_config(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        layers = self.script_config(config, profile)["layers"]
        return {"create_config": create_config_keywords(self.supported(config)), "layers": layers}

    def script_config(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        sections: dict[str, Any] = {section: {} for section in _SECTIONS.values()}
        for member, value in builder_settings(self.supported(config)).items():
            owner, _, name = member.partition(".")
            sections[_SECTIONS[owner]][name] = value
        return sections

    def polygraphy_line(self, config: BuildConfig, profile: Bounds, plugins: Sequence[str]) -> list[str]:
        words = ["polygraphy", "run", "repro.onnx", "--trt", *polygraphy_flags(self.supported(config))]
        words += ["--plugins", *plugins] if plugins else []
        for index, bound in enumerate(BOUNDS if profile else ()):
            shapes = (f"{name}:[{','.join(map(str, bounds[index]))}]" for name, bounds in profile.items())
            words += [f"--trt-{bound}-shapes", *shapes]
        return words


class TensorRTRTX(TensorRT):
    name, title, module = "tensorrt-rtx", "TensorRT-RTX", "tensorrt_rtx"
    install_hint = "Install it with `pip install tensorrt-rtx polygraphy`."
    trtexec = "tensorrt_rtx"

    def polygraphy_line(self, config: BuildConfig, profile: Bounds, plugins: Sequence[str]) -> list[str]:
        # Here Polygraphy has no --tf32, and leaves it on.
        words = super().polygraphy_line(dataclasses.replace(config, tf32=False), profile, plugins)
        return ["POLYGRAPHY_USE_TENSORRT_RTX=1", *words]


class AnyTensorRT(TensorRT):
    """The default. The worker loads the first of the two that is installed, and says which."""

    name = "TensorRT or TensorRT-RTX"
    install_hint = (
        "Install one with `pip install tensorrt polygraphy` or, on a machine with no GPU or an RTX card, "
        "`pip install tensorrt-rtx polygraphy`."
    )

    @classmethod
    def worker_start(cls) -> dict[str, Any]:
        return super().worker_start() | {"modules": [TensorRT.module, TensorRTRTX.module]}
