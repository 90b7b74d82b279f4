"""Which remedies are tried on a fault, and in what order. Each names its nodes, so it fits repro and model alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..backends.runtime import Runtime
from ..config.build import BuildConfig
from ..core.text import listing
from ..model.graph import Graph, Node
from ..probe.bench import Bench
from ..probe.fault import Fault, compute_nodes
from ..probe.variant import Variant
from . import contrib, quantization, replacements, settings, spellings
from .build_routes import other_routes
from .compute_in_fp32 import compute_in_fp32
from .fusion import BARRIERS, add_outputs, remove_no_ops
from .replacements.lift_conv_to_2d import lift_conv_to_2d
from .replacements.slice_by_gather import slice_by_gather
from .rewrite import Rewrite
from .spellings.take_branch import keep_squeezed_axis
from .tensors import RecordedTensors

# A rewrite that does not match costs no build.
REWRITES = (*spellings.REWRITES, *contrib.REWRITES, *quantization.REWRITES, *replacements.REWRITES, keep_squeezed_axis)
_MOST_SINGLE_PLACES = 4


class Change(str):
    """A sentence on what a remedy did. When the remedy comes again for other nodes, one sentence names them all."""

    template: str
    names: list[str]
    others: list[str]

    @classmethod
    def of(cls, template: str, names: list[str], others: list[str]) -> Change:
        also = f" It also replaces or removes {listing(others, most=4)}." if others else ""
        change = cls(template.replace("{}", listing(names), 1) + also)
        change.template, change.names, change.others = template, names, others
        return change

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


@dataclass(frozen=True)
class Remedy:
    """A rewrite of the top-level `nodes` with these names, and what it does to the flags."""

    rewrite: Rewrite
    nodes: frozenset[str] = frozenset()
    adjust: Callable[[BuildConfig], BuildConfig] = lambda config: config

    @classmethod
    def at(cls, rewrite: Rewrite, nodes: Iterable[Node]) -> Remedy:
        return cls(rewrite, frozenset((*node.path, node.name)[0] for node in nodes))

    @classmethod
    def of(cls, setting: settings.Setting) -> Remedy:
        reach = "model" if setting.whole_model else "operator"
        return cls(Rewrite(setting.description, lambda graph, *_: graph, reach=reach), adjust=setting.adjust)  # type: ignore[arg-type]

    def apply(self, variant: Variant, tensors: RecordedTensors) -> Variant | None:
        """None where it changes nothing."""
        before = variant.graph
        given = [node for node in before.nodes if node.name in self.nodes and tensors.knows(node)]
        after, config = self.rewrite.apply(before, given, tensors), self.adjust(variant.config)
        if after is None or (after is before and config == variant.config):
            return None
        return Variant(_placed(before, after), config, self._changes(variant, given, after))

    def _changes(self, variant: Variant, given: list[Node], after: Graph) -> tuple[str, ...]:
        """Name the nodes that the rewrite replaced, which may be fewer than it was given, or more."""
        before, text = variant.graph, self.rewrite.description
        template = text if isinstance(text, str) else text(before, after)
        names = [node.name for node in compute_nodes([node for node in given if node not in after.index] or given)]
        left = {(node.name, node.op_type) for node in (*after.nodes, *given)}
        gone = (node for node in before.nodes if given and (node.name, node.op_type) not in left)
        others = [node.name for node in gone if node.op_type != "Constant" and len(node.position) == 1]
        for at, earlier in enumerate(variant.changes):
            if isinstance(earlier, Change) and earlier.template == template:
                both = Change.of(template, [*dict.fromkeys(earlier.names + names)], earlier.others + others)
                return (*variant.changes[:at], both, *variant.changes[at + 1 :])
        return (*variant.changes, Change.of(template, names, others))


def _placed(before: Graph, after: Graph) -> Graph:
    """Give each new node a position of its own, within that of the user's node that it stands for."""
    if all(node in before.index for node in after.nodes):
        return after
    first = 1 + max((node.position[-1] for node in before.nodes if len(node.position) > 1), default=0)
    nodes = [
        node if node in before.index else Node(node.proto, ((*node.position, 0)[0], first + at))
        for at, node in enumerate(after.nodes)
    ]
    return dataclasses.replace(after, nodes=nodes)


