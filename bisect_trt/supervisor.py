"""Outlive a command that dies in native code or is killed for memory, in order to say why and to clean up."""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import SetupError
from .runtime.child.machine import die_with_parent

_NOTE_BYTES = 2**15
# A signal sent to the process group reaches the command twice: directly, and passed on by the supervisor.
_ECHO_SECONDS = 0.5


class Note:
    """A short text that a forked command shares with its supervisor."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None

    def share(self) -> None:
        self._memory = mmap.mmap(-1, _NOTE_BYTES)

    def write(self, text: str) -> None:
        if self._memory is not None:
            line = f"{json.dumps(text)}\n".encode()[:_NOTE_BYTES]
            self._memory[: len(line)] = line

    def read(self) -> str:
        """Empty for a text that was too long, since part of a path would name another folder."""
        assert self._memory is not None
        try:
            return json.loads(self._memory[:].partition(b"\n")[0].decode())
        except ValueError:
            return ""


# The node that the reference is computing, and the report folder if the command made it.
NODE, NEW_FOLDER = Note(), Note()
_SCRATCH, _STATUS = Note(), Note()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bisect-trt-", ignore_cleanup_errors=True) as name:
        _SCRATCH.write(name)
        yield Path(name)


def interrupt_on_signals() -> None:
    """Make SIGTERM and SIGHUP act as Ctrl-C does."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
        for number in _stop_signals():
            signal.signal(number, interrupt)


def supervise(command: Callable[[], int]) -> int:
    """Fork, and return the command's status in both processes. Raises SetupError if the command dies of a signal.

    Threads do not survive a fork, so there is none once numpy or a runtime has started some.
    """
    if sys.platform != "linux" or len(list(Path("/proc/self/task").glob("*"))) != 1:
        return command()
    for note in (NODE, NEW_FOLDER, _SCRATCH, _STATUS):
        note.share()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        child = os.fork()
    except OSError:
        return command()
    if not child:
        die_with_parent()
        status = command()
        with contextlib.suppress(OSError, AttributeError):
            sys.stdout.flush()
        _STATUS.write(str(status))
        return status
    code = _wait(child)
    if code >= 0:
        return code
    if finished := _STATUS.read():
        return int(finished)  # A library crashed while it was unloaded, and the result stands.
    _clean_up()
    raise SetupError(_obituary(signal.Signals(-code)))


def _stop_signals() -> list[signal.Signals]:
    """Those that nobody has claimed, so that nohup's choice to ignore one stands."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    return [number for number in numbers if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)]


def _wait(child: int) -> int:
    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _stop_signals():
        signal.signal(number, pass_on)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _clean_up() -> None:
    if scratch := _SCRATCH.read():
        shutil.rmtree(scratch, ignore_errors=True)
    if folder := NEW_FOLDER.read():
        with contextlib.suppress(OSError):
            Path(folder).rmdir()


def _obituary(cause: signal.Signals) -> str:
    if cause is signal.SIGKILL:
        return "The run was killed, most likely for lack of memory. Lower --memory-budget, or use smaller inputs."
    if node := NODE.read():
        return (
            f"ONNX Runtime itself died of {cause.name} at {node}, so there is no right answer to compare with. "
            "Check that node's inputs and attributes, or try another version of ONNX Runtime or --reference cpu."
        )
    return f"The run died of {cause.name}. Run again with PYTHONFAULTHANDLER=1 to see where."
