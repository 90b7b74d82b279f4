"""Run repro.onnx on inputs.npz, and look for the failure that repro.json records. Needs numpy and the runtime.

Any files before-1.npz, before-2.npz and so on are run first, on the same engine.
Exits with 1 for that failure, with 0 once it is gone, and with 2 if it cannot tell.
bisect-trt runs this as `repro.py --standby MODULE`: load the runtime, wait for a line of input, and log verbosely.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..child.process import crash_name, die_with_parent
from ..child.refusal import RAISED_AT, Failed
from ..child.repeats import LEAST_RUNS, runs_again
from .common import CANNOT_TELL, GONE, REPRODUCED, STANDBY
from .on_tensorrt import Runner  # Or that of on_onnxruntime: a script has only one of the two.


def compare(name: str, expected: np.ndarray, actual: np.ndarray, limits: list[float] | None, quiet: bool) -> str | None:
    """The kind of difference, if there is one. With no `limits`, only the shape was wrong when it was recorded."""
    if expected.shape != actual.shape:
        print(f"{name!a}: the shape is {actual.shape}, expected {expected.shape}")
        return "other shape" if limits else "wrong result"
    if limits is None:
        return None
    atol, rtol = limits
    exact = expected.dtype.kind == "U" or (expected.dtype.kind != "f" and not atol and not rtol)
    wrong = expected != actual if exact else ~np.isclose(actual.astype(float), expected.astype(float), rtol, atol, True)
    if quiet and not np.any(wrong):
        return None
    print(f"{name!a}: {np.count_nonzero(wrong)} of {expected.size} elements differ (atol {atol:.2g}, rtol {rtol:.2g})")
    for index in map(tuple, np.argwhere(wrong)[:5].tolist()):
        print(f"  at {index}: got {actual[index]!s}, expected {expected[index]!s}")
    return "wrong result" if np.any(wrong) else None


def judge(results: Iterator[dict], limits: dict) -> str:
    """The kind of failure among an engine's runs. After the first few, they go on only while all are right."""
    expected = dict(np.load("expected.npz")) if limits else {}
    runs: list[set[str]] = []
    seconds, started = [], time.perf_counter()
    for actual in results:
        found = (compare(name, expected[name], actual[name], limits[name], quiet=bool(runs)) for name in limits)
        runs.append(set(filter(None, found)))
        seconds.append(time.perf_counter() - started)
        if not runs_again(seconds) or (len(runs) >= LEAST_RUNS and any(runs)):
            break
        started = time.perf_counter()
    kinds = set().union(*runs)
    if kinds and not all(runs):
        print("Only some runs were wrong.")
    return "wrong result" if "wrong result" in kinds else next(iter(kinds), "passed")


def build_and_run(module: str, pipe: Any) -> None:
    """The child process. It sends the name of each stage as it enters it, and then the kind and message of the end."""
    die_with_parent()
    try:
        package = importlib.import_module(module)
        runtime = Runner(package)
        config = pipe.recv()
        print(module, package.__version__, flush=True)
        Path("repro.onnx").open("rb").close()  # The runtimes would call a missing file a parser error.
        samples = [dict(np.load(name)) for name in (*config["before"], "inputs.npz")]
        end = judge(runtime.results(config, samples, pipe.send), config["tolerances"]), ""
    except Failed as failure:
        end = failure.status, failure.message
    except Exception as error:
        traceback.print_exc()
        end = "cannot run", f"{type(error).__name__}: {error}"
    sys.stdout.flush()
    pipe.send(end)


def start(module: str) -> tuple[Any, Any]:
    """The work is done in a child process, so that a crash or a hang can be told like any other failure."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.Process(target=build_and_run, args=(module, theirs), daemon=True)
    child.start()
    theirs.close()
    return child, ours


def follow(child: Any, pipe: Any, config: dict) -> tuple[str, str]:
    """The kind and the message of the child's end."""
    stage, timeouts = "start", config["timeouts"]
    try:
        with contextlib.suppress(OSError):
            pipe.send(config)
        while pipe.poll(timeouts.get(stage, timeouts["build"])):
            news = pipe.recv()
            if not isinstance(news, str):
                return news
            stage = news
        return "timeout", f"no answer during the {stage}"
    except (EOFError, OSError):
        child.join()
        print(f"The child process died with status {child.exitcode}.")
        how = f"of {name}" if (name := crash_name(child.exitcode)) else "with no signal"
        return "crash", f"the process died {how} during the {stage}"
    finally:
        child.kill()


def words(line: str) -> tuple[str, ...]:
    """A line of an error without its names, numbers, paths and source locations."""
    line = re.sub(r"\{.*\}|\[[^][]*\]|(?<!\w)'[^']*'|\S*[\d/\\]\S*", " ", RAISED_AT.sub("", line))
    return tuple(re.findall("[A-Za-z]+", line))


def main() -> int:
    os.chdir(Path(__file__).resolve().parent)
    early = None
    if STANDBY:
        die_with_parent()
        early = start(sys.argv[2])
        input()
    config = json.loads(Path("repro.json").read_text(encoding="utf-8"))
    os.environ.update(config["environment"])
    recorded = config["failure"]
    if recorded is None:
        print("CANNOT TELL: the failure was not seen with these files, so none is recorded")
        return CANNOT_TELL
    for number in range(1, config["tries"] + 1):
        print(f"Build {number} of at most {config['tries']}", flush=True)
        kind, message = follow(*(early or start(config["module"])), config)
        early = None
        if kind == "passed":
            continue
        print(message)
        lines = set(map(words, message.splitlines()))
        if kind == recorded["kind"] and all(words(line) in lines for line in recorded["message"].splitlines()):
            print(f"FAULT: reproduced ({kind})")
            return REPRODUCED
        print(f"CANNOT TELL: this ({kind}) is not the recorded failure ({recorded['kind']})")
        return CANNOT_TELL
    print("OK: the fault is gone")
    return GONE


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:  # Python's own status for an exception is 1, which would claim the fault.
        traceback.print_exc()
        print("CANNOT TELL: the script itself failed")
        sys.exit(CANNOT_TELL)
