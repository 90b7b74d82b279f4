"""What one build and run on the backend came to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from .child.wire import RAW_TYPES, Index, Layer, read_tensor

NO_OUTPUT = ("parse_error", "build_error", "run_error", "crash", "timeout")


class TensorFile(Mapping[str, np.ndarray]):
    """A worker's outputs, read from disk one at a time. The file goes when this object does."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def __getitem__(self, name: str) -> np.ndarray:
        array, type_name = read_tensor(self._index, name)
        return array.view(getattr(ml_dtypes, type_name)) if type_name in RAW_TYPES else array

    def __contains__(self, name: object) -> bool:
        return name in self._index["entries"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._index["entries"])

    def __len__(self) -> int:
        return len(self._index["entries"])

    def __del__(self) -> None:
        with contextlib.suppress(OSError):
            Path(self._index["path"]).unlink()


@dataclass
class Result:
    """`status` is "ran", "built", one of NO_OUTPUT, or "environment" when the model is not to blame.

    `variants` has each distinct result of a few runs, with its count. After a failure to parse or build, `shapes`
    has the shapes that the backend inferred, and `node` the position in the file of the node that it rejected.
    `layers` are the engine inspector's, and `network` the parser's. The `latency` of a timed TensorRT engine leaves out
    the copies. `changed_at` is the number of the first run that gave another result than those before it.
    `shape_inputs` are the positions of the inputs that TensorRT took for shape tensors. `providers` has the name,
    operator and execution provider of each node that ONNX Runtime ran. A run with a `message` proves no agreement.
    """

    status: str
    message: str = ""
    stage: str = ""
    signal: str | None = None
    log: str = ""
    variants: list[tuple[Mapping[str, np.ndarray], int]] = field(default_factory=list)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    node: int | None = None
    node_name: str | None = None
    warnings: list[str] = field(default_factory=list)
    latency: float | None = None
    engine_bytes: int | None = None
    layers: list[Any] = field(default_factory=list)
    network: list[Layer] = field(default_factory=list)
    changed_at: int | None = None
    shape_inputs: list[int] = field(default_factory=list)
    providers: list[tuple[str, str, str]] = field(default_factory=list)

    @property
    def outputs(self) -> Mapping[str, np.ndarray]:
        return self.variants[0][0] if self.variants else {}


@dataclass(frozen=True)
class ScriptResult:
    """`verdict` is the script's last line. `steady` is false if a build or a run passed before the fault showed."""

    reproduced: bool
    verdict: str
    steady: bool
    log: str
    builds: int
