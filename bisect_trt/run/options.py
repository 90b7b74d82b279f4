"""Everything that a run can be told, checked before any work starts."""

from __future__ import annotations

import dataclasses
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..backends import BACKENDS, backend_named
from ..config.build import FLAGS, BuildConfig, parsed
from ..config.command import Pasted, read_command
from ..config.values import one_of
from ..core.errors import InputError
from ..core.text import quoted

if TYPE_CHECKING:
    from ..data import Source

PathLike = str | os.PathLike[str]
Command = Literal["bisect", "precision", "diff"]

_BISECT_ONLY = ("sweep", "atol", "rtol", "anonymize", "retry_with", "observed", "expected", "engine")
_OF_DIFF = (
    "data_loader_script",
    "junit",
    "accuracy",
    "metric",
    "reference",
    "opt_shapes",
    "time_limit",
    "memory_budget",
)


@dataclass(frozen=True, kw_only=True)
class Options(BuildConfig):
    """Each field is the command's flag of the same name; `tf32=False` is --no-tf32. See docs/usage.md."""

    from_command: str | None = None
    backend: str | None = None
    python: PathLike | None = None
    reference: str = "auto"
    build_only: bool = False
    time_limit: float | None = None
    timeout: float | None = None
    memory_budget: str | int = "4G"
    atol: float | None = None
    rtol: float | None = None
    min_shapes: str | None = None
    opt_shapes: str | None = None
    max_shapes: str | None = None
    plugins: Sequence[PathLike] = ()
    anonymize: bool = False
    workaround: bool = False
    retry_with: Sequence[PathLike] = ()
    observed: Source | Sequence[Source] | None = None
    expected: Source | Sequence[Source] | None = None
    engine: PathLike | None = None
    data_loader_script: PathLike | None = None
    sweep: bool = False
    junit: PathLike | None = None
    accuracy: Sequence[str] = ()
    metric: Sequence[str] = ()
    carry: Sequence[str] = ()
    steps: int | None = None
    float_model: PathLike | None = None


def pasted_line(options: Options) -> Pasted:
    return Pasted() if options.from_command is None else read_command(options.from_command)


def with_pasted(
    model: PathLike | None, inputs: Source | Sequence[Source] | None, options: Options
) -> tuple[PathLike, Source | Sequence[Source] | None, Options]:
    """Fill in from the pasted line whatever was not given beside it."""
    pasted = pasted_line(options)
    if not (model := model or pasted.model):
        raise InputError("No model was given. Give the .onnx file, or a --from-command line that names it.")
    taken = {name: value for name, value in pasted.options.items() if getattr(options, name) == getattr(Options, name)}
    if "plugins" in pasted.options:
        taken["plugins"] = [*pasted.options["plugins"], *options.plugins]
    if inputs is None and options.data_loader_script is None:
        inputs = pasted.inputs
    return model, inputs, dataclasses.replace(options, **taken)


def saves_timings(options: Options) -> bool:
    """A file that the pasted line names is only read."""
    return options.timing_cache not in (None, pasted_line(options).options.get("timing_cache"))


def foreign_options(command: Command) -> list[str]:
    """The fields of `Options` that only other commands have."""
    if command == "diff":
        return [field.name for field in dataclasses.fields(Options) if field.name not in _OF_DIFF]
    return list(_BISECT_ONLY) if command == "precision" else ["float_model"]


def check_command(options: Options, command: Command) -> None:
    for name in foreign_options(command):
        if getattr(options, name) not in (getattr(Options, name), []):
            flag = FLAGS[name].ours if name in FLAGS else f"--{name.replace('_', '-')}"
            owner = "bisect-trt precision" if name in foreign_options("bisect") else "bisect-trt"
            raise InputError(f"{flag} belongs to `{owner} MODEL`. Run that, or drop the flag.")


def check_options(options: Options) -> None:
    if options.backend:
        one_of(*BACKENDS)(options.backend, "--backend")
    one_of("auto", "cuda", "cpu")(options.reference, "--reference")
    parsed(options)
    for flag, seconds in (("--time-limit", options.time_limit), ("--timeout", options.timeout)):
        if seconds is not None and not seconds > 0:
            raise InputError(f"{flag} cannot be {seconds:g}. Give a number of seconds above zero.")
    for flag, tolerance in (("--atol", options.atol), ("--rtol", options.rtol)):
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise InputError(f"{flag} cannot be {tolerance:g}. Give zero or a positive number.")
    for flag, path in (*(("--plugins", path) for path in options.plugins), ("--engine", options.engine)):
        if path is not None and not Path(path).is_file():
            raise InputError(f"The {flag} file {quoted(str(path))} does not exist. Check the path.")
    for flag, python in (*(("--retry-with", path) for path in options.retry_with), ("--python", options.python)):
        if python is not None and shutil.which(python) is None:
            raise InputError(f"{flag} {quoted(str(python))} is no program. Give the path of a Python interpreter.")
    if saves_timings(options):
        cache = Path(options.timing_cache or "")
        if cache.is_dir() or not os.access(cache.parent, os.W_OK):
            raise InputError(f"--timing-cache cannot write {quoted(str(cache))}. Give a file in a writable folder.")
    if options.engine and not backend_named(options.backend).is_tensorrt:
        raise InputError("--engine runs a TensorRT engine. Use it with --backend tensorrt or tensorrt-rtx.")
    if options.steps is not None and options.steps < 1:
        raise InputError(f"--steps cannot be {options.steps}. Give 1 or more.")
    if options.steps and not options.carry:
        raise InputError(
            "--steps needs --carry, which says what to feed back, as in --carry 'present.*=past_key_values.*'."
        )
    if options.carry and (options.observed or options.expected or options.engine or options.sweep):
        raise InputError("--carry cannot be used with --observed, --expected, --engine or --sweep. Drop one of them.")
    if options.build_only and (options.engine or options.observed or options.sweep):
        raise InputError(
            "--engine, --observed and --sweep need a run, which --build-only leaves out. Drop one of them."
        )
