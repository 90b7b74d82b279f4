"""Which format a build may use for each tensor and node."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..core.formats import BF16, FP16, FP32, TF32, Format
from ..model.graph import Node
from ..model.operators import PRODUCTS
from ..model.values import BFLOAT16, FLOAT16, HALF_TYPES


@dataclass(frozen=True)
class Precision:
    """`half` is the format that the build may use for tensors that the model declares as fp32.

    The nodes named in `held` are in fp32 whatever the rest is, so they cannot lose range.
    With `int8_activations`, a product with quantised weights may round its other operand to int8, as ONNX Runtime does.
    """

    tf32: bool = False
    half: Format | None = None
    held: frozenset[str] = frozenset()
    int8_activations: bool = False

    def storage(self, dtype: np.dtype) -> Format:
        return {FLOAT16: FP16, BFLOAT16: BF16}.get(dtype, self.half or FP32)

    def operands(self, node: Node, dtype: np.dtype) -> Format:
        storage = self.storage(dtype)
        return TF32 if storage is FP32 and self.may_use_tf32(node, dtype) else storage

    def may_use_tf32(self, node: Node, dtype: np.dtype) -> bool:
        """True beside `half` too, since a build picks the format of each layer by its speed."""
        # Fused operators of other domains are mostly built around matrix products too.
        return self.tf32 and dtype not in HALF_TYPES and (node.op_type in PRODUCTS or bool(node.domain))
