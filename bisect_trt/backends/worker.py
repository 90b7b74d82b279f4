"""One long-lived child process that hosts the backend, so that its crashes and hangs are not ours."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from ..core.clock import Clock
from ..core.errors import DISK_FULL, InputError, SetupError
from ..core.text import printable, quoted
from . import process
from .child.process import crash_name
from .child.wire import PREFIX, Job, Start, Started
from .machine_faults import machine_fault, spoils_process
from .result import NO_OUTPUT, Result, TensorFile
from .runtime import Runtime

_LAUNCH = Path(__file__).parent / "child" / "launch.py"
_START_SECONDS = 300


class Worker:
    def __init__(
        self,
        python: str,
        kind: type[Runtime],
        plugins: Sequence[str],
        log: Path,
        clock: Clock,
        environment: Mapping[str, str],
    ) -> None:
        self.stage = "start"
        self.reused = False
        self.busy = False
        self._python = python
        self._kind = kind
        self._log = log
        self._log_start = 0
        self._clock = clock
        self._since = time.monotonic()
        self._timeouts: Mapping[str, float] = {"start": _START_SECONDS}
        self._started: Started | None = None
        self._reply: dict[str, Any] | None = None
        self._facts: dict[str, Any] = {}
        self._messages: queue.Queue[tuple[float, dict[str, Any] | None]] = queue.Queue()
        try:
            with log.open("ab") as stream:
                self._process = process.start([python, str(_LAUNCH)], environment, subprocess.PIPE, stream)
        except OSError as error:
            if error.errno in DISK_FULL:
                raise
            raise InputError(
                f"The interpreter {quoted(python)} cannot be started: {error.strerror}. Give the path of a Python."
            ) from error
        threading.Thread(target=self._read, daemon=True).start()
        self._send(Start(kind.name, **kind.worker_start(), plugins=list(plugins)))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start_message(self) -> Started:
        """What the worker said on starting, whether or not its runtime loaded."""
        if self._started is None:
            self.wait(lambda: False)
            self._started, self._reply = cast(Started, self._reply), None
        return self._started

    def ready(self) -> Started:
        """What the worker said of its runtime, once that has loaded."""
        started = self.start_message()
        if started["status"] == "plugin":
            raise InputError(f"{printable(started['message'])} Check that it was built for this runtime.")
        if started["status"] == "missing":
            raise SetupError(f"{printable(started['message'])} {self._kind.install_hint}")
        if started["status"] == "environment":
            raise SetupError(printable(started["message"]))
        if started["status"] != "ready":
            last = (process.read_log(self._log).strip().splitlines() or [started["message"]])[-1]
            raise SetupError(
                f"The backend did not start in {quoted(self._python)}: {printable(last)}\n"
                "That interpreter needs Python 3.10 or later with numpy and the runtime: `pip install numpy`."
            )
        return started

    def submit(self, job: Job, timeouts: Mapping[str, float]) -> None:
        self.ready()
        self.stage, self._since, self._timeouts = "queued", time.monotonic(), timeouts
        self._log_start = self._log.stat().st_size
        self._reply, self._facts, self.reused, self.busy = None, {}, False, True
        self._send(job)

    def wait(self, enough: Callable[[], bool]) -> bool:
        """Follow the job until it ends, and say so, or until `enough` is true."""
        while self._reply is None:
            try:
                arrived, message = self._messages.get(block=not enough(), timeout=0.05)
            except queue.Empty:
                self._clock.check()
                limit = self._timeouts.get(self.stage, self._timeouts.get("build", _START_SECONDS))
                if time.monotonic() - self._since > limit:
                    self.close()
                    self._reply = {"status": "timeout", "message": f"No answer in {limit:g} s during the {self.stage}."}
                elif enough():
                    return False
                continue
            if message is None:
                self._reply = self._crash_reply()
            elif "stage" in message:
                self.stage, self._since = message.pop("stage"), arrived
                self._facts |= message  # These outlive a crash.
                self.reused |= self.stage == "reuse"
            else:
                self._reply = message
        return True

    def collect(self) -> Result:
        self.wait(lambda: False)
        assert self._reply is not None
        reply, self.busy = self._facts | self._reply, False
        if reply.pop("errno", None) in DISK_FULL:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._log.parent))
        if reply["status"] == "timing_cache":
            raise InputError(printable(reply["message"]))
        fell_back = reply.pop("fell_back", False)
        found = reply.pop("variants", [])
        result = Result(**reply, stage=self.stage, log=process.read_log(self._log, self._log_start))
        result.variants = [(TensorFile(variant["tensors"]), variant["count"]) for variant in found]
        result.changed_at = found[1]["first"] if len(found) > 1 else None
        if result.status in NO_OUTPUT and (message := machine_fault(result)):
            result.status, result.message = "environment", message
        if spoils_process(result) and not fell_back:
            self.close()
        return result

    def close(self) -> None:
        process.end(self._process)

    def _crash_reply(self) -> dict[str, Any]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self.close()
        code = self._process.returncode
        name = crash_name(code)
        if name == "SIGKILL":
            return {"status": "environment", "message": "The backend was killed, most likely for lack of memory."}
        how = f"died of {name}" if name else f"exited with status {code}"
        return {"status": "crash", "signal": name, "message": f"The process {how}."}

    def _send(self, message: Start | Job) -> None:
        process.tell(self._process, json.dumps(dataclasses.asdict(message)).encode())

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stream:
            for line in stream:
                if line.startswith(PREFIX) and line.endswith(b"\n"):
                    self._messages.put((time.monotonic(), json.loads(line[len(PREFIX) :])))
        self._messages.put((time.monotonic(), None))
