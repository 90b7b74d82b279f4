"""Definitions of operators for which ONNX has no function body, or one that crashes a parser or loses digits."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..builder import Builder, Replace


def _attention(node: gs.Node, b: Builder) -> list[Any] | None:
    query, key, value, mask, past_key, past_value, lengths = b.inputs(node, 7)
    attrs, dtype = node.attrs, query.dtype
    if query.shape is None or key.shape is None or (mask is not None and mask.shape is None):
        return None
    packed = len(query.shape) == 3
    heads, key_heads = (attrs["q_num_heads"], attrs["kv_num_heads"]) if packed else (query.shape[1], key.shape[1])
    width = query.shape[-1] and query.shape[-1] // (heads if packed else 1)
    if packed:
        query, key, value = (
            b.Transpose(b.Reshape(x, [0, 0, count, -1]), perm=[0, 2, 1, 3])
            for x, count in ((query, heads), (key, key_heads), (value, key_heads))
        )
    if past_key is not None:
        key, value = b.Concat(past_key, key, axis=2), b.Concat(past_value, value, axis=2)
    present = [key, value]
    if heads is None or heads != key_heads:
        # Each query head reads the key head of its group.
        count = b.size(query, 1)
        index = (
            np.arange(heads) // (heads // key_heads)
            if heads and key_heads
            else b.Div(b.Range(0, count, 1), b.Div(count, b.size(key, 1)))
        )
        key, value = b.Gather(key, index, axis=1), b.Gather(value, index, axis=1)
    if "scale" in attrs or width:
        root = np.sqrt(attrs["scale"] if "scale" in attrs else width**-0.5)
    else:
        root = b.cast(b.Pow(b.cast(b.size(query, [3]), np.float32), np.float32(-0.25)), dtype)
    stages = [b.MatMul(b.Mul(query, root), b.Mul(b.Transpose(key, perm=[0, 1, 3, 2]), root))]
    cap = attrs.get("softcap", 0)
    stages.append(b.Mul(b.Tanh(b.Div(stages[0], cap)), cap) if cap > 0 else stages[0])
    bias = _attention_bias(node, b, query, key)
    stages.append(stages[1] if bias is None else b.Add(stages[1], bias))
    precision = attrs.get("softmax_precision")
    scores = b.cast(stages[2], onnx.helper.tensor_dtype_to_np_dtype(precision) if precision else dtype)
    weights = b.cast(b.Softmax(scores, axis=3), dtype)
    if mask is not None or lengths is not None or attrs.get("left_window_size", -1) >= 0:
        # A query that may attend to no key gives zeros, where Softmax gives NaN.
        open_keys = b.ReduceSum(b.cast(b.Greater(bias, -np.inf), np.float32), axes=[-1])
        weights = b.Where(b.Greater(open_keys, 0), weights, 0)
    result = b.MatMul(weights, value)
    if packed:
        result = b.Reshape(b.Transpose(result, perm=[0, 2, 1, 3]), [0, 0, -1])
    return [result, *present, [*stages, weights][attrs.get("qk_matmul_output_mode", 0)]]


def _attention_bias(node: gs.Node, b: Builder, query: gs.Variable, key: gs.Variable) -> gs.Variable | None:
    """What is added to the scores. Masks are combined as floats, since old parsers take few operators on booleans."""
    _, _, _, mask, past, _, lengths = b.inputs(node, 7)
    zero, closed = b.constant(0, query.dtype), b.constant(-np.inf, query.dtype)
    queries, keys = b.size(query, 2), b.size(key, 2)
    columns = b.Range(0, keys, 1)
    terms = []
    if mask is not None:
        terms.append(b.Where(mask, zero, closed) if mask.dtype == bool else b.cast(mask, query.dtype))
        given = [item.shape and item.shape[-2] for item in (node.inputs[1], past) if item is not None]
        if mask.shape[-1] is None or None in given or mask.shape[-1] != sum(given):
            # The keys beyond the end of a short mask are closed.
            size = b.size(mask, -1)
            spread = b.Gather(terms.pop(), b.Min(columns, b.Sub(size, 1)), axis=len(mask.shape) - 1)
            terms.append(b.Where(b.Less(columns, size), spread, closed))
    rows = b.Unsqueeze(b.Range(0, queries, 1), axes=[1])
    if lengths is not None:
        lengths = b.Reshape(lengths, [-1, 1, 1, 1])
        terms.append(b.Where(b.Less(columns, lengths), zero, closed))
        rows = b.Add(rows, b.Sub(lengths, queries))
    elif past is not None:
        rows = b.Add(rows, b.size(past, 2))
    left, right = node.attrs.get("left_window_size", -1), node.attrs.get("right_window_size", -1)
    if node.attrs.get("is_causal") or right >= 0:
        last = rows if node.attrs.get("is_causal") else b.Add(rows, right)
        terms.append(b.Where(b.Greater(columns, last), closed, zero))
    if left >= 0:
        terms.append(b.Where(b.Less(columns, b.Sub(rows, left)), closed, zero))
    return functools.reduce(b.Add, terms) if terms else None


def _stashed(node: gs.Node, b: Builder) -> gs.Variable:
    x = node.inputs[0]
    wide = onnx.helper.tensor_dtype_to_np_dtype(node.attrs.get("stash_type", onnx.TensorProto.FLOAT))
    return x if x.dtype == np.float64 else b.cast(x, wide)


def _moments(b: Builder, x: gs.Variable, axes: list[int]) -> tuple[gs.Variable, gs.Variable, gs.Variable]:
    """The mean, the deviation from it and the variance. ONNX's bodies subtract two squares, which cancel."""
    mean = b.ReduceMean(x, axes=axes)
    deviation = b.Sub(x, mean)
    return mean, deviation, b.ReduceMean(b.Mul(deviation, deviation), axes=axes)


