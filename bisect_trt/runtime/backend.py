"""The side under test: a few workers, and the files that carry each case to one of them."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..clock import Clock
from ..errors import InputError
from ..model.case import Case
from ..model.graph import Graph
from ..model.precision import ConversionError, to_half
from ..model.save import save_model
from ..model.spec import TensorSpec
from ..model.values import is_packed
from ..settings import Settings
from ..text import quoted
from .child.providers import provider_environment
from .child.wire import RAW_TYPES, write_tensors
from .outcome import Outcome
from .script import Script
from .worker import Worker

BUILD_TIMEOUT = 1800.0
RUN_TIMEOUT = 120.0
_PROBE_INLINE_LIMIT = 2**28

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """How far to take a case.

    `cache` lets a search probe share kernel timings with earlier ones. `reuse` lets it run the previous job's
    engine, if that was built from the same file in the same way.
    """

    run: bool = True
    parse_only: bool = False
    runs: int = 4
    timing: bool = False
    cache: bool = False
    reuse: bool = False
    verbose: bool = False
    engine: Path | None = None


@dataclass(frozen=True)
class Runtime:
    """What a worker found in its interpreter."""

    name: str
    version: str
    can_run: bool
    precision_flags: tuple[str, ...]
    narrows_int64: bool
    machine: dict[str, str]
    packages: dict[str, str]

    @property
    def title(self) -> str:
        titles = {"tensorrt": "TensorRT", "tensorrt-rtx": "TensorRT-RTX"}
        return titles.get(self.name, self.name)

    @property
    def label(self) -> str:
        return f"{self.title} {self.version}"

    @property
    def is_tensorrt(self) -> bool:
        return not self.name.startswith("ort:")


class Ticket:
    """A job that a worker is busy with."""

    def __init__(self, worker: Worker | None, finish: Callable[[], Outcome]) -> None:
        self._worker = worker
        self._finish = finish

    def done(self) -> bool:
        return self._worker is None or self._worker.wait(lambda: True)

    def wait_for_parser(self) -> None:
        worker = self._worker
        if worker is not None:
            worker.wait(lambda: worker.stage not in ("queued", "parse"))

    @cached_property
    def outcome(self) -> Outcome:
        outcome = self._finish()
        self._worker = None
        return outcome


class Backend:
    """Workers have roles: "search" takes the probes, and "confirm" the user's own model.

    `whole_builds` counts the builds of at least `whole_size` nodes.
    """

    def __init__(
        self,
        name: str,
        scratch: Path,
        clock: Clock,
        python: str | None = None,
        plugins: Sequence[str] = (),
        timeout: float | None = None,
        tf32: bool = True,
    ) -> None:
        self.builds = 0
        self.whole_builds = 0
        self.whole_size = sys.maxsize
        self.warnings: dict[str, None] = {}
        self.plugins = list(plugins)
        self.timeouts = {"build": timeout or BUILD_TIMEOUT, "run": timeout or RUN_TIMEOUT}
        self._name = name
        self._scratch = scratch
        self._clock = clock
        self._python = python or sys.executable
        self._workers: dict[str, Worker] = {}
        self._numbers = itertools.count()
        self._overlap = False
        self._standby: Script | None = None
        self._environment = {
            "TMPDIR": str(scratch),
            "ORT_DISABLE_TELEMETRY": os.environ.get("ORT_DISABLE_TELEMETRY", "1"),
            **provider_environment(name, tf32),
        }
        if name == "ort:tensorrt":
            # That provider builds its engine during the first run.
            self.timeouts["run"] = self.timeouts["build"]
        self.worker("search")

    def overlap_builds(self) -> None:
        """Let two builds run at once, and start workers ahead of their jobs, since TensorRT takes seconds to load."""
        self._overlap = True
        self.worker("confirm")

    @cached_property
    def runtime(self) -> Runtime:
        hello = self.worker("search").hello()
        self.warnings.update(dict.fromkeys(hello.get("warnings", [])))
        return Runtime(
            hello["backend"],
            hello["version"],
            hello["can_run"],
            tuple(hello["precision_flags"]),
            hello.get("narrows_int64", False),
            hello["machine"],
            hello["packages"],
        )

    def check_settings(self, settings: Settings) -> None:
        runtime = self.runtime
        old = runtime.precision_flags and "bf16" not in runtime.precision_flags
        if settings.bf16 and (old or runtime.name == "ort:cpu"):
            raise InputError(f"{runtime.label} cannot compute in bf16. Drop --bf16, or use TensorRT 10 or later.")

    def converts(self, settings: Settings) -> bool:
        """Whether --fp16 or --bf16 has to be done by converting the graph, for lack of a builder flag."""
        return (settings.fp16 or settings.bf16) and not self.runtime.precision_flags

    def as_built(self, graph: Graph, settings: Settings) -> Graph:
        return to_half(graph, settings.bf16, settings.fp32_nodes) if self.converts(settings) else graph

    def run(self, case: Case, settings: Settings, job: Job, role: str = "search") -> Outcome:
        return self.start(case, settings, job, role).outcome

    def start(self, case: Case, settings: Settings, job: Job, role: str = "search") -> Ticket:
        """Hand over a case. Unless builds overlap, the job is finished when this returns."""
        self._clock.check()
        if role == "confirm" and not self._overlap:
            role = "search"
        folder = self._scratch / f"job-{next(self._numbers)}"
        folder.mkdir()
        try:
            message = self._write(case, settings, job, folder)
        except ConversionError as error:
            reason = f"The model could not be converted to 16 bits ({error}). Export it in that type instead."
            return Ticket(None, lambda: Outcome("environment", reason))
        stuck = _unpassable(case.graph) if message["run"] else None
        message["run"] &= stuck is None
        worker = self.worker(role)
        worker.submit(message, self.timeouts)
        started = self._clock.elapsed
        if self._overlap and self._standby is None:
            self._standby = self.script()
        self.builds += job.engine is None

        def finish() -> Outcome:
            outcome = worker.collect()
            shutil.rmtree(folder, ignore_errors=True)
            if stuck is not None and outcome.status == "built":
                outcome.status, outcome.message = "environment", stuck
            _log.debug(
                "%.1f to %.1f s, %s: %d nodes %a, %d outputs: %s %a",
                *(
                    started,
                    self._clock.elapsed,
                    role,
                    len(case.graph.nodes),
                    [node.name for node in case.graph.nodes[:6]],
                ),
                *(len(case.graph.outputs), outcome.status, outcome.message[:400]),
            )
            self.builds -= worker.reused
            self.whole_builds += len(case.graph.nodes) >= self.whole_size and job.engine is None and not worker.reused
            if case.file is not None:
                self.warnings.update(dict.fromkeys(outcome.warnings))
            return outcome

        ticket = Ticket(worker, finish)
        if role != "confirm":
            _ = ticket.outcome
        return ticket

    def worker(self, role: str) -> Worker:
        """The worker in this role, started again if it has ended."""
        worker = self._workers.get(role)
        if worker is None or (not worker.alive and worker.stage != "start"):
            log = self._scratch / f"worker-{next(self._numbers)}.log"
            worker = Worker(self._python, self._name, self.plugins, log, self._clock, self._environment)
            standby = self._workers.get("confirm")
            if role == "search" and standby is not None and standby.alive and not standby.busy:
                # After a crash, go on in the worker that is warm, and let the new one load meanwhile.
                worker, self._workers["confirm"] = standby, worker
            self._workers[role] = worker
        return worker

    def script(self) -> Script:
        """A repro.py that waits for its zip: the one that was started ahead, if there is one. The caller closes it."""
        script, self._standby = self._standby, None
        folder = self._scratch / f"script-{next(self._numbers)}"
        return script or Script(self._python, self.runtime.name, folder, self._clock, self._environment)

    def abandon(self) -> None:
        """End the jobs in flight, so that the workers' next answers are not stale ones."""
        for role, worker in list(self._workers.items()):
            if worker.stage != "start":
                worker.close()
                del self._workers[role]

    def close(self) -> None:
        for process in filter(None, (*self._workers.values(), self._standby)):
            process.close()

    def _write(self, case: Case, settings: Settings, job: Job, folder: Path) -> dict[str, Any]:
        path = case.file
        if path is None or self.converts(settings):
            path = folder / "model.onnx"
            save_model(self.as_built(case.graph, settings), path, _PROBE_INLINE_LIMIT)
        feeds = {name: (array, array.dtype.name) for name, array in case.feeds.items()}
        return {
            **dataclasses.asdict(job),
            "run": job.run and not job.parse_only and self.runtime.can_run,
            "engine": job.engine and str(job.engine),
            "model": str(path),
            "feeds": write_tensors(folder / "feeds", feeds),
            "results": str(self._scratch / f"{folder.name}-results"),
            "settings": dataclasses.asdict(settings),
            "profile": case.profile,
        }


def _unpassable(graph: Graph) -> str | None:
    """Why a graph can be built but not run, when the runtimes' Python APIs cannot pass one of its tensors."""
    for spec in map(TensorSpec.of, (*graph.inputs, *graph.outputs)):
        if spec.dtype is not None and is_packed(spec.dtype) and spec.dtype.name not in RAW_TYPES:
            return (
                f"The model builds, but cannot be run from Python: {quoted(spec.name)} has the type {spec.dtype.name}. "
                "Cast it to or from a wider type inside the model."
            )
    return None
