"""Three ways to write a Resize: with taps that are constants, with taps worked out as it runs, and in another mode."""

from __future__ import annotations

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from ...model.graph import Graph, Node
from ..builder import Builder, node_rewrite
from .taps import Taps

_LONGEST_AXIS = 2**13
_LARGEST_DENOMINATOR = 4096
_TRANSFORM = "coordinate_transformation_mode"
_EXACT_TRANSFORMS = ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
_TENSORFLOW = {"mode": "nearest", _TRANSFORM: "tf_half_pixel_for_nn", "nearest_mode": "floor"}


class _Axis(NamedTuple):
    """An axis that may be resized: by a constant `scale` or, with None, to entry `at` of the node's sizes."""

    number: int
    at: int
    scale: float | None
    roi: tuple[float, float]


@node_rewrite("Resize Upsample", "Replaced {} with a Gather of the pixels that it reads, and their weighted sum.")
def resize_by_gather(node: gs.Node, b: Builder) -> gs.Variable | None:
    """Any mode, if the resized axes have fixed sizes."""
    result, before, after = node.inputs[0], node.inputs[0].shape, node.outputs[0].shape
    if (axes := _resized_axes(node, b)) is None:
        return None
    outside = np.array(False)
    for axis in axes:
        size, wanted = before[axis.number], after[axis.number]
        taps = _probed(node, b, axis, size, wanted) if size and wanted and size <= _LONGEST_AXIS else None
        if taps is None or len(taps.places) != wanted or (result.dtype.kind in "iub" and not taps.only_moves):
            return None
        result = taps.write(b, result, axis.number, len(before))
        outside = outside | ~taps.real[:, 0].reshape(_along(axis.number, len(before)))
    fill = node.attrs.get("extrapolation_value")
    return b.Where(outside, fill, result) if fill and outside.any() else result


