"""The Python entry point."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .core.errors import InputError, machine_errors
from .core.progress import Progress
from .core.results import Report
from .core.signals import stop_handler
from .core.text import quoted
from .report.folder import claim_folder, release_folder
from .run.options import Command, Options, PathLike, check_command, check_options, with_pasted
from .run.supervisor import scratch_folder, supervise
from .run.task import InterruptibleClock, Task

if TYPE_CHECKING:
    from .data import Source
    from .data.eager import Eager


def bisect(
    model: PathLike | None,
    inputs: Source | Sequence[Source] | None = None,
    output: PathLike | None = None,
    options: Options | None = None,
    progress: Callable[[str, int], None] | None = None,
) -> Report:
    """Find where a backend gets `model` wrong, write the report folder `output`, and return the report.

    `inputs` is a path, a mapping of names to arrays, or a list of those; with none, seeded random data is used.
    `model` may be None if `options.from_command` names one.
    `progress` is called with each phase and the number of builds so far.

    The run has a process of its own. Raises InputError for a model, data or options that cannot be used, and
    SetupError for a missing runtime, GPU, memory or disk space, or a crash of the reference. Once the model is
    loaded, Ctrl-C ends the search early and still returns a report.
    """
    return bisect_with(supervise, model, inputs, output, options, progress)


def precision(
    model: PathLike | None,
    inputs: Source | Sequence[Source] | None = None,
    output: PathLike | None = None,
    options: Options | None = None,
    progress: Callable[[str, int], None] | None = None,
) -> Report:
    """Hold `model`, in 16 bits or as it is quantised, to the budget in `options.accuracy` (by default l2=1e-2).

    If it misses, the verdict is "fault", and `output` gets a model that meets the budget with the least in higher
    precision. This needs no GPU. The arguments and errors are those of `bisect`.
    """
    return bisect_with(supervise, model, inputs, output, options, progress, "precision")


def diff(
    good: PathLike,
    other: PathLike,
    inputs: Source | Sequence[Source] | None = None,
    output: PathLike | None = None,
    options: Options | None = None,
    progress: Callable[[str, int], None] | None = None,
) -> Report:
    """Find the first node at which the model `other` parts from `good`, an earlier version of it.

    Rounding in 16 bits and quantisation are no fault, unless they miss `options.accuracy`. Then the findings are the
    costliest places. This needs no GPU or TensorRT. The other arguments and the errors are those of `bisect`.
    """
    return bisect_with(supervise, other, inputs, output, options, progress, "diff", good)


def check_export(
    module: Any,
    args: Any,
    model: PathLike | None = None,
    output: PathLike | None = None,
    options: Options | None = None,
    progress: Callable[[str, int], None] | None = None,
) -> Report:
    """Name the first submodule of a PyTorch `module` whose result the ONNX file `model` does not reproduce.

    `args` is a tensor, a tuple of arguments or a mapping of keyword arguments. Give other values than those that the
    file was exported with: a constant or a branch that tracing froze shows only then. With no `model`, the module is
    exported here, checked on variations of `args` too, and the file is left in the report folder.

    The module runs in eval mode. The other arguments, the report and the errors are those of `diff`.
    """
    from .data.pytorch import Example
    from .model.load import load_model

    example = Example(module, args)
    eager = example.record(varied=model is None)
    with scratch_folder() as exported:
        if model is None:
            eager = dataclasses.replace(eager, traced=example.export(model := exported / "model.onnx"))
        graph = load_model(Path(model))
        inputs = [call.feeds(graph) for call in eager.calls]
        report = bisect_with(supervise, model, inputs, output, options, progress, "diff", eager)
        for file in exported.iterdir():
            shutil.move(file, report.directory)
    return report


def bisect_with(
    execute: Callable[[Task, Progress], Report],
    model: PathLike | None,
    inputs: Source | Sequence[Source] | None = None,
    output: PathLike | None = None,
    options: Options | None = None,
    progress: Progress | None = None,
    command: Command = "bisect",
    good: PathLike | Eager | None = None,
) -> Report:
    """`execute` is `supervise`, or `run.execute` to stay in this process."""
    clock = InterruptibleClock()
    model, inputs, options = with_pasted(model, inputs, options or Options())
    check_command(options, command)
    check_options(options)
    for path in (model, output or Path.cwd(), options.engine, *options.plugins):
        _require_utf8(path)
    sources = _plain_sources(inputs)
    truth = Path(good) if isinstance(good, str | os.PathLike) else good
    options = dataclasses.replace(
        options,
        observed=_plain_sources(options.observed) or None,
        expected=_plain_sources(options.expected) or None,
    )
    with stop_handler(), machine_errors(Path(output or ".")):
        directory, made = claim_folder(None if output is None else Path(output))
        try:
            with scratch_folder() as scratch:
                _require_utf8(scratch)
                task = Task(Path(model), sources, options, directory, made, scratch, clock, command, truth)
                return execute(task, progress or (lambda phase, builds: None))
        finally:
            release_folder(directory, made)


def _require_utf8(path: PathLike | None) -> None:
    name = os.fsencode(Path(path).absolute()) if path else b""
    try:
        name.decode()
    except UnicodeDecodeError:
        raise InputError(
            f"The path {quoted(name.decode(errors='backslashreplace'))} is not UTF-8, "
            "so TensorRT and ONNX Runtime cannot open it. Rename the file or folder."
        ) from None


def _plain_sources(given: Source | Sequence[Source] | None) -> list[Source]:
    """Strings and dicts of numpy arrays, since an open npz file or a framework's tensor cannot be sent to the run."""
    if given is None:
        return []
    several = isinstance(given, Sequence) and not isinstance(given, str)
    return [_plain_source(source) for source in (given if several else [given])]  # type: ignore[union-attr]


def _plain_source(source: object) -> Source:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if not isinstance(source, Mapping):
        raise InputError(
            f"Data must be a path or a mapping from names to arrays, not {type(source).__name__}. Use {{name: array}}."
        )
    import numpy as np

    arrays = {}
    for key in source:
        try:
            arrays[str(key)] = np.asarray(source[key])
        except (ValueError, TypeError, RuntimeError):
            raise InputError(
                f"{quoted(str(key))} in the given arrays is not an array. Convert it to a numpy array first."
            ) from None
    return arrays
