"""Everything that a run can be told, checked before any work starts."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import InputError
from .settings import BACKENDS, Settings, parse_size
from .text import listing, quoted

if TYPE_CHECKING:
    from .data import Source

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command's flag of the same name; `tf32=False` is --no-tf32. See docs/usage.md."""

    backend: str | None = None
    python: PathLike | None = None
    reference: str = "auto"
    build_only: bool = False
    time_limit: float | None = None
    timeout: float | None = None
    memory_budget: str | int = "4G"
    atol: float | None = None
    rtol: float | None = None
    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    tf32: bool = True
    opt_level: int | None = None
    workspace: str | int | None = None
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


def check_options(options: Options) -> None:
    for flag, value, choices in (
        ("--backend", options.backend or BACKENDS[0], BACKENDS),
        ("--reference", options.reference, ("auto", "cuda", "cpu")),
    ):
        if value not in choices:
            raise InputError(f"{flag} cannot be {quoted(value)}. Choose from {listing(choices)}.")
    for flag, seconds in (("--time-limit", options.time_limit), ("--timeout", options.timeout)):
        if seconds is not None and not seconds > 0:
            raise InputError(f"{flag} cannot be {seconds:g}. Give a number of seconds above zero.")
    for flag, tolerance in (("--atol", options.atol), ("--rtol", options.rtol)):
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise InputError(f"{flag} cannot be {tolerance:g}. Give zero or a positive number.")
    if options.opt_level is not None and options.opt_level not in range(6):
        raise InputError(f"--opt-level cannot be {options.opt_level}. Give a level from 0 to 5.")
    for flag, path in (*(("--plugins", path) for path in options.plugins), ("--engine", options.engine)):
        if path is not None and not Path(path).is_file():
            raise InputError(f"The {flag} file {quoted(str(path))} does not exist. Check the path.")
    for flag, python in (*(("--retry-with", path) for path in options.retry_with), ("--python", options.python)):
        if python is not None and shutil.which(python) is None:
            raise InputError(f"{flag} {quoted(str(python))} is no program. Give the path of a Python interpreter.")
    if options.engine and (options.backend or "").startswith("ort:"):
        raise InputError("--engine runs a TensorRT engine. Use it with --backend tensorrt or tensorrt-rtx.")
    if options.build_only and (options.engine or options.observed):
        raise InputError("--engine and --observed need a run, which --build-only leaves out. Drop one of them.")


def settings_of(options: Options) -> Settings:
    workspace = None if options.workspace is None else parse_size(options.workspace, "--workspace")
    return Settings(options.fp16, options.bf16, options.int8, options.tf32, options.opt_level, workspace)
