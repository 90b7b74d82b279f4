"""Mistakes made after the engine ran. Each test undoes one and looks for the right values, so none needs a rerun."""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ...core.text import quoted, shape_text
from .arrays import (
    CLOSER,
    FEWEST_VALUES,
    Arrays,
    Mistake,
    OutputMatcher,
    bytes_of,
    colour_axes,
    distance,
    is_constant,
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

_FLOAT_TYPES = tuple(map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)))
_INTEGER_TYPES = tuple(map(np.dtype, (np.int32, np.int64, np.uint8)))
_BIND_BY_NAME = "Bind and read each buffer by its tensor's name (setTensorAddress, getBindingIndex), not by position."


def output_mistakes(name: str, got: np.ndarray, inputs: Arrays, matcher: OutputMatcher) -> list[Mistake]:
    """Every mistake on the way out that turns the right values of output `name` into `got`."""
    wanted = matcher.expected[name]
    if not (got.size and wanted.size and is_numeric(got) and is_numeric(wanted)):
        return []
    if is_blank(got):
        # Zeros look the same in any order and any type, so no other test can tell anything from them.
        fill = "all zeros" if not got.any() else f"the byte 0x{bytes_of(got)[0]:02X} throughout"
        fix = (
            "Check that enqueueV3 (or executeV2) returned true, that this output's address is bound and is the buffer "
            "you copy from, and that you synchronise the stream before reading it."
        )
        return [Mistake("unwritten_output", f"{quoted(name)} was never written and holds {fill}", fix)]

    found = [*_other_tensor(name, got, inputs, matcher), *_wrong_type(name, got, matcher)]
    if got.size == wanted.size:
        found += _wrong_layout(name, got, matcher)
    if got.shape == wanted.shape:
        for test in (_partly_written, _swapped_colours, _offset, _moved):
            found += test(name, got, matcher)
    return found


def is_blank(array: np.ndarray) -> bool:
    """Whether the array is as an allocator or memset left it."""
    if not is_numeric(array):
        return False
    return not array.any() or (array.itemsize > 1 and array.size >= FEWEST_VALUES and is_constant(bytes_of(array)))


def _exact_casts(got: np.ndarray) -> Iterator[np.ndarray]:
    """`got`, and what it may have been before someone widened or narrowed it without loss."""
    yield got
    if got.dtype == np.uint8:
        return
    for dtype in (np.float32, np.float16) if kind_of(got) == "f" else (np.int32, np.int64):
        cast = got.astype(dtype)
        if cast.dtype != got.dtype and np.array_equal(cast.astype(got.dtype), got, equal_nan=kind_of(got) == "f"):
            yield cast


def _types_like(array: np.ndarray) -> tuple[np.dtype, ...]:
    return _FLOAT_TYPES if kind_of(array) == "f" else _INTEGER_TYPES


def _other_tensor(name: str, got: np.ndarray, inputs: Arrays, matcher: OutputMatcher) -> Iterator[Mistake]:
    for other, values in matcher.expected.items():
        if other == name or not is_numeric(values) or not values.size:
            continue
        readings = [got, *(read_as(got, dtype) for dtype in _types_like(values))]
        for reading in (reading.reshape(values.shape) for reading in readings if reading.size == values.size):
            if matcher.improves(other, matcher.expected[name], reading) and (
                values.shape != got.shape or _nearer(got, values, matcher.expected[name])
            ):
                yield Mistake("output_order", f"{quoted(name)} holds the values of {quoted(other)}", _BIND_BY_NAME)
                break
    for other, values in inputs.items():
        if is_numeric(values) and got.size >= FEWEST_VALUES and not is_constant(got):
            data = bytes_of(got)
            if np.array_equal(data, bytes_of(values)[: data.size]):
                clause = f"the buffer that was read is not the output's: it holds the input {quoted(other)}"
                yield Mistake("unwritten_output", clause, _BIND_BY_NAME)


