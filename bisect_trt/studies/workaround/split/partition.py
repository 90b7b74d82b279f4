"""Divide a model into parts that run in turn, on TensorRT and on ONNX Runtime."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from ....model.graph import Graph, Node
from ....model.operators import DATA_SHAPED, PRODUCTS, READS_SHAPE
from ....model.save import tensor_info
from ....model.values import element_type
from ....probe.cutter import Cutter
from ....remedies.rewrite import Tensors

_PASSED_TYPES = ("float32", "float16", "int32", "int64", "bool")
# An engine takes these too, but only next to certain operators, or not from ONNX Runtime's Python API.
_INTERFACE_TYPES = (*_PASSED_TYPES, "uint8", "int8", "bfloat16")


@dataclass(frozen=True)
class Stage:
    """The nodes of one part. The part's graph also has a copy of the constants and shape arithmetic that they read."""

    nodes: tuple[Node, ...]
    is_engine: bool


class Partition:
    """The fewest stages that keep some nodes out of every engine, and as many others as possible inside one.

    `tensors` must hold for every input of the model, so that a part fixes no size that could vary.
    """

    def __init__(self, cutter: Cutter, tensors: Tensors, left_out: Collection[Node]) -> None:
        self._cutter = cutter
        self._recording = cutter.recording
        self._graph = graph = cutter.graph
        self._tensors = tensors
        self._nodes = graph.ancestors(graph.output_names)
        self._interface = {*graph.output_names, *(info.name for info in graph.inputs)}
        sources = [node for node in self._nodes if node.op_type in DATA_SHAPED]
        self._data_shaped = {
            name for node in graph.descendants(sources) for name in node.outputs if None in (tensors.shape(name) or ())
        }
        self._outside = set(left_out)
        while True:
            self._trace()
            self.stages = min(self._staged(first=True), self._staged(first=False), key=len)
            stranded = set(self._stranded())
            if not stranded:
                break
            self._outside |= stranded

    def graph(self, nodes: Sequence[Node]) -> Graph:
        """The model of some nodes. Its outputs are what the user or any other node reads."""
        graph, own = self._graph, set(nodes)
        made = [name for node in nodes for name in node.outputs]
        wanted = {*graph.output_names, *(name for node in self._needs.keys() - own for name in self._needs[node])}
        outputs = [name for name in made if name in wanted]
        if self._nodes[-1] in own:
            outputs += [name for name in graph.output_names if name in graph.weights]
        chosen = graph.ancestors(made, stop=lambda name: name not in self._copied)
        inner = {name for node in chosen for name in node.outputs}
        used = dict.fromkeys([*(name for node in chosen for name in node.inputs), *outputs])
        read = [name for name in used if name not in inner]
        weights = {name: self._tensors.sample(name) for name in read if name in self._folded}
        weights |= {name: graph.weights[name] for name in read if name in graph.weights}
        inputs = [self._info(name) for name in read if name not in weights]
        return dataclasses.replace(
            graph, nodes=chosen, inputs=inputs, outputs=list(map(self._info, outputs)), weights=weights
        )

    def _trace(self) -> None:
        """Find the tensors that each node needs at run time.

        Weights and shape arithmetic are never passed: an engine needs the first as constants, and the second would
        make shape inputs. They are copied into each part that reads them, or folded where that saves an input.
        """
        self._folded: set[str] = set()
        self._copied: dict[str, set[str]] = {}
        self._needs: dict[Node, set[str]] = {}
        for node in self._nodes:
            needs = {each for name in node.inputs for each in self._copied.get(name, [name])}
            needs = {name for name in needs if name not in self._folded and name not in self._graph.weights}
            inner = self._interface.isdisjoint(node.outputs) and self._recording.static.issuperset(node.outputs)
            foldable = inner and (node in self._outside or node.op_type in READS_SHAPE)
            if foldable and all(self._tensors.constant(name) is not None for name in node.outputs):
                self._folded.update(node.outputs)
            elif inner and node not in self._outside:
                self._copied |= dict.fromkeys(node.outputs, needs)
            else:
                self._needs[node] = needs
                if node.op_type not in PRODUCTS and any(map(self._has_no_bound, needs)):
                    self._outside.add(node)

    def _has_no_bound(self, name: str) -> bool:
        """An engine has to be rebuilt when such a size outgrows its profile, which only a product is worth."""
        return name in self._data_shaped and self._graph.producer[name] in self._outside

    def _staged(self, first: bool) -> list[Stage]:
        """Each node runs as early as it can, in stages that take turns. The `first` is an engine, or is not."""
        level: dict[str, int] = {}
        stages = defaultdict(list)
        for node, needs in self._needs.items():
            earliest = max((level.get(name, 0) for name in needs), default=0)
            earliest += (earliest + first) % 2 == (node in self._outside)
            level |= dict.fromkeys(node.outputs, earliest)
            stages[earliest].append(node)
        return [Stage(tuple(nodes), nodes[0] not in self._outside) for _, nodes in sorted(stages.items())]

    def _stranded(self) -> Iterator[Node]:
        """The nodes of engines that read or write a value which cannot be passed."""
        stage_of = {node: stage for stage in self.stages for node in stage.nodes}
        crossings = [(name, None) for name in self._graph.output_names]
        for name, reader in [*crossings, *((name, node) for node, needs in self._needs.items() for name in needs)]:
            ends = [node for node in (self._graph.producer.get(name), reader) if node is not None]
            inside = len(ends) == 2 and stage_of[ends[0]] is stage_of[ends[1]]
            if not inside and not self._can_pass(name, between_parts=len(ends) == 2):
                yield from (node for node in ends if node not in self._outside)

    def _can_pass(self, name: str, between_parts: bool) -> bool:
        dtype, shape = self._recording.outline(name)
        if between_parts:
            return dtype.name in _PASSED_TYPES and self._cutter.feedable(name)
        return dtype.name in _INTERFACE_TYPES and shape is not None

    def _info(self, name: str) -> onnx.ValueInfoProto:
        graph = self._graph
        if name in self._interface:
            return next(info for info in (*graph.inputs, *graph.outputs) if info.name == name)
        dtype, shape = self._tensors.dtype(name), self._tensors.shape(name)
        if shape is None:
            return graph.declared.get(name) or helper.make_tensor_sequence_value_info(name, element_type(dtype), None)
        return tensor_info(name, dtype, shape)
