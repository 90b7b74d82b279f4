"""Whether a planted fault visibly changes an output. This uses ONNX Runtime alone, and nothing of bisect-trt.

The faulty and the right model are run in the precision under test. The fault is visible if some element differs by
more than the sum of
  - twice its spread,
  - 1% of its right value, and 0.1% of the median of its output's nonzero magnitudes (both only for floats),
or if it turns NaN or infinite, or if an output's size on some axis moves by more than twice that size's spread.

The spread is the largest change in 32 fp32 runs with relative noise on every node's result: up to 2^-8 for fp16, which
is 8 times its rounding, and 2^-18 for fp32, which is 64 times. So a near-tie of ArgMax, TopK or NMS flips in those
runs, and does not count. In a quantised model, one step that flips can set off others anywhere. It therefore gets the
noise of fp16 in both precisions, and each element gets the largest spread of its output.
"""

import copy
import logging

import numpy as np
import onnxruntime
from corruptions import Rewiring, exposing
from onnxruntime.transformers import float16

NOISE = {"fp32": 2.0**-18, "fp16": 2.0**-8}
RUNS = 32
QUANTIZING = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def in_precision(model, precision):
    if precision == "fp32":
        return model
    logging.getLogger(float16.__name__).setLevel(logging.ERROR)
    blocked = [*float16.DEFAULT_OP_BLOCK_LIST, *QUANTIZING]
    return float16.convert_float_to_float16(copy.deepcopy(model), keep_io_types=True, op_block_list=blocked)


def with_noise(model, tensors, noise):
    model = copy.deepcopy(model)
    for index, node in enumerate(list(model.graph.node)):
        for slot, name in enumerate(node.output):
            if name in tensors and tensors[name].dtype == np.float32:
                op = Rewiring(model, node, slot)
                x = op.original
                factor = op("RandomUniformLike", x, low=1 - noise, high=1 + noise, seed=float(100 * index + slot))
                # Whole numbers are masks, sizes and labels, which rounding leaves alone.
                op("Where", op("Equal", x, op("Round", x)), x, op("Mul", x, factor))
                op.finish()
    return model


def overlap(*arrays):
    """The index of the elements that arrays of different sizes all have, such as the first rows from an NMS."""
    return tuple(slice(min(sizes)) for sizes in zip(*(array.shape for array in arrays), strict=True))


class Limits:
    """How far one output may move before the change is visible."""

    def __init__(self, right, noisy, quantized):
        self.right = right = np.atleast_1d(right)
        noisy = [np.atleast_1d(array) for array in noisy]
        self.sizes = 2 * np.abs(np.subtract([array.shape for array in noisy], right.shape)).max(0)
        shared = overlap(right, *noisy)
        spread = np.max([np.abs(array[shared].astype(float) - right[shared]) for array in noisy], 0)
        self.values = 2 * (np.full_like(spread, spread.max(initial=0)) if quantized else spread)
        if right.dtype.kind == "f" and right.any():
            self.values += 1e-2 * np.abs(right[shared]) + 1e-3 * np.median(np.abs(right[right != 0]))

    def exceeded_by(self, output):
        output = np.atleast_1d(output)
        if output.ndim != self.right.ndim or (np.abs(np.subtract(output.shape, self.right.shape)) > self.sizes).any():
            return True
        shared = overlap(output, self.values)
        change = np.abs(output[shared].astype(float) - self.right[shared])
        return bool((np.isfinite(self.values[shared]) & ~(change <= self.values[shared])).any())


class Visibility:
    """`model` is the right model in the precision under test, and `tensors` has each node's results in fp32."""

    def __init__(self, model, feeds, precision):
        names = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output if name]
        values = zip(names, exposing(model, names).run(None, feeds), strict=True)
        self.tensors = {name: value for name, value in values if isinstance(value, np.ndarray)}
        self.model, self.feeds = in_precision(model, precision), feeds
        quantized = any(node.op_type in QUANTIZING for node in model.graph.node)
        noisy = with_noise(model, self.tensors, NOISE["fp16" if quantized else precision])
        session = exposing(noisy, [info.name for info in model.graph.output])
        runs = zip(*(session.run(None, feeds) for _ in range(RUNS)), strict=True)
        self.limits = [Limits(*pair, quantized) for pair in zip(run(self.model, feeds), runs, strict=True)]

    def shows_in(self, outputs):
        return any(limits.exceeded_by(output) for limits, output in zip(self.limits, outputs, strict=True))