def _nearer(got: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    return distance(got, first) * CLOSER <= distance(got, second)


def _wrong_type(name: str, got: np.ndarray, matcher: OutputMatcher) -> Iterator[Mistake]:
    wanted = matcher.expected[name]
    for held in _exact_casts(got):
        for dtype in _types_like(wanted):
            values = read_as(held, dtype)
            count = min(values.size, wanted.size)
            start = wanted.ravel()[:count]
            if dtype == held.dtype and (held is not got or values.size == wanted.size):
                continue
            if np.count_nonzero(start) < min(FEWEST_VALUES, wanted.size) or (
                count < wanted.size and is_constant(start)
            ):
                continue
            # Only whole outputs can be compared, so the part that the bytes do not reach is filled in.
            whole = np.concatenate([values[:count].astype(wanted.dtype), wanted.ravel()[count:]]).reshape(wanted.shape)
            if not (matcher.improves(name, got, whole) and distance(start, values[:count]) <= _length(start) / 10):
                continue
            if dtype == held.dtype or held.dtype == np.uint8:
                clause = f"{quoted(name)} has the wrong size: it holds {values.size:,} {dtype.name} values"
                clause += f" where {wanted.size:,} are due, and the first {count:,} are right"
                if values.size == wanted.size:
                    clause = f"{quoted(name)} holds the right values, but as {dtype.name} bytes"
            else:
                clause = f"the {dtype.name} bytes of {quoted(name)} were read as {held.dtype.name}"
            fix = "Size and read the buffer by the engine's own type and shape (getTensorDataType, getTensorShape)."
            yield Mistake("output_layout", clause, fix)
            return


def _length(array: np.ndarray) -> float:
    return distance(array, np.zeros_like(array))


def _wrong_layout(name: str, got: np.ndarray, matcher: OutputMatcher) -> Iterator[Mistake]:
    shape = matcher.expected[name].shape
    fix = f"Read the output in C order with the engine's own shape, {shape_text(shape)}, and transpose only after that."
    if got.shape != shape and matcher.improves(name, got, got.reshape(shape)):
        yield Mistake("output_layout", f"{quoted(name)} was given the shape {shape_text(got.shape)}", fix)
        return
    for layout, order in layouts(len(shape)):
        if matcher.improves(name, got, untransposed(got, shape, order)):
            yield Mistake("output_layout", f"{quoted(name)} holds the right values in {layout} order", fix)
            return
    for layout, order in layouts(len(shape)):
        if got.shape == shape and matcher.improves(name, got, got.transpose(order).reshape(shape)):
            yield Mistake("output_layout", f"{quoted(name)} was read as if it were in {layout} order", fix)
            return


def _partly_written(name: str, got: np.ndarray, matcher: OutputMatcher) -> Iterator[Mistake]:
    wanted = matcher.expected[name]
    written = got.size - int((got.ravel() != 0)[::-1].argmax())
    start, rest = np.split(wanted.ravel(), [written])
    # Sparse outputs end in zeros by themselves.
    if np.count_nonzero(rest) < FEWEST_VALUES or np.count_nonzero(start) < 2:
        return
    whole = np.concatenate([got.ravel()[:written].astype(wanted.dtype), rest]).reshape(wanted.shape)
    if matcher.improves(name, got, whole) and distance(start, got.ravel()[:written]) <= _length(start) / 10:
        clause = f"only the first {written:,} of the {got.size:,} values of {quoted(name)} were written"
        fix = "Copy the whole buffer: its size counts bytes and includes the batch. Then synchronise the stream."
        yield Mistake("unwritten_output", clause, fix)


def _swapped_colours(name: str, got: np.ndarray, matcher: OutputMatcher) -> Iterator[Mistake]:
    if any(matcher.improves(name, got, swap_colours(got, axis)) for axis in colour_axes(got.shape)):
        fix = "Swap the output's red and blue channels, or drop a swap that is one too many."
        yield Mistake("channel_order", f"{quoted(name)} has red and blue swapped (BGR for RGB, or the reverse)", fix)


def _offset(name: str, got: np.ndarray, matcher: OutputMatcher) -> Iterator[Mistake]:
    wanted = matcher.expected[name]
    if wanted.size < FEWEST_VALUES or is_constant(got) or kind_of(wanted) == "b":
        return
    offset = float(np.median(got.astype(np.float64) - wanted.astype(np.float64)))
    if np.isfinite(offset) and matcher.improves(name, got, got.astype(np.float64) - offset):
        fix = "Look for a constant that your post-processing adds or leaves out, such as a mean or counting from 1."
        yield Mistake("shifted", f"every value of {quoted(name)} is off by the constant {offset:+.4g}", fix)


def _moved(name: str, got: np.ndarray, matcher: OutputMatcher) -> Iterator[Mistake]:
    wanted = matcher.expected[name]
    flat = (wanted.size,)
    moves = [(words, steps, wanted.shape) for words, steps in pixel_steps(wanted.shape)]
    moves += [(f"{words} in memory", steps, flat) for words, steps in pixel_steps(flat)]
    for words, steps, shape in moves:
        back = {axis: -step for axis, step in steps.items()}
        # What was moved past the edge is lost, so only the interior counts, and the move must be what mends it.
        edge = vacated(shape, back).reshape(wanted.shape)
        unmoved = np.where(edge, wanted, got)
        restored = np.where(edge, wanted, rolled(got.reshape(shape), back).reshape(wanted.shape))
        if np.count_nonzero(unmoved != restored) < FEWEST_VALUES or is_constant(wanted[~edge]):
            continue
        if matcher.improves(name, unmoved, restored) and not matcher.agree(name, wanted, unmoved):
            fix = "Check the crop and the indexing in your post-processing, and the offset of the pointer."
            yield Mistake("shifted", f"{quoted(name)} is shifted {words}", fix)
            return
