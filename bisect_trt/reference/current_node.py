"""The node that the reference is computing, kept in a mapped file so that it can still be read after a crash."""

from __future__ import annotations

import mmap
from pathlib import Path

from ..core.text import printable, quoted

_SIZE = 4096
_memory = mmap.mmap(-1, _SIZE)


def keep_in(file: Path) -> None:
    global _memory
    with file.open("w+b") as stream:
        stream.write(bytes(_SIZE))  # Writing to a sparse mapping on a full disk would be a SIGBUS.
        stream.flush()
        _memory = mmap.mmap(stream.fileno(), _SIZE)


def enter(op_type: str, name: str) -> None:
    text = f"{op_type}\0{name}\0".encode()[:_SIZE]
    _memory[: len(text)] = text


def leave() -> None:
    _memory[0] = 0


def read(file: Path) -> str | None:
    op_type, _, rest = (file.read_bytes() if file.exists() else b"").decode(errors="replace").partition("\0")
    name = rest.partition("\0")[0]
    return f"{quoted(name)} ({printable(op_type)})" if op_type else None
