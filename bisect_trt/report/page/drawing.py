"""Lay a repro's diagram out in layers from top to bottom, and draw it as SVG."""

from __future__ import annotations

import html
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError

from ...core.results import Finding
from ...core.text import printable, size_text
from ..names import short_names
from .diagram import Box, read_diagram
from .markup import escaped

# The text is monospaced, so its width is known without a browser.
_CHARACTER, _LINE, _PADDING = 7.3, 17, 10
_LONGEST_LINE, _LONGEST_LABEL = 44, 30
_GAP_ACROSS, _GAP_DOWN = 22, 46
_LARGEST_FILE = 2**28


@dataclass(eq=False)
class _Spot:
    """Room in a layer for a box or, without one, for an arrow that passes through. `x` is its middle."""

    box: Box | None
    width: float = 0
    height: float = 0
    x: float = 0
    top: float = 0
    floor: float = 0
    above: list[_Spot] = field(default_factory=list)
    below: list[_Spot] = field(default_factory=list)
    label: str = ""

    @property
    def room(self) -> float:
        """The label of the arrows that leave a box hangs to the right of its middle."""
        return max(self.width, 2 * (len(self.label) * _CHARACTER * 0.92 - _PADDING) if self.label else 0)


def repro_figure(path: Path, finding: Finding) -> str:
    """A run that has found its fault must not fail for want of a picture."""
    try:
        if (size := path.stat().st_size) > _LARGEST_FILE:
            return f'<p class="quiet">At {size_text(size)}, the repro is too large to draw.</p>'
        diagram = read_diagram(path, finding)
    except (OSError, DecodeError, ValueError):
        return '<p class="quiet">The repro could not be read, so it is not drawn.</p>'
    if not diagram.boxes:
        return '<p class="quiet">The repro has no operators to draw.</p>'
    layers = _layers(diagram.boxes)
    width, height = _arrange(layers)
    spots = [spot for layer in layers for spot in layer]
    names = short_names((box.name for box in diagram.boxes), _LONGEST_LINE)
    shapes = itertools.chain(*map(_arrows, spots), *(_box(spot, names) for spot in spots))
    lines = [line for box in diagram.boxes for line in box.lines]
    keys = [
        f"{sign} {noun}" for sign, noun in (("◆", "weight"), ("▣", "body")) if any(line[0] == sign for line in lines)
    ]
    part = f": {diagram.drawn} of its {diagram.total:,} nodes" if diagram.drawn < diagram.total else ""
    return (
        f'<figure class="repro"><div tabindex="0"><svg width="{width:.0f}" height="{height:.0f}" role="img" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" aria-label="The graph of the repro">{"".join(shapes)}</svg></div>'
        f"<figcaption>{' · '.join([f'The repro{part}', *keys])}</figcaption></figure>"
    )


def _heading(box: Box) -> str:
    return f"{box.title} ({box.kind})" if box.kind in ("cause", "symptom") else box.title


