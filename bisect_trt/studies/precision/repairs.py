"""What a model loses in low precision and how to repair that, as far as the reference alone can tell."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...compare.accuracy import Budget, Outputs, Scores
from ...config.build import BuildConfig, held_in_fp32
from ...core.results import KeptNode, NodeRef
from ...model.case import Case
from ...model.flatten import flatten
from ...model.float_types import FloatTypes
from ...model.graph import Graph
from ...model.operators import PRODUCTS
from ...model.precision import ConversionError, MixedPrecision
from ...model.values import BFLOAT16, FLOAT16, FLOAT32, HALF_TYPES
from ...reference.walk import Reference
from .dequantize import Dequantizer
from .planner import Planner
from .reasons import Cause, Reasons
from .simulation import NO_MARGIN, Margin, Simulation

# Below this, an error is that of fp32 itself.
_NO_LOSS = 1e-6
VISIBLE_LOSS = 2e-2


@dataclass
class Proposal:
    """`graph` is explicitly typed, and `layers` are the nodes that a weakly typed builder has to be told about.

    `products` are the matrix products and convolutions that stay in 16 bits.
    """

    graph: Graph
    margin: Margin
    scores: Scores = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)
    products: list[str] = field(default_factory=list)
    kept: list[KeptNode] = field(default_factory=list)
    causes: dict[str, Cause] = field(default_factory=dict)
    sentences: list[str] = field(default_factory=list)
    minimal: bool = True


class Repairs:
    """`half` is the 16-bit type in use, if any, and the nodes in `held` are in fp32 already.

    A model that is `typed` keeps its own nodes in fp32 too. With `dequantize`, its Q/DQ pairs count as a loss.
    Raises CannotRun or ConversionError for a model that cannot be simulated.
    """

    def __init__(
        self,
        reference: Reference,
        cases: Sequence[Case],
        budget: Budget,
        half: np.dtype | None,
        held: Collection[str] = (),
        typed: bool = False,
        dequantize: bool = False,
        float_model: Graph | None = None,
    ) -> None:
        self.half = half
        self.model = cases[0].graph
        self.simulation = Simulation(reference, cases, budget)
        self._held, self.typed = held, typed
        self._proposals: dict[Margin, Proposal | None] = {}
        self.dequantizer = Dequantizer(self.simulation, self.model, float_model) if dequantize else None
        self.planner = None if half is None else self._planner(self.model, half)
        if self.planner is None and self.dequantizer is None:
            self.simulation.take_truth(self.model)

    @cached_property
    def as_is(self) -> Graph:
        """The model as a strongly typed builder gets it, with no repair."""
        return self.model if self.planner is None or self.typed else self.planner.mixed.convert(self.planner.fixed)

    @property
    def has_own_islands(self) -> bool:
        planner = self.planner
        return self.typed and planner is not None and not planner.fixed <= {*planner.islands.moves}

    @cached_property
    def error_in_range(self) -> float | None:
        """The L2 error that is left once all values are in range, if lost range is most of what is wrong."""
        planner = self.planner
        if planner is None or not planner.out_of_range(1.0) or self.scores["l2"] <= VISIBLE_LOSS:
            return None
        graph = planner.graph_with(planner.out_of_range(Margin().headroom))
        error = self.simulation.score(self.simulation.results(graph))["l2"]
        return error if 3 * error < self.scores["l2"] else None

    @cached_property
    def results(self) -> list[Outputs]:
        """The simulated outputs of the model as it is."""
        return self.simulation.results(self.as_is)

    @cached_property
    def scores(self) -> Scores:
        return self.simulation.score(self.results)

    def propose(self, margin: Margin) -> Proposal | None:
        """None if nothing short of fp32 meets the budget."""
        if margin in self._proposals:
            return self._proposals[margin]
        while (proposal := self._plan(margin)) and self.simulation.add_samples(proposal.graph, margin):
            pass
        if proposal is not None:
            proposal.scores = self.simulation.score(self.simulation.results(proposal.graph))
        self._proposals = {margin: proposal}
        return proposal

    def bf16_scores(self) -> Scores | None:
        """The scores of the model in bf16 with no islands, if that meets the budget."""
        with contextlib.suppress(ConversionError):
            graph = MixedPrecision(self.model, BFLOAT16).convert()
            if self.simulation.meets(graph, NO_MARGIN):
                scores = self.simulation.score(self.simulation.results(graph))
                return scores if self.simulation.budget.spent(scores) <= 1 else None
        return None

    def _plan(self, margin: Margin) -> Proposal | None:
        proposal, planner = Proposal(self.model, margin), self.planner
        if self.dequantizer is not None:
            # If 16 bits follow, they need a part of the budget too.
            removal = self.dequantizer.plan(Margin(margin.gain * (1.1 if planner else 1), 1.0))
            if removal is None or not (removal.graph.quantized or planner):
                return None
            proposal.graph, proposal.minimal = removal.graph, removal.minimal
            proposal.sentences += self.dequantizer.sentences(removal)
            origins = self.dequantizer.origins
            proposal.kept += [_kept(origins[name], self.dequantizer.reason(name, removal)) for name in removal.errors]
            planner = planner and self._planner(removal.graph, planner.mixed.half)
        if planner is None:
            return proposal if self.dequantizer else None
        plan = planner.plan(margin)
        if plan is None:
            return None
        proposal.graph = planner.mixed.convert(plan.keep)
        mostly_fp32 = sum(map(planner.cost, plan.keep)) > sum(map(planner.cost, planner.mixed.nodes)) / 2
        if mostly_fp32 and not self.typed and self.simulation.error(proposal.graph) < _NO_LOSS:
            return None
        reasons = Reasons(planner, plan)
        proposal.minimal &= plan.minimal
        proposal.causes = reasons.causes
        proposal.sentences += reasons.sentences()
        proposal.kept += [_kept(planner.mixed.origins[name], reasons.of(name)) for name in reasons.kept]
        proposal.layers = layers_of(planner.mixed, plan.keep)
        if not proposal.graph.quantized:
            products = {name for name, found in planner.mixed.nodes.items() if found.node.op_type in PRODUCTS}
            proposal.products = layers_of(planner.mixed, products - {*plan.keep})
        return proposal

    def _planner(self, graph: Graph, half: np.dtype) -> Planner:
        mixed = MixedPrecision(graph, half)
        own = [
            name
            for name, found in mixed.nodes.items()
            if self.typed and mixed.types.of((*found.writes, *found.reads)[0]) == FLOAT32
        ]
        self.simulation.take_truth(mixed.graph)
        return Planner(mixed, self.simulation, {*own, *mixed.within(self._held)} & mixed.nodes.keys())


def layers_of(mixed: MixedPrecision, keep: Collection[str]) -> list[str]:
    """The nodes to tell a weakly typed builder about. A layer has a precision only if it reads and writes floats."""
    return [
        name
        for name, found in mixed.nodes.items()
        if name in keep and found.reads and found.writes == found.node.outputs and not found.node.bodies
    ]


def flagged_half(config: BuildConfig) -> np.dtype | None:
    return BFLOAT16 if config.bf16 else FLOAT16 if config.fp16 else None


def own_half(graph: Graph) -> np.dtype | None:
    """The 16-bit type that the model itself computes in, if it does. One that is only cast from does not count."""
    types = FloatTypes(flatten(graph)[0], FLOAT16)
    computing = (found for found in types.convertible.values() if found.node.op_type != "Cast")
    dtypes = (types.of(tensor) for found in computing for tensor in found.writes)
    return next((dtype for dtype in dtypes if dtype in HALF_TYPES), None)


def held_nodes(config: BuildConfig, graph: Graph) -> list[str]:
    return held_in_fp32(config, [node.name for node in graph.nodes])


def _kept(node: NodeRef, reason: str) -> KeptNode:
    return KeptNode(node.name, node.op_type, node.outputs, node.path, node.module, node.source, reason)
