"""The Gelu family. The standard Gelu is too new for TensorRT 8.6, and for most of these models' opsets."""

import math

from ..builder import Builder
from .steps import Optional, Tensor, plus


def gelu(b: Builder, x: Tensor, bias: Optional = None) -> Tensor:
    x = plus(b, x, bias)
    return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1)), 0.5)


def fast_gelu(b: Builder, x: Tensor, bias: Optional = None) -> Tensor:
    x = plus(b, x, bias)
    inner = b.Mul(b.Add(x, b.Mul(b.Mul(b.Mul(x, 0.044715), x), x)), math.sqrt(2 / math.pi))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1))


def quick_gelu(b: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return b.Mul(x, b.Sigmoid(b.Mul(x, alpha)))
