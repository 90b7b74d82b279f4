"""Turn one stored array into exactly what the model declares."""

from __future__ import annotations

import math

import numpy as np

from ..core.errors import InputError
from ..core.text import quoted, shape_text
from ..model.spec import TensorSpec
from . import limits
from .dtypes import convert, is_exact, portable_type, tidy, type_name
from .raw import decode_raw, other_readings, raw_layout
from .records import Entry
from .shapes import check_shape, fits, static_shape


def fit_input(entry: Entry, spec: TensorSpec, hint: tuple[int, ...] | None, notices: list[str]) -> np.ndarray:
    what = _describe(entry, spec)
    if entry.raw:
        array = _load_raw(entry, spec, hint, notices)
    else:
        if entry.shape is not None:
            check_shape(entry.shape, spec, what)
        array = _load(entry, what, notices)
    return _to_model_type(array, entry, spec, notices)


def fit_output(entry: Entry, spec: TensorSpec, lenient: bool, notices: list[str]) -> np.ndarray:
    """When `lenient`, whatever does not fit comes back untouched: it may be the very mistake to diagnose."""
    what = _describe(entry, spec)
    if entry.raw:
        try:
            array = _load_raw(entry, spec, None, notices)
        except InputError:
            if not lenient:
                raise
            return _load(entry, what, notices)
    else:
        if entry.shape is not None and not lenient and not _same_order(entry.shape, spec):
            check_shape(entry.shape, spec, what)
        array = _load(entry, what, notices)

    if not fits(array.shape, spec) and _same_order(array.shape, spec):
        notices.append(f"Reshaped {what} from {shape_text(array.shape)} to {shape_text(spec.shape)}.")
        array = array.reshape(static_shape(spec) or ())
    if not lenient:
        return _to_model_type(array, entry, spec, notices)

    remarks: list[str] = []
    try:
        converted = _to_model_type(array, entry, spec, remarks)
    except InputError:
        if portable_type(array.dtype).kind not in "biuf" or np.dtype(spec.dtype).kind == "O":
            raise
        return array
    # Rounding float32 to a narrower type would wipe out the bits that show a buffer read as the wrong type.
    if not fits(array.shape, spec) or (array.dtype == np.float32 and not is_exact(array, converted)):
        return array
    notices += remarks
    return converted


def _describe(entry: Entry, spec: TensorSpec) -> str:
    return f"{quoted(spec.name)} in {entry.origin}"


def _same_order(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    """Whether `shape` is the model's but for being flat or for axes of size 1, which programs drop freely."""
    wanted = static_shape(spec)
    if wanted is None or math.prod(wanted) != math.prod(shape):
        return False
    sizes = [size for size in shape if size != 1]
    return len(sizes) <= 1 or sizes == [size for size in wanted if size != 1]


def _load(entry: Entry, what: str, notices: list[str]) -> np.ndarray:
    limits.check_size(what, entry.size_in_bytes, limits.ARRAY_BYTES)
    array = entry.load()
    if not array.dtype.isnative:
        notices.append(f"Converted {what} from big-endian byte order.")
    if not array.flags.c_contiguous:
        layout = "Fortran order" if array.flags.f_contiguous else "a strided view"
        notices.append(f"Converted {what} from {layout} to C order.")
    return tidy(array)


def _load_raw(entry: Entry, spec: TensorSpec, hint: tuple[int, ...] | None, notices: list[str]) -> np.ndarray:
    what = _describe(entry, spec)
    if entry.shape is not None:
        check_shape(entry.shape, spec, what)
        hint = entry.shape
    elif hint is not None:
        check_shape(hint, spec, f"{quoted(spec.name)} in --opt-shapes")
    dtype, shape = raw_layout(entry.size_in_bytes, spec, hint, what)
    notice = f"Read {what} as raw {type_name(dtype)} values of shape {shape_text(shape)}."
    if hint is None and static_shape(spec) is None and (others := other_readings(entry.size_in_bytes, spec)):
        notice += (
            f" That assumes the model's type: the same bytes also fit {' or '.join(others)}."
            " To be sure, give the shape with --opt-shapes, or use np.save."
        )
    notices.append(notice)
    return tidy(decode_raw(_load(entry, what, notices), dtype, shape))


def _to_model_type(array: np.ndarray, entry: Entry, spec: TensorSpec, notices: list[str]) -> np.ndarray:
    what, dtype = _describe(entry, spec), np.dtype(spec.dtype)
    converted = convert(array, dtype, what)
    if entry.text or type_name(array.dtype) == type_name(dtype):
        return converted
    # An npz file has no better way to hold bfloat16 than float32, so that deserves no notice.
    if array.dtype != portable_type(dtype) or not is_exact(array, converted):
        unscaled = ", without scaling it" if array.dtype == np.uint8 and portable_type(dtype).kind == "f" else ""
        notices.append(f"Converted {what} from {type_name(array.dtype)} to {type_name(dtype)}{unscaled}.")
    return converted
