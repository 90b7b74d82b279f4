"""What crosses between the two processes: JSON lines on pipes, and tensors in files. Nothing is pickled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np

from .refusal import Failed

PREFIX = b"\x1ebisect-trt "

# numpy alone knows no such types, so they cross as plain integers of their size.
RAW_TYPES = {"bfloat16": "uint16", "float8_e4m3fn": "uint8"}

Tensor = tuple[np.ndarray, str]
Sample = dict[str, Tensor]
Run = Callable[[], dict[str, Tensor]]
# Tells the parent which stage a job has reached, and any fields of the reply that must outlive a crash.
Stage = Callable[..., None]


class Index(TypedDict):
    """Where in a file each tensor is."""

    path: str
    entries: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Start:
    """A worker's first line. It loads the first of `modules` that is installed, and lists the members of `classes`."""

    name: str
    modules: Sequence[str]
    classes: Sequence[str] = ()
    provider: str = ""
    plugins: Sequence[str] = ()


class Started(TypedDict, total=False):
    """`status` is "ready", or why the worker is not. `runtime` has the fields of a Runtime."""

    status: str
    message: str
    module: str
    runtime: dict[str, Any]
    machine: dict[str, str]
    packages: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Job:
    """A Request, in files. The last of `samples` is the one whose outputs go to the files named `results`."""

    model: str
    config: dict[str, Any]
    samples: Sequence[Index] = ()
    results: str = ""
    engine: str | None = None
    profile: dict[str, Any] = field(default_factory=dict)
    parse_only: bool = False
    run: bool = True
    least_runs: int = 1
    most_runs: int = 1
    timed: bool = False
    inspect: bool = False
    unfused: bool = False
    cached: bool = False
    saves_timings: bool = True
    keep: bool = False
    slot: str = ""


class Layer(TypedDict):
    """A layer as the parser made it. It `has_precision` if it computes floats from floats."""

    name: str
    inputs: list[str]
    outputs: list[str]
    has_precision: bool


class Variant(TypedDict):
    """One distinct result, how many runs gave it, and the number of the first of those."""

    tensors: Index
    count: int
    first: int


class Reply(TypedDict, total=False):
    """The fields of a Result, and two that are not. `errno` is an OSError's, and `fell_back` spares the worker."""

    status: str
    message: str
    signal: str | None
    variants: list[Variant]
    shapes: dict[str, list[int]]
    node: int
    node_name: str | None
    warnings: list[str]
    latency: float
    engine_bytes: int
    layers: list[Any]
    network: list[Layer]
    shape_inputs: list[int]
    providers: list[tuple[str, str, str]]
    errno: int | None
    fell_back: bool


def refused(failure: Failed) -> Reply:
    return cast(Reply, {"status": failure.status, "message": failure.message, **failure.details})


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> Index:
    """Write arrays, each with the name of its real type, and return the index that `read_tensor` needs."""
    entries = {}
    with path.open("wb") as stream:
        for name, (array, type_name) in tensors.items():
            array = array.astype(str) if array.dtype == object else array
            stored = RAW_TYPES.get(type_name, array.dtype.str if array.dtype.type.__module__ == "numpy" else "uint8")
            entries[name] = {"type": type_name, "stored": stored, "shape": array.shape, "offset": stream.tell()}
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return {"path": str(path), "entries": entries}


def read_tensor(index: Index, name: str) -> Tensor:
    entry = index["entries"][name]
    count = int(np.prod(entry["shape"], dtype=np.int64))
    array = np.fromfile(index["path"], entry["stored"], count, offset=entry["offset"]).reshape(entry["shape"])
    return array.astype(object) if array.dtype.kind == "U" else array, entry["type"]
