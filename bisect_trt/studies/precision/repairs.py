"""What a model loses in low precision and how to repair that, as far as the reference alone can tell."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...compare.accuracy import Budget, Outputs, Scores
from ...config.build import BuildConfig, held_in_fp32
from ...core.results import KeptNode, NodeRef
from ...core.text import listing
from ...model.case import Case
from ...model.flatten import flatten
from ...model.float_types import FloatTypes
from ...model.graph import Graph
from ...model.operators import PRODUCTS
from ...model.precision import ConversionError, MixedPrecision, to_fp32
from ...model.values import BFLOAT16, FLOAT16, FLOAT32, HALF_TYPES
from ...reference.ranges import Loss
from ...reference.walk import Reference
from .dequantize import Dequantizer, Removal
from .planner import Plan, Planner
from .reasons import Cause, Reasons
from .simulation import NO_MARGIN, Margin, Simulation

# Below this, an error is that of fp32 itself.
_NO_LOSS = 1e-6
VISIBLE_LOSS = 2e-2
_STANDARD_ERRORS = 3
_MOST_GAIN = 2.0


@dataclass
class Proposal:
    """`graph` is explicitly typed, and `layers` are the nodes that a weakly typed builder has to be told about.

    `products` are the matrix products and convolutions that stay in 16 bits. `out_of_range` has the nodes at which
    a loss of range starts. It has no `scores` until it has been checked on every sample. `untyped` is a quantised
    graph as it was before it got 16-bit types.
    """

    graph: Graph
    margin: Margin
    scores: Scores = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)
    products: list[str] = field(default_factory=list)
    kept: list[KeptNode] = field(default_factory=list)
    causes: dict[str, Cause] = field(default_factory=dict)
    out_of_range: list[tuple[NodeRef, Loss]] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    headroom: float | None = None
    minimal: bool = True
    untyped: Graph | None = None

    def leave_types_to_flags(self) -> None:
        """For a builder that cannot read Q/DQ pairs in 16 bits."""
        if self.untyped is not None:
            self.graph, self.untyped = self.untyped, None
            self.changes[-1] = "Left 16 bits to the flags, since this builder needs its Q/DQ pairs in fp32."


class Repairs:
    """`half` is the 16-bit type in use, if any, and the nodes in `held` are in fp32 already.

    A model that is `typed` keeps its own nodes in fp32 too. With a `dequantizer`, Q/DQ pairs count as a loss.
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
        dequantizer: Callable[[Simulation], Dequantizer] | None = None,
        progress: Callable[[str], None] = lambda phase: None,
    ) -> None:
        self.half = half
        self.simulation = Simulation(reference, cases, budget, progress)
        self._held, self.typed = held, typed
        self._proposals: dict[Margin, Proposal | None] = {}
        self._so_far: Callable[[], Proposal | None] = lambda: None
        self.dequantizer = dequantizer(self.simulation) if dequantizer else None
        self.model = self.dequantizer.model if self.dequantizer else cases[0].graph
        self.planner = None if half is None else self._planner(self.model, half)
        if self.planner is None and self.dequantizer is None:
            self.simulation.take_truth(self.model)

    @property
    def margin(self) -> Margin:
        """What the first plan is made with. A calibration is fitted to few samples, and a share such as top1's is only
        estimated from them, so then the room for other data follows the error of that estimate.
        """
        simulation = self.simulation
        if not simulation.is_estimate:
            return Margin()
        return Margin(min(_MOST_GAIN, 1 + _STANDARD_ERRORS / math.sqrt(len(simulation.given))))

    @cached_property
    def as_is(self) -> Graph:
        """The model as a strongly typed builder gets it, with no repair."""
        return self.model if self.planner is None or self.typed else self.planner.mixed.convert(self.planner.fixed)

    @cached_property
    def in_fp32(self) -> Graph:
        graph = self.dequantizer.truth if self.dequantizer else self.model
        return to_fp32(graph) if self.typed else graph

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
        simulation, headroom = self.simulation, margin.headroom if self.planner else 0.0
        while proposal := self._plan(margin):
            plain = proposal.graph is self.as_is
            results = self.results if plain else simulation.results(proposal.graph, headroom)
            if not simulation.add_samples(results, margin.gain):
                proposal.scores = simulation.score(results)
                break
        self._proposals, self._so_far = {margin: proposal}, lambda: proposal
        return proposal

    def so_far(self) -> Proposal | None:
        """The best plan that there is when a search is stopped. This runs nothing."""
        return self._so_far()

    def ranking(self) -> list[KeptNode]:
        """What has been measured alone in INT8, worst first."""
        found = self.dequantizer
        return [_kept(found.origins[name], found.reason(name)) for name in found.ranking()] if found else []

    def bf16_scores(self) -> Scores | None:
        """The scores of the model in bf16 with no islands, if that meets the budget."""
        with contextlib.suppress(ConversionError):
            graph = MixedPrecision(self.model, BFLOAT16).convert()
            if self.simulation.meets(graph, NO_MARGIN):
                scores = self.simulation.score(self.simulation.results(graph))
                return None if self.simulation.misses(scores) else scores
        return None

    def _plan(self, margin: Margin) -> Proposal | None:
        dequantizer, planner, removal = self.dequantizer, self.planner, None
        if dequantizer is not None:
            self._so_far = lambda: self._proposal(margin, dequantizer.so_far())
            # If 16 bits follow, they need a part of the budget too.
            removal = dequantizer.plan(Margin(margin.gain * (1.1 if planner else 1), 0.0))
            if removal is None:
                return None
            if planner is not None and removal.names:
                planner = self._planner(removal.graph, planner.mixed.half)
        if planner is None:
            return self._proposal(margin, removal)
        self._so_far = lambda: self._proposal(margin, removal, planner, planner.so_far(margin))
        plan = planner.plan(margin)
        proposal = self._proposal(margin, removal, planner, plan)
        if plan is None or proposal is None:
            return None
        return None if not self.typed and self._is_fp32(planner, plan, proposal.graph) else proposal

    def _is_fp32(self, planner: Planner, plan: Plan, graph: Graph) -> bool:
        """Whether a plan leaves nothing of account in 16 bits. Labels can be right with no error at all."""
        if plan.keep >= planner.mixed.nodes.keys() - set(planner.islands.moves):
            return True
        mostly = sum(map(planner.cost, plan.keep)) > sum(map(planner.cost, planner.mixed.nodes)) / 2
        return mostly and 0 < self.simulation.error(graph) < _NO_LOSS

    def _proposal(
        self, margin: Margin, removal: Removal | None, planner: Planner | None = None, plan: Plan | None = None
    ) -> Proposal | None:
        """None if that leaves nothing in low precision."""
        proposal, found = Proposal(self.model, margin), self.dequantizer
        if found is not None and removal is not None:
            proposal.graph, proposal.minimal = removal.graph, removal.minimal
            proposal.sentences, proposal.changes = found.summary(removal), found.changes(removal)
            if margin.gain > 1:
                proposal.sentences.append(f"For other data, it leaves room for {margin.gain:.3g} times its error.")
            proposal.kept = [_kept(found.origins[name], found.reason(name)) for name in removal.names]
        if planner is None or plan is None:
            return proposal if removal and removal.graph.quantized else None
        proposal.untyped = proposal.graph if proposal.graph.quantized and not self.typed else None
        _add_plan(proposal, planner, plan)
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


