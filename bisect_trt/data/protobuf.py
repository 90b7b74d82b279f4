"""The serialised TensorProto files of an ONNX `test_data_set_*` folder."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..core.errors import InputError
from ..core.text import quoted, shape_text
from . import limits
from .records import Entry, Role


def protobuf_entry(path: Path, role: Role) -> Entry:
    origin = quoted(str(path))
    limits.check_size(origin, path.stat().st_size, limits.PROTOBUF_BYTES)
    not_a_tensor = InputError(
        f"{origin} is truncated, or is not an ONNX tensor. Write it with onnx.save_tensor, or use np.save."
    )
    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
    except DecodeError:
        raise not_a_tensor from None
    shape = tuple(tensor.dims)
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() or any(size < 0 for size in shape):
        raise not_a_tensor
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(f"{origin} keeps its values in another file, which is not followed. Save them inside it.")
    limits.check_count(origin, len(shape), limits.AXES, "axes")

    def load() -> np.ndarray:
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError):
            raise InputError(
                f"{origin} does not hold the {shape_text(shape)} values it declares. Save it again."
            ) from None

    numbered = re.fullmatch(rf"{role}_([0-9]{{1,9}})", path.stem)
    size = math.prod(shape) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    # Protobuf hands back bytes for a name that is not UTF-8.
    name = tensor.name if isinstance(tensor.name, str) else ""
    return Entry(
        name or path.stem, origin, shape, size, load, slot=int(numbered[1]) if numbered else None, loose=not name
    )
