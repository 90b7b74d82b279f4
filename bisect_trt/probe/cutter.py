"""Cut any set of nodes out of a recorded case, as a case of its own with the recorded values at the cut."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from ..core.formats import FP16, FP16_MAX
from ..model import operators
from ..model.case import Case, Profile, Shape
from ..model.graph import Graph, Node
from ..model.profile import feeds_at
from ..model.save import tensor_info
from ..model.spec import TensorSpec
from ..model.values import element_type, is_packed, largest
from ..reference.kernels import CannotRun
from ..reference.recording import Recording
from ..reference.walk import given
from .comparison import Judge


class Cutter:
    def __init__(self, recording: Recording, judge: Judge, narrows_int64: bool) -> None:
        self.recording = recording
        self.graph = recording.graph
        self._judge = judge
        self._narrows_int64 = narrows_int64
        self._feedable: dict[str, bool] = {}

    @property
    def has_dynamic_shapes(self) -> bool:
        return self.recording.case.dynamic

    def cut(
        self,
        nodes: Iterable[Node],
        outputs: Sequence[str] | None = None,
        dynamic: bool = False,
        hidden: Collection[str] = (),
        banned: Collection[Node] = (),
    ) -> Case:
        """Unless `outputs` are given, only what no node of the cut reads is marked, so that fusions still happen.

        The model's own outputs stay outputs, except the `hidden` ones. Nodes that cannot be cut from these come
        along, except the `banned` ones. A `dynamic` cut keeps the range of shapes, and the earlier samples.
        """
        recording = self.recording
        chosen = self._completed(nodes, dynamic, banned)
        made = {name for node in chosen for name in node.outputs}
        read = dict.fromkeys(name for node in chosen for name in node.inputs)
        if outputs is None:
            outputs = [name for node in chosen for name in self._ends(node, read, hidden)]
        fixed = recording.static
        boundary = [name for name in (*read, *outputs) if name not in made]
        weights = {name: self._array(name) for name in boundary if name in fixed}
        feeds = {name: self._array(name) for name in boundary if name not in fixed}
        inputs = [self._input_info(name, dynamic) for name in feeds]
        declared = {
            name: self._output_info(name, dynamic)
            for node in chosen
            if node in recording.uncheckable_nodes
            for name in node.outputs
        }
        infos = [self._output_info(name, dynamic) for name in outputs]
        profile = {name: self._ranges[name] for name in feeds if name in self._ranges} if dynamic else {}
        case = Case(Graph(chosen, inputs, infos, weights, self.graph.header, declared), feeds, profile)
        return case.after(*self._earlier(list(feeds))) if dynamic else case

    def without(self, removed: Collection[Node], dynamic: bool = False) -> Case | None:
        """The rest of the case, with recorded values in place of what the removed nodes computed.

        Half of a Q/DQ pair takes the other half with it.
        """
        gone = {*removed, *self.graph.descendants(self.recording.rejected_placeholders)}
        for node in self.graph.nodes:
            for name in node.inputs:
                source = self.graph.producer.get(name)
                if source in gone and (source.op_type in operators.QUANTIZERS or not self.feedable(name)):
                    gone.add(node)
        for node in self.graph.nodes:
            users = self.graph.consumers.get(node.outputs[0]) if node.op_type in operators.QUANTIZERS else None
            if users and gone.issuperset(users):
                gone.add(node)
        rest = [node for node in self.graph.nodes if node not in gone and node.op_type != "Constant"]
        return self.cut(rest, dynamic=dynamic and self.has_dynamic_shapes, banned=gone) if rest else None

    def feedable(self, name: str) -> bool:
        """Whether the backend can be handed this value unharmed."""
        if name not in self._feedable:
            dtype, shape = self.recording.outline(name)
            if shape is None or (is_packed(dtype) and name not in self.recording.static):
                fits = False
            elif dtype == np.int64 and self._narrows_int64 and name not in self.recording.static:
                fits = largest(self.recording.lookup(name).data) < 2**31
            elif dtype.kind == "f" and self._judge.precision.storage(dtype) is FP16:
                constant = name in self.recording.constant and dtype != np.float16
                fits = constant or largest(self.recording.lookup(name).data) <= FP16_MAX
            else:
                fits = True
            self._feedable[name] = fits
        return self._feedable[name]

    def _completed(self, nodes: Iterable[Node], dynamic: bool, banned: Collection[Node]) -> list[Node]:
        chosen = set(nodes)
        pending = list(chosen)
        while pending:
            for other in self._companions(pending.pop(), dynamic):
                if other not in chosen and other not in banned:
                    chosen.add(other)
                    pending.append(other)
        return self.graph.ordered(chosen)

    def _companions(self, node: Node, dynamic: bool) -> Iterable[Node]:
        """The nodes that have to stay with this one. Q/DQ pairs do, since they set an operator's precision."""
        recording = self.recording
        for name in node.inputs:
            source = self.graph.producer.get(name)
            if source is None:
                continue
            ranging = dynamic and name in recording.static and name not in recording.constant
            paired = source.op_type in operators.QUANTIZERS or (
                source.op_type in operators.DEQUANTIZERS and node.op_type not in operators.QUANTIZERS
            )
            if ranging or paired or not self.feedable(name):
                yield source
        if node.op_type not in operators.DEQUANTIZERS:
            followers = operators.DEQUANTIZERS if node.op_type in operators.QUANTIZERS else operators.QUANTIZERS
            for name in node.outputs:
                if node.op_type != "Constant":
                    yield from (user for user in self.graph.consumers.get(name, ()) if user.op_type in followers)

    def _ends(self, node: Node, read: Collection[str], hidden: Collection[str]) -> list[str]:
        ends = [
            name
            for name in node.outputs
            if name not in hidden
            and (name in self._model_outputs or (name in self.graph.consumers and name not in read))
        ]
        return ends if ends or any(name in read for name in node.outputs) else list(node.outputs[:1])

    @cached_property
    def _model_outputs(self) -> set[str]:
        return set(self.graph.output_names)

    def _array(self, name: str) -> np.ndarray:
        for arrays in (self.graph.weights, self.recording.case.feeds):
            if name in arrays:
                return arrays[name]
        return self.recording.values[name].narrow()

    def _earlier(self, names: list[str]) -> Iterator[dict[str, np.ndarray]]:
        """What these tensors held for each earlier sample."""
        graph, reference = self.graph, self._judge.rounding
        for feeds in self.recording.case.before:
            with contextlib.suppress(CannotRun):
                values = reference.evaluate(graph, graph.ancestors(names), given(Case(graph, feeds)), names)
                yield {name: value.narrow() for name, value in values.items()}

    def _input_info(self, name: str, dynamic: bool) -> onnx.ValueInfoProto:
        dtype, shape = self.recording.outline(name)
        assert shape is not None
        if dynamic and name in self.recording.case.feeds:
            return next(info for info in self.graph.inputs if info.name == name)
        return tensor_info(name, dtype, self._dynamic_shape(name, shape) if dynamic else shape)

    def _output_info(self, name: str, dynamic: bool) -> onnx.ValueInfoProto:
        dtype, shape = self.recording.outline(name)
        if shape is None:
            if name in self.graph.declared:
                return self.graph.declared[name]
            return helper.make_tensor_sequence_value_info(name, element_type(dtype), None)
        unknown = dynamic or name in self._data_shaped
        return tensor_info(name, dtype, (None,) * len(shape) if unknown else shape)

    def _dynamic_shape(self, name: str, shape: Shape) -> tuple[int | None, ...]:
        if self._ranges.keys() - self.recording.case.feeds.keys():
            low, _, high = self._ranges.get(name, (shape,) * 3)
            return tuple(size if least == most else None for size, least, most in zip(shape, low, high, strict=True))
        inferred = self.recording.inferred.get(name, TensorSpec(name, None, None)).shape
        if inferred is None or len(inferred) != len(shape):
            return tuple(None if axis == 0 else size for axis, size in enumerate(shape))
        return tuple(size if isinstance(known, int) else None for size, known in zip(shape, inferred, strict=True))

    @cached_property
    def _data_shaped(self) -> set[str]:
        sources = [node for node in self.graph.nodes if node.op_type in operators.DATA_SHAPED]
        return {name for node in self.graph.descendants(sources) for name in node.outputs}

    @cached_property
    def _ranges(self) -> Profile:
        """The profile, carried to every tensor whose shape varies by running the reference at its three points.

        Where the reference rejects those, the earlier samples still have to fit.
        """
        case, points, best = self.recording.case, [], {}
        with contextlib.suppress(CannotRun):
            points += [self._shapes_for(feeds) for feeds in case.before]
            if case.profile:
                points += [self._shapes_for(feeds_at(case, index)) for index in range(3)]
                best = points[-2]
        ranges = dict(case.profile)
        for name, shape in self.recording.values.shapes.items():
            seen = [shape, *(point.get(name, shape) for point in points)]
            if len(set(seen)) > 1 and len(set(map(len, seen))) == 1:
                sizes = list(zip(*seen, strict=True))
                ranges[name] = tuple(map(min, sizes)), best.get(name, shape), tuple(map(max, sizes))
        return ranges

    def _shapes_for(self, feeds: dict[str, np.ndarray]) -> dict[str, Shape]:
        walk = self._judge.rounding.walk(self.graph, self.graph.nodes, given(Case(self.graph, feeds)))
        return {name: value.data.shape for _, outputs in walk for name, value in outputs.items() if value.is_tensor}