def rewrites_for(fault: Fault, graph: Graph, is_bug: bool, costly: bool = False) -> Iterator[Remedy]:
    """The changes of the graph: those that give nothing up, or else the `costly` ones."""
    everything = [node for nodes in (fault.cut.graph.nodes, *fault.other_places) for node in nodes]
    blamed = fault.anchors(graph) if fault.cause else []
    if fault.cause is None:
        # With no node to blame, only what applies everywhere is left.
        broad = [Remedy.at(lift_conv_to_2d, graph.nodes)] * (not costly)
        broad += [
            Remedy(rewrite)
            for rewrite in REWRITES
            if (rewrite.reach, rewrite.costly) == ("model", costly) and rewrite.suits(fault)
        ]
        yield from map(_on_whole_model, broad)
        return
    if is_fused(fault, is_bug):
        blamed = compute_nodes(everything)
        if not costly:
            yield from (Remedy.at(rewrite, blamed) for rewrite in (remove_no_ops, slice_by_gather))
            yield from (remedy for barrier in BARRIERS for remedy in _stopping_fusion(barrier, fault))
    else:
        blamed += [node for node in everything if node.op_type == fault.cause.op_type]
    suitable = [rewrite for rewrite in REWRITES if rewrite.costly == costly and rewrite.suits(fault)]
    yield from (Remedy.at(rewrite, everything if rewrite.reach == "group" else blamed) for rewrite in suitable)
    # A node may be refused for what feeds it, so the others that the failure needs get their turn too.
    feeding = [node for node in compute_nodes(everything) if node not in blamed]
    if feeding and fault.failure.gave_no_output and not fault.misshapes:
        yield from (Remedy.at(rewrite, feeding) for rewrite in suitable if rewrite.reach == "operator")


def routes_for(fault: Fault, config: BuildConfig, runtime: Runtime, is_bug: bool) -> Iterator[Remedy]:
    """Another route through the builder avoids a fault of fusion or tactics with no change to the model."""
    if is_bug and fault.failure.kind != "parse_error" and not fault.misshapes:
        for other, what in other_routes(config, runtime.build_routes, {node.op_type for node in fault.members}):
            yield Remedy.of(settings.Setting(what, lambda old, new=other: new, whole_model=fault.cause is None))  # type: ignore[misc]


def settings_for(fault: Fault, bench: Bench, graph: Graph, is_bug: bool) -> Iterator[Remedy]:
    """What changes how the model is built, or its outputs. A parser's refusal and a stated limit yield to none."""
    config, runtime = bench.config, bench.runtime
    yield from map(Remedy.of, settings.other_type(fault, config))
    if fault.cause is None:
        yield from (_on_whole_model(Remedy.of(setting)) for setting in settings.flags(fault, config, runtime))
    if fault.cause is None or not is_bug or fault.failure.kind == "parse_error":
        return
    yield from map(Remedy.of, settings.without_mechanism(fault, runtime))
    if is_fused(fault, is_bug):
        yield from _stopping_fusion(add_outputs, fault)
    if config.fp16 or config.bf16 or any(array.dtype.itemsize == 2 for array in fault.cut.feeds.values()):
        nodes = compute_nodes([node for nodes in (fault.cut.graph.nodes, *fault.other_places) for node in nodes])
        names = [node.name for node in nodes]
        layers = bench.subject.layers_of(graph, config, names) if runtime.picks_types(config) else names
        setting = settings.in_fp32(layers, config, runtime)
        yield dataclasses.replace(
            Remedy.at(Rewrite(setting.description, compute_in_fp32), nodes), adjust=setting.adjust
        )
    yield from map(Remedy.of, settings.flags(fault, config, runtime))


def is_fused(fault: Fault, is_bug: bool) -> bool:
    """A stated limit or a wrong shape is one node's doing, whichever others it takes to show."""
    several = len(compute_nodes(fault.cut.graph.nodes)) > 1 and not (fault.cause and fault.cause.path)
    return is_bug and fault.blame == "backend" and several and not fault.shapes and fault.failure.kind != "parse_error"


def _on_whole_model(remedy: Remedy) -> Remedy:
    return dataclasses.replace(remedy, rewrite=dataclasses.replace(remedy.rewrite, reach="model"))


def _stopping_fusion(rewrite: Rewrite, fault: Fault) -> Iterator[Remedy]:
    """After one inner node at a time, then after all of them, then after the last nodes too."""
    group = compute_nodes(fault.cut.graph.nodes)
    places = [group, *(twin for twin in map(compute_nodes, fault.other_places) if len(twin) == len(group))]
    inner = [at for at, node in enumerate(group) if any(name in fault.cut.graph.consumers for name in node.outputs)]
    choices = [[at] for at in inner[:_MOST_SINGLE_PLACES]] + [inner, list(range(len(group)))]
    for chosen in dict.fromkeys(map(tuple, filter(None, choices))):
        yield Remedy.at(rewrite, [place[at] for place in places for at in chosen])
