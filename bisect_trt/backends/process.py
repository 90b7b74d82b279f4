"""Start and end the processes that host a runtime: workers, and a zip's repro.py."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

_MOST_LOG_BYTES = 2**24

Process = subprocess.Popen[bytes]


def start(words: Sequence[str], variables: Mapping[str, str], stdout: IO[bytes] | int, stderr: IO[bytes]) -> Process:
    """Its own session keeps Ctrl-C from the process, and lets `end` reach whatever it starts."""
    environment = {**os.environ, **variables}
    return subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, env=environment, start_new_session=True
    )


def tell(process: Process, line: bytes) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # Its status tells of a process that has died.
        process.stdin.write(line + b"\n")
        process.stdin.flush()


def end(process: Process) -> None:
    with contextlib.suppress(OSError):
        if process.returncode is None and sys.platform != "win32":
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    with contextlib.suppress(OSError):
        assert process.stdin is not None
        process.stdin.close()


def read_log(path: Path, since: int = 0) -> str:
    """The end of what a process printed, from the offset `since` at the earliest."""
    with path.open("rb") as stream:
        stream.seek(max(since, path.stat().st_size - _MOST_LOG_BYTES))
        return stream.read().decode(errors="replace")
