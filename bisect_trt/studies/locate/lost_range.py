"""The repro of a model that leaves fp16's range: from the node where it does to the one where that shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from ...compare.metrics import distance
from ...model.case import Case
from ...model.graph import Node
from ...model.precision import ConversionError, to_half
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.fault import Fault
from ...probe.outcome import Probe
from ...reference.kernels import CannotRun
from ...reference.ranges import Narrowing, leaves_range
from .effects import Effects, Hypothesis

_MOST_NODES = 40
_MOST_PLAIN_TRIES = 3
_LATENT = (
    "This build of the whole model happened to keep these nodes in fp32, and was right. "
    "The builder chooses by timing, so another build may not be."
)


def chooses_precision(bench: Bench) -> bool:
    """Whether the builder picks fp16 or fp32 for each layer by timing, so that two builds can differ."""
    return bench.config.fp16 and bench.runtime.picks_types(bench.config)


def plain_range_fault(bench: Bench, cutter: Cutter, effects: Effects) -> Fault | None:
    """The first loss of range that would ruin the outputs, and that the backend shows all the way to its symptom.

    This needs no scan. Nor does it need any one kernel, and timing those of fp16 can take a minute for a few nodes.
    """
    quick = bench.runtime.is_tensorrt and bench.config.opt_level is None
    builder = bench.with_config(dataclasses.replace(bench.config, opt_level=0)) if quick else bench
    tried: set[Node] = set()
    for hypothesis in effects.range_hypotheses():
        if len(tried) < _MOST_PLAIN_TRIES and hypothesis.nodes[0] not in tried and effects.is_ruinous(hypothesis):
            tried.add(hypothesis.nodes[0])
            if fault := range_fault(builder, cutter, effects, hypothesis, latent=False, whole_way=True):
                return fault.but(config=builder.config)
    return None


def range_fault(
    bench: Bench, cutter: Cutter, effects: Effects, hypothesis: Hypothesis, latent: bool, whole_way: bool = False
) -> Fault | None:
    """`latent` says that the untouched build was right. Then, or with `whole_way`, the cut has to reach the symptom."""
    graph, (cause, *others) = cutter.graph, hypothesis.nodes
    bench.progress(f"Confirming that {cause!r} leaves the range of fp16")
    symptom, kind = effects.symptom(hypothesis) or (None, None)
    path = graph.between(cause, symptom) if symptom else []
    near = graph.descendants([cause])[:_MOST_NODES]
    groups = [path] if 0 < len(path) <= _MOST_NODES else []
    for nodes in groups if latent or whole_way else [*groups, [cause], near[:4], near]:
        cut = cutter.cut(nodes)
        for case in _variants(bench, cut, latent):
            probe = bench.check(case)
            if not bench.is_wrong(probe):
                continue
            if whole_way:
                confirmed = _is_as_predicted(probe, hypothesis)
            elif _is_only_clamped(probe, hypothesis):
                confirmed = False
            else:
                confirmed = nodes is path or not _wrong_without_cause(bench, cutter, nodes)
            if confirmed:
                fault = Fault(probe, cut, cause, None if symptom is cause else symptom, kind, hypothesis.blame)
                # Like nodes that lose a few tiny values are everywhere, and most of them are harmless.
                also = [node.ref() for node in others if hypothesis.blame == "overflow"]
                return fault.also_at(also, [[node] for node in others]).noting(*[_LATENT] * latent)
    return None


def _is_as_predicted(probe: Probe, hypothesis: Hypothesis) -> bool:
    """Whether a cut is wrong in the way that this loss of range would make it, and not in some other way."""
    assert probe.comparison is not None
    return _distance_from_narrowed(probe, hypothesis.saturates) < distance(probe.comparison.expected, probe.actual) / 2


def _is_only_clamped(probe: Probe, hypothesis: Hypothesis) -> bool:
    """Whether the harm needs a large weight, such as a mask's, to turn infinite, and the backend has clamped it."""
    if probe.comparison is None or not isinstance(hypothesis.hook, Narrowing) or hypothesis.saturates:
        return False
    return _distance_from_narrowed(probe, saturate=True) < _distance_from_narrowed(probe, saturate=False) / 2


def _distance_from_narrowed(probe: Probe, saturate: bool) -> float:
    """How far a cut's results are from those of the reference, held to fp16's range."""
    assert probe.comparison is not None
    try:
        narrowed = probe.comparison.rerun(Narrowing(probe.comparison.judge.precision, saturate=saturate))
    except CannotRun:
        return np.inf
    return distance({name: narrowed[name] for name in probe.comparison.expected}, probe.actual)


def _wrong_without_cause(bench: Bench, cutter: Cutter, nodes: list[Node]) -> bool:
    """Whether a group is also wrong without its first node and those that read the values out of range."""
    cause, lost = nodes[0], set[str]()
    others = []
    for node in nodes:
        if node is cause or not lost.isdisjoint(node.inputs):
            lost.update(n for n in node.outputs if leaves_range(cutter.recording.lookup(n), bench.judge.precision))
        else:
            others.append(node)
    return bool(others) and bench.is_wrong(bench.check(cutter.cut(others)))


def _variants(bench: Bench, cut: Case, latent: bool) -> Iterator[Case]:
    if chooses_precision(bench) and not latent and any(array.dtype == np.float32 for array in cut.feeds.values()):
        yield from filter(None, [with_half_ends(cut)])
    yield cut


def with_half_ends(case: Case) -> Case | None:
    """The case typed as fp16 throughout. A builder finds a few nodes between fp32 ends faster in fp32."""
    try:
        graph = to_half(case.graph, keep_ends=False)
    except ConversionError:
        return None
    originals: dict[str, Node] = {node.name: node for node in case.graph.nodes}
    for node in graph.nodes:
        node.position = originals.get(node.name, case.graph.nodes[0]).position
    feeds = {
        name: array.astype(np.float16) if array.dtype == np.float32 else array for name, array in case.feeds.items()
    }
    return Case(graph, feeds, case.profile)
