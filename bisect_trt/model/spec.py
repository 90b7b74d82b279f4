"""What a model declares about one of its inputs or outputs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx


@dataclass(frozen=True)
class TensorSpec:
    """`dtype` is None for anything but a typed tensor. A dynamic size is its name, or None when it has none."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> TensorSpec:
        tensor = info.type.tensor_type
        known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if known else None
        if not tensor.HasField("shape"):
            return cls(info.name, dtype, None)
        sizes = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
            for dim in tensor.shape.dim
        )
        return cls(info.name, dtype, sizes)

    @property
    def dynamic(self) -> bool:
        return self.shape is None or any(not isinstance(size, int) for size in self.shape)
