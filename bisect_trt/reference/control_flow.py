"""If, Loop and Scan as ONNX specifies them. Their bodies run on the reference like any other nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from ..model.graph import Node
from ..model.spec import TensorSpec
from ..model.values import FLOAT32, Value
from .kernels import RunFailed, Unsupported

RunBody = Callable[[str, Sequence[Value]], list[Value]]

# Wrong values from a backend can keep a loop from ever ending.
_MOST_TRIPS = 1_000_000


def run_control_flow(node: Node, inputs: list[Value | None], run_body: RunBody, opset: int) -> list[Value]:
    if node.op_type == "Loop":
        return _loop(node, inputs, run_body)
    values = [value for value in inputs if value is not None]
    if node.op_type == "If":
        return run_body("then_branch" if values[0].data.item() else "else_branch", ())
    if opset < 9:
        raise Unsupported("Scan with a batch axis")
    return _scan(node, values, run_body)


def _loop(node: Node, inputs: list[Value | None], run_body: RunBody) -> list[Value]:
    limit, condition = [*inputs, None, None][:2]
    state = [value for value in inputs[2:] if value is not None]
    going = condition or Value.of(np.array(True))
    steps: list[list[Value]] = []
    for trip in range(limit.data.item()) if limit else itertools.count():
        if not going.data.item():
            break
        if trip == _MOST_TRIPS:
            raise RunFailed(node, f"the loop did not end in {_MOST_TRIPS:,} trips")
        going, *results = run_body("body", [Value.of(np.array(trip, np.int64)), going, *state])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    declared = node.bodies["body"].output[1 + len(state) :]
    return state + [_stacked([step[index] for step in steps], info, 0) for index, info in enumerate(declared)]


def _scan(node: Node, values: list[Value], run_body: RunBody) -> list[Value]:
    def per_tensor(attribute: str, index: int) -> int:
        return int(node.attribute(attribute)[index]) if node.attribute(attribute) else 0

    carried = len(values) - node.attribute("num_scan_inputs")
    state = values[:carried]
    scanned = []
    for index, value in enumerate(values[carried:]):
        data = np.moveaxis(value.data, per_tensor("scan_input_axes", index), 0)
        data = data[::-1] if per_tensor("scan_input_directions", index) else data
        scanned.append([Value(np.array(item), value.dtype) for item in data])
    steps = []
    for items in zip(*scanned, strict=True):
        results = run_body("body", [*state, *items])
        state = results[:carried]
        steps.append(results[carried:])
    for index, info in enumerate(node.bodies["body"].output[carried:]):
        column = [step[index] for step in steps][:: -1 if per_tensor("scan_output_directions", index) else 1]
        state.append(_stacked(column, info, per_tensor("scan_output_axes", index)))
    return state


def _stacked(values: list[Value], info: onnx.ValueInfoProto, axis: int) -> Value:
    if values:
        return Value(np.stack([value.data for value in values], axis), values[0].dtype)
    spec = TensorSpec.of(info)
    shape = [size if isinstance(size, int) else 0 for size in spec.shape or ()]
    return Value.of(np.moveaxis(np.zeros([0, *shape], FLOAT32 if spec.dtype is None else spec.dtype), 0, axis))
