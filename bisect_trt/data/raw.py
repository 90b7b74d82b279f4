"""Untyped bytes, as `trtexec --loadInputs` reads them and a C++ program dumps them: little-endian, in C order."""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from ..core.errors import InputError
from ..core.text import counted, quoted, shape_text
from ..model.spec import TensorSpec
from .dtypes import bits_of, type_name
from .records import Entry
from .shapes import static_shape

# How `trtexec --dumpRawBindingsToFile` names a file, such as logits.output.1.1000.fp32.raw.
_DUMP_NAME = re.compile(r"(?P<name>.+)\.(?:input|output)\.(?P<sizes>[0-9]+(?:\.[0-9]+)*)?\.(?P<type>\w+)\.raw")
_DUMP_TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16, "int32": np.int32, "int64": np.int64}
# What programs write by mistake for a tensor of each kind. An image is often left as uint8, and a mask as float32.
_COMMON_FLOATS = ("float64", "float32", "float16", "uint8")
_COMMON_INTEGERS = ("int64", "int32", "uint8", "float32")


def raw_entry(path: Path) -> Entry:
    size = path.stat().st_size
    entry = Entry(path.stem, quoted(str(path)), None, size, lambda: np.fromfile(path, np.uint8), raw=True, loose=True)
    dump = _DUMP_NAME.fullmatch(path.name)
    if dump is None:
        return entry
    shape = tuple(int(length) for length in re.findall(r"[0-9]+", dump["sizes"] or ""))
    entry = replace(entry, key=dump["name"], shape=shape)
    dtype = np.dtype(_DUMP_TYPES.get(dump["type"], np.uint8))
    if dump["type"] not in _DUMP_TYPES or not size or size != math.prod(shape) * dtype.itemsize:
        return entry
    return replace(entry, raw=False, load=lambda: np.fromfile(path, dtype).reshape(shape))


def raw_layout(
    size: int, spec: TensorSpec, hint: tuple[int, ...] | None, what: str
) -> tuple[np.dtype, tuple[int, ...]]:
    """The type and shape that `size` bytes must have."""
    dtype = np.dtype(spec.dtype)
    if dtype.kind == "O":
        raise InputError(f"{what} is raw bytes, which cannot hold the model's strings. Save it with np.save.")
    shape = hint if hint is not None else static_shape(spec)
    if shape is None:
        return dtype, _solve_shape(size, spec, what)

    count = math.prod(shape)
    wanted = (count * bits_of(dtype) + 7) // 8
    if size == wanted:
        return dtype, shape
    if dtype == np.int64 and size == count * 4:
        # TensorRT 8 narrows int64 bindings, so the files made for it hold int32.
        return np.dtype(np.int32), shape
    if count and size % count == 0 and size // count in (1, 2, 4, 8):
        advice = f"That is {counted(size // count, 'byte')} a value, so it may hold another type: write it with"
        advice += f" array.astype('{dtype.name}').tofile(path), or use np.save, which records the type."
    else:
        advice = "Check its shape and type, or use np.save, which records both."
    raise InputError(
        f"{what} has {size:,} raw bytes, but {shape_text(shape)} {type_name(dtype)} takes {wanted:,}. {advice}"
    )


def other_readings(size: int, spec: TensorSpec) -> list[str]:
    """The common types and shapes that `size` bytes fit just as well, when a dynamic size follows from the length."""
    own = np.dtype(spec.dtype)
    readings = []
    for dtype in map(np.dtype, _COMMON_INTEGERS if own.kind in "iub" else _COMMON_FLOATS):
        if dtype != own:
            with contextlib.suppress(InputError):
                readings.append(f"{shape_text(_solve_shape(size, replace(spec, dtype=dtype), ''))} {dtype.name}")
    return readings


def decode_raw(data: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    if bits_of(dtype) < 8:
        packed = onnx.TensorProto(
            data_type=onnx.helper.np_dtype_to_tensor_dtype(dtype), dims=shape, raw_data=data.tobytes()
        )
        return onnx.numpy_helper.to_array(packed)
    if dtype.kind == "b":
        return (data != 0).reshape(shape)
    return data.view(dtype).reshape(shape)


def _solve_shape(size: int, spec: TensorSpec, what: str) -> tuple[int, ...]:
    declared = spec.shape or ()
    fixed = [length for length in declared if isinstance(length, int)]
    if len(declared) - len(fixed) != 1:
        raise InputError(
            f"{what} is raw bytes, and the model's shape {shape_text(spec.shape)} leaves its sizes ambiguous. "
            "Give the shape with --opt-shapes, or use np.save, which records it."
        )
    dtype = np.dtype(spec.dtype)
    step = math.prod(fixed) * bits_of(dtype)
    if not size or not step or size * 8 % step:
        raise InputError(
            f"{what} has {size:,} raw bytes, which fit no {shape_text(spec.shape)} {type_name(dtype)} tensor. "
            "Check its shape and type, or use np.save, which records both."
        )
    return tuple(length if isinstance(length, int) else size * 8 // step for length in declared)