@node_rewrite("Resize", "Changed {} to half_pixel with round_prefer_ceil.")
def resize_half_pixel(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    """TensorFlow's nearest Resize, at any sizes: rounding `x` down is rounding `x - 0.5` half up."""
    if not _TENSORFLOW.items() <= {"mode": "nearest", **node.attrs}.items():
        return None
    node.attrs.update({_TRANSFORM: "half_pixel", "nearest_mode": "round_prefer_ceil"})
    return b.keep(node)


@node_rewrite("Resize", "Replaced {} with Gathers of the pixels that it reads, whose places are worked out as it runs.")
def resize_by_coordinates(node: gs.Node, b: Builder) -> gs.Variable | None:
    """Any mode at any sizes, even those that depend on the data.

    Each pixel's place in the input is a fraction of two integers, so no rounding on the GPU can pick the wrong
    neighbour. ONNX Runtime works it out in floats, so at an exact tie its nearest pixel can be the other one.
    """
    attrs, (x, _, _, sizes) = node.attrs, b.inputs(node, 4)
    mode, transform = attrs.get("mode", "nearest"), attrs.get(_TRANSFORM, "half_pixel")
    if b.opset < 11 or transform not in _EXACT_TRANSFORMS or (mode != "nearest" and x.dtype.kind in "iub"):
        return None
    if (axes := _resized_axes(node, b)) is None:
        return None
    result, filtered = x, mode == "cubic" or attrs.get("antialias")
    blend = _nearest if mode == "nearest" else _filtered if filtered else _bilinear
    for axis in axes:
        before = b.size(x, axis.number)
        if axis.scale is None:
            after = b.Gather(sizes, axis.at)
            up, down = after, before
        else:
            scale = Fraction(axis.scale).limit_denominator(_LARGEST_DENOMINATOR)
            if np.float32(scale) != axis.scale:
                return None
            after = b.cast(b.Mul(b.cast(before, np.float32), axis.scale), np.int64)
            up, down = b.constant(scale.numerator, np.int64), b.constant(scale.denominator, np.int64)
        top, bottom = _coordinates(b, transform, before, after, up, down)
        result = blend(b, attrs, result, _Line(axis.number, len(x.shape), before, after, up, down, top, bottom))
    return result


def _resized_axes(node: gs.Node, b: Builder) -> list[_Axis] | None:
    """All but those that are left alone at every shape. None unless the scales and the roi are constants."""
    attrs, before, after = node.attrs, node.inputs[0].shape, node.outputs[0].shape
    named = zip(("roi", "scales", "sizes") if b.opset > 10 else ("scales",), node.inputs[1:], strict=False)
    given = {name: tensor for name, tensor in named if tensor.name and tensor.shape != (0,)}
    numbers = [number % len(before) for number in attrs.get("axes", range(len(before)))]
    cropped = attrs.get(_TRANSFORM) == "tf_crop_and_resize" and "roi" in given
    roi = b.value(given["roi"]) if cropped else np.repeat([0, 1], len(numbers))
    scales = [None] * len(numbers) if "sizes" in given else attrs.get("scales") or b.value(given["scales"])
    if roi is None or scales is None or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    # Neither ONNX Runtime nor TensorRT blends across a batch of images, so only a copy along it can run.
    batched = len(before) > 3 and attrs.get("mode", "nearest") != "nearest"
    axes = []
    for at, (number, scale) in enumerate(zip(numbers, scales, strict=True)):
        axis = _Axis(number, at, scale and float(scale), (float(roi[at]), float(roi[at + len(numbers)])))
        size = before[number]
        same = (batched and number == 0) if None in (size, after[number]) else size == after[number]
        if axis.roi != (0, 1) or not (same if scale is None else scale == 1):
            axes.append(axis)
    return axes


def _probed(node: gs.Node, b: Builder, axis: _Axis, size: int, wanted: int) -> Taps | None:
    """Resizing is linear, so the reference's result for an identity matrix is the weights, whatever the mode."""
    attrs = {name: value for name, value in node.attrs.items() if name not in ("axes", "extrapolation_value")}
    roi = np.array([0, 0, 0, axis.roi[0], 1, 1, 1, axis.roi[1]], np.float32)
    given: dict[str, np.ndarray] = {"roi": roi, "scales": np.zeros(0, np.float32)}
    if axis.scale is None:
        given["sizes"] = np.array([1, size, 1, wanted])
    else:
        given["scales"] = np.array([1, 1, 1, axis.scale], np.float32)
    slots = list(given) if b.opset > 10 else ["scales"]
    if "scales" in attrs:
        attrs["scales"], slots = given["scales"].tolist(), []
    probe = Graph([Node(helper.make_node(node.op, ["x", *slots], ["y"], **attrs))], [], [], {}, b.graph.header)
    identity = np.eye(size, dtype=np.float32).reshape(1, size, 1, size)
    weights, spread = (
        b.tensors.evaluate(probe, ["y"], {**given, "x": x}) for x in (identity, np.where(identity, np.nan, identity))
    )
    return Taps.of_matrix(weights[0][0, :, 0], np.isnan(spread[0][0, :, 0])) if weights and spread else None


class _Line(NamedTuple):
    """An axis that goes from `before` pixels to `after`, by a scale of up / down. Pixel i lies at top[i] / bottom."""

    axis: int
    rank: int
    before: gs.Variable
    after: gs.Variable
    up: gs.Variable
    down: gs.Variable
    top: gs.Variable
    bottom: gs.Variable


def _coordinates(b: Builder, transform: str, before: Any, after: Any, up: Any, down: Any) -> tuple[Any, Any]:
    pixels = b.Range(0, after, 1)
    if transform == "asymmetric":
        return b.Mul(pixels, down), up
    if transform == "align_corners":
        return b.Mul(pixels, b.Sub(before, 1)), b.Where(b.Less(after, 2), after, b.Sub(after, 1))
    top = b.Sub(b.Mul(b.Add(b.Mul(pixels, 2), 1), down), up)
    return top if transform == "half_pixel" else b.Where(b.Less(after, 2), 0, top), b.Mul(up, 2)


def _nearest(b: Builder, attrs: dict[str, Any], x: gs.Variable, line: _Line) -> gs.Variable:
    rounding, top, bottom = attrs.get("nearest_mode", "round_prefer_floor"), line.top, line.bottom
    if rounding == "ceil":
        top = b.Add(top, b.Sub(bottom, 1))
    elif rounding != "floor":
        half = bottom if rounding == "round_prefer_ceil" else b.Sub(bottom, 1)
        top, bottom = b.Add(b.Mul(top, 2), half), b.Mul(bottom, 2)
    return b.Gather(x, _clamped(b, b.Div(top, bottom), line.before), axis=line.axis)


def _bilinear(b: Builder, attrs: dict[str, Any], x: gs.Variable, line: _Line) -> gs.Variable:
    low, share = _whole_and_rest(b, b.Where(b.Less(line.top, 0), 0, line.top), line.bottom)
    low, high = (_clamped(b, index, line.before) for index in (low, b.Add(low, 1)))
    # Where one pixel is all there is to read, it is read twice by halves: a weight of 0 would turn inf into NaN.
    high = b.Where(b.Equal(line.up, line.down), low, high)
    share = b.Reshape(b.cast(b.Where(b.Equal(low, high), 0.5, share), x.dtype), _along(line.axis, line.rank))
    left, right = (b.Gather(x, index, axis=line.axis) for index in (low, high))
    return b.Add(b.Mul(left, b.Sub(1, share)), b.Mul(right, share))


def _filtered(b: Builder, attrs: dict[str, Any], x: gs.Variable, line: _Line) -> gs.Variable:
    """A window of taps around each place. Antialiasing widens it by the factor by which the axis shrinks."""
    radius, antialias = 2 if attrs.get("mode") == "cubic" else 1, attrs.get("antialias")
    wide = b.Where(b.Less(line.up, line.down), line.down, line.up) if antialias else line.up
    stretch = b.Div(b.cast(wide, np.float32), b.cast(line.up, np.float32))
    half = b.Div(b.Add(b.Mul(wide, radius), b.Sub(line.up, 1)), line.up)
    # ONNX Runtime's antialiasing copies an axis that keeps its size, whatever the scale.
    copied = b.Equal(line.before, line.after) if antialias else b.Equal(line.up, line.down)
    top = b.Where(copied, b.Mul(b.Range(0, line.after, 1), line.bottom), line.top)
    low, rest = _whole_and_rest(b, b.Unsqueeze(top, axes=[1]), line.bottom)
    steps = b.Sub(b.Range(0, b.Add(b.Mul(half, 2), 1), 1), half)
    wanted, offset = b.Add(low, steps), b.Sub(b.cast(steps, np.float32), rest)
    places, support = _clamped(b, wanted, line.before), b.Where(copied, 0.5, b.Mul(stretch, radius))
    read = b.And(b.Greater(offset, b.Neg(support)), b.Not(b.Greater(offset, support)))
    if attrs.get("exclude_outside"):
        read = b.And(read, b.Equal(places, wanted))
    distance = b.Div(b.Abs(offset), stretch)
    weights = b.Sub(1, distance) if radius == 1 else _cubic(b, distance, attrs.get("cubic_coeff_a", -0.75))
    weights = b.Where(read, weights, 0)
    weights = b.cast(b.Div(weights, b.ReduceSum(weights, axes=[1])), x.dtype)
    if trailing := list(range(2, line.rank - line.axis + 1)):
        read, weights = (b.Unsqueeze(tensor, axes=trailing) for tensor in (read, weights))
    terms = b.Where(read, b.Mul(b.Gather(x, places, axis=line.axis), weights), 0)
    return b.ReduceSum(terms, axes=[line.axis + 1], keepdims=0)


def _cubic(b: Builder, distance: gs.Variable, a: float) -> gs.Variable:
    """Keys' kernel, in factors."""
    near = b.Sub(b.Mul(b.Sub(b.Mul(distance, a + 2), 1), distance), 1)
    far = b.Mul(b.Mul(b.Sub(distance, 2), b.Sub(distance, 2)), a)
    return b.Mul(b.Sub(distance, 1), b.Where(b.Less(distance, 1), near, far))


def _whole_and_rest(b: Builder, top: gs.Variable, bottom: gs.Variable) -> tuple[gs.Variable, gs.Variable]:
    whole = b.Div(top, bottom)
    return whole, b.Div(b.cast(b.Sub(top, b.Mul(whole, bottom)), np.float32), b.cast(bottom, np.float32))


def _clamped(b: Builder, index: gs.Variable, size: gs.Variable) -> gs.Variable:
    """Min and Max take no integers before opset 12."""
    return b.Where(b.Less(index, 0), 0, b.Where(b.Less(index, size), index, b.Sub(size, 1)))


def _along(axis: int, rank: int) -> list[int]:
    return [-1] + [1] * (rank - axis - 1)
