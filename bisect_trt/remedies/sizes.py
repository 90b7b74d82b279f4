"""Arithmetic on sizes that vary, and the shapes that follow from it where ONNX's inference gives up.

A size is a number, None where nothing is known, or a product such as "64*#3*#7". Each "#" stands for a number that is
not negative, so a product is never a Reshape's -1. It is text, which ONNX's inference carries along as a name.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..model.graph import Node

Size = int | str | None
Shape = tuple[Size, ...]

_numbers = itertools.count()
_WHOLE_AXIS = 2**31 - 1


def symbol() -> str:
    return f"1*#{next(_numbers)}"


def named(size: Size) -> int | str:
    """The size of an axis, with a new symbol in place of anything that is not understood."""
    understood = size >= 0 if isinstance(size, int) else size is not None and "*#" in size
    return size if size is not None and understood else symbol()


def product(*sizes: Size) -> Size:
    if None in sizes:
        return None
    factors = [_factors(size) for size in sizes]
    return _size(math.prod(number for number, _ in factors), sum((names for _, names in factors), Counter()))


def quotient(dividend: Size, divisor: Size) -> Size:
    """None unless it is whole for every value of the symbols."""
    if dividend is None or not divisor:
        return None
    (top, above), (bottom, below) = _factors(dividend), _factors(divisor)
    return None if top % bottom or below - above else _size(top // bottom, above - below)


def _factors(size: Size) -> tuple[int, Counter[str]]:
    number, *names = str(size).split("*")
    return int(number), Counter(names)


def _size(number: int, names: Counter[str]) -> Size:
    if not number or not names:
        return number
    return "*".join([str(number), *sorted(names.elements())]) if number > 0 else None


def _numeric(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _sum(*sizes: Any) -> Size:
    terms = [size for size in sizes if size != 0]
    return sum(terms) if _numeric(*terms) else terms[0] if len(terms) == 1 else None


def _equal(first: Size, second: Size) -> bool | None:
    if first is None or second is None:
        return None
    negative = any(isinstance(size, int) and size < 0 for size in (first, second))
    return first == second if first == second or negative or _numeric(first, second) else None


def _broadcast(first: Size, second: Size) -> Size:
    sizes = {first, second} - {1} or {1}
    return sizes.pop() if len(sizes) == 1 else next(filter(_numeric, sizes), None)


ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {"Add": _sum, "Div": quotient, "Equal": _equal, "Mul": product}


def _reshape(node: Node, shape: Shape | None, wanted: list[Size] | None = None) -> Sequence[Size] | None:
    if wanted is None:
        return None
    copies = not node.attribute("allowzero")
    sizes = [shape and shape[axis] if size == 0 and copies else size for axis, size in enumerate(wanted)]
    rest: Any = [size for size in sizes if size != -1]
    free = None if shape is None else quotient(product(*shape), product(*rest))
    return [free if size == -1 else size for size in sizes]  # type: ignore[misc]


def _expand(node: Node, shape: Shape, wanted: list[Size]) -> Sequence[Size]:
    return [_broadcast(*pair) for pair in itertools.zip_longest(shape[::-1], wanted[::-1], fillvalue=1)][::-1]


def _flatten(node: Node, shape: Shape) -> Sequence[Size]:
    axis = node.attribute("axis", 1)
    return product(*shape[:axis]), product(*shape[axis:])


def _slice(node: Node, shape: Shape, starts: Any, ends: Any, axes: Any = (), steps: Any = ()) -> Sequence[Size] | None:
    if None in axes:
        return None
    sizes: list[Any] = list(shape)
    for axis, start, end, step in zip(
        axes or itertools.count(), starts, ends, steps or itertools.repeat(1), strict=False
    ):
        if _numeric(sizes[axis], start, end, step) and step > 0:
            sizes[axis] = len(range(sizes[axis])[start:end:step])
        elif (start, step) != (0, 1) or not (end == sizes[axis] or (_numeric(end) and end >= _WHOLE_AXIS)):
            sizes[axis] = None
    return sizes


def _pad(node: Node, shape: Shape, pads: list[Size], value: Any = (), axes: Any = ()) -> Sequence[Size] | None:
    return None if axes else list(map(_sum, shape, pads, pads[len(shape) :]))


def _resize(node: Node, shape: Shape, roi: Any, scales: Any = (), sizes: Any = ()) -> Sequence[Size] | None:
    if node.attribute("axes") or node.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return None
    return sizes or [size if scale == 1 else None for size, scale in zip(shape, scales, strict=False)] or None


def _along_axis(default: int) -> Callable[..., Sequence[Size]]:
    def rule(node: Node, shape: Shape, *settings: Any) -> Sequence[Size]:
        cut = node.attribute("axis", default) % len(shape)
        return [None if axis == cut else size for axis, size in enumerate(shape)]

    return rule


_RULES: dict[str, tuple[int, Callable[..., Sequence[Size] | None]]] = {
    "Expand": (1, _expand),
    "Flatten": (0, _flatten),
    "Pad": (1, _pad),
    "Resize": (2, _resize),
    "Slice": (2, _slice),
    "Split": (0, _along_axis(0)),
    "Tile": (1, lambda node, shape, repeats: list(map(product, shape, repeats))),
    "TopK": (0, _along_axis(-1)),
}


def output_shape(node: Node, shape: Shape | None, items: Callable[[str], list[Size] | None]) -> Sequence[Size] | None:
    """What follows from the first input's shape and from what `items` knows of each element of a small tensor."""
    if node.op_type == "ConstantOfShape":
        return items(node.slots[0])
    if node.op_type == "Range":
        start, limit, step = map(items, node.slots)
        return limit if (start, step) == ([0], [1]) else None
    if node.op_type == "Reshape":
        return _reshape(node, shape, *map(items, node.slots[1:]))
    if node.op_type not in _RULES or shape is None:
        return None
    least, rule = _RULES[node.op_type]
    settings = [items(name) if name else [] for name in node.slots[1:]]
    # Old opsets have attributes in place of these inputs, and ONNX infers those.
    return None if len(settings) < least or None in settings else rule(node, shape, *settings)
