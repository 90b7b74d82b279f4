"""Matches a Slice in a Loop whose bounds change from trip to trip. TensorRT wants one shape for all trips.

Where the slice is worked on row by row and then reduced, as in PyTorch's EmbeddingBag, the whole axis takes its place,
and a mask hides the other rows from the reduction. `x[i : i + 1]` of the trip's number is a Gather.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite
from ..rewrite import is_breakdown
from .body_edits import edit_body, value_of
from .loops import drop_unread_stacks

_ELEMENTWISE = frozenset(
    "Abs Add Cast Clip Cos Div Equal Erf Exp Gelu Greater Identity LeakyRelu Less Log Max Min Mul Neg Not Pow "  # noqa: SIM905
    "Reciprocal Relu Sigmoid Sin Softplus Sqrt Sub Tanh Where".split()
)
_NEUTRAL = {
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceMean", "ReduceSum", "ReduceSumSquare"), 0.0),
    **{"ReduceProd": 1.0, "ReduceMax": -np.inf, "ReduceLogSumExp": -np.inf, "ReduceMin": np.inf},
}


class _Rows(NamedTuple):
    """A tensor of this `rank` has all of an `axis`, where the original had only the part within `bounds`."""

    mask: gs.Variable
    bounds: tuple[str, ...]
    axis: int
    rank: int


class _Mixes(Exception):
    """A node's result would depend on the hidden rows."""


