"""The frame of a plot. Places across are percentages and heights are pixels, so text keeps its size at any width."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

HEIGHT = 300
MOST_POINTS = 460
_MOST_TICKS = 8


def across(place: float, count: int) -> float:
    """The middle of one of `count` places."""
    return round((place + 0.5) / count * 100, 2)


def level(y: float, label: str = "", kind: str = "grid") -> str:
    line = f'<line class="{kind}" x2="100%" y1="{y}" y2="{y}"/>'
    return line + (label and f'<text x="-8" y="{y + 4}" text-anchor="end">{label}</text>')


def ticks(count: int, title: str) -> Iterator[str]:
    """A narrow screen leaves out the minor ones."""
    steps = (digit * 10**power for power in range(12) for digit in (1, 2, 5))
    step = next(step for step in steps if count <= _MOST_TICKS * step)
    for at, number in enumerate(sorted({1, *range(step, count + 1, step)})):
        kind = "tick minor" if at % 2 else "tick"
        yield f'<text class="{kind}" x="{across(number - 1, count)}%" y="{HEIGHT - 24}">{number}</text>'
    yield f'<text class="tick" x="50%" y="{HEIGHT - 6}">{title}</text>'


def figure(name: str, label: str, shapes: Iterable[str], caption: str, of_rows: bool = False) -> str:
    """The arguments are HTML already. A click on a plot `of_rows` goes to the row there."""
    return (
        f'<figure class="chart"><svg id="{name}" class="plot{" of-rows" * of_rows}" height="{HEIGHT}" role="img" '
        f'aria-label="{label}">{"".join(shapes)}</svg><figcaption>{caption}</figcaption></figure>'
    )
