"""Failures that a cut of the model brings about, and that the model itself does not have.

Taking nodes out gives the rest new inputs and outputs, which a backend may refuse. That is no finding, and a notice
lists those nodes as not checked.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx
from onnx import helper

from ...backends.result import Result
from ...model.case import Case
from ...model.graph import Graph, Node
from ...model.spec import TensorSpec
from ...model.values import FLOAT32
from ...probe.bench import Bench
from ...probe.fault import Fault

_ERRORS = {"parse_error": 0, "build_error": 1, "run_error": 2}
_STAGES = {"parse": 0, "build": 1}


def steps_passed(result: Result) -> int:
    """How many of parsing, building and running a case got through."""
    return 3 if result.status == "ran" else _ERRORS.get(result.status, _STAGES.get(result.stage, 2))


def fails_sooner(result: Result, passed: int) -> bool:
    """Whether a cut stopped at a step that a larger case with the same nodes has `passed`."""
    return steps_passed(result) < passed


def needs_new_ends(bench: Bench, fault: Fault, model: Graph, rest: Graph) -> bool:
    """Whether a breakdown needs an input or output that a cut has, and the model does not.

    A backend may allow some types only inside a graph.
    """
    new = {info.name for info in (*rest.inputs, *rest.outputs)} - {i.name for i in (*model.inputs, *model.outputs)}
    closed = _closed(fault.cut, new)
    if closed is None:
        return False
    probe = bench.check(closed, fault.failure)
    return probe.failure is None or not fault.failure.same(probe.failure)


def _closed(case: Case, names: Collection[str]) -> Case | None:
    """The case with those of these ends that are not fp32 made internal: inputs as weights, outputs behind a Cast."""
    graph = case.graph
    specs = map(TensorSpec.of, (*graph.inputs, *graph.outputs))
    odd = {spec.name for spec in specs if spec.name in names and spec.dtype not in (None, FLOAT32)}
    if not odd:
        return None
    nodes, outputs = list(graph.nodes), []
    for info in graph.outputs:
        if info.name in odd:
            cast = helper.make_node("Cast", [info.name], [f"{info.name}/fp32"], to=onnx.TensorProto.FLOAT)
            nodes.append(Node(cast))
            info = onnx.ValueInfoProto(name=cast.output[0], type=info.type)
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        outputs.append(info)
    feeds = {name: array for name, array in case.feeds.items() if name not in odd}
    weights = graph.weights | {name: array for name, array in case.feeds.items() if name in odd}
    inputs = [info for info in graph.inputs if info.name in feeds]
    profile = {name: bounds for name, bounds in case.profile.items() if name in feeds}
    return Case(Graph(nodes, inputs, outputs, weights, graph.header, graph.declared), feeds, profile)
