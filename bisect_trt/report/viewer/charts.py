"""The numbers of `Row.detail` as blocks of text: statistics, worst elements, a histogram and the error's place."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from ...core.results import Row
from ...core.text import error_text, printable

Block = list[Text]

_SIDES = {"reference": "cyan", "backend": "magenta"}
_LEVELS = "▁▂▃▄▅▆▇█"
_HISTOGRAM_HEIGHT = 2


def charts(row: Row, in_diff: bool) -> list[Block]:
    names = ("good", "other") if in_diff else tuple(_SIDES)
    detail = row.detail
    blocks = (
        _worst(detail.get("worst"), names),
        _statistics(detail, names),
        _places(detail),
        _histogram(detail.get("histogram"), names),
    )
    return [block for block in blocks if block]


def _number(value: Any, digits: int) -> str:
    """Integers stay exact, since theirs is often an error in the last digit. A saved NaN is already a string."""
    return f"{value:.{digits}g}" if isinstance(value, float) else printable(str(value))


def _grid(title: str, lines: Sequence[Sequence[str]]) -> Block:
    """A title and labels down the left, and numbers in right-aligned columns under the headings of the first line."""
    widths = [max(map(len, column)) for column in zip((title, *lines[0][1:]), *lines[1:], strict=True)]
    colours = ("", *_SIDES.values(), "dim")
    headings = [(f"  {text:>{widths[at]}}", colours[at]) for at, text in enumerate(lines[0]) if at]
    block = [Text.assemble((title.ljust(widths[0]), "bold"), *headings)]
    for line in lines[1:]:
        numbers = "".join(f"  {text:>{widths[at]}}" for at, text in enumerate(line) if at)
        block.append(Text.assemble((line[0].ljust(widths[0]), "dim"), numbers))
    return block


def _statistics(detail: Mapping[str, Any], names: Sequence[str]) -> Block:
    sides = [detail.get(side) or {} for side in _SIDES]
    if not any(sides):
        return []
    lines = [(name, *(_number(side.get(name, "-"), 4) for side in sides)) for name in ("min", "max", "mean", "std")]
    return _grid("Values", [("", *names), *lines])


def _worst(elements: Sequence[Mapping[str, Any]] | None, names: Sequence[str]) -> Block:
    if elements is None:
        return []
    if not elements:
        return [Text("Every element is equal.", "bold")]
    lines = [("", *names, "off by")]
    for element in elements:
        wanted, got = element["reference"], element["backend"]
        # As many digits as it takes to tell the two apart.
        digits = next((digits for digits in range(5, 17) if _number(wanted, digits) != _number(got, digits)), 17)
        gap = math.inf if isinstance(wanted, str) or isinstance(got, str) else abs(got - wanted)
        index = printable(",".join(map(str, element["index"])))
        lines.append((f"[{index}]", _number(wanted, digits), _number(got, digits), error_text(gap)))
    return _grid("Worst", lines)


def _histogram(histogram: Mapping[str, Any] | None, names: Sequence[str]) -> Block:
    if not histogram:
        return []
    # Square roots keep the tails in sight beside a spike at zero, which every Relu has.
    tallest = math.sqrt(max(count for side in _SIDES for count in histogram[side])) or 1
    block = [Text("Histogram", "bold")]
    for (side, colour), name in zip(_SIDES.items(), names, strict=True):
        heights = [math.ceil(math.sqrt(count) / tallest * (8 * _HISTOGRAM_HEIGHT - 1)) for count in histogram[side]]
        for floor in range(8 * _HISTOGRAM_HEIGHT - 8, -1, -8):
            bars = "".join(_LEVELS[min(height - floor, 8) - 1] if height > floor else " " for height in heights)
            block.append(Text(f"{'' if floor else name:<10}{bars}", colour))
    low, high = _number(histogram["low"], 4), _number(histogram["high"], 4)
    block.append(Text(f"{'':<10}{low} {high:>{max(0, len(histogram['backend']) - len(low) - 1)}}", "dim"))
    return block


def _places(detail: Mapping[str, Any]) -> Block:
    axes = [[float(gap) for gap in bands] for bands in detail.get("axes") or ()]
    if not any(gap for bands in axes for gap in bands):
        return []
    shape = detail.get("backend_shape") or [len(bands) for bands in axes]
    largest = max((gap for bands in axes for gap in bands if math.isfinite(gap)), default=0) or 1
    labels = [printable(f"axis {axis} ({size})") for axis, size in enumerate(shape)]
    finite = all(math.isfinite(gap) for bands in axes for gap in bands)
    scale = f"  up to {error_text(largest)}" if finite else "  ! is NaN or inf"
    block = [Text.assemble(("Where the error is", "bold"), (scale, "dim"))]
    for label, bands in zip(labels, axes, strict=False):
        line = Text.assemble((label.ljust(max(map(len, labels)) + 1), "dim"))
        for gap in bands:
            if not gap:
                line.append("·", "dim")
            else:
                # The full block would run into the line above.
                line.append(_LEVELS[max(0, math.ceil(gap / largest * 7) - 1)] if math.isfinite(gap) else "!", "yellow")
        block.append(line)
    return block
