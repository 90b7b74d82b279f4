"""Seeded inputs for a user who gave none."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..core.errors import InputError
from ..core.text import first_few, quoted, shape_text
from ..model.spec import TensorSpec
from . import limits
from .dtypes import portable_type
from .records import Sample
from .shapes import check_shape

SEED = 0


def random_sample(specs: Sequence[TensorSpec], hints: Mapping[str, tuple[int, ...]]) -> Sample:
    shapes = _choose_shapes(specs, hints)
    total = 0
    for spec in specs:
        size = math.prod(shapes[spec.name]) * np.dtype(spec.dtype).itemsize
        limits.check_size(f"Random data for {quoted(spec.name)}", size, limits.ARRAY_BYTES)
        total += size
    limits.check_size("Random data for this model", total, limits.TOTAL_BYTES)

    generator = np.random.default_rng(SEED)
    arrays = {spec.name: np.asarray(_values(spec, shapes[spec.name], generator)).astype(spec.dtype) for spec in specs}
    notices = [f"No --input was given, so the inputs are random (seed {SEED}). A fault may need real data to show."]
    chosen = [
        f"{quoted(spec.name)} {shape_text(shapes[spec.name])}"
        for spec in specs
        if spec.dynamic and spec.name not in hints
    ]
    if chosen:
        notices.append(f"Chose the dynamic shapes {first_few(chosen, 8)}. Set others with --opt-shapes.")
    return Sample("random data", arrays, notices)


def _choose_shapes(specs: Sequence[TensorSpec], hints: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    shapes = {spec.name: tuple(hints[spec.name]) for spec in specs if spec.name in hints}
    named: dict[str, int] = {}
    for spec in specs:
        if spec.name in shapes:
            check_shape(shapes[spec.name], spec, f"{quoted(spec.name)} in --opt-shapes")
            pairs = zip(spec.shape or (), shapes[spec.name], strict=False)
            named |= {size: given for size, given in pairs if isinstance(size, str)}

    # Higher ranks go first, because the place of an axis says more there.
    for spec in sorted((spec for spec in specs if spec.name not in shapes), key=lambda spec: -len(spec.shape or ())):
        if spec.shape is None:
            raise InputError(
                f"The model does not say how many axes {quoted(spec.name)} has, so there is no making up data for it. "
                "Give --input, or its shape with --opt-shapes."
            )
        sizes = []
        for axis, size in enumerate(spec.shape):
            usual = _usual_size(axis, spec.shape)
            sizes.append(named.setdefault(size, usual) if isinstance(size, str) else usual if size is None else size)
        shapes[spec.name] = tuple(sizes)
    return shapes


def _usual_size(axis: int, shape: tuple[int | str | None, ...]) -> int:
    if axis == 0:
        return 1 if len(shape) > 1 else 8
    if len(shape) < 4:
        return 8
    if axis == 1 and shape[-1] not in (1, 3, 4):
        return 3
    # Most image networks halve their input five times.
    return 32


def _values(spec: TensorSpec, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    dtype = np.dtype(spec.dtype)
    kind, name = portable_type(dtype).kind, spec.name.lower()
    if kind == "O":
        return np.array(["a", "b", "c"], dtype=object)[generator.integers(0, 3, shape)]
    if "mask" in name and kind in "biu":
        # A row with everything masked turns attention into NaN.
        return np.ones(shape, np.uint8)
    if kind in "fc":
        unsigned = dtype.name == "float8_e8m0fnu" or math.prod(shape) == 1
        values = generator.random(shape, np.float32)
        return values if unsigned else values * 2 - 1
    if dtype == np.uint8 and len(shape) >= 3:
        return generator.integers(0, 256, shape, np.uint8)
    if "type" in name or "segment" in name:
        # Some language models have a single token type.
        return np.zeros(shape, np.uint8)
    if math.prod(shape) == 1 or any(word in name for word in ("len", "size", "shape")):
        return np.ones(shape, np.uint8)
    return generator.integers(0, 2, shape, np.uint8)
