"""Bring an array to the model's element type, and refuse when that would change what it means."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ..core.errors import InputError
from ..core.text import printable


def type_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OUST" else printable(dtype.name)


def is_extension(dtype: np.dtype) -> bool:
    """Whether the type comes from ml_dtypes, so that numpy alone can neither store nor read it."""
    return dtype.type.__module__.startswith("ml_dtypes")


def portable_type(dtype: np.dtype) -> np.dtype:
    """The plain numpy type that holds every value of `dtype`."""
    if not is_extension(dtype):
        return dtype
    if dtype.name.startswith("int"):
        return np.dtype(np.int8)
    return np.dtype(np.uint8 if dtype.name.startswith("uint") else np.float32)


def bits_of(dtype: np.dtype) -> int:
    if not is_extension(dtype):
        return dtype.itemsize * 8
    return (ml_dtypes.finfo(dtype) if portable_type(dtype).kind == "f" else ml_dtypes.iinfo(dtype)).bits


def tidy(array: np.ndarray) -> np.ndarray:
    """C order and native bytes. Unlike np.ascontiguousarray, this leaves a scalar without axes."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype=dtype, order="C")


def convert(array: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    """`array`, which is tidy, as `dtype`. Only floating-point values may be rounded."""
    if dtype.kind == "O":
        return _to_strings(array, what)
    if array.dtype == dtype:
        return array
    if (
        array.dtype.type is np.void
        and not array.dtype.names
        and is_extension(dtype)
        and array.itemsize == dtype.itemsize
    ):
        # np.save writes bfloat16 and its kin as nameless bytes.
        return array.view(dtype)

    values = array.astype(portable_type(array.dtype), copy=False)
    kind = portable_type(dtype).kind
    if values.dtype.kind not in ("biufc" if kind == "c" else "biuf"):
        raise InputError(
            f"{what} holds {type_name(array.dtype)} values, but the model has {type_name(dtype)}. "
            f"Save it as {type_name(portable_type(dtype))}."
        )
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        changed = _changed_values(values, converted)
    if changed.any():
        raise InputError(
            f"{what} is {type_name(array.dtype)}, and converting it to the model's {type_name(dtype)} would change "
            f"{np.count_nonzero(changed):,} of its values, such as {values.flat[int(changed.argmax())]}. "
            f"Check that it is the right array, and convert it yourself if so."
        )
    return converted


def is_exact(array: np.ndarray, converted: np.ndarray) -> bool:
    """Whether a conversion between numeric types rounded nothing."""
    return np.array_equal(array, converted.astype(array.dtype), equal_nan=array.dtype.kind == "f")


def _changed_values(values: np.ndarray, converted: np.ndarray) -> np.ndarray:
    result = converted.astype(portable_type(converted.dtype), copy=False)
    if values.dtype.kind in "fc" and result.dtype.kind in "fc":
        return np.asarray(np.isfinite(values) != np.isfinite(result))
    # The way back catches what a comparison in float64 rounds away, and the comparison catches a wrapped sign.
    return np.asarray((result.real.astype(values.dtype) != values) | (result != values))


def _to_strings(array: np.ndarray, what: str) -> np.ndarray:
    items = array.ravel().tolist()
    if array.dtype.kind not in "OUST" or not all(isinstance(item, str | bytes) for item in items):
        raise InputError(
            f"{what} does not hold text, but the model has strings. Save it as np.array([...], dtype=str)."
        )
    try:
        texts = [item.decode() if isinstance(item, bytes) else item for item in items]
    except UnicodeDecodeError:
        raise InputError(f"{what} holds bytes that are not UTF-8. Save it as np.array([...], dtype=str).") from None
    return np.array(texts, dtype=object).reshape(array.shape)
