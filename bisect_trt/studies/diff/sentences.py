"""A diff's results in plain words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...compare.metrics import relative_error
from ...core.formats import FP16_MAX
from ...core.text import counted, error_text, first_few, listing, printable, quoted, shape_text
from ...model import operators
from ...model.graph import Node
from ...model.origin import modules_text, node_text
from ...model.values import BFLOAT16, FLOAT16, largest
from .alignment import Alignment
from .places import Place
from .stretch import is_quantized

_LONGEST_VALUE = 60
_ROUNDING = 1e-3
_PLUMBING = ("Constant", "Identity")

KEEP_IN_FP32 = "Keep these nodes in fp32. `bisect-trt precision` on the fp32 model finds the fewest that need it."


def effect(place: Place) -> str:
    """How the stretch's result differs from the good side's."""
    counterpart = quoted(place.match.partner)
    if place.actual is None:
        return f"it fails where the other side gives {counterpart}: {place.stretch.run.failure}"
    shapes = f"has the shape {shape_text(place.actual.shape)}, not the {shape_text(place.expected.shape)} of"
    how = {"zero": "has zeros in place of", "nonfinite": "has NaN or infinity in place of", "shape": shapes}
    return f"its result {how.get(place.kind, f'is {error_text(place.error)} off')} {counterpart}"


def where(place: Place) -> str:
    others = [node for node in place.stretch.nodes if node is not place.cause and node.op_type not in _PLUMBING]
    if not others or place.blame == "overflow":
        return node_text(place.cause.ref())
    if not place.narrowed:
        return f"one of the {len(others) + 1:,} nodes from {others[0]!r} to {node_text(place.cause.ref())}"
    return f"{node_text(place.cause.ref())}, in a stretch of {len(others) + 1:,} nodes from {others[0]!r}"


def lost_range(places: Sequence[Place]) -> str:
    """To follow the model's name."""
    first, *others = places
    read = [first.stretch.lookup(name).dtype for name in first.stretch.nodes[0].inputs]
    half = "bf16" if BFLOAT16 in read else "fp16"
    peak = largest(first.expected)
    size = f", where the values reach {peak:.2g}" if half == "fp16" and peak > FP16_MAX else ""
    again = f" It does so in {modules_text(place.cause.ref() for place in places)}." if others else ""
    return f"{first.blame}s {half} at {node_text(first.cause.ref())}{size}.{again}"


def differences(place: Place) -> Iterator[str]:
    """What can be seen to differ between the two stretches."""
    ours, theirs = ([node for node in side.nodes if node.op_type != "Constant"] for side in (place.stretch, place.good))
    if not theirs:
        if place.good.graph.nodes:
            yield f"This file runs {_operators(ours)} where the good one runs nothing."
        return
    if [node.op_type for node in ours] != [node.op_type for node in theirs]:
        yield f"From the same inputs, this file runs {_operators(ours)}, and the good one {_operators(theirs)}."
    node, twin = place.cause, theirs[-1]
    if node.op_type != twin.op_type:
        return
    inner = {name for member in ours for name in member.outputs}
    for name in sorted({item.name for side in (node, twin) for item in side.proto.attribute}):
        given, right = (_value_text(side.attribute(name)) for side in (node, twin))
        if given != right and name not in node.bodies:
            yield f"Its attribute {quoted(name)} is {given}, and {right} in the good file."
    for slot, names in enumerate(zip(node.slots, twin.slots, strict=False), 1):
        values = [side.lookup(name) for side, name in zip((place.stretch, place.good), names, strict=True) if name]
        if len(values) < 2 or names[0] in inner or not all(value.is_tensor for value in values):
            continue
        own, wanted = (value.data for value in values)
        if (error := relative_error(wanted, own)) > _ROUNDING:
            how = f"is {error_text(error)} off {quoted(names[1])}"
            if own.size <= 8 >= wanted.size:
                how = f"is {_value_text(own)}, and {_value_text(wanted)}"
            yield f"Its input {slot}, {quoted(names[0])}, {how} in the good file."


def loss(place: Place) -> str:
    """What loses precision at a place."""
    ends = {node.op_type for node in (place.stretch.nodes[-1], place.cause)}
    if ends <= operators.DEQUANTIZERS:
        return "the quantised weight"
    if ends & operators.DEQUANTIZERS and place.actual is not None:
        clipped = place.expected.clip(place.actual.min(), place.actual.max())
        clips = relative_error(place.expected, clipped) > relative_error(clipped, place.actual)
        return "the clipping of the quantiser" if clips else "the step of the quantiser"
    return "the quantisation at" if any(map(is_quantized, place.stretch.nodes)) else "the rounding at"


def precision_name(alignment: Alignment) -> str:
    sides = alignment.good, alignment.other
    if any(is_quantized(node) for side in sides for node in side.graph.nodes):
        return "quantisation"
    dtypes = {dtype for side in sides for dtype in side.values.dtypes.values()}
    return f"{'bf16' if BFLOAT16 in dtypes else 'fp16' if FLOAT16 in dtypes else 'fp32'} rounding"


def coverage(alignment: Alignment) -> str:
    """How much of the comparison is tensor by tensor."""
    good, other = alignment.good.graph, alignment.other
    if not good.nodes:
        found = {id(array) for name, array in good.weights.items() if alignment.claims[name]}
        spare = [name for name, array in good.weights.items() if id(array) not in found]
        rest = f" The model computes nothing like {listing(spare, 4)}." if spare else ""
        return f"Matched {len(good.weights) - len(spare):,} of the {counted(len(good.weights), 'given tensor')}.{rest}"
    floats = [
        name
        for name, node in other.graph.producer.items()
        if node.op_type != "Constant" and "float" in other.outline(name)[0].name
    ]
    matched = sum(name in alignment.matches for name in floats)
    return f"Matched {matched:,} of the second file's {counted(len(floats), 'float tensor')}."


def _operators(nodes: Sequence[Node]) -> str:
    return first_few([printable(node.op_type) for node in nodes], 8)


def _value_text(value: object) -> str:
    if value is None:
        return "left out"
    if isinstance(value, np.ndarray | float):
        value = np.array2string(np.asarray(value), separator=", ", formatter={"float": "{:g}".format})
    text = printable(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
