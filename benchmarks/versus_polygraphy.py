"""Time bisect-trt and `polygraphy debug reduce` on one model, GPU and build settings (TF32 off).

Usage: python benchmarks/versus_polygraphy.py MODEL INPUTS.npz [--only SIDE...] [-o FOLDER]

Each side starts with an empty timing cache and CUDA kernel cache, except `second`, which has those of `first`.
`floor` is one start and one build of the untouched model. Sides that are run apart into one FOLDER are combined.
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
from real_exports import is_verified

ROOT = Path(__file__).resolve().parents[1]
# Polygraphy's default of 1e-5 fails healthy layers. This is well above their error and well below the fault's.
TOLERANCE = ["--atol", "1e-2", "--rtol", "1e-2"]


def within(folder):
    """An environment whose CUDA kernel cache is in this folder."""
    folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"cwd": folder, "env": {**os.environ, "CUDA_CACHE_PATH": str(folder / "cuda"), "PYTHONPATH": path}}


def describe(cost, repro=None, **others):
    found = {"seconds": round(cost.seconds, 1), "peak_mib": cost.peak_mib, "parts_mib": cost.parts_mib, **others}
    if repro and repro.exists():
        found |= {"nodes": [node.name for node in onnx.load(repro).graph.node], "bytes": repro.stat().st_size}
    return found


def ours(given, folder, name="first"):
    command = [sys.executable, "-m", "bisect_trt", given.model, "--input", given.inputs, "--no-tf32", "-o", name]
    command += ["--python", given.python, "--timing-cache", "timing.cache"]
    output = folder / "bisect-trt" / name
    cost = measure(command, output.with_suffix(".log"), lambda: is_verified(output), **within(output.parent))
    report = json.loads((output / "report.json").read_text())
    cause = report["findings"][0]["cause"] if report["findings"] else None
    shown = [at for at, line in cost.lines if cause and f"not yet confirmed: '{cause['name']}'" in line]
    return describe(
        cost,
        output / "finding-1" / "repro.onnx",
        shown_seconds=min(shown, default=None),
        zip_seconds=cost.reached,
        verified=[finding["verified"] for finding in report["findings"]],
        **{key: report[key] for key in ("probes", "whole_model_builds", "backend", "reference", "summary")},
        timeline=[f"{at} s: {line[:120]}" for at, line in cost.lines if line[:1] == "[" or line[:1].isdigit()],
    )


def floor(given, folder):
    cost = measure([given.polygraphy, "run", given.model, "--trt"], folder / "floor.log", **within(folder / "floor"))
    if cost.status:
        sys.exit(f"Polygraphy failed. See floor.log in {folder}.")
    return describe(cost)


def theirs(given, folder):
    """Bisect mode, with real values at each cut. Each check is a `polygraphy run`, which leaves TF32 off."""
    from polygraphy.json import save_json

    where = within(folder := folder / "polygraphy")
    save_json([dict(np.load(given.inputs))], str(folder / "inputs.json"))
    tool, data = given.polygraphy, ["--load-inputs", "layerwise.json"]
    marked = ["--onnx-outputs", "mark", "all", "--save-outputs", "golden.json"]
    cache = ["--load-timing-cache", "timing.cache", "--save-timing-cache", "timing.cache"]
    check = [tool, "run", "polygraphy_debug.onnx", "--trt", "--onnxrt", *data, *TOLERANCE, *cache]
    steps = [
        [tool, "run", given.model, "--onnxrt", "--load-inputs", "inputs.json", *marked],
        [tool, "data", "merge", "inputs.json", "golden.json", "-o", "layerwise.json"],
        [tool, "debug", "reduce", given.model, "-o", "reduced.onnx", "--mode", "bisect", *data, "--check", *check],
    ]
    costs = [measure(step, folder / f"log-{index}", **where) for index, step in enumerate(steps)]
    if any(cost.status for cost in costs):
        sys.exit(f"A Polygraphy step failed. See the logs in {folder}.")
    builds = (folder / "log-2").read_text().count("RUNNING | Iteration")
    preparation = round(costs[0].seconds + costs[1].seconds, 1)
    return describe(costs[2], folder / "reduced.onnx", builds=builds, preparation_seconds=preparation)


SIDES = {"first": ours, "second": lambda *both: ours(*both, "second"), "floor": floor, "polygraphy": theirs}
RATIOS = {
    "Times faster, to the node on the screen": (("polygraphy", "seconds"), ("first", "shown_seconds")),
    "Times faster, to the verified zip": (("polygraphy", "seconds"), ("first", "zip_seconds")),
    "Times faster, to the end": (("polygraphy", "seconds"), ("first", "seconds")),
    "The whole run's time over the floor": (("first", "seconds"), ("floor", "seconds")),
    "The second run's time over the first's": (("second", "seconds"), ("first", "seconds")),
    "Peak memory over Polygraphy's": (("first", "peak_mib"), ("polygraphy", "peak_mib")),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda text: Path(text).resolve())
    parser.add_argument("inputs", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", choices=SIDES, default=list(SIDES), help="run only these sides")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has TensorRT")
    parser.add_argument("--polygraphy", default="polygraphy", help="Polygraphy's command, on the same TensorRT")
    parser.add_argument("-o", "--output", type=Path, help="the folder for both tools' files")
    given = parser.parse_args()
    folder = (given.output or Path(tempfile.mkdtemp(prefix="versus-"))).resolve()
    for name in given.only:
        text = json.dumps(SIDES[name](given, folder), indent=2)
        (folder / f"{name}.json").write_text(text)
        print(name, text, flush=True)
    results = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    for label, pair in RATIOS.items():
        above, below = (results.get(side, {}).get(key) for side, key in pair)
        print(f"{label}: {f'{above / below:.2f}' if above and below else 'not measured'}")
    print(f"The files are in {folder}")


if __name__ == "__main__":
    main()
