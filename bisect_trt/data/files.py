"""Tell which form a file or folder has."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from bisect_trt.data.npz import NPY_MAGIC, ZIP_MAGIC, npy_entry, npz_entries, open_npz
from bisect_trt.data.records import Entry, Part, Role
from bisect_trt.errors import InputError
from bisect_trt.text import quoted


def read_path(path: Path, role: Role, files: ExitStack) -> list[Part]:
    label, origin, size = str(path), quoted(str(path)), path.stat().st_size
    with path.open("rb") as stream:
        head = stream.read(64)
    if head.startswith(NPY_MAGIC):
        return [Part(label, [replace(npy_entry(path.stem, origin, lambda: path.open("rb"), size), loose=True)])]
    if head.startswith(ZIP_MAGIC):
        return [Part(label, npz_entries(files.enter_context(open_npz(path, origin)), origin))]
    if path.suffix in (".npz", ".npy"):
        raise InputError(f"{origin} is empty, pickled or not a NumPy file. Save it with np.savez(path, name=array).")
    return [
        Part(label, [Entry(path.stem, origin, None, size, lambda: np.fromfile(path, np.uint8), raw=True, loose=True)])
    ]
