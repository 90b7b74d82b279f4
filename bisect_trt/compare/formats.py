"""The number formats that a build may compute in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..model.graph import Node
from ..model.operators import PRODUCTS
from ..model.values import BFLOAT16, FLOAT16, HALF_TYPES


@dataclass(frozen=True)
class Format:
    """`unit` is the relative error that one operation is allowed, and `quantum` the smallest step near zero."""

    name: str
    mantissa: int
    unit: float
    quantum: float = 2.0**-126


# A GPU's fp32 kernels reorder sums and approximate functions, so they get 32 times the format's own 2^-24.
FP32 = Format("fp32", 23, 2.0**-19)
TF32 = Format("TF32", 10, 2.0**-11)
FP16 = Format("fp16", 10, 2.0**-11, 2.0**-24)
BF16 = Format("bf16", 7, 2.0**-8)
FP16_MAX = 65504.0


@dataclass(frozen=True)
class Precision:
    """`half` is the format that the build may use for tensors that the model declares as fp32."""

    tf32: bool = False
    half: Format | None = None

    def storage(self, dtype: np.dtype) -> Format:
        return {FLOAT16: FP16, BFLOAT16: BF16}.get(dtype, self.half or FP32)

    def operands(self, node: Node, dtype: np.dtype) -> Format:
        storage = self.storage(dtype)
        return TF32 if storage is FP32 and self.may_use_tf32(node, dtype) else storage

    def may_use_tf32(self, node: Node, dtype: np.dtype) -> bool:
        """True beside `half` too, since a build picks the format of each layer by its speed."""
        # Fused operators of other domains are mostly built around matrix products too.
        return self.tf32 and dtype not in HALF_TYPES and (node.op_type in PRODUCTS or bool(node.domain))
