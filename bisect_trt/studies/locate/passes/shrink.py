"""Make the tensors small.

Sizes that are equal are taken to be tied, and shrink together in inputs, weights, shape constants and attributes.
The reference weeds out the guesses that make no valid model, so only plausible ones cost a build.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx

from ....model.case import Case
from ....model.graph import Node
from ....model.save import tensor_info
from ..reducer import Reducer

SMALL_ENOUGH = 4096
_MOST_BUILDS = 10
_SIZE_ATTRIBUTES = ("hidden_size", "group", "num_groups", "split", "shape", "output_shape")
# Gates, heads and concatenations make some sizes small multiples of others.
_MULTIPLES = (2, 3, 4, 6, 8)

Sizes = dict[int, int]


def shrink_tensors(reducer: Reducer) -> None:
    builds = 0
    for target in (4, 16):
        frozen = {size for bounds in reducer.best.case.profile.values() for shape in bounds for size in shape}
        steps = [[size] for size in _sizes(reducer.best.case) if size > target and size not in frozen]
        for sizes in ([size for step in steps for size in step], *(steps if len(steps) > 1 else ())):
            if reducer.best.case.size <= SMALL_ENOUGH or builds >= _MOST_BUILDS:
                return
            case = _smallest_valid(reducer, sizes, target)
            if case is not None:
                builds += 1
                reducer.attempt(case)


def _sizes(case: Case) -> list[int]:
    """The sizes in use, those that account for the most bytes first."""
    weight: dict[int, int] = {}
    for array in (*case.feeds.values(), *case.graph.weights.values()):
        for size in array.shape:
            weight[size] = weight.get(size, 0) + array.nbytes
    return sorted(weight, key=weight.__getitem__, reverse=True)


def _smallest_valid(reducer: Reducer, sizes: list[int], target: int) -> Case | None:
    start, best, chosen = reducer.best.case, None, Sizes()
    present = set(_sizes(start))
    for size in sorted(set(sizes) & present):
        if size in chosen:
            continue
        # An odd size stays odd, since padding and rounding faults often turn on that.
        for new in (target + size % 2, 2 * target + size % 2, size // 4, size // 2):
            options = [{size: new}, {size: new} | {size * times: new * times for times in _MULTIPLES}]
            cases = (
                (option, reducer.bench.recut(_resized(reducer, option | chosen), reducer.dynamic))
                for option in options
                if target <= new < size
            )
            option, case = next(((option, case) for option, case in cases if case and _not_empty(case)), (None, None))
            if option and case:
                best, chosen = case, option | chosen
                break
    return best if best and best.size < start.size else None


def _not_empty(case: Case) -> bool:
    return all(
        dim.dim_value or not dim.HasField("dim_value")
        for info in case.graph.outputs
        for dim in info.type.tensor_type.shape.dim
    )


def _resized(reducer: Reducer, sizes: Sizes) -> Case:
    case = reducer.best.case
    indices = {node.slots[1] for node in case.graph.nodes if node.op_type.startswith(("Gather", "Scatter"))}

    def resize(name: str, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "i" and array.ndim <= 1 and array.size <= 8 and name not in indices:
            return np.array([sizes.get(int(item), item) for item in array.flat], array.dtype).reshape(array.shape)
        array = np.array(array[tuple(slice(sizes.get(size, size)) for size in array.shape)])
        if name in indices and array.size and (bound := min(filter(lambda size: size > array.max(), sizes), default=0)):
            return np.asarray(array % sizes[bound])
        return array

    def resize_attributes(proto: onnx.NodeProto) -> None:
        for attribute in proto.attribute:
            if attribute.name in _SIZE_ATTRIBUTES:
                attribute.ints[:] = [sizes.get(size, size) for size in attribute.ints]
                if attribute.HasField("i"):
                    attribute.i = sizes.get(attribute.i, attribute.i)

    feeds = {name: resize(name, array) for name, array in case.feeds.items()}
    nodes: list[Node] = [node.edited(resize_attributes) for node in case.graph.nodes]
    inputs = [
        tensor_info(
            info.name,
            feeds[info.name].dtype,
            tuple(
                size if dim.HasField("dim_value") else dim.dim_param or None
                for size, dim in zip(feeds[info.name].shape, info.type.tensor_type.shape.dim, strict=False)
            ),
        )
        for info in case.graph.inputs
    ]
    weights = {name: resize(name, array) for name, array in case.graph.weights.items()}
    outputs = [onnx.ValueInfoProto(name=name) for name in case.graph.output_names]
    graph = dataclasses.replace(case.graph, nodes=nodes, inputs=inputs, outputs=outputs, weights=weights, declared={})
    before = ({name: resize(name, array) for name, array in earlier.items()} for earlier in case.before)
    return Case(graph, feeds, case.profile).after(*before)
