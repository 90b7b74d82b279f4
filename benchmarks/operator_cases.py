"""Run bisect-trt on ONNX's own operator test cases, in one warm worker, and check each verdict.

The truth for a case is whether the backend's outputs match the case's expected ones.
Usage: python benchmarks/operator_cases.py RESULTS.jsonl [--backend NAME] [--seconds N] [--part K/N] [--only REGEX]
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case import node

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bisect_trt import BisectError, Options
from bisect_trt.backends import backend_named
from bisect_trt.backends.pool import Pool
from bisect_trt.probe.prober import Prober
from bisect_trt.run.commands import run_studies
from bisect_trt.run.session import Session
from bisect_trt.run.task import InterruptibleClock, Task


class WarmProber(Prober):
    first = None

    def start(self, request):
        pending = super().start(request)
        self.first = self.first or pending.result
        return pending


class WarmSession(Session):
    def start_backend(self, python):
        self._probers.append(self.warm)
        return self.warm

    def close(self):
        pass


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def truth(case, outcome):
    """What the case's expected outputs say of the backend."""
    if outcome is None or outcome.status != "ran":
        return outcome and outcome.status
    for info, wanted in zip(case.model.graph.output, map(as_array, case.data_sets[0][1]), strict=True):
        if info.name not in outcome.outputs:
            continue
        wanted, got = np.asarray(wanted), outcome.outputs[info.name]
        if wanted.shape != got.shape:
            return "wrong"
        if wanted.dtype.kind in "OUS":
            right = np.array_equal(wanted.astype(str), got.astype(str))
        else:
            rtol, atol = (2e-2, 2e-3) if wanted.dtype.itemsize == 2 and wanted.dtype.kind != "i" else (case.rtol, 1e-5)
            right = np.allclose(got.astype(float), wanted.astype(float), rtol, atol, equal_nan=True)
        if not right:
            return "wrong"
    return "right"


def run_case(case, backend, clock, options, folder):
    onnx.save(case.model, folder / "model.onnx")
    values = map(as_array, case.data_sets[0][0])
    inputs = {info.name: value for info, value in zip(case.model.graph.input, values, strict=False)}
    backend.first, backend.builds, clock.started = None, 0, time.monotonic()
    (folder / "report").mkdir()
    task = Task(folder / "model.onnx", [inputs] if inputs else [], options, folder / "report", True, folder, clock)
    run = WarmSession(task, lambda phase, builds: None)
    run.warm = backend
    try:
        report = run.execute(partial(run_studies, None))
        findings = [(found.kind, found.cause and found.cause.op_type, found.verified) for found in report.findings]
        notes = [note for found in report.findings for note in found.notes]
        row = {
            "verdict": report.verdict,
            "summary": report.summary,
            "findings": findings,
            "notes": notes + report.notices,
        }
    except BisectError as error:
        row = {"verdict": "refused", "summary": str(error)}
    except Exception:
        backend.abandon()
        row = {"verdict": "bug", "summary": traceback.format_exc()}
    return {"case": case.name, "truth": truth(case, backend.first), "seconds": round(clock.elapsed, 1), **row}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--python")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--part", default="1/1")
    parser.add_argument("--only", default="")
    parser.add_argument("--fp16", action="store_true")
    given = parser.parse_args()
    started = time.monotonic()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(
            (case for case in node.collect_testcases(None) if re.search(given.only, case.name)), key=lambda c: c.name
        )
    random.Random(0).shuffle(cases)
    part, parts = map(int, given.part.split("/"))
    clock, counts = InterruptibleClock(), Counter()
    options = Options(
        backend=None if given.backend == "auto" else given.backend,
        reference="cpu",
        tf32=False,
        fp16=given.fp16,
        time_limit=60,
    )
    with tempfile.TemporaryDirectory() as scratch, given.results.open("a") as results:
        backend = WarmProber(Pool(backend_named(options.backend), options, Path(scratch), clock, given.python))
        for case in cases[part - 1 :: parts]:
            if time.monotonic() - started > given.seconds:
                break
            with tempfile.TemporaryDirectory() as folder:
                row = run_case(case, backend, clock, options, Path(folder))
            counts[row["truth"], row["verdict"]] += 1
            print(json.dumps(row), file=results, flush=True)
        backend.close()
    for (actual, verdict), count in counts.most_common():
        print(f"{count:5} the backend: {actual or 'not reached'}; bisect-trt: {verdict}")


if __name__ == "__main__":
    main()
