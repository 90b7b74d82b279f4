"""Products with an activation or a transpose fused in, and those on quantised weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..builder import Builder
from .steps import Optional, Tensor, plus

PACKED = ("MatMulNBits", "GatherBlockQuantized")
# The activations that ONNX has, and the names of their parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def fused_conv(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Optional = None,
    residual: Optional = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Tensor | None:
    y = plus(b, b.Conv(x, weights, bias, **attrs), residual)
    return _activated(b, y, activation, dict(zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False)))


def fused_gemm(
    b: Builder, x: Tensor, weights: Tensor, bias: Optional = None, *, activation: str = "", **attrs: Any
) -> Tensor | None:
    parameters = {key.removeprefix("activation_"): attrs.pop(key) for key in list(attrs) if "activation_" in key}
    return _activated(b, b.Gemm(x, weights, bias, **attrs), activation, parameters)


def _activated(b: Builder, x: Tensor, activation: str, parameters: dict[str, Any]) -> Tensor | None:
    if activation == "HardSwish":
        return b.Mul(x, b.HardSigmoid(x, alpha=1 / 6, beta=0.5))
    if activation in _ACTIVATIONS:
        return b.add(activation, x, **{key: parameters[key] for key in _ACTIVATIONS[activation] if key in parameters})
    return None if activation else x


def fused_matmul(
    b: Builder,
    left: Tensor,
    right: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposed: int, batch_inside: int) -> Tensor:
        axes = list(range(len(x.shape)))
        order = [*axes[1:-1], 0, axes[-1]] if batch_inside else axes
        order = [*order[:-2], *order[:-3:-1]] if transposed else order
        return x if order == axes else b.Transpose(x, perm=order)

    product = b.MatMul(arranged(left, transA, transBatchA), arranged(right, transB, transBatchB))
    return product if alpha == 1 else b.Mul(product, alpha)


def dynamic_quantize_matmul(
    b: Builder, x: Tensor, weights: Tensor, scale: Tensor, zero: Optional = None, bias: Optional = None
) -> Tensor:
    quantized, x_scale, x_zero = b.DynamicQuantizeLinear(x, outputs=3)
    x_scale.dtype = x.dtype
    return matmul_integer_to_float(b, quantized, weights, x_scale, scale, x_zero, zero, bias)


def matmul_integer_to_float(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    x_scale: Tensor,
    scale: Tensor,
    x_zero: Optional = None,
    zero: Optional = None,
    bias: Optional = None,
) -> Tensor:
    """TensorRT refuses MatMulInteger too, but that is a standard operator, with rewrites of its own."""
    product = b.cast(b.MatMulInteger(x, weights, x_zero, zero), np.float32)
    return plus(b, b.cast(b.Mul(product, b.cast(b.Mul(x_scale, scale), np.float32)), scale.dtype), bias)


def matmul_n_bits(
    b: Builder,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Optional = None,
    groups: Optional = None,
    bias: Optional = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor | None:
    """Each of the N rows of `packed` has a column's weights, in blocks that share a scale and a zero point."""
    arrays = _constants(b, packed, scales, zeros, groups)
    if arrays is None or 8 % bits or not arrays[0].size:
        return None
    data, scale, zero, blocks = arrays
    if zero is None:
        zero = np.full(scale.shape, 2 ** (bits - 1), np.float32)
    elif zero.dtype == np.uint8:
        zero = _unpacked(zero.reshape(N, -1), bits)
    blocks = np.arange(K) // block_size if blocks is None else blocks[:K]
    weights = _dequantized(
        _unpacked(data.reshape(N, -1), bits)[:, :K], scale.reshape(N, -1), zero.reshape(N, -1), blocks, 1
    )
    return plus(b, b.MatMul(x, b.constant(np.ascontiguousarray(weights.T), x.dtype)), bias)


def gather_block_quantized(
    b: Builder,
    packed: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Optional = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor | None:
    """An embedding table of 4-bit integers, or of bytes that hold several along the last axis."""
    arrays = _constants(b, packed, scales, zeros)
    if arrays is None or "int" not in packed.dtype.name:
        return None
    data, scale, zero = arrays
    middle = 0
    if data.dtype == np.uint8:
        data, zero, middle = _unpacked(data, bits), zero if zero is None else _unpacked(zero, bits), 2 ** (bits - 1)
    zero = np.full(scale.shape, middle) if zero is None else zero
    table = _dequantized(data, scale, zero, np.arange(data.shape[quantize_axis]) // block_size, quantize_axis)
    return b.Gather(b.constant(table, scale.dtype), indices, axis=gather_axis)


def _constants(b: Builder, *tensors: Optional) -> list[Any] | None:
    """Their values, with None for each that is left out, unless one is no constant."""
    arrays = [b.value(tensor) for tensor in tensors]
    return None if any(tensor and array is None for tensor, array in zip(tensors, arrays, strict=True)) else arrays


def _unpacked(data: np.ndarray, bits: int) -> np.ndarray:
    """The numbers in each byte of the last axis, the lowest bits first."""
    numbers = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return numbers.reshape(*data.shape[:-1], -1)


def _dequantized(data: np.ndarray, scale: np.ndarray, zero: np.ndarray, blocks: np.ndarray, axis: int) -> np.ndarray:
    """`blocks` has the block of each place along the axis."""
    values = data.astype(np.float32)
    values -= np.take(zero.astype(np.float32), blocks, axis)
    values *= np.take(scale.astype(np.float32), blocks, axis)
    return values
