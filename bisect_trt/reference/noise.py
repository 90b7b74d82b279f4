"""Rounding, injected into a run of the reference.

Each value is scaled by a random amount of up to GAIN units of the format that the build may use there: TF32 for the
operands of products, 16 bits for such tensors and for all floats under --fp16 or --bf16, and else fp32.
The noise then follows what real kernels do:

- Long sums get more. A MatMul over 4,096 terms gets eight times the noise of one over 64.
- Equal values get equal noise, so `x - x` stays 0. The input of a convolution or a normalisation is the exception:
  on a flat image, an edge filter gives 0 only up to rounding.
- Convolutions, resampling and Fourier transforms spread a channel's rounding into its exact zeros.
- Otherwise counts and simple fractions stay exact, so a mask of 0 and 1 gets no noise.
- Ties are broken at random before TopK, ArgMax and NMS, and a quantiser may be off by one step.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import helper

from ..core.formats import BF16, FP16, FP32, GAIN, TF32, Format
from ..model import operators
from ..model.graph import Graph, Node
from ..model.values import FLOAT32, HALF_TYPES, Value, largest
from .bias import BIAS_SLOT, fitted
from .precision import Precision
from .walk import Hook

# Noise on the activations gives a product the same order of error, at no cost in memory.
_LARGEST_NOISY_WEIGHT = 2**20
_MOST_NOISE = 0.1
# Some TF32 kernels truncate both operands, which shrinks every product by about this much. Unlike the error of
# rounding to nearest, that adds up from layer to layer, and does not average out.
_TRUNCATION = 1.5 * TF32.unit


class Noise(Hook):
    """Runs come in mirrored pairs, so one of the two crosses any threshold that the noise reaches.

    `spare_small` leaves short vectors alone, for graphs that compute their shapes in floating point.
    `bias_steps` has the step to which each quantised node may round its bias.
    """

    def __init__(
        self, precision: Precision, run: int, spare_small: bool, bias_steps: Mapping[Node, np.ndarray], graph: Graph
    ) -> None:
        self.stepped = False
        self.coarsest = FP32
        self._precision = precision
        self._random = np.random.default_rng(run // 2)
        self._sign = -1.0 if run % 2 else 1.0
        self._spare_small = spare_small
        self._bias_steps = bias_steps
        self._graph = graph

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        if node.op_type in operators.MOVES and node.op_type != "MaxPool":
            return inputs
        return [
            value._replace(data=self._input(node, slot, value, inputs)) if value and value.is_tensor else value
            for slot, value in enumerate(inputs)
        ]

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        return [value._replace(data=self._output(node, value)) if self._noisy(value) else value for value in outputs]

    def _noisy(self, value: Value) -> bool:
        small = value.is_tensor and value.data.ndim < 2 and value.data.size <= 8
        return value.is_float and value.data.size > 0 and not (self._spare_small and small)

    def _input(self, node: Node, slot: int, value: Value, inputs: list[Value | None]) -> np.ndarray:
        data: np.ndarray = value.data
        if slot == BIAS_SLOT and (step := self._bias_steps.get(node)) is not None:
            data = (data + np.copysign(fitted(step, data) / 2, self._uniform(data.shape))).astype(data.dtype)
        if slot == 0 and self._precision.int8_activations and self._noisy(value) and _is_n_bits(node, self._graph):
            step = np.abs(np.nan_to_num(data, posinf=0, neginf=0)).max(-1, keepdims=True) / 127
            data = (data + self._uniform(data.shape) * step).astype(data.dtype)
        target = _cast_target(node, inputs)
        if target is not None and value.is_float:
            if target.kind in "iu":
                data = _saturated(data, target)
            elif target.kind == "f" or target in HALF_TYPES:
                return data
        if not self._noisy(value) or operators.is_setting(node.op_type, slot):
            return data
        form = self._used(self._precision.operands(node, value.dtype))
        if node.op_type in operators.STEPS or node.op_type == "MaxPool":
            return self._before_step(node, slot, data, form, inputs)
        product, cancels = node.op_type in operators.PRODUCTS, node.op_type in operators.CANCELS
        if slot:
            spared = is_exact(data, form) or (product and data.size > _LARGEST_NOISY_WEIGHT)
            return data if spared else self._jitter(data, form.unit)
        # These elements then stand in for the weights' rounding too, which differs from one term to the next.
        cancels |= product and any(item and item.data.size > _LARGEST_NOISY_WEIGHT for item in inputs[1:2])
        if is_exact(data, form) and not cancels:
            return data
        bias = _TRUNCATION if self._precision.may_use_tf32(node, value.dtype) else 0
        return self._jitter(data, form.unit * _summing_gain(node, inputs, form), not cancels, bias)

    def _before_step(
        self, node: Node, slot: int, data: np.ndarray, form: Format, inputs: list[Value | None]
    ) -> np.ndarray:
        exact = is_exact(data, form)
        if node.op_type == "MaxPool" and len(node.outputs) == 1:
            return data
        self.stepped |= not exact
        if node.op_type in operators.QUANTIZERS and slot == 0 and inputs[1]:
            # Fused kernels fold scales, round differently and skip steps, each within one step of the result.
            return (data + self._uniform(data.shape) * float(np.abs(inputs[1].data).min()) / 2).astype(data.dtype)
        breaks_ties = node.op_type in ("TopK", "NonMaxSuppression") or not exact
        if node.op_type in (*operators.RANKS, "MaxPool") and breaks_ties and not node.attribute("select_last_index"):
            reach = GAIN * form.unit * (np.abs(np.nan_to_num(data, posinf=0, neginf=0)) + 1e-6 * largest(data) + 1e-30)
            return (data + self._uniform(data.shape) * reach).astype(data.dtype)
        return _rounded(data, form)

    def _output(self, node: Node, value: Value) -> np.ndarray:
        data: np.ndarray = value.data
        form = self._used(self._precision.storage(value.dtype))
        if node.op_type in operators.MOVES or node.op_type in operators.STEPS or node.bodies:
            return data if node.op_type == "Constant" else _rounded(data, form)
        if node.op_type in operators.LEAKS and data.ndim > 2:
            peaks = np.abs(np.nan_to_num(data, posinf=0, neginf=0)).max(tuple(range(2, data.ndim)), keepdims=True)
            data = (data + self._uniform(data.shape) * (peaks * form.unit / 2)).astype(data.dtype, copy=False)
        if is_exact(data, form):
            return data
        noisy = self._jitter(data, form.unit)
        reach = 0.0
        if form is FP16:
            reach = min(GAIN * form.quantum, 0.01 * largest(data))
        if node.op_type in operators.APPROXIMATED:
            reach += GAIN * form.unit * min(1.0, max(largest(data), 0.25 if form is FP32 else 0))
        if reach:
            # An approximation keeps its function's sign and bounds, which what follows may rely on.
            noisy = np.copysign(noisy + (self._uniform(data.shape) * reach).astype(data.dtype), data)
            noisy = np.where(data == 0, data, noisy)
        if node.op_type in ("Sigmoid", "Tanh", "Softmax", "Sin", "Cos", "Erf", "HardSigmoid"):
            noisy = np.clip(noisy, -1, 1)
        return np.asarray(noisy, data.dtype)

    def _used(self, form: Format) -> Format:
        order = (FP32, TF32, FP16, BF16)
        self.coarsest = max(self.coarsest, form, key=order.index)
        return form

    def _uniform(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray((self._random.random(shape, np.float32) * 2 - 1) * self._sign)

    def _jitter(self, data: np.ndarray, unit: float, alike: bool = True, bias: float = 0) -> np.ndarray:
        """Scale each element by a hash of its value. Like real rounding, that moves equal values `alike`."""
        first, second = (np.uint32(number | 1) for number in self._random.integers(2**31, 2**32, 2))
        with np.errstate(all="ignore"):
            bits = np.abs(data.reshape(-1)).astype(FLOAT32, copy=False).view(np.uint32)
            if not alike:
                bits += np.arange(bits.size, dtype=np.uint32) * second
            bits *= first
            bits ^= bits >> np.uint32(15)
            bits *= second
            factor = bits.view(np.int32).astype(FLOAT32)
            factor *= self._sign * min(GAIN * unit, _MOST_NOISE) * 2.0**-31
            factor += 1 + self._sign * bias
            return np.asarray(data * factor.reshape(data.shape))


def _is_n_bits(node: Node, graph: Graph) -> bool:
    """Whether ONNX Runtime may round each row to int8. It fuses a product with quantised weights into MatMulNBits."""
    if node.op_type == "MatMulNBits":
        return bool(node.attribute("accuracy_level", 0) > 1)
    sources = (graph.producer.get(name) for name in node.slots[:2] if node.op_type in ("MatMul", "Gemm"))
    return [source is not None and source.op_type in operators.DEQUANTIZERS for source in sources] == [False, True]


def _cast_target(node: Node, inputs: list[Value | None]) -> np.dtype | None:
    if node.op_type == "Cast":
        return np.dtype(helper.tensor_dtype_to_np_dtype(node.attribute("to")))
    return inputs[1].dtype if node.op_type == "CastLike" and inputs[1] else None


def _saturated(data: np.ndarray, target: np.dtype) -> np.ndarray:
    """ONNX leaves a cast out of an integer type's range undefined: CPUs wrap, and GPUs saturate."""
    limits = np.iinfo(target)
    top = limits.max if limits.bits <= 16 else limits.max * (1 - 2.0**-20)
    return np.asarray(np.clip(np.nan_to_num(data), float(limits.min), float(top)), data.dtype)


