"""The optimisation profile: --min-shapes, --opt-shapes and --max-shapes, spelt as for trtexec."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from ..config.values import matches
from ..core.errors import InputError
from ..core.text import listing, quoted, shape_text
from .case import Case, Profile, Shape
from .graph import Graph
from .spec import TensorSpec

FLAGS = ("--min-shapes", "--opt-shapes", "--max-shapes")
_ENTRY = re.compile(r"\s*(?:'(?P<quoted>.+?)'|(?P<plain>[^,]+?)):(?P<shape>\d+(?:x\d+)*|scalar)\s*(?:,|$)")


def parse_shapes(text: str | None, flag: str, specs: Sequence[TensorSpec]) -> dict[str, Shape]:
    names = [spec.name for spec in specs]
    shapes: dict[str, Shape] = {}
    position = 0
    while text and position < len(text):
        match = _ENTRY.match(text, position)
        if not match:
            raise InputError(f"{flag} cannot be {quoted(text)}. Write it as name:1x3x224x224,other:1x8.")
        name = match["quoted"] or match["plain"]
        if name not in names and f"{name}:0" in names:
            name += ":0"
        named = [name] if name in names else [other for other in names if matches(name, other)]
        if not named:
            raise InputError(f"{flag} names {quoted(name)}, which is no input. The inputs are {listing(names)}.")
        shape = () if match["shape"] == "scalar" else tuple(map(int, match["shape"].split("x")))
        shapes = shapes | {name: shape} if name in names else dict.fromkeys(named, shape) | shapes
        position = match.end()
    return shapes


def holds_shape(spec: TensorSpec, bounds: Shape) -> bool:
    """Whether a profile entry bounds the values of a shape tensor, as in trtexec, rather than an input's shape."""
    integer = spec.dtype is not None and spec.dtype.kind == "i"
    return integer and spec.shape in ((len(bounds),), ()) and bounds != spec.shape


def make_profile(
    given: Sequence[Mapping[str, Shape]], specs: Sequence[TensorSpec], feeds: Mapping[str, np.ndarray]
) -> Profile:
    """Fill the bounds that were not given from the data, and check that the data lies within them."""
    profile: Profile = {}
    for spec in specs:
        bounds = [shapes.get(spec.name) for shapes in given]
        known = [bound for bound in bounds if bound is not None]
        if not known:
            continue
        values = holds_shape(spec, known[0])
        actual = tuple(map(int, feeds[spec.name].reshape(-1))) if values else feeds[spec.name].shape
        fixed = () if values else spec.shape or ()
        for flag, bound in zip(FLAGS, bounds, strict=True):
            if bound is not None and (
                len(bound) != len(actual)
                or any(isinstance(size, int) and size != wanted for size, wanted in zip(fixed, bound, strict=False))
            ):
                raise InputError(
                    f"{flag} gives {quoted(spec.name)} the shape {shape_text(bound)}, but the model wants "
                    f"{shape_text(spec.shape)}. Only its dynamic sizes can vary."
                )
        best = bounds[1] or actual
        low = bounds[0] or tuple(map(min, actual, best))
        high = bounds[2] or tuple(map(max, actual, best))
        for label, shape in (("data", actual), ("--opt-shapes", best)):
            if not all(least <= size <= most for least, size, most in zip(low, shape, high, strict=True)):
                raise InputError(
                    f"The {label} for {quoted(spec.name)} is {shape_text(shape)}, outside the profile of "
                    f"{shape_text(low)} to {shape_text(high)}. Change --min-shapes or --max-shapes."
                )
        if spec.dynamic or values:
            profile[spec.name] = (low, best, high)
    return profile


def full_profile(graph: Graph, profile: Profile, feeds: Mapping[str, np.ndarray]) -> Profile:
    """With bounds for every dynamic input. Those that had none are fixed to their data's shape."""
    dynamic = [spec.name for spec in map(TensorSpec.of, graph.inputs) if spec.dynamic]
    return {name: (feeds[name].shape,) * 3 for name in dynamic} | profile


def feeds_at(case: Case, index: int) -> dict[str, np.ndarray]:
    """The case's data, repeated or cut to its profile's min (0), opt (1) or max (2)."""
    feeds = dict(case.feeds)
    for spec in map(TensorSpec.of, case.graph.inputs):
        if spec.name in case.profile:
            bound, array = case.profile[spec.name][index], feeds[spec.name]
            values = holds_shape(spec, bound)
            feeds[spec.name] = np.array(bound, array.dtype).reshape(array.shape) if values else np.resize(array, bound)
    return feeds
