"""A Python that has imported the runtimes already, and forks a copy of itself for each worker and each repro.py.

Nearly all the time of a small run goes on those imports. A copy is ready in milliseconds, and is still a process of
its own: it really crashes, hangs and is killed, and its planted faults cannot reach the reference.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import platform
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import traceback
from pathlib import Path

FAULTY = Path(__file__).parent / "faulty"
_NUMBER = struct.Struct("i")


class WarmPython:
    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "POLYGRAPHY_USE_TENSORRT_RTX": "1"}
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, __file__], stdin=theirs, env=environment, start_new_session=True
            )

    def start(self, script_and_arguments, environment, stdout, stderr):
        """As `subprocess.Popen`, with a pipe for standard input and a session of its own."""
        (their_input, our_input), (our_status, their_status) = os.pipe(), os.pipe()
        our_output, their_output = os.pipe() if stdout == subprocess.PIPE else (None, os.dup(stdout.fileno()))
        order = json.dumps([script_and_arguments, environment, str(Path.cwd())]).encode()
        socket.send_fds(self._socket, [order], [their_input, their_output, stderr.fileno(), their_status])
        for descriptor in (their_input, their_output, their_status):
            os.close(descriptor)
        return _Copy(our_input, our_output, our_status)

    def close(self):
        self._socket.close()
        self._server.wait()


class _Copy:
    """What the product uses of a `Popen`. The status pipe carries the process's id, and later its exit status."""

    def __init__(self, stdin, stdout, status):
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), stdout and os.fdopen(stdout, "rb")
        self._status = os.fdopen(status, "rb", buffering=0)
        self.pid, self.returncode = self._number(), None

    def _number(self):
        return _NUMBER.unpack(self._status.read(_NUMBER.size))[0]

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._status], [], [], timeout)[0]:
            self.returncode = self._number()
            self._status.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, signal.SIGKILL)


def _serve():
    for name in ("onnx.reference", "onnxruntime", "tensorrt_rtx", "polygraphy.backend.trt", "importlib.metadata"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    platform.platform()
    multiprocessing.set_start_method("fork")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=os.dup(0))
    while True:
        order, descriptors, *_ = socket.recv_fds(orders, 2**18, 4)
        if not order:
            os.killpg(0, signal.SIGKILL)  # The copies die with their watchers.
        if not os.fork():
            orders.close()
            _watch(json.loads(order), descriptors[:3], descriptors[3])
        for descriptor in descriptors:
            os.close(descriptor)


def _watch(order, streams, status):
    """Only a parent learns how a process ended, so each copy has one that passes it on."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        os.setsid()
        os.write(status, _NUMBER.pack(os.getpid()))
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        for descriptor in (*streams, status):
            os.close(descriptor)
        os._exit(_run(*order))
    for descriptor in streams:
        os.close(descriptor)
    with contextlib.suppress(OSError):
        os.write(status, _NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    os._exit(0)


def _run(words, environment, folder):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[:], sys.path[0] = words, str(Path(words[0]).parent)
    try:
        if "PLANTED_FAULTS" in environment:
            sys.path.insert(1, str(FAULTY))
            sys.modules.pop("sitecustomize", None)
            importlib.import_module("sitecustomize")
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
    return 0


if __name__ == "__main__":
    _serve()
