"""The processes that host one backend."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..config.build import BuildConfig
from ..core.clock import Clock
from . import BACKENDS
from .child.machine import cuda_driver
from .runtime import Runtime
from .script import Script
from .worker import Worker

# Overlapping builds takes three TensorRT processes of a few GiB each, and holds the weights twice over.
_LEAST_MEMORY_TO_OVERLAP = 24 * 2**30
_MOST_OVERLAPPED_WEIGHTS = 2**29


class Pool:
    """The "search" worker takes every request. Once builds `overlap`, a "background" one takes the untouched model."""

    def __init__(
        self,
        kind: type[Runtime],
        config: BuildConfig,
        scratch: Path,
        clock: Clock,
        python: str | None = None,
        plugins: Sequence[str] = (),
    ) -> None:
        self.kind = kind
        self.scratch = scratch
        self.clock = clock
        self.plugins = list(plugins)
        self.overlap = False
        self._python = python or sys.executable
        self._workers: dict[str, Worker] = {}
        self._numbers = itertools.count()
        self._standby: Script | None = None
        self._environment = {
            "TMPDIR": str(scratch),
            "ORT_DISABLE_TELEMETRY": os.environ.get("ORT_DISABLE_TELEMETRY", "1"),
            **kind.environment(config),
        }
        self.worker()

    @cached_property
    def runtime(self) -> Runtime:
        found = self.worker().ready()
        loaded = next(kind for kind in BACKENDS.values() if kind.module == found["module"])
        kind = self.kind if self.kind.name in BACKENDS else loaded
        return kind(**found["runtime"], machine=found["machine"], packages=found["packages"])

    def can_overlap(self, weight_bytes: int) -> bool:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
        roomy = memory >= _LEAST_MEMORY_TO_OVERLAP and weight_bytes < _MOST_OVERLAPPED_WEIGHTS
        return self.kind.is_tensorrt and roomy and cuda_driver() is not None

    def overlap_builds(self) -> None:
        """Let two builds run at once, and start processes ahead of their work, since TensorRT takes seconds to load."""
        self.overlap = True
        self.worker("background")
        self.start_script_early(self.kind.module)  # Which module will load is not yet known, and this is the likeliest.

    def worker(self, role: str = "search") -> Worker:
        """The worker in this role, started again if it has ended."""
        spare = self._workers.get("background")
        if role == "search" and spare is not None and not spare.busy:
            spare = self.worker("background")  # What crashed the untouched model will crash its cuts too.
        worker = self._workers.get(role)
        if worker is None or (not worker.alive and worker.stage != "start"):
            log = self.scratch / f"worker-{next(self._numbers)}.log"
            worker = Worker(self._python, self.kind, self.plugins, log, self.clock, self._environment)
            if role == "search" and spare is not None and spare.alive and not spare.busy:
                # After a crash, go on in the worker that is warm, and let the new one load meanwhile.
                worker, self._workers["background"] = spare, worker
            self._workers[role] = worker
        return worker

    def start_script_early(self, module: str | None = None) -> None:
        if self.overlap and self._standby is None:
            self._standby = self._start_script(module or self.runtime.module)

    def script(self) -> Script:
        """A repro.py that waits for its zip: the one that was started early, if there is one. The caller closes it."""
        script, self._standby = self._standby, None
        if script is not None and script.module != self.runtime.module:
            script.close()
            script = None
        return script or self._start_script(self.runtime.module)

    def _start_script(self, module: str) -> Script:
        folder = self.scratch / f"script-{next(self._numbers)}"
        return Script(self._python, module, folder, self.clock, self._environment)

    def abandon(self) -> None:
        """End the jobs in flight, so that the workers' next answers are not stale ones."""
        for role, worker in list(self._workers.items()):
            if worker.busy:
                worker.close()
                del self._workers[role]

    def close(self) -> None:
        for process in filter(None, (*self._workers.values(), self._standby)):
            process.close()
