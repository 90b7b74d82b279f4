"""Matches a nearest or linear Resize at any sizes, even those that depend on the data.

Each pixel's place in the input is a fraction of two integers, so no rounding on the GPU can pick the wrong neighbour.
ONNX Runtime works it out in floats, so at an exact tie its nearest pixel can be the other one.
"""

from fractions import Fraction
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite

_TRANSFORMS = ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
_LARGEST_DENOMINATOR = 4096


@node_rewrite("Resize", "Replaced {} with Gathers of the pixels that it reads, whose places are worked out as it runs.")
def resize_by_coordinates(node: gs.Node, b: Builder) -> gs.Variable | None:
    attrs, (x, _, scales, sizes) = node.attrs, b.inputs(node, 4)
    mode, transform = attrs.get("mode", "nearest"), attrs.get("coordinate_transformation_mode", "half_pixel")
    plain = not attrs.get("antialias") and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    known = mode == "nearest" or (mode == "linear" and x.dtype.kind == "f")
    factors = b.value(scales) if sizes is None else None
    if b.opset < 11 or not plain or not known or transform not in _TRANSFORMS or (sizes is None and factors is None):
        return None
    result, rank = x, len(x.shape)
    for at, axis in enumerate(item % rank for item in attrs.get("axes", range(rank))):
        same_size = bool(x.shape[axis]) and x.shape[axis] == node.outputs[0].shape[axis]
        unchanged = same_size if factors is None else factors[at] == 1
        if unchanged:
            continue
        before = b.size(x, axis)
        if factors is None:
            after = b.Gather(sizes, at)
            ratio = after, before
        else:
            scale = Fraction(float(factors[at])).limit_denominator(_LARGEST_DENOMINATOR)
            if np.float32(scale) != factors[at]:
                return None
            after = b.cast(b.Mul(b.cast(before, np.float32), factors[at]), np.int64)
            ratio = b.constant(scale.numerator, np.int64), b.constant(scale.denominator, np.int64)
        top, bottom = _coordinates(b, transform, before, after, *ratio)
        last = b.Sub(before, 1)
        if mode == "nearest":
            nearest = _rounded(b, attrs.get("nearest_mode", "round_prefer_floor"), top, bottom)
            result = b.Gather(result, _least(b, nearest, last), axis=axis)
            continue
        low = b.Div(top, bottom)
        share = b.Div(b.cast(b.Sub(top, b.Mul(low, bottom)), np.float32), b.cast(bottom, np.float32))
        share = b.Reshape(b.cast(share, x.dtype), np.array([-1] + [1] * (rank - axis - 1)))
        left, right = (b.Gather(result, _least(b, index, last), axis=axis) for index in (low, b.Add(low, 1)))
        result = b.Add(b.Mul(left, b.Sub(1, share)), b.Mul(right, share))
    return result


def _coordinates(b: Builder, transform: str, before: Any, after: Any, up: Any, down: Any) -> tuple[Any, Any]:
    """Each output pixel's place in the input, from 0 up, as numerators and a denominator. The scale is up / down."""
    pixels = b.Range(0, after, 1)
    if transform == "asymmetric":
        return b.Mul(pixels, down), up
    if transform == "align_corners":
        return b.Mul(pixels, b.Sub(before, 1)), b.Where(b.Less(after, 2), after, b.Sub(after, 1))
    top = b.Sub(b.Mul(b.Add(b.Mul(pixels, 2), 1), down), up)
    at_start = b.Less(top, 0) if transform == "half_pixel" else b.Or(b.Less(top, 0), b.Less(after, 2))
    return b.Where(at_start, 0, top), b.Mul(up, 2)


def _rounded(b: Builder, rounding: str, top: Any, bottom: Any) -> Any:
    if rounding == "floor":
        return b.Div(top, bottom)
    if rounding == "ceil":
        return b.Div(b.Add(top, b.Sub(bottom, 1)), bottom)
    half = bottom if rounding == "round_prefer_ceil" else b.Sub(bottom, 1)
    return b.Div(b.Add(b.Mul(top, 2), half), b.Mul(bottom, 2))


def _least(b: Builder, first: Any, second: Any) -> Any:
    """Min takes no integers before opset 12."""
    return b.Where(b.Less(first, second), first, second)
