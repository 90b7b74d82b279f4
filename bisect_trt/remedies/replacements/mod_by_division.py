"""Matches a Mod of signed integers, which TensorRT gets wrong past 2**24 by dividing in fp32."""

import onnx_graphsurgeon as gs

from ..builder import Builder, node_rewrite


@node_rewrite("Mod", "Replaced {} with two divisions, of which the second corrects the rounding of the first.")
def mod_by_division(node: gs.Node, b: Builder) -> gs.Variable | None:
    dividend, divisor = node.inputs
    if dividend.dtype.kind != "i":
        return None
    rest = dividend
    for _ in range(2):
        rest = b.Sub(rest, b.Mul(b.Div(rest, divisor), divisor))
    signed, step = dividend if node.attrs.get("fmod") else divisor, b.Abs(divisor)
    rest = b.Where(b.And(b.Less(rest, 0), b.Greater(signed, 0)), b.Add(rest, step), rest)
    return b.Where(b.And(b.Greater(rest, 0), b.Less(signed, 0)), b.Sub(rest, step), rest)
