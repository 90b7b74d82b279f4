"""What a backend can do. Each runtime's file says so in a subclass, and nothing else asks for a backend's name."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..config.build import FLAGS, BuildConfig, changed
from ..config.flag import Flag
from ..config.spellings import trtexec_flags, variables
from ..config.values import parse_types
from ..core.errors import InputError

Bounds = Mapping[str, Sequence[Sequence[int]]]
BOUNDS = ("min", "opt", "max")


@dataclass(frozen=True)
class Runtime(abc.ABC):
    """The class says what holds for every version, and an instance what a worker found in its interpreter.

    `has_builder` is for backends on which TensorRT's builder makes an engine, and `is_tensorrt` for those that are
    TensorRT itself, which take engine files and trtexec's flags. `members` lists the names in its API,
    `tactic_sources` says which are on by default, and `dynamic_plugins` numbers the libraries that export creators.
    `build_routes` is the JSON in which the builder lists the knobs that a build route can set.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    module: ClassVar[str]
    install_hint: ClassVar[str]
    has_builder: ClassVar[bool] = True
    is_tensorrt: ClassVar[bool] = False
    uses_tf32: ClassVar[bool] = True
    builds_on_first_run: ClassVar[bool] = False
    trtexec: ClassVar[str] = "trtexec"

    version: str
    can_run: bool = True
    members: Sequence[str] = ()
    narrows_int64: bool = False
    tactic_sources: dict[str, bool] = field(default_factory=dict)
    dynamic_plugins: Sequence[int] = ()
    build_routes: str = ""
    machine: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)

    @classmethod
    def environment(cls, config: BuildConfig) -> dict[str, str]:
        """The variables that a process needs in order to build with this config."""
        return variables(config) if cls.has_builder else {}

    @classmethod
    @abc.abstractmethod
    def worker_start(cls) -> dict[str, Any]:
        """What tells a worker which runtime to load."""

    @abc.abstractmethod
    def has(self, flag: Flag, value: object = True) -> bool: ...

    @abc.abstractmethod
    def worker_config(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        """The config as the worker and repro.py take it."""

    @abc.abstractmethod
    def polygraphy_line(self, config: BuildConfig, profile: Bounds, plugins: Sequence[str]) -> list[str]:
        """The words that run repro.onnx in Polygraphy, with any variables before them."""

    @property
    def label(self) -> str:
        return f"{self.title} {self.version}"

    @property
    def weakly_typed(self) -> bool:
        """Whether flags can set the precision. Otherwise the model's types always do."""
        return self.has(FLAGS["fp16"])

    @property
    def reads_half_scales(self) -> bool:
        """Whether the scale of a Q/DQ pair can be in 16 bits."""
        return True

    def picks_types(self, config: BuildConfig) -> bool:
        """Whether this build is weakly typed."""
        return self.weakly_typed and not config.strongly_typed

    @property
    def has_bf16(self) -> bool:
        return not self.weakly_typed or self.has(FLAGS["bf16"])

    def check(self, config: BuildConfig) -> list[str]:
        """Refuse an engine that cannot be built as it is asked for. Return the flags that mean nothing here."""
        if config.bf16 and not self.has_bf16:
            raise InputError(f"{self.label} cannot compute in bf16. Drop --bf16, or use TensorRT 10 or later.")
        if config.use_gpu and not self.can_run:
            raise InputError("--use-gpu builds for this machine's GPU, and none was found. Drop that flag.")
        met = {"tf32", "opt_level", "fp8"}  # Every backend has its own way to these.
        if not self.picks_types(config):
            # These have either been written into the graph, or follow from it.
            met |= {"fp16", "bf16", "int8", "precision_constraints"}
            met |= {"layer_precisions", "layer_output_types"} if self.converts(config) else set()
        met |= set() if self.weakly_typed else {"strongly_typed"}
        honoured = self.supported(config)
        met |= {name for name, _, _ in changed(honoured)}
        lacking = [row.ours for name, row, _ in changed(config) if name not in met]
        # No engine changes for want of a cache, or of a tactic source that its version has dropped.
        needed = [flag for flag in lacking if flag not in ("--timing-cache", "--tactic-sources")]
        if needed and self.has_builder:
            how = " with --strongly-typed" if config.strongly_typed and self.weakly_typed else ""
            raise InputError(
                f"{self.label} cannot build with {', '.join(needed)}{how}. Drop that, or use another backend."
            )
        named = {kind for _, row, value in changed(honoured) if row.parse is parse_types for kind in value.values()}
        for kind in ("fp16", "bf16"):
            if kind in named and not getattr(config, kind):
                raise InputError(f"TensorRT takes {kind} layers, inputs and outputs only with --{kind}. Add that flag.")
        return lacking

    def converts(self, config: BuildConfig) -> bool:
        """Whether --fp16 or --bf16 has to be done by converting the graph, for lack of a builder flag."""
        return (config.fp16 or config.bf16) and not self.picks_types(config)

    def after_conversion(self, config: BuildConfig) -> BuildConfig:
        """What is left of a config once the graph's types carry its precision."""
        if self.converts(config) or (self.is_tensorrt and not self.picks_types(config)):
            return BuildConfig(**{name: value for name, row, value in changed(config) if not row.weak})
        return config

    def supported(self, config: BuildConfig) -> BuildConfig:
        rows = [item for item in changed(config) if self.picks_types(config) or not item[1].weak]
        return BuildConfig(
            **{name: value for name, row, value in rows if self.has(row, value) or (row.variable and self.has_builder)}
        )

    def trtexec_flags(self, config: BuildConfig, plugins: Sequence[str]) -> list[str]:
        return [*trtexec_flags(config), *(f"--staticPlugins={plugin}" for plugin in plugins)]
