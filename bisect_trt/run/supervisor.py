"""Do a run in a child process, so that the caller outlives a crash in native code or a kill for memory.

The child is spawned, since callers have threads and CUDA contexts that do not survive a fork. Its standard input
carries the pickled task and then one byte for Ctrl-C. Its standard output carries pickled progress and the result.
Whichever process outlives the other removes the temporary files.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import BisectError, SetupError, machine_errors
from ..core.progress import Loading, Progress
from ..core.results import Report
from ..core.signals import PATIENCE_SECONDS, STOP_SIGNALS, stop_handler
from ..reference import current_node
from ..report.folder import release_folder
from .task import Task

_STOPPING = f"Saving what was found. If this takes over {PATIENCE_SECONDS} s, Ctrl-C abandons it"
_LAUNCH = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# Start-up hooks may print, so the messages begin after this line.
_GREETING = b"\x1ebisect-trt\n"
_NODE_FILE = "current-node"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bisect-trt-", ignore_cleanup_errors=True) as name:
        yield Path(name)


def supervise(task: Task, progress: Progress) -> Report:
    # Its own session keeps the terminal's signals from the child.
    child = subprocess.Popen(
        [sys.executable, "-c", _LAUNCH, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert child.stdin is not None and child.stdout is not None
    commands, replies = child.stdin, child.stdout

    def ask_to_stop() -> None:
        with contextlib.suppress(OSError, ValueError):  # Once the child is done, there is nothing left to stop.
            os.write(commands.fileno(), b"!")

    with stop_handler() as stop:
        try:
            with contextlib.suppress(BrokenPipeError):
                pickle.dump(task, commands, pickle.HIGHEST_PROTOCOL)
                commands.flush()
            any(line.endswith(_GREETING) for line in replies)
            while True:
                try:
                    message = pickle.load(replies)
                except (EOFError, pickle.UnpicklingError):
                    node = current_node.read(task.scratch / _NODE_FILE)
                    raise SetupError(_crash_message(child.wait(), node)) from None
                if isinstance(message, Report):
                    return message
                if isinstance(message, BaseException):
                    raise message
                phase, builds = message
                if not isinstance(phase, Loading):
                    stop.on_stop = ask_to_stop
                try:
                    progress(_STOPPING if stop.stopping else phase, builds)
                except KeyboardInterrupt:
                    if stop.on_stop is None or stop.overdue:
                        raise
                    stop()
        finally:
            child.kill()
            child.wait()
            replies.close()
            _remove_scratch(task)
            with contextlib.suppress(OSError):
                commands.close()


def serve() -> None:
    """The child's side."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2 if sys.stderr else os.open(os.devnull, os.O_WRONLY), 1)
    replies.write(_GREETING)
    task: Task = pickle.load(sys.stdin.buffer)
    watcher = threading.Thread(target=_watch_parent, args=[task])
    watcher.start()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: setattr(task.clock, "interrupted", True))
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignores it, a worker's status would be lost.
    if os.environ.get("BISECT_TRT_DEBUG"):
        logging.getLogger("bisect_trt").addHandler(logging.StreamHandler())
        logging.getLogger("bisect_trt").setLevel(logging.DEBUG)

    def send(message: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            replies.write(pickle.dumps(message))
            replies.flush()

    try:
        with machine_errors(task.directory):
            if task.good is None and task.pool.can_overlap(0) and not task.options.build_only:
                task.pool.worker("background")
        from .commands import execute  # Importing onnx takes a moment that the supervising process can do without.

        with machine_errors(task.directory):
            current_node.keep_in(task.scratch / _NODE_FILE)
        send(execute(task, lambda phase, builds: send((phase, builds))))
    except (BisectError, KeyboardInterrupt) as error:
        send(error)
    except BaseException as error:
        # Not every exception can be pickled, and none keeps its traceback.
        if os.environ.get("BISECT_TRT_DEBUG"):
            traceback.print_exc()
        send(RuntimeError(repr(error)))
    watcher.join()


def _watch_parent(task: Task) -> None:
    while sys.stdin.buffer.read(1):
        task.clock.interrupted = True
    # The parent ends this process before it closes the pipe, so it has been killed. The workers die with us.
    _remove_scratch(task)
    release_folder(task.directory, task.made_directory)
    os._exit(3)


def _remove_scratch(task: Task) -> None:
    for _ in range(3):  # A worker that is about to die may still be adding files.
        shutil.rmtree(task.scratch, ignore_errors=True)


def _crash_message(status: int, node: str | None) -> str:
    cause = signal.Signals(-status).name if -status in set(signal.Signals) else None
    if cause == "SIGKILL":
        return "The run was killed, most likely for lack of memory. Lower --memory-budget, or use smaller inputs."
    how = f"died of {cause}" if cause else f"exited with status {status}"
    if node:
        return (
            f"ONNX Runtime itself {how} at {node}, so there is no right answer to compare with. "
            "Check that node's inputs and attributes, or try another version of ONNX Runtime or --reference cpu."
        )
    return f"The run {how}. Run again with PYTHONFAULTHANDLER=1 to see where."
