"""The remedies for a fault, cheapest first. Each rewrites named nodes, so it fits the repro and the model alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...backends.runtime import Runtime
from ...config.build import BuildConfig, holding_in_fp32
from ...core.formats import FP16
from ...core.text import listing
from ...model.graph import Graph, Node
from ...model.rewrites.add_outputs import add_outputs
from ...model.rewrites.compute_in_fp32 import compute_in_fp32
from ...model.rewrites.convert_opset import other_opsets, to_opset
from ...model.rewrites.fold_constants import fold_constants
from ...model.rewrites.inline_functions import expand_bodies, inline_functions
from ...model.rewrites.pad_explicitly import pad_explicitly
from ...model.rewrites.rewrite import Apply, Rewrite
from ...model.rewrites.spell_defaults import spell_defaults
from ...reference.precision import Precision
from ...reference.ranges import leaves_range
from ...reference.recording import Recording
from ..locate.fault import Fault, compute_nodes

_MOST_SINGLE_OUTPUTS = 4
_MOST_OPSETS = 3


@dataclass(frozen=True)
class Remedy:
    """`rewrite` returns None where it does not apply. `nodes` are the top-level positions that it works on."""

    description: str
    nodes: frozenset[int] = frozenset()
    rewrite: Apply | None = None
    adjust: Callable[[BuildConfig], BuildConfig] = lambda config: config

    def apply(self, graph: Graph, recording: Recording) -> Graph | None:
        if self.rewrite is None:
            return graph
        return self.rewrite(graph, [node for node in graph.nodes if node.position[0] in self.nodes], recording)


def remedies(fault: Fault, recording: Recording, config: BuildConfig, runtime: Runtime) -> Iterator[Remedy]:
    assert fault.cause is not None
    graph, group = recording.graph, compute_nodes(fault.cut.graph.nodes)
    places = [group, *(place for place in fault.other_places if len(place) == len(group))]
    everything = [node for nodes in (group, *fault.other_places) for node in nodes]
    if fault.blame != "backend":
        yield from _wider_types(fault, recording, config, runtime)
    else:
        if len(group) > 1 and not fault.shapes:
            yield from _barriers(fault, places)
        # A wrong shape is one node's doing, whichever others it takes to show.
        blamed = {
            fault.cause.position[0],
            *(node.position[0] for node in everything if not fault.shapes or node.signature == fault.cause.signature),
        }
        nodes = [node for node in graph.nodes if node.position[0] in blamed]
        opsets = map(to_opset, other_opsets(graph, nodes)[:_MOST_OPSETS])
        for rewrite in (spell_defaults, inline_functions, pad_explicitly, *opsets, fold_constants, expand_bodies):
            yield _rewriting(rewrite, nodes)
        if config.fp16 or config.bf16 or any(a.dtype.itemsize == 2 for a in fault.cut.feeds.values()):
            yield _in_fp32(everything, config, runtime, constrain=runtime.weakly_typed)
    if fault.kind != "parse_error":
        yield from _flags(fault, config, runtime)


def _positions(nodes: list[Node]) -> frozenset[int]:
    return frozenset(node.position[0] for node in nodes)


def _barriers(fault: Fault, places: list[list[Node]]) -> Iterator[Remedy]:
    """A tensor that is an output cannot be fused away."""
    group = places[0]
    inner = [
        index for index, node in enumerate(group) if any(name in fault.cut.graph.consumers for name in node.outputs)
    ]
    choices = [[index] for index in inner[:_MOST_SINGLE_OUTPUTS]] + [inner, list(range(len(group)))]
    for chosen in dict.fromkeys(map(tuple, filter(None, choices))):
        yield exposing([place[index] for place in places for index in chosen])


def exposing(nodes: list[Node]) -> Remedy:
    return _rewriting(add_outputs, nodes)


def _rewriting(rewrite: Rewrite, nodes: list[Node]) -> Remedy:
    return Remedy(rewrite.description.format(listing(node.name for node in nodes)), _positions(nodes), rewrite.apply)


def _wider_types(fault: Fault, recording: Recording, config: BuildConfig, runtime: Runtime) -> Iterator[Remedy]:
    """Ever larger sets of nodes in fp32. The first has every node that touches a value too large for fp16."""
    graph = recording.graph

    def with_users(nodes: list[Node], wanted: Callable[[str], bool]) -> list[Node]:
        names = [name for node in nodes for name in node.outputs if wanted(name)]
        return graph.ordered({*nodes, *(user for name in names for user in graph.consumers.get(name, ()))})

    def too_large(name: str) -> bool:
        return leaves_range(recording.lookup(name), Precision(half=FP16)) == "overflow"

    causes = {fault.position[0], *_positions([place[0] for place in fault.other_places])}
    nodes = [node for node in graph.nodes if node.position[0] in causes]
    while len(grown := with_users(nodes, too_large)) > len(nodes):
        nodes = grown
    for _ in range(len(fault.cut.graph.nodes) + 1):
        yield _in_fp32(nodes, config, runtime, constrain=False)
        if runtime.weakly_typed and runtime.is_tensorrt:
            yield _in_fp32(nodes, config, runtime, constrain=True)
        nodes, before = with_users(nodes, lambda name: True), nodes
        if len(nodes) == len(before):
            return


def _in_fp32(nodes: list[Node], config: BuildConfig, runtime: Runtime, constrain: bool) -> Remedy:
    """A weakly typed builder may ignore casts, and then has to be told about each layer as well."""
    names = tuple(node.name for node in nodes)
    told = constrain or ((config.fp16 or config.bf16) and not runtime.weakly_typed)
    how = "casts and precision constraints" if constrain else "explicit casts"
    return Remedy(
        f"Kept {listing(names)} in fp32 with {how}.",
        _positions(nodes),
        compute_in_fp32,
        lambda old: holding_in_fp32(old, names) if told else old,
    )


def _flags(fault: Fault, config: BuildConfig, runtime: Runtime) -> Iterator[Remedy]:
    def flag(description: str, **changes: object) -> Remedy:
        return Remedy(description, adjust=lambda old: dataclasses.replace(old, **changes))  # type: ignore[arg-type]

    if config.tf32 and runtime.uses_tf32 and not fault.failure.gave_no_output:
        yield flag("Turned TF32 off.", tf32=False)
    if fault.blame == "backend":
        for level in reversed(range(min(3, 3 if config.opt_level is None else config.opt_level))):
            yield flag(f"Lowered the optimisation level to {level}.", opt_level=level)
    if config.fp16 or config.bf16:
        yield flag("Built without fp16 and bf16.", fp16=False, bf16=False)
