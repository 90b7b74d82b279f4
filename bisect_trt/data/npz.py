"""NumPy's npy and npz files. Headers are checked before any data is read, and nothing is unpickled."""

from __future__ import annotations

import errno
import lzma
import math
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from ..core.errors import InputError
from ..core.text import printable, quoted
from . import limits
from .dtypes import portable_type
from .records import Entry

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

# zipfile raises RuntimeError for an encrypted member or an unknown compression; numpy parses headers as Python.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    tokenize.TokenError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def write_npz(path: str | os.PathLike, arrays: Mapping[str, np.ndarray], compress: bool = True) -> None:
    """Write an npz that plain `np.load` reads. `np.savez` takes names such as "file" for itself."""
    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED, compresslevel=1
    ) as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            stored = array.astype(str if array.dtype.kind == "O" else portable_type(array.dtype), order="C", copy=False)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)


def npz_entries(file: Path | IO[bytes], origin: str) -> list[Entry]:
    """The archive is opened again for each load, since a data set has more files than a process may keep open."""
    with _reading(origin), zipfile.ZipFile(file) as archive:
        return _members(archive, file, origin)


def _members(archive: zipfile.ZipFile, file: Path | IO[bytes], origin: str) -> list[Entry]:
    def reopen(member: zipfile.ZipInfo) -> IO[bytes]:
        if archive.fp is not None:
            return archive.open(member)
        with zipfile.ZipFile(file) as again:
            return again.open(member)  # The file is closed along with this stream.

    members = archive.infolist()
    limits.check_count(origin, len(members), limits.ARRAYS, "arrays")
    if any(member.filename.endswith("data.pkl") for member in members):
        raise InputError(
            f"{origin} was written by torch.save, and loading its pickle could run code. "
            "Save the tensors with np.savez(path, name=tensor.numpy())."
        )
    return [
        npy_entry(member.filename.removesuffix(".npy"), origin, partial(reopen, member), member.file_size)
        for member in members
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    ]


def npy_entry(key: str, origin: str, open_stream: Callable[[], IO[bytes]], stored_bytes: int) -> Entry:
    what = f"{quoted(key)} in {origin}"
    with _reading(what), open_stream() as stream:
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        available = stored_bytes - stream.tell()
        if any(size < 0 for size in shape):
            raise ValueError("its shape has a negative size")
    limits.check_count(what, len(shape), limits.AXES, "axes")
    # A type of no width would let any number of elements through, and each costs memory once converted.
    declared = math.prod(shape) * max(dtype.itemsize, 1)

    def load() -> np.ndarray:
        limits.check_size(what, declared, limits.ARRAY_BYTES)
        if declared > available and dtype.itemsize:
            raise InputError(
                f"{what} is truncated: it declares {declared:,} bytes and holds {available:,}. Save or copy it again."
            )
        with _reading(what), open_stream() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    numbered = re.fullmatch(r"arr_([0-9]{1,9})", key)
    position = int(numbered[1]) if numbered else None
    if dtype.hasobject:
        message = (
            f"{what} holds pickled Python objects, and loading those could run code. "
            "Save plain arrays, as in np.savez(path, name=array) or np.savez(path, **arrays)."
        )
        return Entry.refused(key, origin, message, position)
    return Entry(key, origin, shape, declared, load, position)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {what}: {error.strerror}. Check the path.") from None
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            raise InputError(
                f"Cannot open {what}: too many files are open. Give fewer, or raise `ulimit -n`."
            ) from None
        reason = printable(str(error).partition("\n")[0][:120]) or "it ends early"
        raise InputError(f"{what} is truncated or damaged ({reason}). Save or copy it again.") from None
