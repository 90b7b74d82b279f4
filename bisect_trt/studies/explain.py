"""Say why: find the misreading of a node that reproduces the backend's numbers, and ask for second opinions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper

from ..compare.metrics import distance
from ..core.text import printable, quoted
from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.values import largest
from ..probe.bench import Bench
from ..probe.comparison import Judge, worst
from ..probe.fault import Fault
from ..probe.outcome import Probe
from ..reference.kernels import CannotRun
from ..reference.walk import Reference

_MOST_THIRD_OPINION_BYTES = 2**17
_CHOICES = {
    "approximate": "none tanh",
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "coordinate_transformation_mode": "half_pixel asymmetric align_corners pytorch_half_pixel output_half_pixel",
    "direction": "forward reverse LEFT RIGHT",
    "mode": "nearest linear cubic bilinear bicubic constant reflect edge wrap DCR CRD avg max",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "padding_mode": "zeros border reflection",
    "reduction": "none add mul max min",
}


def why(fault: Fault, judge: Judge) -> str | None:
    """A clause such as "as if 'clip' were ignored", when the reference then gives the backend's numbers."""
    probe, graph = fault.probe, fault.probe.case.graph
    if probe.comparison is None or fault.blame != "backend" or fault.cause is None:
        return None
    if cuts_int64(probe):
        return "as if int64 values were cut to 32 bits"
    node = next((node for node in graph.nodes if node.position == fault.cause.position), None)
    return None if node is None else misreading(node, probe, judge)


def misreading(node: Node, probe: Probe, judge: Judge) -> str | None:
    assert probe.comparison is not None
    error = distance(probe.comparison.expected, probe.actual)
    for clause, variant in _misreadings(node, probe.case.graph):
        try:
            comparison = judge.compare(_with(probe.case, node, variant))
            if distance(comparison.expected, probe.actual) < 0.1 * error and worst(comparison.rate(probe.actual)) <= 1:
                return clause
        except CannotRun:
            continue
    return None


def second_opinion(fault: Fault, bench: Bench) -> list[str]:
    judge = bench.judge
    if fault.blame != "backend" or judge.tolerance or not sides_with_backend(fault.probe, judge, "onnx"):
        return []
    title = bench.runtime.title
    return [f"ONNX's own reference implementation agrees with {title}, so ONNX Runtime may be the wrong side."]


def sides_with_backend(probe: Probe, judge: Judge, device: str) -> bool:
    """Whether another implementation of these nodes gives the backend's result rather than the reference's."""
    if probe.comparison is None or (device == "onnx" and probe.case.size > _MOST_THIRD_OPINION_BYTES):
        return False
    other = dataclasses.replace(judge, rounding=Reference(device, judge.rounding.clock))
    try:
        opinion = other.compare(probe.case)
        if worst(opinion.rate(probe.actual)) > 1:
            return False
        # ONNX's Python implementation skips some attributes, and then its opinion is worth nothing.
        for node in probe.case.graph.nodes:
            for attribute in node.proto.attribute:
                case = _with(probe.case, node, _without(node, attribute.name))
                if _changes(judge, case, probe.comparison.expected) and not _changes(other, case, opinion.expected):
                    return False
    except CannotRun:
        return False
    return True


def _changes(judge: Judge, case: Case, expected: dict[str, np.ndarray]) -> bool:
    try:
        return distance(judge.compare(case).expected, expected) > 0
    except CannotRun:
        return True


def cuts_int64(probe: Probe) -> bool:
    assert probe.comparison is not None
    arrays = [*probe.case.feeds.values(), *probe.comparison.expected.values()]
    wide = any(array.dtype == np.int64 and largest(array) >= 2**31 for array in arrays)
    return wide and all(largest(probe.actual[name]) <= 2**31 for name in probe.judgements)


def _misreadings(node: Node, graph: Graph) -> Iterator[tuple[str, Node]]:
    schema = graph.schema(node)
    if schema is None or node.bodies:
        return
    for attribute in node.proto.attribute:
        if not schema.attributes.get(attribute.name) or not schema.attributes[attribute.name].required:
            yield f"as if {quoted(attribute.name)} were ignored", _without(node, attribute.name)
    for name, declared in schema.attributes.items():
        default = declared.default_value
        current = node.attribute(name, helper.get_attribute_value(default) if default.name else None)
        if isinstance(current, bytes):
            for choice in _CHOICES.get(name, "").split():
                if choice.encode() != current:
                    yield f"as if {quoted(name)} were {quoted(choice)}", with_attribute(node, name, choice)
        elif isinstance(current, int) and current in (0, 1) and name not in ("group", "axis"):
            yield f"as if {quoted(name)} were {1 - current}", with_attribute(node, name, 1 - current)
    for slot, formal in enumerate(schema.inputs[: len(node.slots)]):
        if node.slots[slot] and formal.option == onnx.defs.OpSchema.FormalParameterOption.Optional:
            dropped = node.edited(lambda proto, slot=slot: proto.input.__setitem__(slot, ""))  # type: ignore[misc]
            yield f"as if its input '{printable(formal.name)}' were ignored", dropped


def _without(node: Node, name: str) -> Node:
    def edit(proto: onnx.NodeProto) -> None:
        kept = [attribute for attribute in node.proto.attribute if attribute.name != name]
        del proto.attribute[:]
        proto.attribute.extend(kept)

    return node.edited(edit)


def with_attribute(node: Node, name: str, value: object) -> Node:
    return _without(node, name).edited(lambda proto: proto.attribute.append(helper.make_attribute(name, value)))


def _with(case: Case, old: Node, new: Node) -> Case:
    nodes = [new if node is old else node for node in case.graph.nodes]
    return Case(dataclasses.replace(case.graph, nodes=nodes), case.feeds)
