"""What crosses between the two processes: JSON lines on pipes, and tensors in files. Nothing is pickled."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

PREFIX = b"\x1ebisect-trt "

# numpy alone knows no such types, so they cross as plain integers of their size.
RAW_TYPES = {"bfloat16": "uint16", "float8_e4m3fn": "uint8"}

Tensor = tuple[np.ndarray, str]


class Failed(Exception):
    """The runtime refused the model. `status` is a kind of finding, or "environment" if the machine is at fault."""

    def __init__(self, status: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.reply = {"status": status, "message": message, **details}


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Write arrays, each with the name of its real type, and return the index that `read_tensor` needs."""
    entries = {}
    with path.open("wb") as stream:
        for name, (array, type_name) in tensors.items():
            array = array.astype(str) if array.dtype == object else array
            stored = RAW_TYPES.get(type_name, array.dtype.str if array.dtype.type.__module__ == "numpy" else "uint8")
            entries[name] = {"type": type_name, "stored": stored, "shape": array.shape, "offset": stream.tell()}
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return {"path": str(path), "entries": entries}


def read_tensor(index: Mapping[str, Any], name: str) -> Tensor:
    entry = index["entries"][name]
    count = int(np.prod(entry["shape"], dtype=np.int64))
    array = np.fromfile(index["path"], entry["stored"], count, offset=entry["offset"]).reshape(entry["shape"])
    return array.astype(object) if array.dtype.kind == "U" else array, entry["type"]