def _shortened(text: str, width: int) -> str:
    """The middle goes, since a weight's line has its name at one end and its shape at the other."""
    text = printable(text)
    return text if len(text) <= width else text[: width // 2] + "…" + text[width // 2 + 1 - width :]


def _layers(boxes: list[Box]) -> list[list[_Spot]]:
    depths: dict[Box, int] = {}
    for box in boxes:
        depths[box] = max((depths[source] + 1 for source in box.sources), default=0)
    for box in boxes:
        if not box.sources:  # An input sits just above its first reader.
            depths[box] = min((depths[other] - 1 for other in boxes if box in other.sources), default=0)
    layers: list[list[_Spot]] = [[] for _ in range(max(depths.values()) + 1)]
    # The arrows from one box share a lane through the layers, which bounds the picture's size.
    lanes: dict[Box, list[_Spot]] = {}
    for box in boxes:
        texts = [text for text in (_heading(box), box.name, *box.lines) if text]
        longest = max((len(_shortened(text, _LONGEST_LINE)) for text in texts), default=0)
        spot = _Spot(box, max(70, longest * _CHARACTER + 2 * _PADDING), len(texts) * _LINE + _PADDING)
        lanes[box] = [spot]
        layers[depths[box]].append(spot)
        for source, label in box.sources.items():
            lane = lanes[source]
            while len(lane) < depths[box] - depths[source]:
                layers[depths[source] + len(lane)].append(passage := _Spot(None))
                _join(lane[-1], passage)
                lane.append(passage)
            _join(lane[depths[box] - depths[source] - 1], spot)
            several = lane[0].label and lane[0].label != _shortened(label, _LONGEST_LABEL)
            lane[0].label = "several types" if several else _shortened(label, _LONGEST_LABEL)
    return layers


def _join(upper: _Spot, lower: _Spot) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _arrange(layers: list[list[_Spot]]) -> tuple[float, float]:
    """Sweep down and up, moving each spot towards its neighbours, which untangles most arrows."""
    for downward in (True, False, True, False, True):
        for layer in layers if downward else reversed(layers):
            wishes = {
                spot: statistics.fmean(other.x for other in (spot.above if downward else spot.below) or [spot])
                for spot in layer
            }
            layer.sort(key=wishes.__getitem__)
            edge = -float("inf")
            for spot in layer:
                spot.x = max(wishes[spot], edge + spot.room / 2)
                edge = spot.x + spot.room / 2 + _GAP_ACROSS
            drift = statistics.fmean(spot.x - wishes[spot] for spot in layer) if layer else 0
            for spot in layer:
                spot.x -= drift
    spots = [spot for layer in layers for spot in layer]
    left, top = min(spot.x - spot.room / 2 for spot in spots) - _PADDING, float(_PADDING)
    for layer in layers:
        floor = top + max((spot.height for spot in layer), default=0)
        for spot in layer:
            spot.x, spot.top, spot.floor = spot.x - left, top, floor
        top = floor + _GAP_DOWN
    return max(spot.x + spot.room / 2 for spot in spots) + _PADDING, top - _GAP_DOWN + _PADDING


def _arrows(spot: _Spot) -> Iterator[str]:
    """The arrows that end at a spot or pass through it, spread along a box's top."""
    for number, source in enumerate(sorted(spot.above, key=lambda other: other.x), 1):
        x = spot.x + spot.width * (number / (len(spot.above) + 1) - 0.5)
        end, bend = spot.top - (7 if spot.box else 0), source.floor + _GAP_DOWN * 0.6
        yield (
            f'<path class="arrow" d="M{source.x:.1f} {source.top + source.height:.0f}V{source.floor:.0f}'
            f'C{source.x:.1f} {bend:.0f} {x:.1f} {bend - 8:.0f} {x:.1f} {end:.0f}"/>'
        )
        if spot.box:
            yield f'<path class="tip" d="M{x:.1f} {spot.top:.0f}l-4 -8h8z"/>'


def _box(spot: _Spot, names: dict[str, str]) -> Iterator[str]:
    box = spot.box
    if box is None:
        return
    left = spot.x - spot.width / 2
    yield f'<g class="{box.kind}"><title>{"&#10;".join(escaped(text[:400]) for text in (box.name, *box.lines))}</title>'
    yield (
        f'<rect x="{left:.1f}" y="{spot.top:.0f}" width="{spot.width:.0f}" height="{spot.height:.0f}" '
        f'rx="{16 if box.kind in ("end", "rest") else 5}"/>'
    )
    texts = [("title", html.escape(_shortened(_heading(box), _LONGEST_LINE))), ("name", html.escape(names[box.name]))]
    texts += (("line", html.escape(_shortened(line, _LONGEST_LINE))) for line in box.lines)
    for number, (kind, text) in enumerate((entry for entry in texts if entry[1]), 1):
        x = left + _PADDING if kind == "line" else spot.x
        yield f'<text class="{kind}" x="{x:.1f}" y="{spot.top + number * _LINE:.0f}">{text}</text>'
    yield "</g>"
    if spot.label:
        y = spot.top + spot.height + 15
        yield f'<text class="label" x="{spot.x + 7:.1f}" y="{y:.0f}">{html.escape(spot.label)}</text>'
