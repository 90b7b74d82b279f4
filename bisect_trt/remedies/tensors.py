"""What rewrites may assume of a model's tensors: only what holds for every input that the workaround must suit."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.operators import DATA_SHAPED
from ..model.profile import feeds_at
from ..model.spec import TensorSpec
from ..model.values import Value
from ..reference.kernels import CannotRun
from ..reference.recording import Recording
from ..reference.walk import Reference, given
from .rewrite import shape_operands


class RecordedTensors:
    """`others` are the other samples and the ends of the profile. With None, a size is fixed only if ONNX infers it."""

    def __init__(self, recording: Recording, reference: Reference, others: Sequence[Case] | None) -> None:
        self.graph = recording.graph
        self.recording = recording
        self._reference = reference
        self._others = others

    @cached_property
    def proven(self) -> RecordedTensors:
        return RecordedTensors(self.recording, self._reference, None) if self.graph.dynamic else self

    def knows(self, node: Node) -> bool:
        """A node that an earlier rewrite made has tensors that were not recorded."""
        graph = self.graph
        return all(name in graph.producer or name in graph.consumers for name in (*node.inputs, *node.outputs))

    def dtype(self, name: str) -> np.dtype:
        return self.recording.outline(name)[0]

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        shape = self.recording.outline(name)[1]
        if shape is None:
            return None
        if name not in self.graph.weights and (self._others is None or name in self._data_shaped):
            inferred = self._inferred.get(name) or ()
            inferred = inferred if len(inferred) == len(shape) else (None,) * len(shape)
            return tuple(size if size == known else None for size, known in zip(shape, inferred, strict=True))
        varying = self._varying[0].get(name, ())
        return tuple(None if axis in varying else size for axis, size in enumerate(shape))

    def constant(self, name: str) -> np.ndarray | None:
        same = self._others is not None and self.follows_shapes(name) and name not in self._varying[1]
        fixed = same or name in self.recording.constant
        return self.sample(name) if fixed and self.recording.outline(name)[1] is not None else None

    def sample(self, name: str) -> np.ndarray:
        return self.recording.lookup(name).narrow()

    def follows_shapes(self, name: str) -> bool:
        return name in self.recording.constant or (name in self.recording.static and name not in self._data_shaped)

    def evaluate(self, graph: Graph, names: Sequence[str], given: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
        drawn = {name: self.sample(name) for node in self.recording.random for name in node.outputs}
        arrays = {**self.recording.case.feeds, **drawn, **graph.weights, **given}
        nodes = graph.ancestors(names, stop=arrays.__contains__)
        try:
            values = self._reference.evaluate(graph, nodes, lambda name: Value.of(arrays[name]), names)
        except CannotRun:
            return None
        return [values[name].data for name in names]

    @cached_property
    def _inferred(self) -> dict[str, tuple[int | str | None, ...] | None]:
        return {
            spec.name: spec.shape
            for spec in (*map(TensorSpec.of, self.graph.inputs), *self.recording.inferred.values())
        }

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

    @cached_property
    def _varying(self) -> tuple[dict[str, set[int]], set[str]]:
        """The axes of each tensor that differ in another case, and the shape-derived tensors whose values do."""
        axes: dict[str, set[int]] = {}
        values = set()
        seen = [[array.shape for array in self.recording.case.feeds.values()]]
        for case in self._others or ():
            if (shapes := [array.shape for array in case.feeds.values()]) in seen:
                continue
            seen.append(shapes)
            walk = self._reference.walk(self.graph, self.graph.nodes, given(Case(self.graph, case.feeds)))
            feeds = {name: Value.of(array) for name, array in case.feeds.items()}
            for outputs in itertools.chain([feeds], (outputs for _, outputs in walk)):
                for name, value in outputs.items():
                    if (mine := self.recording.outline(name)[1]) is None:
                        continue
                    theirs = value.data.shape if value.data.ndim == len(mine) else [None] * len(mine)
                    axes.setdefault(name, set()).update(axis for axis, size in enumerate(mine) if size != theirs[axis])
                    if name in self.recording.static and not np.array_equal(
                        value.data, self.recording.lookup(name).data
                    ):
                        values.add(name)
        return axes, values


def profile_corners(case: Case, reference: Reference) -> list[Case]:
    """The sample, repeated or cut to the profile's min, opt and max shapes. Those that cannot run are left out."""
    corners = []
    for index in range(3 if case.profile else 0):
        with contextlib.suppress(CannotRun):
            reference.outputs(corner := Case(case.graph, feeds_at(case, index), case.profile))
            corners.append(corner)
    return corners
