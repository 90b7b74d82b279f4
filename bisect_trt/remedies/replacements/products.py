"""Operators that multiply many elements together."""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite

_LARGEST_MATRIX = 32


@node_rewrite("CumProd", "Wrote {} out as a Loop along its axis.")
def cumulative_product_as_loop(node: gs.Node, b: Builder) -> gs.Variable | None:
    x, given = node.inputs[0], b.value(node.inputs[1])
    if given is None:
        return None
    rank, backwards = len(x.shape), node.attrs.get("reverse")
    axis = given.item() % rank
    steps = b.size(x, axis)

    def flipped(tensor: gs.Variable) -> gs.Variable:
        return b.Gather(tensor, b.Range(b.Sub(steps, 1), -1, -1), axis=axis) if backwards else tensor

    def step(index: gs.Variable, before: gs.Variable) -> list[gs.Variable]:
        after = b.Mul(before, b.Gather(factors, index, axis=axis))
        return [after, before if node.attrs.get("exclusive") else after]

    factors = flipped(x)
    ones = b.Expand(b.constant(1, x.dtype), b.Shape(b.Gather(x, 0, axis=axis)))
    _, stacked = b.loop(steps, [ones], step)
    return flipped(b.Transpose(stacked, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank)]))


@node_rewrite("Det", "Wrote {} out as Gaussian elimination, with pivoting.")
def determinant_by_elimination(node: gs.Node, b: Builder) -> gs.Variable | None:
    x = node.inputs[0]
    size = x.shape[-1] or x.shape[-2]
    if not size or size > _LARGEST_MATRIX:
        return None

    def part(tensor: gs.Variable, axis: int, first: bool) -> gs.Variable:
        return b.Slice(tensor, [0 if first else 1], [1 if first else size], [axis])

    rest, result = b.Reshape(b.cast(x, np.float32), [-1, size, size]), b.constant(1, np.float32)
    for rows in range(size, 1, -1):
        best = b.ArgMax(b.Abs(part(rest, 2, first=True)), axis=1)
        chosen = b.Equal(best, np.arange(rows).reshape(-1, 1))
        row = b.ReduceSum(b.Where(chosen, rest, 0), axes=[1])
        pivot, rest = part(row, 2, first=True), part(b.Where(chosen, part(rest, 1, first=True), rest), 1, first=False)
        result = b.Mul(result, b.Where(b.Equal(best, 0), pivot, b.Neg(pivot)))
        shares = b.Div(part(rest, 2, first=True), b.Where(b.Equal(pivot, 0), 1, pivot))
        rest = part(b.Sub(rest, b.Mul(shares, row)), 2, first=False)
    return b.cast(b.Reshape(b.Mul(result, rest), b.Slice(b.Shape(x), [0], [-2])), x.dtype)