@node_rewrite("Loop", "Replaced the slices of varying length in {} with a mask or a Gather.", suits=is_breakdown)
def mask_loop_slices(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    body = node.attrs["body"]
    varying, rows, changed = {tensor.name for tensor in body.inputs}, dict[str, _Rows](), list[gs.Node]()

    def replace(inner: gs.Node) -> list[gs.Variable] | None:
        names = [tensor.name for tensor in inner.inputs]
        if varying.intersection(names):
            varying.update(tensor.name for tensor in inner.outputs)
        if rows and any(isinstance(value, gs.Graph) for value in inner.attrs.values()):
            raise _Mixes
        if rows.keys() & names:
            return _follow(b, inner, rows)
        if inner.op != "Slice" or not varying.intersection(names[1:3]) or (axis := _sliced_axis(b, inner)) is None:
            return None
        changed.append(inner)
        if _is_one_row(b, inner, body.inputs[0]):
            return [b.Gather(inner.inputs[0], inner.inputs[1], axis=axis)]
        rows[inner.outputs[0].name] = _whole(b, inner, axis)
        return [inner.inputs[0]]

    try:
        edit_body(b, body, replace)
    except _Mixes:
        return None
    if not changed or any(tensor.name in rows for tensor in body.outputs):
        return None
    for tensor in (output for inner in body.nodes for output in inner.outputs if output.name in rows):
        tensor.shape = None
    drop_unread_stacks(node, b)
    return b.keep(node)


def _sliced_axis(b: Builder, node: gs.Node) -> int | None:
    """None unless it takes consecutive elements of one axis."""
    data, _, _, axes, steps = b.inputs(node, 5)
    number, step = value_of(b, axes), value_of(b, steps) if steps else 1
    if axes is None:
        return 0 if step == 1 and len(_shape(b, data)) == 1 else None
    return number.item() if number is not None and number.size == 1 and step == 1 else None


def _is_one_row(b: Builder, node: gs.Node, trip: gs.Variable) -> bool:
    def source(tensor: gs.Tensor) -> gs.Tensor:
        while tensor.inputs and tensor.inputs[0].op in ("Identity", "Reshape", "Unsqueeze"):
            tensor = tensor.inputs[0].inputs[0]
        return tensor

    start, end = map(source, node.inputs[1:3])
    terms = [source(term) for maker in end.inputs if maker.op == "Add" for term in maker.inputs]
    steps = [value_of(b, term) for term in terms if term is not trip]
    return start is trip and len(terms) == 2 and len(steps) == 1 and steps[0] == 1


def _whole(b: Builder, node: gs.Node, axis: int) -> _Rows:
    data, rank = node.inputs[0], len(_shape(b, node.inputs[0]))
    axis %= rank
    size = b.size(data, axis)
    places = b.Range(0, size, 1)
    start, end = (b.cast(bound, np.int64) for bound in node.inputs[1:3])
    # Adding the size only to a negative bound keeps an end of "the largest integer" from overflowing.
    start, end = (b.Add(bound, b.Where(b.Less(bound, 0), size, 0)) for bound in (start, end))
    mask = b.And(b.Not(b.Less(places, start)), b.Less(places, end))
    return _Rows(mask, tuple(tensor.name for tensor in node.inputs[1:3]), axis, rank)


def _follow(b: Builder, node: gs.Node, rows: dict[str, _Rows]) -> list[gs.Variable] | None:
    """Note where the rows are in the node's result or, if it reduces them, hide the extra ones from it."""
    found = [rows.get(tensor.name) for tensor in node.inputs]
    mine, output = next(filter(None, found)), node.outputs[0].name
    if node.op in _NEUTRAL and found[0]:
        return _reduced(b, node, mine)
    shapes = [(1,) * item.rank if item else _shape(b, tensor) for item, tensor in zip(found, node.inputs, strict=True)]
    ranks = [len(shape) for shape in shapes]
    if node.op in _ELEMENTWISE:
        broadcast = all(shape[mine.axis - mine.rank] == 1 for shape in shapes if len(shape) >= mine.rank - mine.axis)
        if not broadcast or len({(item.bounds, item.rank - item.axis) for item in found if item}) > 1:
            raise _Mixes
        rank = max(ranks)
        rows[output] = mine._replace(axis=mine.axis + rank - mine.rank, rank=rank)
    elif node.op == "Unsqueeze" and (added := _axes(b, node)):
        rank = mine.rank + len(added)
        kept = [axis for axis in range(rank) if axis not in np.mod(added, rank)]
        rows[output] = mine._replace(axis=kept[mine.axis], rank=rank)
    elif node.op == "MatMul" and not found[1] and ranks[1] == 2 and mine.axis < mine.rank - 1:
        rows[output] = mine
    elif node.op == "Gather" and not found[0]:
        rows[output] = mine._replace(axis=mine.axis + node.attrs.get("axis", 0) % ranks[0], rank=sum(ranks) - 1)
        # An index in a hidden row may be out of range.
        indices = b.Where(_mask(b, mine), b.cast(node.inputs[1], np.int64), 0)
        return [b.Gather(node.inputs[0], indices, **node.attrs)]
    else:
        raise _Mixes
    return None


def _reduced(b: Builder, node: gs.Node, rows: _Rows) -> list[gs.Variable]:
    x, axes = node.inputs[0], _axes(b, node)
    if node.attrs.get("noop_with_empty_axes") or (axes and rows.axis not in np.mod(axes, rows.rank)):
        raise _Mixes
    dtype, neutral = _dtype(x), _NEUTRAL[node.op]
    if dtype.kind in "iu":
        neutral = min(max(neutral, np.iinfo(dtype).min), np.iinfo(dtype).max)
    kept, options = b.Where(_mask(b, rows), x, b.constant(neutral, dtype)), {"keepdims": node.attrs.get("keepdims", 1)}
    options |= {"axes": axes} if axes else {}
    if node.op != "ReduceMean":
        return [b.add(node.op, kept, **options)]
    # As on ONNX Runtime and in PyTorch's EmbeddingBag, the mean of no rows is 0.
    count = b.ReduceSum(b.Expand(b.cast(_mask(b, rows), np.int32), b.Shape(x)), **options)
    return [b.Div(b.ReduceSum(kept, **options), b.cast(b.Where(b.Less(count, 1), 1, count), dtype))]


def _mask(b: Builder, rows: _Rows) -> gs.Variable:
    return b.Reshape(rows.mask, [-1] + [1] * (rows.rank - rows.axis - 1))


def _axes(b: Builder, node: gs.Node) -> list[int]:
    if (given := b.inputs(node, 2)[1]) is None:
        return list(node.attrs.get("axes", []))
    if (axes := value_of(b, given)) is None:
        raise _Mixes
    return axes.ravel().tolist()


def _shape(b: Builder, tensor: gs.Tensor) -> tuple[int | str | None, ...]:
    if not tensor.name:
        return ()
    if (shape := tensor.shape) is None and (value := value_of(b, tensor)) is not None:
        shape = value.shape
    if shape is None:
        raise _Mixes
    return tuple(shape)


def _dtype(tensor: gs.Tensor) -> np.dtype:
    """Exporters seldom declare a body's types. A node that rows pass through has its data's type, or names one."""
    while tensor.dtype is None and tensor.inputs:
        maker = tensor.inputs[0]
        if maker.op == "Cast":
            return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(maker.attrs["to"]))
        tensor = maker.inputs[maker.op == "Where"]
    if tensor.dtype is None:
        raise _Mixes
    return np.dtype(tensor.dtype)
