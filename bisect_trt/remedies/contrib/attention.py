"""Attention and MultiHeadAttention. Inside, queries, keys and values are (batch, heads, sequence, head size)."""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder
from .steps import Optional, Tensor, count_to, join_heads, lowest, plus, size, split_heads


def attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Optional = None,
    mask: Optional = None,
    past: Optional = None,
    attention_bias: Optional = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Tensor] | None:
    """It projects its own input, and its cache has the keys and the values in one tensor."""
    if mask and len(mask.shape) > 3:
        return None
    widths = list(qkv_hidden_sizes) or [size(b, weights, 1) // 3] * 3
    projected = b.Split(plus(b, b.MatMul(x, weights), bias), split=widths, axis=2, outputs=3)
    q, k, v = (split_heads(b, item, num_heads, width) for item, width in zip(projected, widths, strict=True))
    if past:
        k, v = (b.Concat(b.Gather(past, index), new, axis=2) for index, new in enumerate((k, v)))
    scores = plus(b, scaled_product(b, q, k, scale, widths[0] // num_heads), attention_bias)
    scores = plus(b, scores, _mask(b, q, k, mask, x, unidirectional, mask_filter_value))
    present = b.Concat(b.Unsqueeze(k, axes=[0]), b.Unsqueeze(v, axes=[0]), axis=0)
    return [join_heads(b, b.MatMul(b.Softmax(scores, axis=3), v), widths[2]), present]


def multi_head_attention(
    b: Builder,
    query: Tensor,
    key: Optional = None,
    value: Optional = None,
    bias: Optional = None,
    mask: Optional = None,
    attention_bias: Optional = None,
    past_key: Optional = None,
    past_value: Optional = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Tensor]:
    operands = [item for given in (query, key, value) if given for item in _by_head(b, given, num_heads)]
    widths = [width for _, width in operands]
    q, k, v = (tensor for tensor, _ in operands)
    if bias:
        shares = [b.Reshape(item, [num_heads, 1, -1]) for item in b.Split(bias, split=widths, axis=0, outputs=3)]
        q = b.Add(q, shares[0])
        # Keys and values that come by head are a cache, which has its bias already.
        if key is None or len(key.shape) != 4:
            k, v = b.Add(k, shares[1]), b.Add(v, shares[2])
    if past_key:
        k, v = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)
    scores = plus(b, scaled_product(b, q, k, scale, widths[0] // num_heads), attention_bias)
    scores = plus(b, scores, _mask(b, q, k, mask, query, unidirectional, mask_filter_value))
    return [join_heads(b, b.MatMul(b.Softmax(scores, axis=3), v), widths[2]), k, v, scores]


def scaled_product(b: Builder, q: Tensor, k: Tensor, scale: float, head_size: int) -> Tensor:
    """The queries are scaled first, so that the product stays within fp16's range."""
    return b.MatMul(b.Mul(q, scale or head_size**-0.5), b.Transpose(k, perm=[0, 1, 3, 2]))


def _by_head(b: Builder, x: Tensor, heads: int) -> list[tuple[Tensor, int]]:
    """The operands in an input, each with its width. A packed one is (batch, sequence, heads, operands, head size)."""
    last = size(b, x, -1)
    if len(x.shape) == 3:
        return [(split_heads(b, x, heads, last), last)]
    if len(x.shape) == 4:
        return [(x, heads * last)]
    return [(b.Transpose(b.Gather(x, at, axis=3), perm=[0, 2, 1, 3]), heads * last) for at in range(size(b, x, 3))]


def _mask(b: Builder, q: Tensor, k: Tensor, mask: Optional, x: Tensor, causal: int, filled: float) -> Optional:
    """What is added to the scores. Padding is only pushed down, so a row that is all padding still has a result."""
    keys = count_to(b, b.size(k, 2))
    added = zero = b.constant(0, q.dtype)
    if mask:
        added = b.Where(_is_padding(b, mask, x, keys), b.constant(max(filled, lowest(q)), q.dtype), zero)
    if causal:
        queries = b.Add(count_to(b, b.size(q, 2)), b.Sub(b.size(k, 2), b.size(q, 2)))
        added = b.Where(b.Greater(keys, b.Unsqueeze(queries, axes=[1])), b.constant(lowest(q), q.dtype), added)
    return None if added is zero else added


def _is_padding(b: Builder, mask: Tensor, x: Tensor, keys: Tensor) -> Tensor:
    """A mask has a 0 for each padded key or, as a vector, where each row ends, and then perhaps where each starts."""
    if len(mask.shape) > 1:
        return b.Unsqueeze(b.Less(mask, 1), axes=[1, 2][: 4 - len(mask.shape)])
    length, batch, bounds = size(b, mask, 0), size(b, x, 0), b.cast(mask, np.int64)
    if length == 2 * batch:
        ends, starts = (b.Gather(b.Reshape(bounds, [2, -1, 1, 1, 1]), row) for row in range(2))
        return b.Or(b.Less(keys, starts), b.Not(b.Less(keys, ends)))
    if length != batch:  # The lengths are followed by two lists of offsets, each with one entry more.
        bounds = b.Slice(bounds, [0], b.Div(b.Shape(bounds), 3))
    return b.Not(b.Less(keys, b.Reshape(bounds, [-1, 1, 1, 1])))
