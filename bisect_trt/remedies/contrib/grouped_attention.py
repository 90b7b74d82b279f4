"""GroupQueryAttention: causal attention in which heads share keys, and each row of a batch fills its own cache."""

import numpy as np

from ...model.spec import TensorSpec
from ..builder import Builder
from .attention import scaled_product
from .rotary import rotate
from .steps import Optional, Tensor, count_to, join_heads, lowest, size, split_heads


def group_query_attention(
    b: Builder,
    query: Tensor,
    key: Optional,
    value: Optional,
    past_key: Optional,
    past_value: Optional,
    last_keys: Tensor,
    total_length: Tensor,
    cos: Optional = None,
    sin: Optional = None,
    position_ids: Optional = None,
    attention_bias: Optional = None,
    head_sink: Optional = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
) -> list[Tensor]:
    """`last_keys` is the place of each row's last token. Only a prompt, which is all there is so far, is padded."""
    counts = [num_heads, kv_num_heads, kv_num_heads]
    head_size = size(b, query, 2) // (num_heads if key else sum(counts))
    if key:
        q, k, v = (split_heads(b, x, n, n * head_size) for x, n in zip((query, key, value), counts, strict=True))
    else:
        q, k, v = b.Split(split_heads(b, query, sum(counts), sum(counts) * head_size), split=counts, axis=1, outputs=3)

    new, total = b.size(query, 1), b.Reshape(b.cast(total_length, np.int64), np.zeros(0, np.int64))
    ends = b.Add(b.Reshape(b.cast(last_keys, np.int64), [-1, 1]), 1)
    is_prompt = b.Equal(new, total)
    starts = b.Where(is_prompt, b.constant(0, np.int64), b.Sub(ends, new))
    places = b.Add(starts, count_to(b, new))
    if do_rotary:
        positions = places
        if position_ids:
            positions = b.Where(is_prompt, b.Add(b.Slice(position_ids, [0, 0], [1, 1]), places), position_ids)
        q, k = (rotate(b, x, head_size, positions, cos, sin, rotary_interleaved) for x in (q, k))
    if past_key:
        k, v = _cached(b, [past_key, past_value], [k, v], starts, total, kv_num_heads, head_size)

    owners = np.arange(num_heads) * kv_num_heads // num_heads
    shared = [x if num_heads == kv_num_heads else b.Gather(x, owners, axis=1) for x in (k, v)]
    scores = scaled_product(b, q, shared[0], scale, head_size)
    if softcap:
        scores = b.Mul(b.Tanh(b.Div(scores, softcap)), softcap)
    keys = count_to(b, b.size(k, 2))
    if attention_bias:
        # The cache can be longer than the bias, but no query sees that far.
        covered = b.Where(b.Less(keys, b.size(attention_bias, 3)), keys, 0)
        scores = b.Add(scores, b.Gather(attention_bias, covered, axis=3))
    seen = _is_seen(b, keys, places, ends, causal, local_window_size)
    weights = _softmax(b, b.Where(seen, scores, lowest(q)), head_sink, smooth_softmax == 1)
    return [join_heads(b, b.MatMul(weights, shared[1]), num_heads * head_size), k, v]


def _cached(
    b: Builder, pasts: list[Tensor], news: list[Tensor], starts: Tensor, total: Tensor, heads: int, head_size: int
) -> list[Tensor]:
    """Each row's past up to its start, then the new tokens, then zeros. A buffer with room keeps its length."""
    held, new = b.size(pasts[0], 2), b.size(news[0], 2)
    if length := _declared_length(b, pasts[0]):
        slots = b.constant(np.arange(length), np.int64)
    else:
        slots = count_to(b, b.Add(total, b.Mul(b.cast(b.Greater(held, total), np.int64), b.Sub(held, total))))
    offsets = b.Unsqueeze(b.Sub(slots, starts), axes=[1, 3])
    used = b.Less(offsets, new)
    sources = b.Where(b.Less(offsets, 0), b.Unsqueeze(slots, axes=[1]), b.Where(used, b.Add(held, offsets), 0))
    sources, results = b.Expand(sources, [1, heads, 1, head_size]), []
    for past, item in zip(pasts, news, strict=True):
        picked = b.GatherElements(b.Concat(past, item, axis=2), sources, axis=2)
        results.append(b.Where(used, picked, 0))
    return results


def _declared_length(b: Builder, past: Tensor) -> int | None:
    """The length of the new cache, if the model's own outputs fix it. Then no input's value decides a shape."""
    made = {name for node in b.graph.consumers[past.name] for name in node.outputs[1:2]}
    shape = next((TensorSpec.of(info).shape for info in b.tensors.graph.outputs if info.name in made), None)
    return shape[2] if shape and isinstance(shape[2], int) and past.shape[2] else None


def _is_seen(b: Builder, keys: Tensor, places: Tensor, ends: Tensor, causal: int, window: int) -> Tensor:
    seen = b.Less(keys, b.Unsqueeze(ends, axes=[1, 3]))
    behind = b.Sub(b.Unsqueeze(places, axes=[1, 3]), keys)
    seen = b.And(seen, b.Greater(behind, -1)) if causal else seen
    return b.And(seen, b.Less(behind, window)) if window > 0 else seen


def _softmax(b: Builder, scores: Tensor, head_sink: Optional, smooth: bool) -> Tensor:
    """A sink is one more score, which takes its share and has no value. Smoothing is a sink of 0."""
    if not (head_sink or smooth):
        return b.Softmax(scores, axis=3)
    sink = b.Reshape(head_sink, [-1, 1, 1]) if head_sink else b.constant(0, scores.dtype)
    column = b.Expand(sink, b.Shape(b.Slice(scores, [0], [1], [3])))
    return b.Slice(b.Softmax(b.Concat(scores, column, axis=3), axis=3), [0], [-1], [3])