def _add_plan(proposal: Proposal, planner: Planner, plan: Plan) -> None:
    mixed, reasons = planner.mixed, Reasons(planner, plan)
    proposal.graph = mixed.convert(plan.keep)
    proposal.minimal &= plan.minimal
    proposal.causes = reasons.causes
    proposal.out_of_range = [(mixed.origins[name], blame) for name, blame in reasons.starts().items()]
    proposal.kept += [_kept(mixed.origins[name], reasons.of(name)) for name in reasons.kept]
    proposal.layers = layers_of(mixed, plan.keep)
    products = {name for name, found in mixed.nodes.items() if found.node.op_type in PRODUCTS}
    if not proposal.graph.quantized:
        proposal.products = layers_of(mixed, products - {*plan.keep})
    proposal.sentences += reasons.sentences()
    proposal.sentences.append(f"Matrix products and convolutions in fp32: {len(products & {*reasons.kept}) or 'none'}.")
    if mixed.half == FLOAT16:
        proposal.headroom = plan.headroom
        proposal.sentences.append(
            "fp16 ends at 65,504. "
            f"The plan still holds if the values that it leaves in fp16 grow {plan.headroom:g} times."
        )
    kept = f"Kept {listing(mixed.origins[name].name for name in reasons.kept)} in fp32 with explicit casts."
    proposal.changes.append(kept if reasons.kept else "Gave each node its type explicitly.")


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
