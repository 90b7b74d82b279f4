"""Operators that slide a window over their input, at any sizes: pools, Col2Im, STFT and DeformConv."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite
from .probing import MOST_CONSTANTS


@node_rewrite("AveragePool LpPool", "Replaced {} with a convolution whose weights are ones.")
def pool_by_convolution(node: gs.Node, b: Builder) -> gs.Variable | None:
    """TensorRT has no dilated pools, and no LpPool past p = 2."""
    attrs, x = node.attrs, node.inputs[0]
    kernel, automatic = attrs["kernel_shape"], attrs.get("auto_pad", "NOTSET")
    rank, counts_pads = len(kernel), attrs.get("count_include_pad")
    strides, dilations = (attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    if automatic.startswith("SAME") and max(dilations) > 1:
        return None
    pads, extra = np.array(attrs.get("pads", [0] * 2 * rank)), np.zeros(2 * rank, np.int64)
    if attrs.get("ceil_mode"):
        # A last window may hang over the end, as long as it starts before the padding.
        extra[rank:] = np.minimum(np.subtract(strides, 1), np.subtract(kernel, 1) * dilations - pads[rank:]).clip(0)

    def summed(planes: gs.Variable, pads: np.ndarray) -> gs.Variable:
        padding = {"auto_pad": automatic} if automatic.startswith("SAME") else {"pads": pads.tolist()}
        return b.Conv(planes, np.ones((1, 1, *kernel)), strides=strides, dilations=dilations, **padding)

    spatial = list(range(2, rank + 2))
    planes = b.Reshape(x, [-1, 1] + [0] * rank)
    if node.op == "LpPool":
        power = attrs.get("p", 2)
        result = b.Pow(summed(b.Pow(b.Abs(planes), b.constant(power, x.dtype)), pads + extra), np.float32(1 / power))
    elif counts_pads and not extra.any():
        result = b.Div(summed(planes, pads), math.prod(kernel))
    else:
        counted = b.Add(b.size(x, spatial), (pads[:rank] + pads[rank:]) * bool(counts_pads))
        ones = b.Expand(b.constant(1, x.dtype), b.Concat([1, 1], counted, axis=0))
        result = b.Div(summed(planes, pads + extra), summed(ones, extra if counts_pads else pads + extra))
    return b.Reshape(result, b.Concat(b.size(x, [0, 1]), b.size(result, spatial), axis=0))


@node_rewrite("Col2Im", "Replaced {} with Gathers of the patches that cover each pixel, worked out as it runs.")
def fold_by_gather(node: gs.Node, b: Builder) -> gs.Variable | None:
    """For an image whose size varies. The windows' grid is a product of axes, so they are folded one at a time."""
    attrs, (x, image, block) = node.attrs, node.inputs
    if (given := b.value(block)) is None or x.shape[1] is None or len(kernel := given.tolist()) > 3:
        return None
    rank, size = len(kernel), math.prod(kernel)
    strides, dilations = (attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    # With dilations in other than two dimensions, ONNX Runtime does not follow ONNX's definition.
    if rank != 2 and max(dilations) > 1:
        return None
    pads, reach = np.reshape(attrs.get("pads", [0, 0] * rank), (2, -1)), np.subtract(kernel, 1) * dilations + 1
    counts = b.Add(b.Div(b.Add(image, pads.sum(0) - reach), strides), 1)
    result = b.Reshape(x, b.Concat([-1, *kernel], counts, axis=0))
    result = b.Transpose(result, perm=[0, *(1 + axis + offset for axis in range(rank) for offset in (0, rank))])
    result = b.Reshape(result, b.Concat([-1], b.Mul(counts, kernel), axis=0))
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        count, along = b.Gather(counts, axis), [-1, math.ceil(reach[axis] / stride)] + [1] * (rank - axis - 1)
        pixels = b.Unsqueeze(b.Add(b.Range(0, b.Gather(image, axis), 1), pads[0, axis]), axes=[1])
        windows = b.Sub(b.Div(pixels, stride), np.arange(along[1]))
        offsets = b.Sub(pixels, b.Mul(windows, stride))
        taps = b.Div(offsets, dilation)
        covers = b.And(b.Equal(b.Mul(taps, dilation), offsets), b.Less(taps, kernel[axis]))
        covers = b.And(covers, b.And(b.Greater(windows, -1), b.Less(windows, count)))
        terms = b.Gather(result, b.Where(covers, b.Add(b.Mul(taps, count), windows), 0), axis=axis + 1)
        result = b.ReduceSum(b.Where(b.Reshape(covers, along), terms, 0), axes=[axis + 2], keepdims=0)
    return b.Reshape(result, b.Concat([-1, x.shape[1] // size], image, axis=0))


@node_rewrite("STFT", "Replaced {} with a Gather of its frames, and their product with the Fourier matrix.")
def stft_by_product(node: gs.Node, b: Builder) -> gs.Variable | None:
    signal, step, window, length = b.inputs(node, 4)
    given, parts = b.value(length), signal.shape[2] if len(signal.shape) == 3 else 1
    size = given.item() if given is not None else window.shape[0] if window else None if length else signal.shape[1]
    if size is None or parts is None or 2 * parts * size**2 > MOST_CONSTANTS:
        return None
    step = b.Reshape(b.cast(step, np.int64), np.zeros(0, np.int64)) if step.shape else b.cast(step, np.int64)
    starts = b.Range(0, b.Sub(b.size(signal, 1), size - 1), step)
    frames = b.Gather(signal, b.Add(b.Unsqueeze(starts, axes=[1]), np.arange(size)), axis=1)
    frames = b.Reshape(frames, [0, 0, size, parts])
    if window:
        frames = b.Mul(frames, b.Unsqueeze(window, axes=[1]))
    basis = np.fft.fft(np.eye(size))[:, : size // 2 + 1 if node.attrs.get("onesided", 1) else size]
    basis = np.stack([basis, basis * 1j][:parts], 1)
    matrix = np.stack([basis.real, basis.imag], -1).reshape(size * parts, -1)
    return b.Reshape(b.MatMul(b.Reshape(frames, [0, 0, size * parts]), matrix), [0, 0, basis.shape[-1], 2])


@node_rewrite("DeformConv", "Replaced {} with a GridSample of the places that it reads, and a 1x1 convolution.")
def deform_by_grid_sample(node: gs.Node, b: Builder) -> gs.Variable | None:
    attrs, (x, weights, offsets, bias, mask) = node.attrs, b.inputs(node, 5)
    if len(x.shape) != 4 or None in weights.shape:
        return None
    filters, width, *kernel = weights.shape
    group, shifts, taps = attrs.get("group", 1), attrs.get("offset_group", 1), math.prod(kernel)
    strides, dilations = (attrs.get(name, [1, 1]) for name in ("strides", "dilations"))
    channels, area = width * group // shifts, b.size(offsets, [2, 3])

    def shaped(tensor: gs.Variable, *leading: int) -> gs.Variable:
        return b.Reshape(tensor, b.Concat(list(leading), area, axis=0))

    moves, coordinates = shaped(b.cast(offsets, np.float32), -1, taps, 2), []
    # The grid names the last axis first.
    for axis in (1, 0):
        first = np.indices(kernel)[axis].reshape(-1, 1, 1) * dilations[axis] - attrs.get("pads", [0, 0])[axis]
        steps = b.Unsqueeze(b.Mul(b.Range(0, b.size(offsets, axis + 2), 1), strides[axis]), axes=[1 - axis])
        place = b.Add(b.cast(b.Add(steps, first), np.float32), b.Gather(moves, axis, axis=2))
        place = b.Sub(b.Div(b.Add(b.Mul(place, 2), 1), b.cast(b.size(x, axis + 2), np.float32)), 1)
        coordinates.append(b.Reshape(place, [0, taps, -1, 1]))
    planes = b.Reshape(b.cast(x, np.float32), [-1, channels, 0, 0])
    columns = b.cast(shaped(b.GridSample(planes, b.Concat(*coordinates, axis=3)), -1, channels, taps), x.dtype)
    if mask:
        columns = b.Mul(columns, shaped(mask, -1, 1, taps))
    flat, value = [filters, width * taps, 1, 1], b.value(weights)
    kernels = b.Reshape(weights, flat) if value is None else value.reshape(flat)
    return b.Conv(shaped(columns, -1, width * group * taps), kernels, bias, group=group)
