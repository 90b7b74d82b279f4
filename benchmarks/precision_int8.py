"""Quantise trained float models to INT8 under a budget in the user's measure, and score each on held-out samples.

FOLDER holds what `make_precision_models.py FOLDER resnet18 detr` writes, and NNCF's model if there is one.
Usage: python benchmarks/precision_int8.py FOLDER NAME... [--backend NAME] [--samples COUNT] [--output DIR]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import bisect_trt
from bisect_trt.compare.accuracy import Budget
from bisect_trt.core.text import scores_text
from bisect_trt.report.terminal import make_console, print_report, progress_line

BUDGETS = {"resnet18": "top1=0.99", "detr": "boxes=0.95"}


def files(folder, kind, count):
    return sorted(folder.glob(f"{kind}-*.npz"), key=lambda path: int(path.stem.partition("-")[2]))[:count]


def outputs(model, paths):
    """With no optimisation, ONNX Runtime computes each Q/DQ pair as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, dict(np.load(path))), strict=True)) for path in paths]


def print_scores(label, name, folder, model, count):
    for kind, what in (("heldout", "other crops"), ("other", "crops of other photographs")):
        unseen = files(folder, kind, count)
        both = outputs(folder / "model.onnx", unseen), outputs(model, unseen)
        scores = Budget.parse([BUDGETS[name]]).score(zip(*both, strict=True))
        print(f"{name}, {label}: {scores_text(scores)} on {len(unseen)} {what}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=BUDGETS)
    parser.add_argument("--backend", default="tensorrt")
    parser.add_argument("--samples", type=int, help="use only this many, and as many held-out ones")
    parser.add_argument("--output", type=Path, help="keep the reports here")
    given = parser.parse_args()
    for name in given.names:
        folder, options = given.folder / name, {"backend": given.backend, "int8": True, "accuracy": [BUDGETS[name]]}
        with tempfile.TemporaryDirectory() as scratch:
            samples, output = files(folder, "sample", given.samples), (given.output or Path(scratch)) / name
            with progress_line(make_console()) as progress:
                report = bisect_trt.precision(
                    folder / "model.onnx", samples, output, bisect_trt.Options(**options), progress
                )
            print_report(report, make_console())
            if report.workaround and report.workaround.model:
                print(f"{name}: {len(report.precision.kept)} layers in float, {report.precision.evaluations} passes")
                print_scores("the plan", name, folder, output / report.workaround.model, given.samples)
            if (folder / "nncf.onnx").exists():
                print_scores("NNCF", name, folder, folder / "nncf.onnx", given.samples)


if __name__ == "__main__":
    main()
