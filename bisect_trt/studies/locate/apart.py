"""Run many small cuts side by side in one build, each on its own inputs. A build costs far more than its nodes do."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from ...config.build import BuildConfig
from ...model.case import Case
from ...model.flatten import Names
from ...model.graph import Graph, Node
from ...model.operators import DATA_SHAPED
from ...model.rename import renamed
from ...probe.bench import Bench
from ...probe.outcome import Probe
from ...probe.request import Request

_MOST_CUTS = 256
# An error that names its node costs one more build, and any other a halving, perhaps with a restart.
_MOST_NAMED_FAILURES = 16
_MOST_HALVINGS = 6


def quickest(bench: Bench) -> BuildConfig:
    """A builder's lowest level is much quicker, and with every tensor an output there is little left to optimise."""
    return dataclasses.replace(bench.config, opt_level=0) if bench.runtime.has_builder else bench.config


def run_apart(bench: Bench, cuts: Mapping[Node, Case]) -> Iterator[tuple[Node, Probe]]:
    """Each cut that ran, not yet judged, and each that broke a build. Once many builds have failed, the rest is left.

    A node that the backend refuses takes those of the same form along, since they would only be refused in turn.
    """
    companies: dict[str, dict[Node, Case]] = defaultdict(dict)
    for node, cut in cuts.items():
        companies[_company(node, bench)][node] = cut
    pending = [batch for company in companies.values() for batch in _batches(company, bench.budget // 8)][::-1]
    named = halved = 0
    while pending and named <= _MOST_NAMED_FAILURES and halved <= _MOST_HALVINGS:
        batch = pending.pop()
        case, owners = _side_by_side({node: cuts[node] for node in batch})
        result = bench.subject.run(Request.of(case, quickest(bench), runs=1, cached=True, optional=True))
        if result.status == "ran":
            for number, node in enumerate(batch):
                own = {name: _own(number, name) for name in cuts[node].graph.output_names}
                outputs = {name: result.outputs[new] for name, new in own.items() if new in result.outputs}
                yield node, Probe(cuts[node], dataclasses.replace(result, variants=[(outputs, 1)]))
            continue
        probe = bench.assess(case, result)
        if probe.failure is None:
            return
        blamed = [probe.failure.rejected] if probe.failure.rejected else probe.named(case.graph.nodes)
        culprits = {owners[node] for node in blamed} if len(batch) > 1 else set(batch)
        if len(culprits) == 1:
            (culprit,) = culprits
            named += 1
            yield culprit, dataclasses.replace(probe, case=cuts[culprit])
            pending += filter(None, [[node for node in batch if node.signature != culprit.signature]])
        else:
            halved += 1
            batch = sorted(batch, key=lambda node: node.op_type)  # So that few halves get the operator at fault.
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]


def is_fragile(node: Node, bench: Bench) -> bool:
    """With fp16 allowed, TensorRT 8.6 cannot build a normalisation in a large graph once its ends are outputs."""
    return node.op_type.endswith("Normalization") and bench.config.fp16 and bench.runtime.picks_types(bench.config)


def _company(node: Node, bench: Bench) -> str:
    """Nodes that are known to break a build of unrelated ones get a build of their own."""
    if is_fragile(node, bench):
        return "normalisations"
    return node.op_type if node.op_type in DATA_SHAPED and bench.runtime.has_builder else ""


def _batches(cuts: Mapping[Node, Case], budget: int) -> Iterator[list[Node]]:
    batch: list[Node] = []
    size = 0
    for node, cut in cuts.items():
        if batch and (size + cut.size > budget or len(batch) == _MOST_CUTS):
            yield batch
            batch, size = [], 0
        batch.append(node)
        size += cut.size
    if batch:
        yield batch


def _own(number: int, name: str) -> str:
    return f"{name}.{number}"


def _side_by_side(cuts: Mapping[Node, Case]) -> tuple[Case, dict[Node, Node]]:
    """One case in which the cuts share no tensor, and for each of its nodes, whose cut that came from."""
    header = max((cut.graph.header for cut in cuts.values()), key=lambda header: len(header.opset_import))
    whole, owners, names = Case(Graph([], [], [], {}, header), {}), {}, Names()
    for number, (owner, cut) in enumerate(cuts.items()):
        part = renamed(cut, functools.partial(_own, number))
        for node in part.graph.nodes:
            node.name = node.proto.name = names.fresh(node.name)
            owners[node] = owner
        whole.graph.nodes += part.graph.nodes
        whole.graph.inputs += part.graph.inputs
        whole.graph.outputs += part.graph.outputs
        whole.graph.weights |= part.graph.weights
        whole.feeds |= part.feeds
    return whole, owners
