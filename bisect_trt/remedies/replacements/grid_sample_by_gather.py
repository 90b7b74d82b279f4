"""Matches a linear or nearest GridSample of any rank."""

import itertools
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


class _Tap(NamedTuple):
    place: gs.Variable
    weight: gs.Variable
    inside: gs.Variable


@node_rewrite("GridSample", "Replaced {} with a Gather of each corner, and their weighted sum.")
def grid_sample_by_gather(node: gs.Node, b: Builder) -> gs.Variable | None:
    (x, grid), mode = node.inputs, node.attrs.get("mode", "linear")
    if "cubic" in mode or x.dtype.kind in "iub":
        return None
    rank = len(x.shape) - 2
    points = b.Reshape(b.cast(grid, np.float32), [0, 1, -1, rank])
    # The grid names the last axis first.
    axes = [_taps(node, b, b.Gather(points, rank - 1 - axis, axis=3), b.size(x, axis + 2)) for axis in range(rank)]
    flat = b.Reshape(x, [0, 0, -1])
    terms = []
    for corner in itertools.product(*axes):
        index = corner[0].place
        for axis in range(1, rank):
            index = b.Add(b.Mul(index, b.size(x, axis + 2)), corner[axis].place)
        index = b.Expand(index, b.Concat(b.size(x, [0, 1]), [1], axis=0))
        pixels, weight = b.GatherElements(flat, index, axis=2), reduce(b.Mul, [tap.weight for tap in corner])
        if node.attrs.get("padding_mode", "zeros") == "zeros":
            # A weight of 0 would turn an inf on the border into NaN outside it.
            pixels = b.Where(reduce(b.And, [tap.inside for tap in corner]), pixels, 0)
        terms.append(b.Mul(pixels, b.cast(weight, x.dtype)))
    return b.Reshape(reduce(b.Add, terms), b.Concat(b.size(x, [0, 1]), b.size(grid, list(range(1, rank + 1))), axis=0))


def _taps(node: gs.Node, b: Builder, point: gs.Variable, size: gs.Variable) -> list[_Tap]:
    """The pixels that each point reads along one axis, with their weights."""
    padding, size = node.attrs.get("padding_mode", "zeros"), b.cast(size, np.float32)
    if padding == "reflection":
        shifted = b.Sub(point, 1)
        point = b.Sub(b.Abs(b.Sub(b.Sub(shifted, b.Mul(b.Floor(b.Div(shifted, 4)), 4)), 2)), 1)
    last = b.Sub(size, 1)
    if node.attrs.get("align_corners"):
        point = b.Mul(b.Div(b.Add(point, 1), 2), last)
    else:
        point = b.Div(b.Sub(b.Mul(b.Add(point, 1), size), 1), 2)
    low = b.Floor(point)
    pixels = [b.Round(point)] if node.attrs.get("mode") == "nearest" else [low, b.Add(low, 1)]
    taps = []
    for pixel in pixels:
        inside = b.Min(b.Max(pixel, 0), last)
        weight = b.Sub(1, b.Abs(b.Sub(point, pixel))) if len(pixels) > 1 else b.constant(1, np.float32)
        place = b.cast(inside, np.int64)
        taps.append(_Tap(place, weight, b.Equal(place, b.cast(pixel, np.int64))))
    return taps
