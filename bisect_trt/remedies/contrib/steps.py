"""Small steps that several fused operators share."""

from typing import Any, TypeAlias

import ml_dtypes
import onnx_graphsurgeon as gs

from ..builder import Builder

Tensor: TypeAlias = gs.Variable
# An input that a node may leave out.
Optional = Any


class UnknownSize(Exception):
    """Inference leaves a size open, and the tensor lies in a body, where none is recorded."""


def size(b: Builder, tensor: Tensor, axis: int) -> int:
    """A size that weights fix, such as a head's. ONNX cannot infer past these nodes, so it may be the sample's."""
    try:
        return int(tensor.shape[axis] or b.tensors.sample(tensor.name).shape[axis])
    except KeyError:
        raise UnknownSize from None


def plus(b: Builder, x: Tensor, other: Optional) -> Tensor:
    return x if other is None else b.Add(x, other)


def count_to(b: Builder, end: Tensor) -> Tensor:
    return b.Range(0, end, 1)


def lowest(tensor: Tensor) -> float:
    return float(ml_dtypes.finfo(tensor.dtype).min)


def split_heads(b: Builder, x: Tensor, heads: int, width: int) -> Tensor:
    """From (batch, sequence, width) to (batch, heads, sequence, head size)."""
    return b.Transpose(b.Reshape(x, [0, 0, heads, width // heads]), perm=[0, 2, 1, 3])


def join_heads(b: Builder, x: Tensor, width: int) -> Tensor:
    return b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, width])
