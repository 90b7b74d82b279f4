"""Count what `--workaround` makes of ONNX's own operator tests that TensorRT-RTX refuses. It needs no GPU.

A result counts if TensorRT-RTX's own API builds each part that is meant for it, and ONNX Runtime gives the original's
outputs. As in an export, a test's axes, shapes and weights are constants.
Usage: python benchmarks/refused_operators.py [--only REGEX | --matching REGEX]
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx as trt
from onnx.backend.test.case import node

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bisect_trt import BisectError, Options
from bisect_trt.api import bisect_with
from bisect_trt.run.commands import execute

LISTED = Path(__file__).with_suffix(".txt")
WEIGHTS = {"B", "R", "W", "bias", "roi", "scale", "scales", "w"}
OPTIONS = Options(backend="tensorrt-rtx", reference="cpu", build_only=True, workaround=True, time_limit=120)
LOG = trt.Logger(trt.Logger.INTERNAL_ERROR)


def exported(case, path):
    """Save the model, and return the inputs that stay inputs."""
    graph = case.model.graph
    given = zip(graph.input, case.data_sets[0][0], strict=False)
    arrays = {
        info.name: onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
        for info, value in given
    }
    for info in graph.input[1:]:
        array = arrays[info.name]
        if info.name in WEIGHTS or not array.ndim or (array.dtype == np.int64 and array.size <= 8):
            graph.initializer.append(onnx.numpy_helper.from_array(arrays.pop(info.name), info.name))
            graph.input.remove(info)
    onnx.save(case.model, path)
    return arrays


def builds(path, tensors):
    """With a profile of just the shapes of these tensors, or their values where those decide a shape."""
    builder = trt.Builder(LOG)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, LOG), builder.create_optimization_profile()
    if not parser.parse_from_file(str(path)):
        return False
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[tensors[tensor.name].astype(int).ravel().tolist()] * 3)
        elif -1 in tensor.shape:
            profile.set_shape(tensor.name, *[tensors[tensor.name].shape] * 3)
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config) is not None


def tensors_after(paths, feeds):
    """Run models in turn, passing tensors by name. An input may have come back in a wider type."""
    options, tensors = onnxruntime.SessionOptions(), dict(feeds)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    for path in paths:
        graph = onnx.load(path).graph
        types = {info.name: info.type.tensor_type.elem_type for info in graph.input if info.name in tensors}
        given = {name: tensors[name].astype(onnx.helper.tensor_dtype_to_np_dtype(code)) for name, code in types.items()}
        results = onnxruntime.InferenceSession(path, options).run(None, given)
        tensors.update(zip((info.name for info in graph.output), results, strict=True))
    return tensors


def same(got, wanted):
    """A sequence equals the stack of its items."""
    if isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(same, got, wanted))
    return np.shape(got) == np.shape(wanted) and np.allclose(got, wanted, 2e-3, 1e-3, equal_nan=True)


def outcome(case, folder):
    feeds = exported(case, original := folder / "model.onnx")
    if builds(original, feeds):
        return "not refused"
    try:
        report = bisect_with(execute, original, feeds or None, folder / "report", OPTIONS)
    except BisectError:
        return "not run"
    found = report.workaround
    parts = [(report.directory / part.model, part.runs_on) for part in found.parts] if found else []
    parts = parts or ([(report.directory / found.model, "tensorrt")] if found and found.model else [])
    if not parts:
        return "not repaired"
    got, wanted = tensors_after([path for path, _ in parts], feeds), tensors_after([original], feeds)
    if not all(builds(path, got) for path, side in parts if side == "tensorrt"):
        return "does not build"
    if not all(same(got[info.name], wanted[info.name]) for info in case.model.graph.output):
        return "differs"
    return "split" if found.parts else "one engine"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help=f"those of the tests in {LISTED.name} that match")
    parser.add_argument("--matching", help="all of ONNX's tests that match, listed or not")
    given, listed, counts = parser.parse_args(), LISTED.read_text().split(), Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = node.collect_testcases(None)
    for case in cases:
        tensors = all(info.type.HasField("tensor_type") for info in case.model.graph.input)
        if tensors and re.search(given.matching or given.only, case.name) and (given.matching or case.name in listed):
            with tempfile.TemporaryDirectory() as folder:
                counts[result := outcome(case, Path(folder))] += 1
            print(f"{case.name}: {result}", flush=True)
    for result, count in counts.most_common():
        print(f"{count:4} of {counts.total()} {result}")


if __name__ == "__main__":
    main()
