"""Layer and RMS norms, with the sums that feed them. As in the fused kernels, statistics are taken in fp32."""

import math

import numpy as np

from ..builder import Builder
from .steps import Optional, Tensor, count_to, plus, size


def skip_layer_norm(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Optional = None,
    bias: Optional = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = b.Add(plus(b, x, bias), skip)
    return [*_layer_norm(b, total, gamma, beta, epsilon), total]


def skip_rms_norm(
    b: Builder, x: Tensor, skip: Tensor, gamma: Tensor, bias: Optional = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = b.Add(plus(b, x, bias), skip)
    scaled, inverse = _divided_by_rms(b, total, [size(b, gamma, -1)], epsilon)
    return [b.Mul(b.cast(scaled, x.dtype), gamma), b.Mul(inverse, 0), inverse, total]


def rms_norm(
    b: Builder, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    scaled, inverse = _divided_by_rms(b, x, [size(b, x, at) for at in range(len(x.shape))[axis:]], epsilon)
    return [b.Mul(b.cast(scaled, scale.dtype), scale), inverse]


def embed_layer_norm(
    b: Builder,
    ids: Tensor,
    segment_ids: Optional,
    words: Tensor,
    positions: Tensor,
    segments: Optional,
    gamma: Tensor,
    beta: Tensor,
    mask: Optional = None,
    position_ids: Optional = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """Its second output counts the tokens of each row's mask."""
    total = b.Add(b.Gather(words, ids), b.Gather(positions, position_ids or count_to(b, b.size(ids, 1))))
    total = plus(b, total, segment_ids and b.Gather(segments, segment_ids))
    present = b.cast(b.Equal(mask, 1), np.int32) if mask else b.Mul(ids, 0)
    return [_layer_norm(b, total, gamma, beta, epsilon)[0], b.ReduceSum(present, axes=[1], keepdims=0), total]


def _layer_norm(b: Builder, x: Tensor, gamma: Tensor, beta: Optional, epsilon: float) -> list[Tensor]:
    """The result, the mean and the inverse deviation. Those that nothing reads are pruned."""
    wide = b.cast(x, _statistics_type(x))
    mean = _mean(b, wide, [size(b, gamma, -1)])
    scaled, inverse = _divided_by_rms(b, b.Sub(wide, mean), [size(b, gamma, -1)], epsilon)
    if b.opset >= 17:
        return [b.LayerNormalization(x, gamma, beta, axis=-1, epsilon=epsilon), mean, inverse]
    return [plus(b, b.Mul(b.cast(scaled, x.dtype), gamma), beta), mean, inverse]


def _divided_by_rms(b: Builder, x: Tensor, over: list[int], epsilon: float) -> tuple[Tensor, Tensor]:
    x = b.cast(x, _statistics_type(x))
    root = b.Sqrt(b.Add(_mean(b, b.Pow(x, np.array(2, x.dtype)), over), epsilon))
    return b.Div(x, root), b.Reciprocal(root)


def _mean(b: Builder, x: Tensor, over: list[int]) -> Tensor:
    """Over the last axes, which have these sizes. TensorRT 8.6 ignores the axes of opset 18's ReduceMean."""
    axes = list(range(-len(over), 0))
    return b.ReduceMean(x, axes=axes) if b.opset < 18 else b.Div(b.ReduceSum(x, axes=axes), math.prod(over))


def _statistics_type(x: Tensor) -> type:
    return np.float64 if x.dtype == np.float64 else np.float32
