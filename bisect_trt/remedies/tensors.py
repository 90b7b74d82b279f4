"""What rewrites may assume of a model's tensors: only what holds for every input that the model accepts."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.operators import DATA_SHAPED
from ..model.profile import feeds_at
from ..model.spec import TensorSpec
from ..model.values import Value
from ..reference.kernels import CannotRun
from ..reference.recording import Recording
from ..reference.walk import Reference
from .inference import Fact, InferredTensors
from .rewrite import shape_operands
from .sizes import Shape, named, symbol


class RecordedTensors(InferredTensors):
    """Inference decides what is fixed. The recording gives the types, the constants and what inference leaves open.

    To let rewrites rely on a sample's sizes, record a graph whose inputs have just those sizes.
    """

    def __init__(self, recording: Recording, reference: Reference) -> None:
        self.recording = recording
        self._reference = reference
        self._fixed_sequences: set[str] = set()
        graph = recording.graph
        given = {name: Fact.of(array) for name, array in graph.weights.items()}
        # TensorRT requires axes of one name to be equal, so they share a symbol, unless the sample shows otherwise.
        symbols: dict[object, str] = defaultdict(symbol)
        for spec in map(TensorSpec.of, graph.inputs):
            dtype, shape = recording.outline(spec.name)
            declared = spec.shape if spec.shape is not None and len(spec.shape) == len(shape or ()) else None
            pairs = zip(declared or [None] * len(shape or ()), shape or (), strict=True)
            sizes = (size if name == size else symbols[name, size] if name else symbol() for name, size in pairs)
            given[spec.name] = Fact(dtype, tuple(sizes))
        super().__init__(graph, graph.nodes, self, given)

    def knows(self, node: Node) -> bool:
        """A node that an earlier rewrite made has tensors that were not recorded."""
        graph = self.graph
        return all(name in graph.producer or name in graph.consumers for name in (*node.inputs, *node.outputs))

    def fact(self, name: str) -> Fact:
        self.recording.outline(name)  # Raises KeyError for a name that the model lacks.
        return super().fact(name)

    def dtype(self, name: str) -> np.dtype:
        return self.recording.outline(name)[0]

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        recorded, known = self.recording.outline(name)[1], super().shape(name)
        return (None,) * len(recorded) if known is None and recorded is not None else known

    def sample(self, name: str) -> np.ndarray:
        return self.recording.lookup(name).narrow()

    def follows_shapes(self, name: str) -> bool:
        return bool(self.fact(name).value) or (name in self.recording.static and name not in self._data_shaped)

    def evaluate(self, graph: Graph, names: Sequence[str], given: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
        drawn = {name: self.sample(name) for node in self.recording.random for name in node.outputs}
        arrays = {**self.recording.case.feeds, **drawn, **graph.weights, **given}
        nodes = graph.ancestors(names, stop=arrays.__contains__)
        try:
            values = self._reference.evaluate(graph, nodes, lambda name: Value.of(arrays[name]), names)
        except CannotRun:
            return None
        return [values[name].data for name in names]

    def _infer(self, node: Node) -> list[Fact]:
        recorded = [Fact(*self.recording.outline(name)) for name in node.outputs]
        constant = node not in self.recording.uncheckable_nodes and all(
            self.fact(name).value or name in self.recording.constant for name in node.inputs
        )
        if constant or self._shapes_are_fixed(node):
            self._fixed_sequences.update(name for name in node.outputs if self.recording.outline(name)[1] is None)
            facts = recorded
        else:
            facts = list(map(partial(self._checked, node), node.outputs, self._outlines(node), recorded))
        if not constant:
            return self._with_items(node, facts)
        return [
            fact if fact.shape is None else fact._replace(value=partial(self.sample, name))
            for name, fact in zip(node.outputs, facts, strict=True)
        ]

    def _shapes_are_fixed(self, node: Node) -> bool:
        """Whether the node reads the same shapes on every run, and no value that could decide a shape."""
        if node.op_type in DATA_SHAPED or node.bodies or self.graph.function(node.proto) is not None:
            return False
        for name in node.inputs:
            fact = self.fact(name)
            setting = not node.domain and fact.dtype.kind in "iu" and len(fact.shape or ()) < 2
            if not (fact.static or name in self._fixed_sequences):
                return False
            if not fact.value and fact.shape is not None and (setting or name in shape_operands(node)):
                return False
        return True

    def _checked(self, node: Node, name: str, inferred: Fact, recorded: Fact) -> Fact:
        """The inferred sizes that the recording bears out."""
        shape = self._declared(name) if node.domain and inferred.shape is None else inferred.shape
        if recorded.shape is None or (shape is None and self._rank_varies(node)):
            return Fact(recorded.dtype)
        if shape is None or len(shape) != len(recorded.shape):
            shape = (None,) * len(recorded.shape)
        pairs = zip(shape, recorded.shape, strict=True)
        checked = tuple(named(size if isinstance(size, str) or size == seen else None) for size, seen in pairs)
        return inferred._replace(dtype=recorded.dtype) if checked == inferred.shape else Fact(recorded.dtype, checked)

    def _declared(self, name: str) -> Shape | None:
        """ONNX infers nothing of other domains' operators. A declaration with a named size is no mere trace."""
        shape = TensorSpec.of(self.graph.declared[name]).shape if name in self.graph.declared else None
        return shape if shape and any(isinstance(size, str) for size in shape) else None

    def _rank_varies(self, node: Node) -> bool:
        tensors = [name for name in node.inputs if self.recording.outline(name)[1] is not None]
        return node.op_type in ("If", "Squeeze") or any(self.fact(name).shape is None for name in tensors)

    @cached_property
    def _data_shaped(self) -> set[str]:
        """The tensors whose shapes other data could change, though every sample may give the same."""
        static = self.recording.static
        sources = [
            node
            for node in self.graph.nodes
            if not static.issuperset(node.slots[:1] if node.op_type == "If" else shape_operands(node))
            or (node.op_type in DATA_SHAPED and not static.issuperset(node.inputs))
        ]
        return {name for node in self.graph.descendants(sources) for name in node.outputs}


def profile_corners(case: Case, reference: Reference) -> list[Case]:
    """The sample, repeated or cut to the profile's min, opt and max shapes. Those that cannot run are left out."""
    corners = []
    for index in range(3 if case.profile else 0):
        with contextlib.suppress(CannotRun):
            reference.outputs(corner := Case(case.graph, feeds_at(case, index), case.profile))
            corners.append(corner)
    return corners
