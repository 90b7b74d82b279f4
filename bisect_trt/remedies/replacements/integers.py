"""Integer operators, written with sums, products and divisions."""

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("Mod", "Replaced {} with two divisions, of which the second corrects the rounding of the first.")
def mod_by_division(node: gs.Node, b: Builder) -> gs.Variable | None:
    """TensorRT gets a Mod of signed integers wrong past 2**24, by dividing in fp32."""
    dividend, divisor = node.inputs
    if dividend.dtype.kind != "i":
        return None
    rest = dividend
    for _ in range(2):
        rest = b.Sub(rest, b.Mul(b.Div(rest, divisor), divisor))
    signed, step = dividend if node.attrs.get("fmod") else divisor, b.Abs(divisor)
    rest = b.Where(b.And(b.Less(rest, 0), b.Greater(signed, 0)), b.Add(rest, step), rest)
    return b.Where(b.And(b.Greater(rest, 0), b.Less(signed, 0)), b.Sub(rest, step), rest)


@node_rewrite("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BitShift", "Replaced {} with arithmetic on its bits.")
def bitwise_by_arithmetic(node: gs.Node, b: Builder) -> gs.Variable:
    dtype = node.inputs[0].dtype
    wide, width = np.int32 if np.can_cast(dtype, np.int32) else np.int64, 8 * dtype.itemsize
    operands = [b.cast(tensor, wide) for tensor in node.inputs]
    if node.op == "BitwiseNot":
        return b.cast(b.Sub(np.array(-1).astype(dtype).astype(wide), operands[0]), dtype)
    values, bits = np.ones(width, dtype) << np.arange(width, dtype=dtype), _bits(b, operands[0], width)
    if node.op == "BitShift":
        # Row s has what each bit is worth after a shift by s. The last row stands for any shift that is out of range.
        shift = np.left_shift if node.attrs["direction"] == "LEFT" else np.right_shift
        table, amount = shift(values, np.arange(width + 1, dtype=dtype)[:, None]).astype(wide), operands[1]
        worth = b.Gather(table, b.Where(b.Or(b.Less(amount, 0), b.Greater(amount, width)), width, amount))
    else:
        bits, worth = b.add(node.op.removeprefix("Bitwise"), bits, _bits(b, operands[1], width)), values.astype(wide)
    return b.cast(_sum(b, b.Mul(b.cast(bits, wide), worth), width), dtype)


def _bits(b: Builder, x: gs.Variable, width: int) -> gs.Variable:
    """The lowest bits, along a new last axis. Those of a negative number are the opposite of its complement's."""
    x = b.Unsqueeze(x, axes=[-1])
    negative = b.Less(x, 0)
    size, highest = b.Where(negative, b.Sub(-1, x), x), 8 * x.dtype.itemsize - 2
    shifted = b.Div(size, [2 ** min(bit, highest) for bit in range(width)])
    odd = b.Greater(b.Sub(shifted, b.Mul(b.Div(shifted, 2), 2)), [int(bit > highest) for bit in range(width)])
    return b.Xor(odd, negative)


def _sum(b: Builder, terms: gs.Variable, width: int) -> gs.Variable:
    """Along the last axis, by halves. A runtime's ReduceSum may add integers as floats."""
    while width := width // 2:
        terms = b.Add(b.Slice(terms, [0], [width], [-1]), b.Slice(terms, [width], [2 * width], [-1]))
    return b.Squeeze(terms, axes=[-1])
