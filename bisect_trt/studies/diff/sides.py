"""The two sides of a diff. Both are recordings: a file of tensors is one of a model that has no nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper
from onnx.numpy_helper import from_array

from ...core.errors import InputError
from ...core.text import first_few, quoted, shape_text
from ...model.case import Case
from ...model.graph import Graph, Node
from ...model.origin import module_of
from ...model.save import tensor_info
from ...model.spec import TensorSpec
from ...model.values import Value
from ...reference.kernels import RunFailed, Unsupported
from ...reference.recording import Recording
from ...reference.rounding import HalfRounding
from ...reference.walk import Reference


class RealRecording(Recording):
    """16-bit tensors really round and overflow. A node that rejects its inputs is listed in `failures`."""

    def __init__(self, case: Case, reference: Reference, scratch: Path, budget: int) -> None:
        self.failures: dict[Node, RunFailed] = {}
        self._rounding = HalfRounding()
        super().__init__(case, reference, scratch, budget)

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        return self._rounding.after(node, inputs, outputs)

    def failed(self, node: Node, inputs: list[Value | None], error: Exception) -> list[Value]:
        if isinstance(error, RunFailed) and node in self.graph.index and self.guessed.isdisjoint(node.inputs):
            self.failures[node] = error
            error = Unsupported(node.op_type)
        return super().failed(node, inputs, error)


def with_computed_outputs(graph: Graph) -> Graph:
    """An output that was folded into a weight gets a node, so that it is compared as the others are."""
    folded = [name for name in graph.output_names if name in graph.weights]
    protos = (helper.make_node("Constant", [], [name], name, value=from_array(graph.weights[name])) for name in folded)
    weights = {name: array for name, array in graph.weights.items() if name not in folded}
    return dataclasses.replace(graph, nodes=[*map(Node, protos), *graph.nodes], weights=weights)


def as_case(tensors: Mapping[str, np.ndarray], other: Case) -> Case:
    """Tensors that another program computed from the inputs of `other`, in the order in which it did so.

    Its outputs are the last of the tensors that the model has under the same name: these must agree.
    """
    graph = other.graph
    # A module's name, such as "relu", can be that of some other tensor by chance.
    inner = graph.producer.keys() - {module_of(node.proto) for node in graph.nodes}
    named = [name for name in tensors if name in inner or name in graph.output_names]
    read = {name for node in graph.ancestors(named) for name in node.inputs}
    ends = [name for name in named if name in graph.output_names or name not in read]
    weights = {name: array for name, array in tensors.items() if name not in other.feeds}
    outputs = [tensor_info(name, tensors[name].dtype, tensors[name].shape) for name in ends]
    return Case(dataclasses.replace(graph, nodes=[], outputs=outputs, weights=weights, declared={}), other.feeds)


def with_common_inputs(good: Graph, other: Graph, labels: tuple[str, str]) -> Graph:
    """The good model, taking only data that fits both. One may have narrower types, or fix a size that is open."""
    differences = []
    for role, infos in (("input", (good.inputs, other.inputs)), ("output", (good.outputs, other.outputs))):
        first, second = ({info.name: TensorSpec.of(info) for info in side} for side in infos)
        for name in {**first, **second}:
            if name not in first or name not in second:
                differences.append(f"the {role} {quoted(name)} is only in {labels[name in second]}")
            elif not _compatible(first[name], second[name]):
                differences.append(
                    f"the {role} {quoted(name)} is {_outline(first[name])} in {labels[0]} "
                    f"but {_outline(second[name])} in {labels[1]}"
                )
    if differences:
        raise InputError(
            f"The two models have different inputs or outputs: {first_few(differences, 16)}. "
            "Give two versions of one model, exported with the same input and output names."
        )
    theirs = {info.name: TensorSpec.of(info) for info in other.inputs}
    inputs = [_narrowed(info, theirs[info.name]) for info in good.inputs]
    return dataclasses.replace(good, inputs=inputs)


def _narrowed(info: onnx.ValueInfoProto, other: TensorSpec) -> onnx.ValueInfoProto:
    own = TensorSpec.of(info)
    if own.dtype is None or other.shape is None:
        return info
    sizes = zip(own.shape or other.shape, other.shape, strict=True)
    return tensor_info(
        own.name, own.dtype, tuple(theirs if isinstance(theirs, int) else ours for ours, theirs in sizes)
    )


def _compatible(first: TensorSpec, second: TensorSpec) -> bool:
    if len({"float" in str(spec.dtype) for spec in (first, second)}) > 1:
        return False
    if first.shape is None or second.shape is None:
        return True
    fixed = [sizes for sizes in zip(first.shape, second.shape, strict=False) if all(isinstance(s, int) for s in sizes)]
    return len(first.shape) == len(second.shape) and all(one == two for one, two in fixed)


def _outline(spec: TensorSpec) -> str:
    return f"{spec.dtype} {shape_text(spec.shape)}"