def is_exact(data: np.ndarray, form: Format) -> bool:
    """Whether the tensor holds only counts and simple fractions, on which arithmetic does not round."""
    flat = data.reshape(-1)
    with np.errstate(all="ignore"):
        return all(
            np.array_equal(part * 16, np.rint(part * 16)) and np.array_equal(part, _rounded(part, form))
            for part in (flat[:: max(1, flat.size // 16)], flat)
        )


def _rounded(data: np.ndarray, form: Format) -> np.ndarray:
    """Round to the format's mantissa, leaving its range out of it."""
    if form is FP32:
        return data
    dropped = 23 - form.mantissa
    with np.errstate(all="ignore"):
        bits = data.astype(FLOAT32).reshape(-1).view(np.uint32)
        result = ((bits + np.uint32(1 << (dropped - 1))) >> np.uint32(dropped) << np.uint32(dropped)).view(FLOAT32)
    result = result.reshape(data.shape)
    return np.where(np.isfinite(result) & np.isfinite(data), result, data)


def _summing_gain(node: Node, inputs: list[Value | None], form: Format) -> float:
    """Long sums add error of their own, in the formats that kernels accumulate in."""
    if node.op_type not in operators.SUMS or form not in (FP32, FP16):
        return 1.0
    shapes = [value.data.shape for value in inputs if value and value.is_tensor]
    if node.op_type in ("Conv", "ConvTranspose"):
        terms = math.prod(shapes[1][1:]) if node.op_type == "Conv" else shapes[1][0] * math.prod(shapes[1][2:])
    elif node.op_type in operators.PRODUCTS:
        terms = shapes[0][0 if node.attribute("transA") else -1] if shapes[0] else 1
    elif node.op_type == "AveragePool":
        terms = math.prod(node.attribute("kernel_shape"))
    else:
        terms = math.prod(shapes[0]) if form is FP32 else max(shapes[0], default=1)
    return max(1.0, math.sqrt(terms) / 8)
