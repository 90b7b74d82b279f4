"""The shapes at which a cure is checked beside the samples, and the sizes that a cure may fix."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ...data.dataset import Dataset
from ...model.case import Case
from ...model.graph import Graph
from ...model.profile import feeds_at, holds_shape
from ...model.save import tensor_info
from ...model.spec import TensorSpec
from ...reference.kernels import CannotRun
from ...reference.walk import Reference

# Each dynamic size by its name, with the inputs and axes that have it.
Sizes = dict[str, list[tuple[str, int]]]

_MOST_UNSEEN = 6
_MOST_TRIES = 40
_LARGEST_STEP = 32
# A step along the batch can make a large model many times slower on the reference.
_MOST_GROWTH = 4
_FEW_ELEMENTS = 2**16


def dynamic_sizes(graph: Graph) -> Sizes:
    sizes: Sizes = {}
    for spec in map(TensorSpec.of, graph.inputs):
        for axis, size in enumerate(spec.shape or ()):
            if not isinstance(size, int):
                sizes.setdefault(size or f"axis {axis} of {spec.name}", []).append((spec.name, axis))
    return sizes


def corners(case: Case, reference: Reference) -> list[Case]:
    """The sample at the profile's min, opt and max shapes. Those that the reference cannot run are left out."""
    cases = (Case(case.graph, feeds_at(case, index), case.profile) for index in range(3 if case.profile else 0))
    return [corner for corner in cases if _runs(corner, reference)]


def unseen(case: Case, cases: Dataset, reference: Reference) -> list[Case]:
    """The sample at awkward shapes: inside the profile that the user gave, or else anywhere near its own.

    A model ties its sizes in ways that it does not declare, so most guesses may be refused by the reference.
    """
    found, tried = [], {tuple(array.shape for array in case.feeds.values())}
    most_elements = max(_MOST_GROWTH * sum(array.size for array in case.feeds.values()), _FEW_ELEMENTS)
    for shapes in itertools.islice(_guesses(case, cases), _MOST_TRIES):
        if tuple(shapes.values()) not in tried and sum(map(math.prod, shapes.values())) <= most_elements:
            tried.add(tuple(shapes.values()))
            other = Case(case.graph, {name: _tiled(case.feeds[name], shape) for name, shape in shapes.items()})
            found += [other] if _runs(other, reference) else []
        if len(found) == _MOST_UNSEEN:
            break
    return found


def _guesses(case: Case, cases: Dataset) -> Iterator[dict[str, tuple[int, ...]]]:
    """One size moves at a time, then all together, then pairs, by small steps and then by those that suit strides."""
    sizes, random = dynamic_sizes(case.graph), np.random.default_rng(0)
    specs = {spec.name: spec for spec in map(TensorSpec.of, case.graph.inputs)}
    given = {name: bounds for name, bounds in case.profile.items() if name not in cases.widened}
    given = {name: bounds for name, bounds in given.items() if not holds_shape(specs[name], bounds[0])}
    groups = [[name] for name in sizes] + [list(sizes)] + [list(pair) for pair in itertools.combinations(sizes, 2)]
    for step in (1, -3, int(random.integers(4, 12)), -1, 2, _LARGEST_STEP, -_LARGEST_STEP) if sizes else ():
        for group in groups:
            shapes = {name: list(array.shape) for name, array in case.feeds.items()}
            for name, axis in (place for size in group for place in sizes[size]):
                low, high = (given[name][0][axis], given[name][2][axis]) if name in given else (1, np.inf)
                shapes[name][axis] = int(np.clip(shapes[name][axis] + step, low, high))
            yield {name: tuple(shape) for name, shape in shapes.items()}


def _tiled(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape == shape or not array.size:
        return array if array.shape == shape else np.zeros(shape, array.dtype)
    return array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))]


def _runs(case: Case, reference: Reference) -> bool:
    with contextlib.suppress(CannotRun):
        reference.outputs(case)
        return True
    return False


def takes(graph: Graph, case: Case) -> bool:
    """Whether the case has every size that the graph's inputs fix."""
    return all(
        not isinstance(size, int) or size == actual
        for spec in map(TensorSpec.of, graph.inputs)
        for size, actual in zip(spec.shape or (), case.feeds[spec.name].shape, strict=False)
    )


def steady_sizes(graph: Graph, cases: Dataset) -> dict[str, int]:
    """The dynamic sizes that are the same in every sample, and all through the profile."""
    profile, steady = cases.profile or cases[0].profile, {}
    specs = {spec.name: spec for spec in map(TensorSpec.of, graph.inputs)}
    for size, places in dynamic_sizes(graph).items():
        values = {shapes[name][axis] for shapes in cases.shapes for name, axis in places}
        ranging = [
            (name, axis) for name, axis in places if name in profile and not holds_shape(specs[name], profile[name][0])
        ]
        values |= {bound[axis] for name, axis in ranging for bound in profile[name]}
        if len(values) == 1:
            steady[size] = values.pop()
    return steady


def pinned(graph: Graph, values: Mapping[str, int], chosen: Collection[str]) -> Graph:
    """The graph, whose inputs now refuse any other value for the chosen sizes."""
    fixed = {place: values[size] for size, places in dynamic_sizes(graph).items() if size in chosen for place in places}
    inputs = []
    for info, spec in zip(graph.inputs, map(TensorSpec.of, graph.inputs), strict=True):
        shape = tuple(fixed.get((spec.name, axis), size) for axis, size in enumerate(spec.shape or ()))
        same = spec.dtype is None or spec.shape in (None, shape)
        inputs.append(info if same or spec.dtype is None else tensor_info(spec.name, spec.dtype, shape))
    return dataclasses.replace(graph, inputs=inputs)
