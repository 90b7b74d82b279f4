"""The worker's loop: load one runtime, then build and run whatever the parent sends."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .machine import describe_machine, installed_packages
from .process import die_with_parent
from .refusal import Failed
from .repeats import runs_again
from .wire import PREFIX, Job, Reply, Run, Stage, Start, Tensor, Variant, read_tensor, refused, write_tensors

_MOST_VARIANTS = 4

Send = Callable[..., None]


def main() -> None:
    send = _take_standard_output()
    die_with_parent()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    start = Start(**json.loads(sys.stdin.readline()))
    machine = describe_machine()
    try:
        module, runner = _load(start, "gpu" in machine)
    except Failed as failure:
        send(**refused(failure), machine=machine, packages=installed_packages())
        return
    found = {"module": module, "runtime": runner.describe(), "warnings": runner.take_warnings()}
    send(status="ready", machine=machine, packages=installed_packages(), **found)
    for line in sys.stdin:
        send(**_answer(runner, Job(**json.loads(line)), send))


def _take_standard_output() -> Send:
    """Keep the pipe for replies, and send whatever libraries print to the log."""
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(**message: Any) -> None:
        pipe.write(b"\n" + PREFIX + json.dumps(message).encode() + b"\n")
        pipe.flush()

    return send


def _load(start: Start, has_gpu: bool) -> tuple[str, Any]:
    """The first of the runtime's modules that is installed, and a runner for it."""
    module = next(filter(importlib.util.find_spec, start.modules), start.modules[0])
    try:
        if module == "onnxruntime":
            from .ort_runner import OrtRunner

            return module, OrtRunner(start.provider, start.plugins, has_gpu)
        from .trt_runner import TrtRunner

        return module, TrtRunner(module, start.classes, start.plugins, has_gpu)
    except (ImportError, OSError) as error:
        raise Failed("missing", f"{start.name} cannot be imported ({error}).") from error


def _answer(runner: Any, job: Job, send: Send) -> Reply:
    stages = []

    def enter(stage: str, **facts: Any) -> None:
        stages.append(stage)
        send(stage=stage, **facts)

    reply: Reply = {"status": "built"}
    try:
        samples = [{name: read_tensor(index, name) for name in index["entries"]} for index in job.samples]
        with runner.prepare(job, samples, enter) as run:
            if run is not None:
                enter("run")
                # A kept engine has had its long run, and may have a thousand samples to go.
                reply = _run(run, job, job.least_runs if "reuse" in stages and not job.timed else job.most_runs, enter)
        reply.update(runner.facts)
    except Failed as failure:
        reply = refused(failure)
    except MemoryError:
        reply = {"status": "environment", "message": "The backend ran out of memory. Free some and try again."}
    except OSError as error:
        reply = {"status": "environment", "message": str(error), "errno": error.errno}
    except Exception as error:
        # The runtimes' own refusals arrive as Failed. This is our glue's error, and must not be blamed on a node.
        reply = {"status": "environment", "message": f"The worker failed: {type(error).__name__}: {error}"}
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    return {**reply, "warnings": runner.take_warnings()}


def _run(run: Run, job: Job, most: int, enter: Stage) -> Reply:
    """Run many times, since running is cheap beside building, and keep each distinct result with its count."""
    variants: dict[bytes, Variant] = {}
    seconds: list[float] = []
    while runs_again(seconds, job.least_runs, most) and len(variants) < _MOST_VARIANTS:
        if 0 < len(seconds) < job.least_runs:
            enter("run")  # The time limit is for one run.
        started = time.perf_counter()
        outputs = run()
        key = _digest(outputs) if most > 1 and not job.timed else b""
        seconds.append(time.perf_counter() - started)
        if key not in variants:
            tensors = write_tensors(Path(f"{job.results}.{len(variants)}"), outputs)
            variants[key] = {"tensors": tensors, "count": 0, "first": len(seconds)}
        variants[key]["count"] += 1
        del outputs
    return {"status": "ran", "variants": list(variants.values()), "latency": statistics.median(seconds)}


def _digest(outputs: dict[str, Tensor]) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for array, _ in outputs.values():
        digest.update(np.ascontiguousarray(array.astype(str) if array.dtype == object else array).tobytes())
    return digest.digest()
