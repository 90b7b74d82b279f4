"""Check a shape against the model's, and say what a wrong one looks like."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core.errors import InputError
from ..core.text import shape_text
from ..model.spec import TensorSpec


def fits(shape: Sequence[int], spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    return len(shape) == len(spec.shape) and all(
        size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, spec.shape, strict=True)
    )


def static_shape(spec: TensorSpec) -> tuple[int, ...] | None:
    return None if spec.dynamic else tuple(size for size in spec.shape or () if isinstance(size, int))


def check_shape(shape: tuple[int, ...], spec: TensorSpec, what: str) -> None:
    if not fits(shape, spec):
        raise InputError(
            f"{what} has shape {shape_text(shape)}, but the model has {shape_text(spec.shape)}. {_advice(shape, spec)}"
        )


def _advice(shape: tuple[int, ...], spec: TensorSpec) -> str:
    if fits((1, *shape), spec):
        return "The batch axis seems to be missing: add it with array[None]."
    if shape[:1] == (1,) and fits(shape[1:], spec):
        return "It has an extra leading axis: drop that with array[0]."
    for candidate, start in ((shape, "array"), ((1, *shape), "array[None]")):
        axes = range(len(candidate))
        if len(axes) < 3:
            continue
        for order, found, wanted in (((0, axes[-1], *axes[1:-1]), "NHWC", "NCHW"), ((0, *axes[2:], 1), "NCHW", "NHWC")):
            if fits([candidate[axis] for axis in order], spec):
                looks = f"It looks like {found} where {wanted} is wanted" if len(axes) > 3 else "Two axes seem swapped"
                batch = "" if candidate is shape else ", and the batch axis is missing"
                return f"{looks}{batch}: use {start}.transpose{order}."
    if shape and spec.shape and (fits(shape[1:], spec) or fits((1, *shape[1:]), spec)):
        return "If its first axis counts samples, save each sample in a file of its own and give them all."
    wanted_shape = static_shape(spec)
    if wanted_shape is not None and math.prod(wanted_shape) == math.prod(shape):
        return f"It has the right number of values: if they are in the right order, use array.reshape({wanted_shape})."
    return "Check that the data was made for this model."
