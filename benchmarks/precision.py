"""Repair trained models that 16 bits or INT8 break, and check each repair on samples that it was not planned with.

FOLDER holds what make_t5_encoder.py (into FOLDER/t5), make_precision_models.py and precision_peers.py write.
Usage: python benchmarks/precision.py FOLDER NAME... [--backend NAME] [--output DIR] [--quick]
"""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnx.version_converter import convert_version

import bisect_trt
from bisect_trt.backends import backend_named
from bisect_trt.backends.pool import Pool
from bisect_trt.compare.metrics import relative_error
from bisect_trt.config.build import BuildConfig, holding_in_fp32, parsed
from bisect_trt.config.command import read_command
from bisect_trt.core.clock import Clock
from bisect_trt.model.load import load_model
from bisect_trt.model.operators import PRODUCTS
from bisect_trt.model.precision import MixedPrecision
from bisect_trt.model.save import to_model
from bisect_trt.model.values import FLOAT16
from bisect_trt.probe.prober import Prober
from bisect_trt.probe.request import Request
from bisect_trt.report.terminal import make_console, print_report, progress_line
from bisect_trt.studies.precision.repairs import layers_of

BUDGETS = {"t5": "l2=1e-2", "gpt2": "l2=1e-2", "llama": "l2=1e-2", "dinov2": "l2=5e-3", "minilm_int8": "l2=0.1"}


def repair(name, folder, backend, output):
    """T5 goes through the main command where there is a GPU, and the others through `precision`."""
    quantized = name.endswith("int8")
    arguments = folder / "model.onnx", sorted(folder.glob("sample-*.npz")), output
    with progress_line(make_console()) as progress:
        if name == "t5" and backend == "tensorrt":
            options = bisect_trt.Options(backend=backend, fp16=True, workaround=True)
            return bisect_trt.bisect(*arguments, options, progress)
        original = folder / "float.onnx" if quantized else None
        options = bisect_trt.Options(backend=backend, accuracy=[BUDGETS[name]], float_model=original)
        return bisect_trt.precision(*arguments, options, progress)


def truth(name, folder, samples):
    """ONNX Runtime on the whole model in fp32."""
    mixed = MixedPrecision(load_model(folder / ("float.onnx" if name.endswith("int8") else "model.onnx")), FLOAT16)
    session = onnxruntime.InferenceSession(to_model(mixed.convert(mixed.nodes)).SerializeToString())
    return [session.run(None, feeds)[0] for feeds in samples]


def measure(prober, graph, config, samples, expected):
    """One engine. Where it cannot run, the error is that of ONNX's own reference, which really computes in fp16."""
    results = [prober.run(Request(graph, config, [feeds], runs=1, keep=True)) for feeds in samples]
    if results[0].status == "ran":
        actual = [result.outputs[graph.output_names[0]] for result in results]
    elif results[0].status == "built":
        with np.errstate(all="ignore"):
            model = to_model(graph)
            evaluator = ReferenceEvaluator(convert_version(model, 19) if graph.quantized else model)
            actual = [evaluator.run(None, feeds)[0] for feeds in samples]
    else:
        return f"{results[0].status}: {results[0].message[:300]}"
    error = max(map(relative_error, expected, actual))
    return f"held-out error {error:.1e} ({results[0].status}), engine {results[0].engine_bytes / 2**20:.1f} MiB"


def compare(name, folder, report, prober, quick):
    samples = [dict(np.load(path)) for path in sorted(folder.glob("heldout-*.npz"))]
    expected, peer = truth(name, folder, samples), json.loads((folder / "peers.json").read_text())
    model, repaired = load_model(folder / "model.onnx"), load_model(report.directory / "workaround.onnx")
    weak = prober.runtime.weakly_typed
    if name.endswith("int8"):
        print("the plan:", measure(prober, repaired, BuildConfig(int8=weak), samples, expected))
        print(f"{report.precision.evaluations} evaluations, {float_products(repaired)} products in float; {peer}")
        return
    mixed = MixedPrecision(model, FLOAT16)
    plans = {"the plan": {node.name for node in report.precision.kept}, peer["tool"]: set(peer["kept"])}
    for label, keep in list(plans.items())[: 1 if quick else 2]:
        config = given_flags(report) if weak else BuildConfig()
        if weak and label != "the plan":
            config = holding_in_fp32(BuildConfig(fp16=True, tf32=config.tf32), layers_of(mixed, keep))
        products = sum(node.op_type in PRODUCTS for node in model.nodes if node.name in keep)
        found = measure(prober, repaired if label == "the plan" else mixed.convert(keep), config, samples, expected)
        print(f"{label}: {len(keep)} nodes in fp32 ({products} products), {found}", flush=True)
        if label == "the plan" and weak and not quick:
            print("its flags on the original file:", measure(prober, model, config, samples, expected), flush=True)


def given_flags(report):
    """The build that a user gets by pasting the report's flags."""
    return parsed(bisect_trt.Options(**read_command(" ".join(["trtexec", *report.workaround.flags])).options))


def float_products(graph):
    """How many matrix products have an operand that is not quantised."""
    quantized = {node.outputs[0] for node in graph.nodes if node.op_type == "DequantizeLinear"}
    return sum(node.op_type == "MatMul" and not quantized.issuperset(node.inputs) for node in graph.nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=BUDGETS)
    parser.add_argument("--backend", default="tensorrt", choices=["tensorrt", "tensorrt-rtx"])
    parser.add_argument("--output", type=Path, help="keep the reports here")
    parser.add_argument("--quick", action="store_true", help="build only the plan again, and not the peer's")
    given = parser.parse_args()
    for name in given.names:
        with tempfile.TemporaryDirectory() as scratch:
            report = repair(name, given.folder / name, given.backend, (given.output or Path(scratch)) / name)
            print_report(report, make_console())
            print(f"{name}: {report.seconds:.0f} s, {report.whole_model_builds} whole-model builds", flush=True)
            if report.workaround and report.workaround.model:
                pool = Pool(backend_named(given.backend), BuildConfig(), Path(scratch), Clock())
                with contextlib.closing(Prober(pool)) as prober:
                    compare(name, given.folder / name, report, prober, given.quick)


if __name__ == "__main__":
    main()
