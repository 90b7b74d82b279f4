"""What a backend can do. Each runtime's file says so in a subclass, and nothing else asks for a backend's name."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..config.build import FLAGS, BuildConfig, changed
from ..config.flag import Flag
from ..core.errors import InputError

Bounds = Mapping[str, Sequence[Sequence[int]]]
BOUNDS = ("min", "opt", "max")


@dataclass(frozen=True)
class Runtime(abc.ABC):
    """The class says what holds for every version, and an instance what a worker found in its interpreter.

    `has_builder` is for backends on which TensorRT's builder makes an engine, and `is_tensorrt` for those that are
    TensorRT itself, which take engine files and trtexec's flags. `members` lists the names in its API.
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
    machine: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)

    @classmethod
    def environment(cls, config: BuildConfig) -> dict[str, str]:
        """The variables that a process needs in order to build with this config."""
        return {}

    @classmethod
    @abc.abstractmethod
    def worker_start(cls) -> dict[str, Any]:
        """What tells a worker which runtime to load."""

    @abc.abstractmethod
    def has(self, flag: Flag, value: object = True) -> bool: ...

    @abc.abstractmethod
    def worker_config(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        """The config as the worker's runner takes it."""

    @abc.abstractmethod
    def script_config(self, config: BuildConfig, profile: Bounds) -> dict[str, Any]:
        """The config as repro.py takes it."""

    @abc.abstractmethod
    def polygraphy_line(self, config: BuildConfig, profile: Bounds, plugins: Sequence[str]) -> list[str]:
        """The words that run repro.onnx in Polygraphy, with any variables before them."""

    @property
    def label(self) -> str:
        return f"{self.title} {self.version}"

    @property
    def weakly_typed(self) -> bool:
        """Whether flags set the precision. Otherwise the model's types do."""
        return self.has(FLAGS["fp16"])

    @property
    def has_bf16(self) -> bool:
        return not self.weakly_typed or self.has(FLAGS["bf16"])

    def check(self, config: BuildConfig) -> None:
        if config.bf16 and not self.has_bf16:
            raise InputError(f"{self.label} cannot compute in bf16. Drop --bf16, or use TensorRT 10 or later.")

    def converts(self, config: BuildConfig) -> bool:
        """Whether --fp16 or --bf16 has to be done by converting the graph, for lack of a builder flag."""
        return (config.fp16 or config.bf16) and not self.weakly_typed

    def after_conversion(self, config: BuildConfig) -> BuildConfig:
        """What is left of a config once the graph's types carry its precision."""
        typed: dict[str, Any] = dict.fromkeys(("precision_constraints", "layer_precisions", "layer_output_types"))
        return dataclasses.replace(config, fp16=False, bf16=False, **typed) if self.converts(config) else config

    def supported(self, config: BuildConfig) -> BuildConfig:
        return BuildConfig(**{name: value for name, row, value in changed(config) if self.has(row, value)})
