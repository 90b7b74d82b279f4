"""The remedies for a fault, cheapest first. Each rewrites named nodes, so it fits the repro and the model alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...backends.runtime import Runtime
from ...config.build import BuildConfig, holding_in_fp32
from ...config.disabled import disabling
from ...core.formats import FP16
from ...core.text import listing
from ...model.graph import Graph, Node
from ...probe.fault import Fault, compute_nodes
from ...reference.precision import Precision
from ...reference.ranges import leaves_range
from ...reference.recording import Recording
from ...remedies import contrib, quantization, replacements, spellings
from ...remedies.add_outputs import add_outputs
from ...remedies.compute_in_fp32 import compute_in_fp32
from ...remedies.insert_barriers import negate_twice, pool_with_itself
from ...remedies.remove_no_ops import remove_no_ops
from ...remedies.replacements.lift_conv_to_2d import lift_conv_to_2d
from ...remedies.replacements.slice_by_gather import slice_by_gather
from ...remedies.rewrite import Apply, Rewrite
from ...remedies.spellings.declare_shapes import declare_shapes
from ...remedies.spellings.inline_functions import inline_functions
from ...remedies.spellings.take_branch import take_constant_branch
from ...remedies.tensors import RecordedTensors
from ..advice import advise
from ..mechanism import has_tactic

_MOST_SINGLE_PLACES = 4
_MOST_OPSETS = 3
_ASSUMED_SHAPES = "That holds only for the shapes of your samples and profile. Give a wider profile if you use others."
_REWRITES = sorted(
    (*spellings.REWRITES, *contrib.REWRITES, *quantization.REWRITES, *replacements.REWRITES),
    key=lambda rewrite: rewrite.costly,
)
FUSION_STOPPERS = (negate_twice, pool_with_itself, add_outputs)


@dataclass(frozen=True)
class Remedy:
    """`nodes` are the top-level positions that it works on. One for the `whole_model` cannot be tried on a repro.

    One that replaces an `operator` may be needed at other nodes of that type too.
    """

    description: str | Callable[[Graph, Graph], str]
    nodes: frozenset[int] = frozenset()
    rewrite: Apply | None = None
    adjust: Callable[[BuildConfig], BuildConfig] = lambda config: config
    whole_model: bool = False
    assumes_shapes: bool = False
    operator: str | None = None

    def everywhere(self, graph: Graph) -> Remedy:
        alike = _positions([node for node in graph.nodes if node.op_type == self.operator])
        return dataclasses.replace(self, nodes=self.nodes | alike)

    def apply(self, graph: Graph, tensors: RecordedTensors) -> Graph | None:
        """None where the rewrite does not match."""
        if self.rewrite is None:
            return graph
        nodes = [node for node in graph.nodes if node.position[0] in self.nodes and tensors.knows(node)]
        return self.rewrite(graph, nodes, tensors if self.assumes_shapes else tensors.proven)

    def describe(self, before: Graph, after: Graph) -> str:
        """Name the nodes that the rewrite replaced, which may be fewer than it was given, or more."""
        given = [node for node in before.nodes if node.position[0] in self.nodes]
        named = compute_nodes([node for node in given if node not in after.index] or given)
        text = self.description if isinstance(self.description, str) else self.description(before, after)
        sentences = [text.replace("{}", listing(node.name for node in named), 1)]
        left = {(node.name, node.op_type) for node in (*after.nodes, *given)}
        others = [node for node in before.nodes if (node.name, node.op_type) not in left and node.op_type != "Constant"]
        if given and others:
            sentences.append(f"It also replaces or removes {listing((node.name for node in others), most=4)}.")
        return " ".join(sentences + [_ASSUMED_SHAPES] * self.assumes_shapes)


def remedies(fault: Fault, tensors: RecordedTensors, config: BuildConfig, runtime: Runtime) -> Iterator[Remedy]:
    """In a dynamic model, each comes first for all shapes, and then for those given if that lets it do more."""
    for remedy in _suitable(fault, tensors, config, runtime):
        general = remedy.apply(tensors.graph, tensors)
        if general is not None:
            yield remedy
        if tensors.graph.dynamic:
            remedy = dataclasses.replace(remedy, assumes_shapes=True)
            special = remedy.apply(tensors.graph, tensors)
            if special is not None and (general is None or len(special.nodes) != len(general.nodes)):
                yield remedy


def _suitable(fault: Fault, tensors: RecordedTensors, config: BuildConfig, runtime: Runtime) -> Iterator[Remedy]:
    if declare_shapes.suits(fault):
        yield rewriting(declare_shapes, [])
    if fault.cause is None:
        # With no node to blame, only what applies everywhere is left.
        broad = [rewriting(lift_conv_to_2d, tensors.graph.nodes), *_flags(fault, config, runtime)]
        yield from (dataclasses.replace(remedy, whole_model=True) for remedy in broad)
        return
    if fault.blame != "backend":
        yield from _wider_types(fault, tensors.recording, config, runtime)
        yield from _flags(fault, config, runtime)
        return
    graph, group = tensors.graph, compute_nodes(fault.cut.graph.nodes)
    everything = [node for nodes in (fault.cut.graph.nodes, *fault.other_places) for node in nodes]
    # A stated limit or a wrong shape is one node's doing, whichever others it takes to show.
    bug = advise(fault, runtime.title).category == "bug"
    fused = bug and len(group) > 1 and not fault.shapes and fault.kind != "parse_error"
    blamed = _positions([fault.cause, *(n for n in everything if fused or n.op_type == fault.cause.op_type)])
    nodes = compute_nodes([node for node in graph.nodes if node.position[0] in blamed])
    places = [group, *(compute_nodes(twin) for twin in fault.other_places if len(compute_nodes(twin)) == len(group))]
    if fused:
        yield from (rewriting(rewrite, nodes) for rewrite in (remove_no_ops, slice_by_gather))
        yield from (remedy for barrier in FUSION_STOPPERS[:-1] for remedy in _stopping_fusion(barrier, fault, places))
    for rewrite in _REWRITES:
        if rewrite.suits(fault):
            remedy = rewriting(rewrite, everything if rewrite.reach == "group" else nodes)
            yield dataclasses.replace(remedy, operator=fault.cause.op_type)
    if bug and fault.kind != "parse_error":
        yield from _without_mechanism(fault, runtime)
    if fused:
        yield from _stopping_fusion(add_outputs, fault, places)
    if bug and (config.fp16 or config.bf16 or any(a.dtype.itemsize == 2 for a in fault.cut.feeds.values())):
        yield _in_fp32(compute_nodes(everything), config, runtime, constrain=runtime.picks_types(config))
    if bug and fault.kind != "parse_error":
        yield from _flags(fault, config, runtime)


def inlining(fault: Fault, tensors: RecordedTensors) -> list[Remedy]:
    """No cure, but it brings a node in a function or a branch within the reach of the other rewrites."""
    inside = fault.cause is not None and fault.cause.path
    containers = [node for node in tensors.graph.nodes if inside and node.position[0] == fault.position[0]]
    containers += [node for twin in fault.other_places for node in twin if inside and node in tensors.graph.index]
    return [rewriting(rewrite, containers) for rewrite in (inline_functions, take_constant_branch) if containers]


def rewriting(rewrite: Rewrite, nodes: list[Node]) -> Remedy:
    return Remedy(rewrite.description, _positions(nodes), rewrite.apply, whole_model=rewrite.reach == "model")


def _positions(nodes: list[Node]) -> frozenset[int]:
    return frozenset(node.position[0] for node in nodes)


def _stopping_fusion(rewrite: Rewrite, fault: Fault, places: list[list[Node]]) -> Iterator[Remedy]:
    """After one inner node at a time, then after all of them, then after the last nodes too."""
    group = places[0]
    inner = [
        index for index, node in enumerate(group) if any(name in fault.cut.graph.consumers for name in node.outputs)
    ]
    choices = [[index] for index in inner[:_MOST_SINGLE_PLACES]] + [inner, list(range(len(group)))]
    for chosen in dict.fromkeys(map(tuple, filter(None, choices))):
        yield rewriting(rewrite, [place[index] for place in places for index in chosen])


def _disabling(description: str, kind: str, names: list[str]) -> Remedy:
    return Remedy(description, adjust=lambda old: disabling(old, kind, names))


def _without_mechanism(fault: Fault, runtime: Runtime) -> Iterator[Remedy]:
    if fault.optimizers:
        yield _disabling(
            f"Disabled the optimiser's {listing(fault.optimizers)}.", "disabled_optimizers", fault.optimizers
        )
    tactics = list(dict.fromkeys(layer["tactic"] for layer in fault.engine_layers if has_tactic(layer)))
    off = {name: False for name, on in runtime.tactic_sources.items() if on}
    if tactics and off:
        yield _flag(f"Turned off the tactic sources {', '.join(off)}.", tactic_sources=off)
    # The inspector told of the whole model's engine, and a repro may get other tactics.
    if tactics and "IBuilderConfig.algorithm_selector" in runtime.members:
        what = f"Excluded the tactic {', '.join(tactics)}. No flag does that: your build needs an IAlgorithmSelector."
        yield dataclasses.replace(_disabling(what, "disabled_tactics", tactics), whole_model=True)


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
        if runtime.picks_types(config) and runtime.is_tensorrt:
            yield _in_fp32(nodes, config, runtime, constrain=True)
        nodes, before = with_users(nodes, lambda name: True), nodes
        if len(nodes) == len(before):
            return


def _in_fp32(nodes: list[Node], config: BuildConfig, runtime: Runtime, constrain: bool) -> Remedy:
    """A weakly typed builder may ignore casts, and then has to be told about each layer as well."""
    names = tuple(node.name for node in nodes)
    told = constrain or ((config.fp16 or config.bf16) and not runtime.picks_types(config))
    how = "casts and precision constraints" if constrain else "explicit casts"
    return Remedy(
        f"Kept {{}} in fp32 with {how}.",
        _positions(nodes),
        compute_in_fp32,
        lambda old: holding_in_fp32(old, names) if told else old,
    )


def _flag(description: str, **changes: Any) -> Remedy:
    return Remedy(description, adjust=lambda old: dataclasses.replace(old, **changes))


def _flags(fault: Fault, config: BuildConfig, runtime: Runtime) -> Iterator[Remedy]:
    if config.tf32 and runtime.uses_tf32 and not fault.failure.gave_no_output:
        yield _flag("Turned TF32 off.", tf32=False)
    if fault.blame == "backend":
        for level in reversed(range(min(3, 3 if config.opt_level is None else config.opt_level))):
            yield _flag(f"Lowered the optimisation level to {level}.", opt_level=level)
    if config.fp16 or config.bf16:
        yield _flag("Built without fp16 and bf16.", fp16=False, bf16=False)
