"""Rotary position embeddings, from tables of cosines and sines."""

from ..builder import Builder
from .steps import Tensor, count_to, join_heads, size, split_heads


def rotary_embedding(
    b: Builder,
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor | None:
    """`position_ids` has each token's position, or only the first one's."""
    width, turned = size(b, x, -1), 2 * size(b, cos, 1)
    if rotary_embedding_dim not in (0, turned) or scale != 1:
        return None
    if len(position_ids.shape) < 2:
        position_ids = b.Add(b.Reshape(position_ids, [1, 1]), count_to(b, b.size(x, len(x.shape) - 2)))
    if len(x.shape) == 4:
        return rotate(b, x, width, position_ids, cos, sin, interleaved)
    heads = num_heads if rotary_embedding_dim else width // turned
    rotated = rotate(b, split_heads(b, x, heads, width), width // heads, position_ids, cos, sin, interleaved)
    return join_heads(b, rotated, width)


def rotate(
    b: Builder, x: Tensor, head_size: int, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int
) -> Tensor:
    """`x` is (batch, heads, sequence, head size). Channels past those that the tables cover stay as they are."""
    half = size(b, cos, 1)
    cos, sin = (b.Unsqueeze(b.Gather(table, positions), axes=[1]) for table in (cos, sin))
    bounds = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half, 1), (half, 2 * half, 1)]
    real, imaginary = (b.Slice(x, [start], [end], [3], [step]) for start, end, step in bounds)
    pair = [b.Sub(b.Mul(real, cos), b.Mul(imaginary, sin)), b.Add(b.Mul(imaginary, cos), b.Mul(real, sin))]
    if interleaved:
        pair = [b.Reshape(b.Concat(*(b.Unsqueeze(item, axes=[4]) for item in pair), axis=4), [0, 0, 0, 2 * half])]
    rest = [b.Slice(x, [2 * half], [head_size], [3])] if head_size > 2 * half else []
    return b.Concat(*pair, *rest, axis=3)
