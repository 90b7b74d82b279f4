"""The types, sizes and values that hold for every input, inferred node by node.

What a model declares of its inner tensors is not trusted: it often tells only of the shapes that were traced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..model.graph import Graph, Node
from ..model.inline import expand_call
from ..model.operators import RANDOM, READS_SHAPE
from ..model.save import INVALID_MODEL
from ..model.spec import TensorSpec
from ..model.values import element_type
from . import sizes
from .rewrite import Tensors
from .sizes import Shape, Size, named

_MOST_ITEMS = 64
# They pick or arrange the elements of these inputs.
_MOVED_SLOTS = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"), slice(1)),
    **dict.fromkeys(("Squeeze", "Transpose", "Unsqueeze"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}


class NotRecorded(KeyError):
    """A tensor was asked for its value on the sample, and is only inferred."""


class Fact(NamedTuple):
    """`value` gives a constant. Of a small tensor that is not one, `items` has each element as a size."""

    dtype: Any = None
    shape: Shape | None = None
    value: Callable[[], np.ndarray] | None = None
    items: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Fact:
        return cls(array.dtype, array.shape, lambda: array)

    @property
    def static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def small(self) -> bool:
        return self.static and sizes.product(*self.shape) <= _MOST_ITEMS  # type: ignore[misc, operator]

    def elements(self) -> np.ndarray | None:
        """What is known of each element, if there are few."""
        if self.items is not None or not self.small:
            return self.items
        return self.value().astype(object) if self.value else np.full(self.shape, None)  # type: ignore[arg-type]


class InferredTensors:
    """Knows the outputs of `nodes` by inference, and asks `outer` for the rest. A type or a rank may be unknown."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], outer: Tensors, given: Mapping[str, Fact]) -> None:
        self.graph = graph
        self._pending = nodes
        self._outer = outer
        self._facts = dict(given)

    @staticmethod
    def of_rewritten(graph: Graph, outer: Tensors) -> InferredTensors:
        """For a graph that may have more tensors than `outer` knows."""
        old = outer.graph
        nodes = [node for node in graph.nodes if not all(name in old.producer for name in node.outputs)]
        weights = {name: Fact.of(array) for name, array in graph.weights.items() if name not in old.weights}
        return InferredTensors(graph, nodes, outer, weights)

    @staticmethod
    def of_body(body: Graph, container: Node, outer: Tensors) -> InferredTensors:
        """A size that a Loop carries from trip to trip is fixed only if the body gives it back."""
        given = {name: Fact.of(array) for name, array in body.weights.items()}
        for spec in map(TensorSpec.of, body.inputs):
            given[spec.name] = Fact(spec.dtype, spec.shape and tuple(sizes.symbol() for _ in spec.shape))
        if _is_scan(container, body):
            given.update(_scanned(body, container, outer))
        carried = _carried(body, container)
        for first, name, _ in carried:
            dtype, shape, *_ = _fact(outer, first)
            given[name] = Fact(dtype, shape and tuple(map(named, _numbers(shape) or ())))
        while True:
            tensors = InferredTensors(body, body.nodes, outer, given)
            # TensorRT takes no Loop that changes a rank.
            shapes = {
                name: _common(start, tensors.fact(last).shape) or tuple(sizes.symbol() for _ in start)
                for _, name, last in carried
                if (start := given[name].shape) is not None
            }
            if all(_numbers(shape) == _numbers(given[name].shape) for name, shape in shapes.items()):
                return tensors
            given.update((name, Fact(given[name].dtype, shape)) for name, shape in shapes.items())

    def fact(self, name: str) -> Fact:
        pending, self._pending = self._pending, ()
        for node in pending:
            self._facts.update(zip(node.outputs, self._infer(node), strict=True))
        return self._facts[name] if name in self._facts else _fact(self._outer, name)

    def dtype(self, name: str) -> np.dtype:
        return self.fact(name).dtype

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        known = self.fact(name).shape
        return _numbers(known) if name in self._facts else self._outer.shape(name)

    def constant(self, name: str) -> np.ndarray | None:
        value = self.fact(name).value
        return value() if value else None

    def sample(self, name: str) -> np.ndarray:
        value = self.constant(name)
        if value is None and name in self._facts:
            raise NotRecorded(name)
        return self._outer.sample(name) if value is None else value

    def follows_shapes(self, name: str) -> bool:
        return bool(self.fact(name).value) or (name not in self._facts and self._outer.follows_shapes(name))

    def evaluate(self, graph: Graph, names: Sequence[str], given: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
        return self._outer.evaluate(graph, names, given)

    def _infer(self, node: Node) -> list[Fact]:
        facts = self._outlines(node)
        drawn = any(proto.op_type in (*RANDOM, "Dropout") for proto in self.graph.reached([node.proto]))
        if not drawn and all(self.fact(name).value for name in node.inputs):
            values = self._run(node, {name: self.constant(name) for name in node.inputs})
            if values is not None and all(isinstance(value, np.ndarray) for value in values):
                return [Fact.of(v.astype(fact.dtype or v.dtype)) for v, fact in zip(values, facts, strict=True)]
        return self._with_items(node, facts)

    def _run(self, node: Node, given: Mapping[str, Any]) -> list[np.ndarray] | None:
        return self.evaluate(dataclasses.replace(self.graph, nodes=[node], weights={}), node.outputs, given)

    def _outlines(self, node: Node) -> list[Fact]:
        """The types and shapes of the node's outputs."""
        if (function := self.graph.function(node.proto)) is not None:
            inner = self.of_body(expand_call(node, function, self.graph.header), node, self)
            return [inner.fact(name) for name in node.outputs]
        if (node.op_type in ("If", "Loop") and not node.domain) or _is_scan(node, self.graph):
            return self._branches(node) if node.op_type == "If" else self._trips(node)
        specs = self._by_onnx(node)
        first = self.fact(node.slots[0]).shape if node.slots and node.slots[0] else None
        more = None if node.domain else sizes.output_shape(node, first, self._listed)
        facts = []
        for name in node.outputs:
            shape = specs[name].shape if name in specs else None
            if more is not None and shape is not None and len(shape) == len(more):
                shape = tuple(old if isinstance(old, int) else new or old for old, new in zip(shape, more, strict=True))
            known = more if shape is None else shape
            dtype = specs[name].dtype if name in specs else None
            facts.append(Fact(dtype, None if known is None else tuple(map(named, known))))
        return facts

    def _trips(self, node: Node) -> list[Fact]:
        """Of a Loop or a Scan: the last state, and then what it stacks."""
        body = Graph.of(node.bodies["body"], self.graph.header, parent=node)
        inner = self.of_body(body, node, self)
        facts = [inner.fact(name) for _, name, _ in _carried(body, node)]
        stacked = body.outputs[len(facts) + (node.op_type == "Loop") :]
        for info, axis in zip(stacked, node.attribute("scan_output_axes", itertools.repeat(0)), strict=False):
            dtype, shape, *_ = inner.fact(info.name)
            if shape is not None:
                # A size that varies may be that of one trip only.
                rest, axis = [named(size) for size in _numbers(shape) or ()], axis % (len(shape) + 1)
                shape = (*rest[:axis], sizes.symbol(), *rest[axis:])
            facts.append(Fact(dtype, shape))
        return [fact for fact, name in zip(facts, node.proto.output, strict=False) if name]

    def _branches(self, node: Node) -> list[Fact]:
        condition = self.constant(node.slots[0])
        taken = node.bodies if condition is None else ["then_branch" if condition.item() else "else_branch"]
        results = []
        for name in taken:
            body = Graph.of(node.bodies[name], self.graph.header, parent=node)
            inner = self.of_body(body, node, self)
            results.append([inner.fact(i.name) for i, out in zip(body.outputs, node.proto.output, strict=False) if out])
        return [
            one if one is other else Fact(one.dtype or other.dtype, _common(one.shape, other.shape))
            for one, other in zip(results[0], results[-1], strict=True)
        ]

    def _by_onnx(self, node: Node) -> dict[str, TensorSpec]:
        facts, inferred = {name: self.fact(name) for name in node.inputs}, {}
        # ONNX's inference can crash on a body, or on an input with no type.
        typed = not node.bodies and all(fact.dtype is not None for fact in facts.values())
        if typed and (schema := self.graph.schema(node)) is not None:
            types = {name: helper.make_tensor_type_proto(element_type(f.dtype), f.shape) for name, f in facts.items()}
            data = {name: numpy_helper.from_array(f.value()) for name, f in facts.items() if f.value and f.small}
            with contextlib.suppress(*INVALID_MODEL):
                inferred = onnx.shape_inference.infer_node_outputs(
                    schema, node.proto, types, data, opset_imports=list(self.graph.header.opset_import)
                )
        return {name: TensorSpec.of(helper.make_value_info(name, kind)) for name, kind in inferred.items()}

    def _listed(self, name: str) -> list[Size] | None:
        items = self.fact(name).elements()
        return None if items is None else items.ravel().tolist()

    def _with_items(self, node: Node, facts: list[Fact]) -> list[Fact]:
        """Follow the arithmetic on shapes. A tensor whose elements are all numbers is a constant."""
        results = self._items(node) if not node.domain and all(fact.small for fact in facts) else None
        if results is None:
            return facts
        return [
            fact._replace(items=items)
            if any(item is None or isinstance(item, str) for item in items.flat) or fact.dtype is None
            else Fact.of(np.array(items.tolist()).reshape(items.shape).astype(fact.dtype))
            for fact, items in zip(facts, (np.asarray(result, object) for result in results), strict=True)
        ]

    def _items(self, node: Node) -> list[Any] | None:
        inputs = [self.fact(name) for name in node.slots if name]
        if node.op_type in READS_SHAPE and (shape := inputs[0].shape) is not None:
            part = shape[node.attribute("start") : node.attribute("end")]
            return [part if node.op_type == "Shape" else sizes.product(*part)]
        if not any(fact.items is not None for fact in inputs) and node.op_type != "Concat":
            return None
        if not all(fact.small for fact in inputs):
            return None
        elements: list[Any] = [fact.elements() for fact in inputs]
        whole = all(fact.dtype in (np.int32, np.int64) for fact in inputs)
        if node.op_type == "Cast":
            return (
                elements if whole and node.attribute("to") in (onnx.TensorProto.INT32, onnx.TensorProto.INT64) else None
            )
        if node.op_type in sizes.ARITHMETIC:
            return [np.frompyfunc(sizes.ARITHMETIC[node.op_type], 2, 1)(*elements)] if whole else None
        return self._moved(node) if node.op_type in _MOVED_SLOTS else None

    def _moved(self, node: Node) -> list[Any] | None:
        """The reference shows where each element goes, when it is run on their numbers."""
        moved, settings = node.slots[_MOVED_SLOTS[node.op_type]], list(node.slots)
        del settings[_MOVED_SLOTS[node.op_type]]
        given: dict[str, Any] = {name: self.constant(name) for name in settings if name}
        if any(value is None for value in given.values()) or not given.keys().isdisjoint(moved):
            return None
        table: list[Any] = []
        for name in moved:
            items: Any = self.fact(name).elements()
            given[name] = np.arange(items.size, dtype=np.int64).reshape(items.shape) + len(table)
            table += items.ravel().tolist()
        results = self._run(node, {name: np.asarray(value) for name, value in given.items()})
        return results and [np.array(table, object)[result] for result in results]


def _fact(tensors: Tensors, name: str) -> Fact:
    if isinstance(tensors, InferredTensors):
        return tensors.fact(name)
    if (value := tensors.constant(name)) is not None:
        return Fact.of(value)
    shape = tensors.shape(name)
    return Fact(tensors.dtype(name), shape and tuple(map(named, shape)))


def _numbers(shape: Shape | None) -> tuple[int | None, ...] | None:
    return None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)


