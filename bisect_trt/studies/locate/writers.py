"""A sequence cannot be fed or compared, so its writer always comes along with its reader. Tell which one is wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper

from ...model.case import Case
from ...model.graph import Node
from ...model.rename import Names
from ...model.save import tensor_info
from ...model.values import element_type
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.outcome import Probe


def wrong_writer(bench: Bench, cutter: Cutter, probe: Probe, reader: Node) -> Node | None:
    """The first writer of a sequence without which the case is right, once that sequence is put together otherwise."""
    case, recording = probe.case, cutter.recording
    for writer in case.graph.ancestors(reader.inputs):
        for name in writer.outputs:
            value = recording.lookup(name) if name in recording.values else None
            if value is not None and isinstance(value.data, list) and value.data:
                items = [item.astype(value.dtype) for item in value.data]
                if bench.check(_fed(case, writer, name, items), probe.failure).passed:
                    return writer
    return None


def _fed(case: Case, writer: Node, name: str, items: list[np.ndarray]) -> Case:
    """The case with the right items as inputs, in place of what the writer gives."""
    graph = case.graph
    names = Names({*graph.producer, *graph.consumers})
    feeds = {names.fresh("item"): item for item in items}
    spare = names.fresh("unread")
    unread = writer.edited(lambda proto: proto.output.__setitem__(list(proto.output).index(name), spare))
    place = graph.index[writer]
    stand_in = map(Node, _packing(writer, name, feeds, names))
    nodes = [*graph.nodes[:place], unread, *stand_in, *graph.nodes[place + 1 :]]
    inputs = [*graph.inputs, *(tensor_info(item, array.dtype, array.shape) for item, array in feeds.items())]
    before = [earlier | feeds for earlier in case.before]
    return Case(dataclasses.replace(graph, nodes=nodes, inputs=inputs), case.feeds | feeds, case.profile, before=before)


def _packing(writer: Node, name: str, items: dict[str, np.ndarray], names: Names) -> Iterator[onnx.NodeProto]:
    """Nodes that make a sequence of the items, by another operator than the writer's."""
    if writer.op_type != "SequenceConstruct":
        yield helper.make_node("SequenceConstruct", list(items), [name], names.fresh("pack"))
        return
    steps = [*(names.fresh("part") for _ in items), name]
    dtype = element_type(next(iter(items.values())).dtype)
    yield helper.make_node("SequenceEmpty", [], steps[:1], names.fresh("pack"), dtype=dtype)
    for item, shorter, longer in zip(items, steps, steps[1:], strict=False):
        yield helper.make_node("SequenceInsert", [shorter, item], [longer], names.fresh("pack"))
