"""Every tensor of a case, as the reference computes it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from ..model import operators
from ..model.case import Case
from ..model.graph import Node
from ..model.save import INVALID_MODEL, to_model
from ..model.spec import TensorSpec
from ..model.values import FLOAT32, Value
from .kernels import RunFailed
from .store import Store
from .walk import Hook, Reference, given


class Recording(Hook):
    """Raises RunFailed if the case is invalid.

    `unsupported_nodes` have no implementation on the reference. Their outputs are the `adopted` values of the backend
    where given, and otherwise placeholders that are good only for finding parse and build failures.
    `rejected_placeholders` are the nodes that refused one, which shows that its type or shape was guessed wrongly.
    `like` is a recording of the same data before a rewrite, whose values stand for the nodes that it left alone.
    """

    def __init__(
        self,
        case: Case,
        reference: Reference,
        scratch: Path,
        budget: int,
        adopted: Mapping[str, np.ndarray] | None = None,
        like: Recording | None = None,
    ) -> None:
        self.case = case
        self.graph = case.graph
        self.values = Store(scratch, budget)
        self.unsupported_nodes: list[Node] = []
        self.rejected_placeholders: list[Node] = []
        self.random: list[Node] = []
        self.guessed: set[str] = set()
        self._adopted = adopted or {}
        self._given = given(case)
        self._met_random = False
        walk = reference.walk(self.graph, self.graph.nodes, self._given, self)
        for node, outputs in walk if like is None or like.uncheckable_nodes else self._changes(reference, like):
            if self._met_random:
                self.random.append(node)
                self._met_random = False
            if self.guessed.intersection(node.inputs):
                self.guessed.update(outputs)
            for name, value in outputs.items():
                self.values.put(name, value)

    def _changes(self, reference: Reference, like: Recording) -> Iterator[tuple[Node, dict[str, Value]]]:
        ours, theirs = self.graph.weights | self.case.feeds, like.graph.weights | like.case.feeds
        changed = {name for name, array in ours.items() if theirs.get(name) is not array}
        for node in self.graph.nodes:
            if node in like.graph.index and changed.isdisjoint(node.inputs):
                yield node, {name: like.values[name] for name in node.outputs}
                continue
            for _, outputs in reference.walk(self.graph, [node], self.lookup, self):
                changed.update(name for name, value in outputs.items() if not _same(value, like.values.get(name)))
                yield node, outputs

    def before(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        training = node.op_type == "Dropout" and len(inputs) > 2 and inputs[2] and inputs[2].data.item()
        dropping = training and (inputs[1] is None or inputs[1].data.item())
        self._met_random |= node.op_type in operators.RANDOM or bool(dropping)
        return inputs

    def failed(self, node: Node, inputs: list[Value | None], error: Exception) -> list[Value]:
        invalid = isinstance(error, RunFailed) and not self.guessed.intersection(node.inputs)
        if invalid or node not in self.graph.index:
            raise error
        self.unsupported_nodes.append(node)
        self.rejected_placeholders += [node] if isinstance(error, RunFailed) else []
        self.guessed.update(name for name in node.outputs if name not in self._adopted)
        return [self._placeholder(name, inputs) for name in node.outputs]

    def lookup(self, name: str) -> Value:
        return self.values[name] if name in self.values else self._given(name)

    def outline(self, name: str) -> tuple[np.dtype, tuple[int, ...] | None]:
        """A value's type and shape, without reading it. The shape is None for a sequence or an optional."""
        if name in self.values:
            return self.values.dtypes[name], self.values.shapes.get(name)
        array = self.case.feeds[name] if name in self.case.feeds else self.graph.weights[name]
        return array.dtype, array.shape

    def first_nan(self, name: str) -> str:
        """The first node on the way to a tensor that gives NaN."""
        for node in self.graph.ancestors([name]):
            if any(value.is_float and np.isnan(value.data).any() for value in map(self.lookup, node.outputs)):
                return repr(node)
        return "the input"

    @cached_property
    def uncheckable_nodes(self) -> set[Node]:
        """The nodes whose results the reference cannot vouch for."""
        return {*self.unsupported_nodes, *self.random}

    @cached_property
    def constant(self) -> set[str]:
        """The tensors that depend on weights alone."""
        return self._derived(set(self.graph.weights), frozenset())

    @cached_property
    def static(self) -> set[str]:
        """The tensors that depend on weights and shapes alone, which a builder works out before any run."""
        return self._derived(set(self.graph.weights), operators.READS_SHAPE)

    @cached_property
    def inferred(self) -> dict[str, TensorSpec]:
        """What the model declares, or ONNX can infer, of each tensor."""
        model = to_model(self.graph, large_weights=False)
        with contextlib.suppress(*INVALID_MODEL):
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        return {info.name: TensorSpec.of(info) for info in (*model.graph.value_info, *model.graph.output)}

    def _derived(self, names: set[str], roots: frozenset[str]) -> set[str]:
        for node in self.graph.nodes:
            if node not in self.uncheckable_nodes and (node.op_type in roots or names.issuperset(node.inputs)):
                names.update(node.outputs)
        return names

    def _placeholder(self, name: str, inputs: list[Value | None]) -> Value:
        spec = self.inferred.get(name, TensorSpec(name, None, None))
        if name in self._adopted:
            array = self._adopted[name]
            return Value.of(array if spec.dtype is None else array.astype(spec.dtype))
        like = next((value for value in inputs if value and value.is_tensor), Value.of(np.zeros(1, FLOAT32)))
        dtype, shape = like.dtype if spec.dtype is None else spec.dtype, like.data.shape
        if spec.shape is not None:
            same_rank = len(shape) == len(spec.shape)
            shape = tuple(
                size if isinstance(size, int) else shape[axis] if same_rank else 1
                for axis, size in enumerate(spec.shape)
            )
        return Value.of(np.asarray(np.random.default_rng(0).random(shape)).astype(dtype))


def _same(value: Value, other: Value | None) -> bool:
    comparable = other is not None and value.is_tensor and other.is_tensor and value.dtype == other.dtype
    return comparable and other is not None and np.array_equal(value.data, other.data)