def _common(first: Shape | None, second: Shape | None) -> Shape | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(one if one == other else sizes.symbol() for one, other in zip(first, second, strict=True))


def _is_scan(node: Node, graph: Graph) -> bool:
    """Opset 8 has another operator of that name."""
    return node.op_type == "Scan" and not node.domain and graph.opsets[""] > 8


def _carried(body: Graph, container: Node) -> list[tuple[str, str, str]]:
    """For each value that a Loop or a Scan carries: its names before it, and at the start and the end of a trip."""
    inputs, outputs = [info.name for info in body.inputs], [info.name for info in body.outputs]
    if _is_scan(container, body):
        return list(zip(container.slots[: -container.attribute("num_scan_inputs")], inputs, outputs, strict=False))
    return list(zip(container.slots[2:], inputs[2:], outputs[1:], strict=False)) if container.op_type == "Loop" else []


def _scanned(body: Graph, scan: Node, outer: Tensors) -> dict[str, Fact]:
    """The slices that a Scan gives its body."""
    count, facts = scan.attribute("num_scan_inputs"), {}
    axes = scan.attribute("scan_input_axes", [0] * count)
    for name, info, axis in zip(scan.slots[-count:], body.inputs[-count:], axes, strict=True):
        dtype, shape, *_ = _fact(outer, name)
        facts[info.name] = Fact(
            dtype, shape and tuple(size for at, size in enumerate(shape) if at != axis % len(shape))
        )
    return facts
