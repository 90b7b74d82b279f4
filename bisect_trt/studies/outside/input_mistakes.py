"""The inputs that the engine would have received, had the user's program made each of the usual mistakes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ...core.text import listing, quoted
from .arrays import (
    Arrays,
    Mistake,
    bytes_of,
    colour_axes,
    is_numeric,
    kind_of,
    layouts,
    pixel_steps,
    read_as,
    rolled,
    swap_colours,
    untransposed,
    vacated,
)

# Here the mistake is a predicate that fits one input or several, such as "arrived as BGR". The array is made on demand.
Change = tuple[Mistake, Callable[[], np.ndarray]]

MOST_SWAPS = 24
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def wrong_inputs(inputs: Arrays) -> Iterator[tuple[Mistake, Arrays]]:
    """Each mistake with the inputs that it changes, the most common first in case there is no time for all."""
    # The largest input is most often the image.
    ranked = sorted(inputs, key=lambda name: -inputs[name].size)
    usable = {name: inputs[name] for name in ranked if is_numeric(inputs[name]) and inputs[name].size}
    families = (_misordered_axes, _swapped_colours, _wrong_scale, _wrong_type, _never_copied)
    for family in families:
        yield from _apply(family, usable, together=True)
    yield from _wrong_order({name: array for name, array in inputs.items() if name in usable})
    for family in families:
        yield from _apply(family, usable, together=False)
    yield from _apply(_moved, usable, together=True)
    yield from _apply(_moved, usable, together=False)


def _apply(
    family: Callable[[np.ndarray], Iterator[Change]], inputs: Arrays, together: bool
) -> Iterator[tuple[Mistake, Arrays]]:
    """A program makes a mistake on every input that goes through the same code, or on just one."""
    makers: dict[Mistake, dict[str, Callable[[], np.ndarray]]] = {}
    for name, array in inputs.items():
        for mistake, make in family(array):
            makers.setdefault(mistake, {})[name] = make
    for mistake, by_name in makers.items():
        groups = [list(by_name)] if together else [[name] for name in by_name if len(by_name) > 1]
        for group in groups:
            changed = {name: np.asarray(by_name[name](), inputs[name].dtype, order="C") for name in group}
            changed = {name: array for name, array in changed.items() if not _same(array, inputs[name])}
            if changed:
                subject = f"the input{'s' * (len(changed) > 1)} {listing(changed)}"
                yield Mistake(mistake.kind, f"{subject} {mistake.clause}", mistake.fix), changed


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.array_equal(bytes_of(first), bytes_of(second))


def _copied_into(source: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """What a memcpy leaves in a fresh buffer: too many bytes are cut off, and too few leave zeros."""
    data = np.zeros(buffer.nbytes, np.uint8)
    copied = bytes_of(source)[: data.size]
    data[: copied.size] = copied
    return read_as(data, buffer.dtype).reshape(buffer.shape)


def _misordered_axes(array: np.ndarray) -> Iterator[Change]:
    def stored_as(layout: str, order: tuple[int, ...]) -> Change:
        fix = (
            "Bring the data to the model's order of axes, and make it contiguous before copying it "
            "(np.ascontiguousarray, tensor.contiguous()): a transpose alone moves no bytes."
        )
        mistake = Mistake("input_layout", f"arrived in {layout} memory order", fix)
        return mistake, lambda: array.transpose(order).reshape(array.shape)

    def converted_from(layout: str, order: tuple[int, ...]) -> Change:
        clause = f"went through a needless conversion from {layout} order"
        mistake = Mistake("input_layout", clause, "Drop the transpose: the data was already in the model's order.")
        return mistake, lambda: untransposed(array, array.shape, order)

    for change in (stored_as, converted_from):
        yield from itertools.starmap(change, layouts(array.ndim))


def _swapped_colours(array: np.ndarray) -> Iterator[Change]:
    fix = "Swap the red and blue channels (cv2.cvtColor), or drop a swap that is one too many. OpenCV reads BGR."
    clause = "arrived with red and blue swapped (BGR for RGB, or the reverse)"

    def changes(axis: int) -> Iterator[Change]:
        place = " along the last axis" if axis == -1 and len(colour_axes(array.shape)) > 1 else ""
        yield Mistake("channel_order", clause + place, fix), lambda: swap_colours(array, axis)
        if statistics := _imagenet_statistics(array, axis, normalised=True):
            mean, deviation = statistics
            yield (
                Mistake("channel_order", f"{clause} before the ImageNet normalisation", fix),
                lambda: (swap_colours(array * deviation + mean, axis) - mean) / deviation,
            )

    for axis in colour_axes(array.shape):
        yield from changes(axis)


def _imagenet_statistics(array: np.ndarray, axis: int, normalised: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean and deviation along `axis`, if `array` can be an image with (or without) that normalisation."""
    if kind_of(array) != "f" or array.shape[axis] != 3:
        return None
    shape = (3,) + (1,) * (-axis - 1)
    mean, deviation = (np.array(values, np.float32).reshape(shape) for values in (_IMAGENET_MEAN, _IMAGENET_DEVIATION))
    if normalised:
        return (mean, deviation) if _within(array * deviation + mean, 0, 1) and not _within(array, -1, 1) else None
    return (mean, deviation) if _within(array, 0, 1) else None


def _within(array: np.ndarray, low: float, high: float) -> bool:
    slack = (high - low) / 100
    return low - slack <= float(array.min()) and float(array.max()) <= high + slack


