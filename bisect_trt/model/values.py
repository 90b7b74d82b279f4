"""Tensor values as the reference holds them."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALF_TYPES = (FLOAT16, BFLOAT16)


class Value(NamedTuple):
    """`dtype` is the type in the model. fp16 and bf16 `data` is held as fp32, so it neither rounds nor overflows.

    `data` is a list for a sequence, and None for an empty optional.
    """

    data: Any
    dtype: np.dtype

    @classmethod
    def of(cls, data: Any, dtype: np.dtype | None = None) -> Value:
        if isinstance(data, np.generic):
            data = np.asarray(data)
        if isinstance(data, np.ndarray):
            return cls(widen(data), data.dtype if dtype is None else dtype)
        if isinstance(data, list) and data and isinstance(data[0], np.ndarray):
            return cls([widen(item) for item in data], data[0].dtype if dtype is None else dtype)
        return cls(data, FLOAT32 if dtype is None else dtype)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.data, np.ndarray)

    @property
    def is_float(self) -> bool:
        return self.is_tensor and self.data.dtype in (FLOAT32, np.float64)

    def narrow(self) -> np.ndarray:
        """The tensor in the model's own type."""
        with np.errstate(all="ignore"):
            return np.asarray(self.data).astype(self.dtype, copy=False)


def widen(array: np.ndarray) -> np.ndarray:
    return array.astype(FLOAT32) if array.dtype in HALF_TYPES else array


def is_packed(dtype: np.dtype) -> bool:
    """Whether this is one of the 8-bit float and sub-byte types, which runtimes' Python APIs cannot pass."""
    return dtype.type.__module__ == "ml_dtypes" and dtype != BFLOAT16


def element_type(dtype: np.dtype) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def largest(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    if not array.size or array.dtype.kind not in "fiu":
        return 0.0
    peak = max(abs(float(array.max())), abs(float(array.min())))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))