def _layer_normalization(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    x, scale, bias = b.inputs(node, 3)
    axis = node.attrs.get("axis", -1)
    if axis >= 0 and x.shape is None:
        return None
    mean, deviation, variance = _moments(b, _stashed(node, b), list(range(axis, len(x.shape) if axis >= 0 else 0)))
    spread = b.Sqrt(b.Add(variance, node.attrs.get("epsilon", 1e-5)))
    result = b.Mul(b.cast(b.Div(deviation, spread), x.dtype), scale)
    statistics = zip((mean, b.Div(1, spread)), node.outputs[1:], strict=False)
    return [
        result if bias is None else b.Add(result, bias),
        *(b.cast(new, old.dtype) if old.name else new for new, old in statistics),
    ]


def _group_normalization(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, scale, bias = node.inputs
    _, deviation, variance = _moments(b, b.Reshape(_stashed(node, b), [0, node.attrs["num_groups"], -1]), [2])
    normal = b.cast(b.Div(deviation, b.Sqrt(b.Add(variance, node.attrs.get("epsilon", 1e-5)))), x.dtype)
    # The scale is for each group in opset 18, and for each channel later.
    rows = b.Reshape(normal, b.Concat([0], b.Shape(scale), [-1], axis=0))
    return b.Reshape(b.Add(b.Mul(rows, b.Unsqueeze(scale, axes=[1])), b.Unsqueeze(bias, axes=[1])), b.Shape(x))


def _batch_normalization(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    """In training mode, which normalises by the batch's own statistics."""
    x, scale, bias, *running = node.inputs
    if not node.attrs.get("training_mode") or x.shape is None:
        return None
    mean, deviation, variance = _moments(b, _stashed(node, b), [0, *range(2, len(x.shape))])
    normal = b.cast(b.Div(deviation, b.Sqrt(b.Add(variance, node.attrs.get("epsilon", 1e-5)))), x.dtype)
    scale, bias = (b.Reshape(b.cast(item, x.dtype), [-1] + [1] * (len(x.shape) - 2)) for item in (scale, bias))
    momentum = node.attrs.get("momentum", 0.9)
    updated = (
        b.Add(b.Mul(old, momentum), b.Mul(b.cast(b.Reshape(new, [-1]), old.dtype), 1 - momentum))
        for old, new in zip(running, (mean, variance), strict=True)
    )
    return [b.Add(b.Mul(normal, scale), bias), *updated]


def _dropout(node: gs.Node, b: Builder) -> list[gs.Variable] | None:
    """One that drops nothing."""
    x, ratio, training = b.inputs(node, 3)
    if training is not None and b.value(training) != 0 and b.value(ratio) != 0:
        return None
    return [x, b.Expand(True, b.Shape(x))]


def _matrix_product(node: gs.Node, b: Builder) -> gs.Variable | None:
    """With a vector, which counts as a row on the left and as a column on the right."""
    left, right = node.inputs
    if left.shape is None or right.shape is None or 1 not in (len(left.shape), len(right.shape)):
        return None
    row, column = len(left.shape) == 1, len(right.shape) == 1
    left, right = b.Unsqueeze(left, axes=[0]) if row else left, b.Unsqueeze(right, axes=[1]) if column else right
    return b.Squeeze(b.MatMul(left, right), axes=[-2] * row + [-1] * column)


DEFINITIONS: dict[str, Replace] = {
    "Attention": _attention,
    "BatchNormalization": _batch_normalization,
    "Dropout": _dropout,
    "GroupNormalization": _group_normalization,
    "LayerNormalization": _layer_normalization,
    "MatMul": _matrix_product,
}
