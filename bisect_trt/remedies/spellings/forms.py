"""The older form of each operator that changed from opset 14 on. Each is exact at any shape, and in any opset.

A form returns None for a node that is in the older form already, or that has none.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, Replace

# TensorRT 8.6 holds indices in 32 bits.
_END = 2**31 - 1
_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def _shape(node: gs.Node, b: Builder) -> gs.Variable | None:
    if not node.attrs:
        return None
    whole, start, end = b.Shape(node.inputs[0]), node.attrs.get("start", 0), node.attrs.get("end", _END)
    if node.inputs[0].shape is not None:
        start, end, _ = slice(start, end).indices(len(node.inputs[0].shape))
    return whole if (start, end) == (0, _END) else b.Slice(whole, [start], [end])


def _cast_like(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, like = node.inputs
    # Its attributes say how to round to a float of 8 bits or fewer.
    if like.dtype is None or (like.dtype.kind == "V" and like.dtype.itemsize == 1):
        return None
    return b.cast(x, like.dtype)


def _reshape(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    sizes, wanted = node.outputs[0].shape, b.value(node.inputs[-1])
    has_no_zero = wanted.all() if wanted is not None else sizes is not None and all(sizes)
    return b.keep(node) if node.attrs.pop("allowzero", 0) and has_no_zero else None


def _split(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    x, given = b.inputs(node, 2)
    count, axis = len(node.outputs), node.attrs.get("axis", 0)
    if given is not None or "split" in node.attrs or b.opset < 13 or not ("num_outputs" in node.attrs or b.opset > 17):
        return None
    if x.shape is not None and (size := x.shape[axis]) is not None:
        part = -(-size // count)
        sizes = [part] * (count - 1) + [size - part * (count - 1)]
    else:
        size = b.size(x, [axis]) if x.shape is not None else b.Gather(b.Shape(x), [axis])
        part = b.Div(b.Add(size, count - 1), count)
        sizes = b.Concat(*[part] * (count - 1), b.Sub(size, b.Mul(part, count - 1)), axis=0)
    return b.Split(x, sizes, axis=axis, outputs=count)


def _on_all_axes(b: Builder, values: gs.Variable, axes: Any, others: Any) -> Any:
    """`others` has a row of one value an axis for each run of `values`, which has values for `axes` only."""
    rows, rank = np.shape(others)
    index = np.arange(rows * rank).reshape(rows, rank) + rows * len(axes)
    index[:, axes] = np.arange(rows * len(axes)).reshape(rows, -1)
    rest = np.ravel(others).astype(values.dtype)
    if (known := b.value(values)) is not None:
        return np.concatenate([known, rest])[index.ravel()]
    return b.Gather(b.Concat(values, rest, axis=0), index.ravel())


def _pad(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, pads, value, axes = b.inputs(node, 4)
    wraps = node.attrs.get("mode") == "wrap"
    if x.shape is None or not (wraps if axes is None else b.value(axes) is not None):
        return None
    pads = b.value(pads) if axes is None else _on_all_axes(b, pads, b.value(axes), np.zeros((2, len(x.shape))))
    if not wraps:
        return b.Pad(x, pads, value, **node.attrs)
    if not isinstance(pads, np.ndarray) or (pads < 0).any():
        return None
    result = x
    for axis, (before, after) in enumerate(pads.reshape(2, -1).T):
        if (before or after) and (size := x.shape[axis]) is not None:
            result = b.Gather(result, np.arange(-before, size + after) % size, axis=axis)
        elif before or after:
            size = b.size(x, axis)
            # Whole turns keep the index positive, where Div rounds down.
            index = b.Add(b.Range(-before, b.Add(size, after), 1), b.Mul(size, before))
            result = b.Gather(result, b.Sub(index, b.Mul(b.Div(index, size), size)), axis=axis)
    return result


def _resize(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, roi, scales, sizes = (item if item is not None and item.shape != (0,) else None for item in b.inputs(node, 4))
    attrs, axes = node.attrs, node.attrs.pop("axes", None)
    stretches = attrs.pop("keep_aspect_ratio_policy", "stretch") == "stretch" or sizes is None
    if axes is None or x is None or x.shape is None or not stretches or attrs.pop("antialias", 0):
        return None
    if attrs.get("coordinate_transformation_mode") == "half_pixel_symmetric" and b.opset < 19:
        return None
    rank = len(x.shape)
    if roi is not None:
        roi = _on_all_axes(b, roi, axes, [[0] * rank, [1] * rank])
    if sizes is None:
        return b.Resize(x, roi, _on_all_axes(b, scales, axes, [[1] * rank]), **attrs)
    kept = np.ones(rank, np.int64)
    kept[axes] = 0
    return b.Resize(x, roi, None, b.Add(b.Mul(b.Shape(x), kept), _on_all_axes(b, sizes, axes, [[0] * rank])), **attrs)


def _trilu(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, offset = b.inputs(node, 2)
    if x.shape is None or b.opset >= 14:
        return None
    rows, columns = (b.Range(0, b.size(x, axis), 1) for axis in (-2, -1))
    above = b.Sub(columns, b.Unsqueeze(rows, axes=[1]))
    outside = b.add("Less" if node.attrs.get("upper", 1) else "Greater", above, 0 if offset is None else offset)
    return b.Where(outside, 0, x)


def _sign(node: gs.Node, b: Builder) -> gs.Variable | None:
    (x,) = node.inputs
    if x.dtype is None or x.dtype.kind != "i":
        return None
    return b.Sub(b.cast(b.Greater(x, 0), x.dtype), b.cast(b.Less(x, 0), x.dtype))


def _mod(node: gs.Node, b: Builder) -> gs.Variable | None:
    """Of floats, with the sign of the divisor."""
    x, divisor = node.inputs
    if node.attrs.get("fmod") or x.dtype is None or x.dtype.kind in "iu":
        return None
    rest = b.Mod(x, divisor, fmod=1)
    return b.Where(b.Less(b.Mul(rest, b.Sign(divisor)), 0), b.Add(rest, divisor), rest)


def _reduce(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, given = b.inputs(node, 2)
    axes = node.attrs.get("axes", []) if given is None else b.value(given)
    if axes is None:
        return None
    axes = np.ravel(axes).tolist()
    if not axes and node.attrs.get("noop_with_empty_axes"):
        return x if node.op in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum") else None
    attrs = {"keepdims": node.attrs.get("keepdims", 1)} | ({"axes": axes} if axes else {})
    if x.dtype == bool:
        return b.Greater(b.add(node.op, b.cast(x, np.int32), **attrs), 0)
    return b.add(node.op, x, **attrs)


def _grid_sample(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    if b.opset >= 20 or node.attrs.get("mode") not in _OLD_GRID_MODES or len(node.inputs[0].shape or ()) != 4:
        return None
    node.attrs["mode"] = _OLD_GRID_MODES[node.attrs["mode"]]
    return b.keep(node)


def _dft(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, length, given = b.inputs(node, 3)
    axis = -2 if given is None else b.value(given)
    return None if axis is None or b.opset >= 20 else b.DFT(x, length, axis=int(axis), **node.attrs)


# These are valid in the model's own opset.
OLDER_FORMS: dict[str, Replace] = {
    "CastLike": _cast_like,
    "Mod": _mod,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": _shape,
    "Sign": _sign,
    "Split": _split,
}
REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
# These are spelt in one way before a certain opset and in another from it on.
FORMS_BY_OPSET: dict[str, tuple[int, Replace]] = {
    **dict.fromkeys(REDUCTIONS, (18, _reduce)),
    "DFT": (20, _dft),
    "GridSample": (20, _grid_sample),
    "ReduceSum": (13, _reduce),
    "Trilu": (14, _trilu),
}
