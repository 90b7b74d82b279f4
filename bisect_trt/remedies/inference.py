"""The types, shapes and constants of tensors that were not recorded: in a body, an expansion or a rewritten graph."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..model.graph import Graph, Node, nested_nodes
from ..model.operators import RANDOM
from ..model.save import INVALID_MODEL
from ..model.spec import TensorSpec
from ..model.values import element_type
from .rewrite import Tensors

_MOST_SHAPE_ELEMENTS = 64


class Fact(NamedTuple):
    dtype: Any = None
    shape: tuple[int | None, ...] | None = None
    value: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Fact:
        return cls(array.dtype, array.shape, array)


class InferredTensors:
    """Knows the outputs of `nodes` by inference, and asks `outer` for the rest. A type or a rank may be unknown."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], outer: Tensors, given: Mapping[str, Fact]) -> None:
        self.graph = graph
        self._nodes = nodes
        self._outer = outer
        self._facts = dict(given)

    @classmethod
    def of_rewritten(cls, graph: Graph, outer: Tensors) -> InferredTensors:
        """For a graph that may have more tensors than `outer` knows."""
        old = outer.graph
        nodes = [node for node in graph.nodes if not all(name in old.producer for name in node.outputs)]
        return cls(graph, nodes, outer, {k: Fact.of(v) for k, v in graph.weights.items() if k not in old.weights})

    @classmethod
    def of_body(cls, body: Graph, container: Node, outer: Tensors) -> InferredTensors:
        """The sizes of a body's inputs may change from trip to trip, whatever it declares."""
        given = {name: Fact.of(array) for name, array in body.weights.items()}
        for spec, first in zip(map(TensorSpec.of, body.inputs), container.slots, strict=False):
            shape = outer.shape(first) if spec.shape is None and first and container.op_type == "Loop" else spec.shape
            given[spec.name] = Fact(spec.dtype, None if shape is None else (None,) * len(shape))
        return cls(body, body.nodes, outer, given)

    def dtype(self, name: str) -> np.dtype:
        return self._all[name].dtype if name in self._all else self._outer.dtype(name)

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        return self._all[name].shape if name in self._all else self._outer.shape(name)

    def constant(self, name: str) -> np.ndarray | None:
        return self._all[name].value if name in self._all else self._outer.constant(name)

    def sample(self, name: str) -> np.ndarray:
        return self._outer.sample(name)

    def follows_shapes(self, name: str) -> bool:
        return self._all[name].value is not None if name in self._all else self._outer.follows_shapes(name)

    def evaluate(self, graph: Graph, names: Sequence[str], given: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
        return self._outer.evaluate(graph, names, given)

    @cached_property
    def _all(self) -> dict[str, Fact]:
        # Each node's inference reads the facts so far.
        self.__dict__["_all"] = self._facts
        for node in self._nodes:
            outlines = self._outlines(node)
            for name, value in zip(node.outputs, self._values(node) or [None] * len(node.outputs), strict=True):
                fact = outlines.get(name, Fact())
                known = isinstance(value, np.ndarray)
                self._facts[name] = Fact.of(value.astype(fact.dtype or value.dtype)) if known else fact
        return self._facts

    def _values(self, node: Node) -> Sequence[Any] | None:
        shape = self.shape(node.slots[0]) if node.op_type in ("Shape", "Size") else None
        if shape is not None:
            sizes: Any = shape[node.attribute("start") : node.attribute("end")]
            value = sizes if node.op_type == "Shape" or None in sizes else math.prod(sizes)
            return None if None in sizes else [np.array(value, np.int64)]
        if any(proto.op_type in (*RANDOM, "Dropout") for proto in nested_nodes([node.proto])):
            return None
        given = {}
        for name in node.inputs:
            if (value := self.constant(name)) is None:
                return None
            given[name] = value
        return self.evaluate(dataclasses.replace(self.graph, nodes=[node], weights={}), node.outputs, given)

    def _outlines(self, node: Node) -> dict[str, Fact]:
        types, data, inferred = {}, {}, {}
        for name in node.inputs:
            dtype, shape = self.dtype(name), self.shape(name)
            types[name] = (
                onnx.TypeProto() if dtype is None else helper.make_tensor_type_proto(element_type(dtype), shape)
            )
            small = shape is not None and len(shape) < 2 and math.prod(filter(None, shape)) <= _MOST_SHAPE_ELEMENTS
            if small and (value := self.constant(name)) is not None:
                data[name] = numpy_helper.from_array(value)
        if (schema := self.graph.schema(node)) is not None:
            with contextlib.suppress(*INVALID_MODEL):
                inferred = onnx.shape_inference.infer_node_outputs(
                    schema, node.proto, types, data, opset_imports=list(self.graph.header.opset_import)
                )
        specs = [TensorSpec.of(helper.make_value_info(name, kind)) for name, kind in inferred.items()]
        return {
            spec.name: Fact(
                spec.dtype, None if spec.shape is None else tuple(n if isinstance(n, int) else None for n in spec.shape)
            )
            for spec in specs
        }
