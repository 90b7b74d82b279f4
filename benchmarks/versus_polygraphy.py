"""Time bisect-trt and `polygraphy debug reduce` on one model, GPU and build settings (TF32 off), from cold caches.

Usage: python benchmarks/versus_polygraphy.py MODEL INPUTS.npz [--python PATH] [--polygraphy PATH] [-o FOLDER]
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from measure import measure
from polygraphy.json import save_json

ROOT = Path(__file__).resolve().parents[1]
# Polygraphy's default of 1e-5 fails healthy layers. This is well above their error and well below the fault's.
TOLERANCE = ["--atol", "1e-2", "--rtol", "1e-2"]


def cold(folder):
    """An environment whose CUDA kernel cache is empty."""
    folder.mkdir(parents=True)
    return {"cwd": folder, "env": {**os.environ, "CUDA_CACHE_PATH": str(folder / "cuda"), "PYTHONPATH": str(ROOT)}}


def describe(cost, builds, repro):
    nodes = [node.name for node in onnx.load(repro).graph.node] if repro.exists() else None
    size = repro.stat().st_size if nodes else None
    return {
        "seconds": round(cost.seconds, 1),
        "builds": builds,
        "peak_mib": cost.peak_mib,
        "nodes": nodes,
        "bytes": size,
    }


def ours(given, folder):
    command = [sys.executable, "-m", "bisect_trt", given.model, "--input", given.inputs, "--no-tf32", "-o", "report"]
    cost = measure([*command, "--python", given.python], folder / "log", **cold(folder))
    report = json.loads((folder / "report" / "report.json").read_text())
    facts = {key: report[key] for key in ("whole_model_builds", "backend", "reference", "summary")}
    verified = [finding["verified"] for finding in report["findings"]]
    return (
        describe(cost, report["probes"], folder / "report" / "finding-1" / "repro.onnx")
        | facts
        | {"verified": verified}
    )


def theirs(given, folder):
    """Bisect mode, with real values at each cut. Each check is a `polygraphy run`, which leaves TF32 off."""
    where = cold(folder)
    save_json([dict(np.load(given.inputs))], str(folder / "inputs.json"))
    tool, data = given.polygraphy, ["--load-inputs", "layerwise.json"]
    steps = [
        [
            tool,
            "run",
            given.model,
            "--onnxrt",
            "--load-inputs",
            "inputs.json",
            "--onnx-outputs",
            "mark",
            "all",
            "--save-outputs",
            "golden.json",
        ],
        [tool, "data", "merge", "inputs.json", "golden.json", "-o", "layerwise.json"],
        [
            tool,
            "debug",
            "reduce",
            given.model,
            "-o",
            "reduced.onnx",
            "--mode",
            "bisect",
            *data,
            "--check",
            tool,
            "run",
            "polygraphy_debug.onnx",
            "--trt",
            "--onnxrt",
            *data,
            *TOLERANCE,
        ],
    ]
    costs = [measure(step, folder / f"log-{index}", **where) for index, step in enumerate(steps)]
    if any(cost.status for cost in costs):
        sys.exit(f"A Polygraphy step failed. See the logs in {folder}.")
    builds = (folder / "log-2").read_text().count("RUNNING | Iteration")
    preparation = round(costs[0].seconds + costs[1].seconds, 1)
    return describe(costs[2], builds, folder / "reduced.onnx") | {"preparation_seconds": preparation}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda text: Path(text).resolve())
    parser.add_argument("inputs", type=lambda text: Path(text).resolve())
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has TensorRT")
    parser.add_argument("--polygraphy", default="polygraphy", help="Polygraphy's command, on the same TensorRT")
    parser.add_argument("-o", "--output", type=Path, help="a new folder for both tools' files")
    given = parser.parse_args()
    folder = (given.output or Path(tempfile.mkdtemp(prefix="versus-"))).resolve()
    results = {}
    for name, tool in (("bisect-trt", ours), ("polygraphy", theirs)):
        results[name] = tool(given, folder / name)
        print(name, json.dumps(results[name], indent=2), flush=True)
    (folder / "results.json").write_text(json.dumps(results, indent=2))
    print(f"{results['polygraphy']['seconds'] / results['bisect-trt']['seconds']:.1f} times sooner; files in {folder}")


if __name__ == "__main__":
    main()