def _wrong_scale(array: np.ndarray) -> Iterator[Change]:
    def change(clause: str, fix: str, make: Callable[[np.ndarray], np.ndarray]) -> Change:
        return Mistake("input_scale", clause, fix), lambda: make(array.astype(np.float64))

    def with_statistics(axis: int) -> Iterator[Change]:
        if statistics := _imagenet_statistics(array, axis, normalised=True):
            mean, deviation = statistics
            fix = "Divide by 255, then subtract the mean and divide by the standard deviation, each once."
            yield change("arrived as 0..1, not normalised", fix, lambda x: x * deviation + mean)
            yield change("arrived as 0..255, not normalised", fix, lambda x: (x * deviation + mean) * 255)
            yield change(
                "went through normalisation as 0..255, not 0..1",
                fix,
                lambda x: ((x * deviation + mean) * 255 - mean) / deviation,
            )
        elif statistics := _imagenet_statistics(array, axis, normalised=False):
            mean, deviation = statistics
            fix = "Drop the normalisation, and pass values in 0..1."
            yield change("went through a needless ImageNet normalisation", fix, lambda x: (x - mean) / deviation)

    if kind_of(array) != "f":
        return
    yield change("arrived 255 times too large (0..255 for 0..1)", "Divide the pixels by 255.", lambda x: x * 255)
    yield change("arrived 255 times too small (0..1 for 0..255)", "Drop a division by 255.", lambda x: x / 255)
    if _within(array, 0, 1):
        yield change("arrived as -1..1 for 0..1", "Scale the pixels as x / 255.", lambda x: x * 2 - 1)
    elif _within(array, -1, 1):
        fix = "Scale the pixels as x / 127.5 - 1."
        yield change("arrived as 0..1 for -1..1", fix, lambda x: (x + 1) / 2)
        yield change("arrived as 0..255 for -1..1", fix, lambda x: (x + 1) * 127.5)
    for axis in colour_axes(array.shape):
        yield from with_statistics(axis)


def _wrong_type(array: np.ndarray) -> Iterator[Change]:
    def change(other: str, scale: int = 1) -> Change:
        fix = f"Convert the data to {array.dtype.name} before copying it: the engine reads bytes and converts nothing."
        mistake = Mistake("input_dtype", f"arrived as {other} bytes where {array.dtype.name} is read", fix)
        return mistake, lambda: _copied_into((array if scale == 1 else np.rint(array * scale)).astype(other), array)

    whole = kind_of(array) != "f" or bool((array == np.rint(array)).all())
    others = ["float64", "float32", "float16"] if kind_of(array) == "f" else ["float32", "float64"]
    if whole:
        others = ["int32", "int64", *others] + (
            ["uint8"] if float(array.min()) >= 0 and float(array.max()) < 256 else []
        )
    yield from (change(other) for other in others if other != array.dtype.name)
    if not whole and _within(array, 0, 1):
        yield change("uint8", scale=255)


def _never_copied(array: np.ndarray) -> Iterator[Change]:
    fix = "Copy the input to the device on the stream that runs the engine, before the enqueue, and check its binding."
    yield (
        Mistake("unwritten_output", "never reached the engine, which read zeros", fix),
        lambda: np.zeros_like(array),
    )


def _moved(array: np.ndarray) -> Iterator[Change]:
    fix = "Check the crop, padding and resize (half-pixel centres, align_corners), and the offset of the pointer."

    def changes(direction: str, steps: dict[int, int]) -> Iterator[Change]:
        def with_edge(edge: np.ndarray) -> np.ndarray:
            return np.where(vacated(array.shape, steps), edge, rolled(array, steps))

        def repeating_edge() -> np.ndarray:
            result = array
            for axis, step in steps.items():
                result = np.take(result, np.arange(array.shape[axis]) - step, axis, mode="clip")
            return result

        clause = f"arrived shifted {direction}"
        yield Mistake("shifted", f"{clause}, wrapping around", fix), lambda: rolled(array, steps)
        yield Mistake("shifted", f"{clause}, padded with zeros", fix), lambda: with_edge(np.zeros((), array.dtype))
        yield Mistake("shifted", f"{clause}, with the edge repeated", fix), repeating_edge

    for direction, steps in pixel_steps(array.shape):
        yield from changes(direction, steps)


def _wrong_order(inputs: Arrays) -> Iterator[tuple[Mistake, Arrays]]:
    fix = "Bind each buffer by its tensor's name (setTensorAddress, getBindingIndex), not by its position."
    for moves in itertools.islice(_reorderings(inputs), MOST_SWAPS):
        if len(moves) == 2:
            clause = f"the inputs {' and '.join(map(quoted, moves))} are swapped"
        else:
            clause = f"the inputs {listing(moves)} got the data of {listing(moves.values())}, in that order"
        mistake = Mistake("input_order", clause, fix)
        yield mistake, {name: _copied_into(inputs[source], inputs[name]) for name, source in moves.items()}
        pairs = [(inputs[name], inputs[source]) for name, source in moves.items()]
        if all((mine.dtype, mine.ndim) == (theirs.dtype, theirs.ndim) for mine, theirs in pairs):
            # With dynamic shapes, the sizes may have gone along with the data.
            yield mistake, {name: inputs[source] for name, source in moves.items()}


def _reorderings(inputs: Arrays) -> Iterator[dict[str, str]]:
    """For each wrong order, which input got whose data."""
    names = list(inputs)
    orders = itertools.permutations(names) if len(names) <= 3 else (sorted(names), names[::-1])
    for order in orders:
        if moves := {name: source for name, source in zip(names, order, strict=True) if name != source}:
            yield moves
    if len(names) > 3:
        pairs = itertools.combinations(names[:64], 2)
        for first, second in sorted(pairs, key=lambda pair: inputs[pair[0]].nbytes != inputs[pair[1]].nbytes):
            yield {first: second, second: first}
