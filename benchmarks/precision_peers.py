"""Ask ModelOpt's AutoCast and NNCF for their answers, and store them as peers.json beside each model. Needs no GPU.

Needs nncf and nvidia-modelopt[onnx].
Usage: python benchmarks/precision_peers.py FOLDER [NAME...]
"""

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime

os.environ["NNCF_CI"] = "1"  # Turns its telemetry off.
PRODUCTS = ("Conv", "Gemm", "MatMul")


def autocast(folder):
    """The nodes that it keeps in fp32, with its default rules, on the first sample."""
    from modelopt.onnx.autocast import convert, nodeclassifier

    found = {}
    classify = nodeclassifier.NodeClassifier.run

    def recorded(*arguments, **options):
        found["halved"], found["kept"] = classify(*arguments, **options)
        return found["halved"], found["kept"]

    source = next(path for path in (folder / "float.onnx", folder / "model.onnx") if path.exists())
    with patch.object(nodeclassifier.NodeClassifier, "run", recorded):
        convert.convert_to_mixed_precision(
            str(source), keep_io_types=True, calibration_data=str(folder / "sample-0.npz")
        )
    return {"tool": f"AutoCast {version('nvidia-modelopt')}", "kept": sorted(found["kept"])}


def nncf_control(folder, budget, top1=False):
    """NNCF quantises the float model itself, then reverts layers until the budget is met.

    The budget is a relative L2 error, with only the MatMuls quantised. Or it is a loss of `top1`, with NNCF's defaults.
    """
    import nncf

    samples = [dict(np.load(path)) for path in sorted(folder.glob("sample-*.npz"))]
    original = onnx.load(folder / ("model.onnx" if top1 else "float.onnx"))
    runs = 0

    def outputs(model, feeds):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return [session.run(None, item)[0] for item in feeds]

    expected = outputs(original, samples)

    def validate(model, indices):
        nonlocal runs
        indices = list(indices)
        runs += len(indices)
        results = outputs(model, [samples[index] for index in indices])
        pairs = zip(indices, results, strict=True)
        if top1:
            scores = [float(got.argmax() == expected[i].argmax()) for i, got in pairs]
            return float(np.mean(scores)), scores
        scores = [1 - float(np.linalg.norm(got - expected[i]) / np.linalg.norm(expected[i])) for i, got in pairs]
        return min(scores), scores

    data = nncf.Dataset(range(len(samples)), samples.__getitem__)
    others = [] if top1 else sorted({node.op_type for node in original.graph.node} - {"MatMul"})
    result = nncf.quantize_with_accuracy_control(
        original,
        data,
        data,
        validate,
        max_drop=budget,
        preset=nncf.QuantizationPreset.PERFORMANCE,
        ignored_scope=nncf.IgnoredScope(types=others, validate=False),
    )
    evaluations = runs / len(samples)
    onnx.save(result, folder / "nncf.onnx")
    return {
        "tool": f"NNCF {version('nncf')}",
        "evaluations": evaluations,
        "float_products": float_products(result),
        "error": 1 - validate(result, range(len(samples)))[0],
    }


def float_products(model):
    """How many matrix products and convolutions have an operand that is not quantised."""
    quantized = set()
    for node in model.graph.node:
        moved = node.op_type in ("Reshape", "Transpose", "Flatten", "MaxPool") and node.input[0] in quantized
        quantized.update(node.output if node.op_type == "DequantizeLinear" or moved else ())
    return sum(node.op_type in PRODUCTS and not quantized.issuperset(node.input[:2]) for node in model.graph.node)


if __name__ == "__main__":
    for name in sys.argv[2:] or ("t5", "gpt2", "llama", "dinov2", "minilm_int8"):
        target = Path(sys.argv[1]) / name
        if name == "resnet18":
            answer = nncf_control(target, budget=0.01, top1=True)
        else:
            answer = nncf_control(target, budget=0.1) if name.endswith("int8") else autocast(target)
        (target / "peers.json").write_text(json.dumps(answer))
        print(name, {key: len(value) if key == "kept" else value for key, value in answer.items()})
