"""TensorRT and TensorRT-RTX. Version 8 is weakly typed, 10 is so by default, and 11 and RTX are strongly typed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..config.build import FLAGS, BuildConfig
from ..config.flag import Flag
from ..config.spellings import builder_member, builder_settings, polygraphy_flags, trtexec_flags
from .runtime import BOUNDS, Bounds, Runtime

# The classes of TensorRT's API that the table of flags refers to, and their sections in repro.json.
_SECTIONS = {
    "BuilderFlag": "builder_flags",
    "IBuilderConfig": "builder_settings",
    "MemoryPoolType": "memory_pools",
    "ILayer": "layers",
    "INetworkDefinition": "io_types",
    "NetworkDefinitionCreationFlag": "network_flags",
}


class TensorRT(Runtime):
    name, title, module = "tensorrt", "TensorRT", "tensorrt"
    install_hint = "Install it with `pip install tensorrt polygraphy nvidia-cuda-runtime`."
    is_tensorrt = True

    @classmethod
    def worker_start(cls) -> dict[str, Any]:
        return {"modules": [cls.module], "classes": list(_SECTIONS)}

    def has(self, flag: Flag, value: object = True) -> bool:
        return builder_member(flag, value) in self.members and (self.weakly_typed or not flag.weak)

    @property
    def weakly_typed(self) -> bool:
        return "BuilderFlag.FP16" in self.members

    @property
    def reads_half_scales(self) -> bool:
        """The parser of TensorRT 8, which has no strong typing yet, takes a scale's bytes for fp32."""
        return not self.weakly_typed or self.has(FLAGS["strongly_typed"])

    def supported(self, config: BuildConfig) -> BuildConfig:
        config = super().supported(config)
        sources = dict(config.tactic_sources or {}).items()  # type: ignore[arg-type]
        known = {name: on for name, on in sources if name in self.tactic_sources}
        return dataclasses.replace(config, tactic_sources=known or None)

    def worker_config(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        sections: dict[str, Any] = {section: {} for section in _SECTIONS.values()}
        # Said outright, so that repro.py builds the same on a version whose default is weak typing.
        typed = dataclasses.replace(config, strongly_typed=not self.picks_types(config))
        for member, value in builder_settings(self.supported(typed)).items():
            owner, _, name = member.partition(".")
            sections[_SECTIONS[owner]][name] = value
        return sections

    def trtexec_flags(self, config: BuildConfig, plugins: Sequence[str]) -> list[str]:
        kinds = ("dynamic" if index in self.dynamic_plugins else "static" for index in range(len(plugins)))
        loads = (f"--{kind}Plugins={plugin}" for kind, plugin in zip(kinds, plugins, strict=True))
        return [*trtexec_flags(self.supported(config)), *loads]

    def polygraphy_line(self, config: BuildConfig, profile: Bounds, plugins: Sequence[str]) -> list[str]:
        config = self.supported(config)
        if isinstance(config.tactic_sources, dict):  # Polygraphy takes the whole list, and not the changes.
            config = dataclasses.replace(config, tactic_sources=self.tactic_sources | config.tactic_sources)
        words = ["polygraphy", "run", "repro.onnx", "--trt", *polygraphy_flags(config)]
        words += ["--plugins", *plugins] if plugins else []
        for index, bound in enumerate(BOUNDS if profile else ()):
            shapes = (f"{name}:[{','.join(map(str, bounds[index]))}]" for name, bounds in profile.items())
            words += [f"--trt-{bound}-shapes", *shapes]
        return words


class TensorRTRTX(TensorRT):
    name, title, module = "tensorrt-rtx", "TensorRT-RTX", "tensorrt_rtx"
    install_hint = "Install it with `pip install tensorrt-rtx polygraphy nvidia-cuda-runtime`."
    trtexec = "tensorrt_rtx"

    def supported(self, config: BuildConfig) -> BuildConfig:
        """A default engine does not run on Turing, and the timing cache is there only in name."""
        turing = self.machine.get("compute_capability") == "7.5"
        return super().supported(dataclasses.replace(config, use_gpu=config.use_gpu or turing, timing_cache=None))

    def trtexec_flags(self, config: BuildConfig, plugins: Sequence[str]) -> list[str]:
        return [*super().trtexec_flags(config, plugins), "--specializeStrategyDS=eager"]

    def polygraphy_line(self, config: BuildConfig, profile: Bounds, plugins: Sequence[str]) -> list[str]:
        # Here Polygraphy ignores --tf32, and leaves it on.
        words = super().polygraphy_line(dataclasses.replace(config, tf32=False), profile, plugins)
        return ["POLYGRAPHY_USE_TENSORRT_RTX=1", *([] if config.tf32 else ["NVIDIA_TF32_OVERRIDE=0"]), *words]


class AnyTensorRT(TensorRT):
    """The default. The worker loads the first of the two that is installed, and says which."""

    name = "TensorRT or TensorRT-RTX"
    install_hint = (
        "Install one with `pip install tensorrt polygraphy nvidia-cuda-runtime` or, on a machine with no GPU or an "
        "RTX card, `pip install tensorrt-rtx polygraphy nvidia-cuda-runtime`."
    )

    @classmethod
    def worker_start(cls) -> dict[str, Any]:
        return super().worker_start() | {"modules": [TensorRT.module, TensorRTRTX.module]}
