"""Run `bisect-trt --workaround` on real exports, and check what comes back without bisect-trt.

Usage: python benchmarks/real_exports.py DIR NAME[+fp16]... [--python PATH] [-o FOLDER] [--time-limit SECONDS]

DIR/NAME has model.onnx, sample-0.npz and sample-1.npz, from make_exports.py or make_trained_exports.py.
`first_zip` counts the seconds from TensorRT's start to the first verified finding on disk, and `full_builds` the
builds of the whole model at full optimisation. `errors` are plain_check.py's, on each sample.
"""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent


def is_verified(output):
    with contextlib.suppress(OSError):
        return any(found["verified"] for found in json.loads((output / "report.json").read_text())["findings"])
    return False


def bisect(folder, flags, output, python):
    """The seconds to the end and to the first zip, and the log."""
    samples = [word for sample in sorted(folder.glob("sample-*.npz")) for word in ("--input", sample)]
    command = [sys.executable, "-m", "bisect_trt", folder / "model.onnx", *samples, *flags, "--workaround"]
    log, started, moments = output.with_suffix(".log"), time.monotonic(), {}
    environment = os.environ | {"BISECT_TRT_DEBUG": "1", "PYTHONPATH": str(HERE.parent)}
    with log.open("w") as stream:
        run = subprocess.Popen(
            [*command, "--python", python, "-o", output], stdout=stream, stderr=stream, env=environment
        )
        while run.poll() is None:
            if "ready" not in moments and "Building the untouched model" in log.read_text():
                moments["ready"] = time.monotonic()
            if "zip" not in moments and is_verified(output):
                moments["zip"] = time.monotonic()
            time.sleep(0.2)
    first_zip = round(moments["zip"] - moments["ready"], 1) if len(moments) == 2 else None
    return round(time.monotonic() - started), first_zip, log.read_text()


def plain_errors(folder, report, output, python):
    workaround = report["workaround"]
    if not (workaround and workaround["model"]):
        return None
    check = [python, HERE / "plain_check.py", folder / "model.onnx", output / workaround["model"]]
    flags = [word for flag in workaround["flags"] for word in shlex.split(flag)]
    runs = [
        subprocess.Popen([*check, sample, *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        for sample in sorted(folder.glob("sample-*.npz"))
    ]
    return [run.communicate()[0].strip().rpartition("\n")[2] for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has TensorRT")
    parser.add_argument("--time-limit", default="900")
    parser.add_argument("-o", "--output", type=Path)
    given = parser.parse_args()
    results = given.output or Path(tempfile.mkdtemp(prefix="exports-"))
    results.mkdir(parents=True, exist_ok=True)
    for name in given.names:
        folder, output = given.models / name.partition("+")[0], results / name
        flags = [*(f"--{flag}" for flag in name.split("+")[1:]), "--time-limit", given.time_limit]
        seconds, first_zip, log = bisect(folder, flags, output, given.python)
        report = json.loads((output / "report.json").read_text())
        statuses = Counter(row["status"] for row in json.loads((output / "table.json").read_text()))
        found = {
            "name": name,
            "verdict": report["verdict"],
            "causes": [finding["cause"] and finding["cause"]["op_type"] for finding in report["findings"]],
            "verified": report["workaround"] and report["workaround"]["verified"],
            "seconds": seconds,
            "first_zip": first_zip,
            "builds": report["probes"],
            "full_builds": log.count("the whole model at full optimisation"),
            "unchecked": f"{statuses['unchecked']} of {statuses.total() - statuses['folded']}",
        }
        print(json.dumps(found), flush=True)
        print(json.dumps({"name": name, "errors": plain_errors(folder, report, output, given.python)}), flush=True)


if __name__ == "__main__":
    main()
