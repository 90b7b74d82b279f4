"""Prove a plan on the backend, and correct it from what the engine really gives."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ...config.build import BuildConfig, holding_in_fp32
from ...config.values import parse_types
from ...core.results import Checked
from ...core.text import counted, scores_text, size_text
from ...model.build_config import with_quantized_flags
from ...model.float_types import FORMAT_NAMES
from ...model.graph import Graph
from ...model.values import BFLOAT16, FLOAT16, HALF_TYPES
from ...probe.bench import Bench
from .engines import Engine, Engines
from .repairs import Proposal, Repairs
from .simulation import Margin

_MOST_BUILDS = 3
# An engine that is this many times further off than the simulation has lost range, not digits.
_MOST_ROUNDING_GAP = 10
# An engine also holds code, so only a larger saving than this is sure to show in its size.
_VISIBLE_SAVING = 2**21

_log = logging.getLogger(__name__)


@dataclass
class Proof:
    """`proposal` is None if no plan stands. `evidence` says how far the plan was checked, and `tried` what failed."""

    proposal: Proposal | None = None
    engine: Engine | None = None
    fp32: Engine | None = None
    checked: Checked = "simulation"
    evidence: str = ""
    tried: list[str] = field(default_factory=list)


def weakly_typed_config(config: BuildConfig, repairs: Repairs, proposal: Proposal) -> BuildConfig:
    """The flags with which a builder that picks types itself follows the plan."""
    config = with_quantized_flags(dataclasses.replace(config, int8=False, fp8=False), proposal.graph)
    if repairs.half is None:
        return config
    config = dataclasses.replace(config, fp16=repairs.half == FLOAT16, bf16=repairs.half == BFLOAT16)
    return holding_in_fp32(config, proposal.layers) if proposal.layers else config


def pinned_products(config: BuildConfig, proposal: Proposal) -> list[str]:
    """The plan's products that these flags hold in 16 bits."""
    types = parse_types(config.layer_precisions)
    return [name for name in proposal.products if name in types]


class Prover:
    """`last` is the latest plan that was tried, with its engine, whether or not it met the budget.

    `untouched` is the engine of the model as it is, once that has been measured.
    """

    def __init__(self, bench: Bench, repairs: Repairs, engines: Engines) -> None:
        self.last: tuple[Proposal, Engine] | None = None
        self.untouched: Engine | None = None
        self._bench = bench
        self._repairs = repairs
        self._engines = engines
        self._budget = repairs.simulation.budget
        self._pins_products: bool | None = None  # None until that has been tried.

    def as_is(self, *meanwhile: Callable[[], object]) -> Engine:
        """The untouched model's engine. Each step in `meanwhile` is taken if it is still building by then."""
        self._bench.progress("Building the untouched model")
        evaluation = self._engines.start(self._repairs.model, self._bench.config)
        for step in meanwhile:
            if not evaluation.start().done():
                step()
        self.untouched = engine = self._engines.measure(evaluation)
        self._engines.time(engine)
        return engine

    def attempt(self, margin: Margin, tf32: bool = True) -> bool:
        """Plan with this margin, and build the plan. Say whether there was a new one."""
        bench, runtime = self._bench, self._bench.runtime
        bench.progress("Choosing what to keep in higher precision")
        proposal = self._repairs.propose(margin)
        if proposal is None:
            return False
        config = dataclasses.replace(bench.config, tf32=bench.config.tf32 and tf32)
        if not runtime.reads_half_scales:
            proposal.leave_types_to_flags()
        if runtime.picks_types(config):
            config = self.holding(proposal.graph, config, proposal)
            config = self._pinning(config, proposal) if self._pins_products else config
        else:
            config = runtime.after_conversion(config)
        if self.last and (self.last[0].kept, self.last[1].config) == (proposal.kept, config):
            return False
        if self.untouched is not None and proposal.graph is self.untouched.graph and config.tf32 == bench.config.tf32:
            self.last = proposal, self.untouched
            return True
        _log.debug("%s gives %s in simulation", margin, proposal.scores)
        bench.progress(f"Building the plan, with {counted(len(proposal.kept), 'node')} in higher precision")
        engine = self._engines.build(proposal.graph, config)
        can_pin = runtime.picks_types(config) and proposal.products and self._pins_products is None
        if can_pin and _looks_like_fp32(engine):
            bench.progress("Building the plan again, with its products held in 16 bits")
            pinned = self._engines.build(proposal.graph, self._pinning(config, proposal), "pinned plan")
            self._pins_products = pinned.built and not _looks_like_fp32(pinned)
            engine = pinned if self._pins_products else engine
        self.last = proposal, engine
        return True

    def holding(self, graph: Graph, config: BuildConfig, proposal: Proposal) -> BuildConfig:
        """The flags that hold this graph to the plan, with all the layers that the builder makes of a kept node."""
        layers = self._bench.subject.layers_of(graph, config, proposal.layers)
        return weakly_typed_config(config, self._repairs, dataclasses.replace(proposal, layers=layers))

    def _pinning(self, config: BuildConfig, proposal: Proposal) -> BuildConfig:
        """TensorRT 8.6 builds a whole fused region in fp32 if its 16-bit form fails, except for such layers."""
        assert self._repairs.half is not None
        pins = dict.fromkeys(proposal.products, FORMAT_NAMES[self._repairs.half])
        return dataclasses.replace(
            config, precision_constraints="obey", layer_precisions=pins | parse_types(config.layer_precisions)
        )

    def prove(self, as_is: Engine, with_fp32: bool, backend_is_wrong: bool = False, lost_range: bool = False) -> Proof:
        """`with_fp32` measures an fp32 engine even if the proof does not need one.

        If the backend is known to be wrong, its error is no reason to keep more nodes. If it has `lost_range` in a
        repro, it is known to use 16 bits.
        """
        proof, budget = Proof(), self._budget
        if backend_is_wrong and budget.spent(self._repairs.scores) <= 1:
            return Proof(tried=["Nothing, since precision is not what is wrong."])
        if self.last is None:
            gap = as_is.scores["l2"] / (self._repairs.scores["l2"] or 1e-9) if as_is.scores else 1.0
            margin, counts = self._repairs.margin, 1 < gap < _MOST_ROUNDING_GAP and not backend_is_wrong
            self.attempt(Margin(margin.gain * gap) if counts else margin)
        while self.last is not None:
            proposal, engine = self.last
            if engine.scores is None or budget.spent(engine.scores) <= 1 or backend_is_wrong:
                proof.proposal, proof.engine = proposal, engine
                break
            proof.tried.append(
                f"With {counted(len(proposal.kept), 'node')} in higher precision, the backend gives "
                f"{scores_text(engine.scores)}, and the simulation {scores_text(proposal.scores)}."
            )
            # The simulation leaves out TF32, in which the islands' own products may run.
            margin = _wider(proposal.margin, engine.scores["l2"] / (proposal.scores["l2"] or 1e-9))
            if len(proof.tried) == _MOST_BUILDS or not self.attempt(margin, not self._bench.runtime.uses_tf32):
                proof.tried.append("No plan meets the budget here. `bisect-trt MODEL` looks for a wrong node.")
                break
        if proof.engine is not None:
            self._engines.time(proof.engine)
        if with_fp32 and as_is.size is not None:
            proof.fp32 = self.plain()
        if proof.engine is not None:
            self._weigh_evidence(proof, proof.engine, as_is, lost_range)
        return proof

    def _weigh_evidence(self, proof: Proof, engine: Engine, as_is: Engine, lost_range: bool) -> None:
        """An engine that meets the budget proves nothing unless it is seen to use 16 bits."""
        title, half = self._bench.runtime.title, self._repairs.half
        picks_types = self._bench.runtime.picks_types(engine.config)
        if not engine.built:
            also = "" if as_is.built else ", as it does on the model itself"
            proof.evidence = f"{title} fails on it{also} ({engine.problem}). `bisect-trt MODEL` finds the node."
        elif engine.scores is None:
            proof.checked, proof.evidence = "build", f"{title} builds it, but it was not run."
        elif self._budget.spent(engine.scores) > 1:
            proof.evidence = (
                f"On {title} it gives {scores_text(engine.scores)}, since that backend's own fault remains."
            )
        elif doubt := next((result.message for result in engine.results if result.message), None):
            proof.checked, proof.evidence = "build", doubt
        elif half is None or (engine.size is not None and not picks_types):
            proof.checked = "run"
        elif engine.size is None:
            if lost_range or (as_is.scores and self._budget.spent(as_is.scores) > 1):
                proof.checked = "run"
            else:
                proof.evidence = f"{title} is right without it too, so its run proves nothing about 16 bits."
        else:
            self._weigh_size(proof, engine, engine.size)

    def _weigh_size(self, proof: Proof, engine: Engine, size: int) -> None:
        graph = engine.graph
        visible = _half_bytes(graph) > _VISIBLE_SAVING
        if _looks_like_fp32(engine):
            proof.fp32 = proof.fp32 or self.plain()
        full = (proof.fp32 and proof.fp32.size) or graph.weight_bytes + _half_bytes(graph)
        proof.checked = "run"
        if has_shrunk(size, graph, full):
            proof.evidence = f"The engine does use 16 bits: it takes {size_text(size)}, and fp32 {size_text(full)}."
            if self._pins_products:
                proof.evidence += " The flags hold the other products in 16 bits, since the builder first chose fp32."
        elif visible:
            proof.checked = "build"
            proof.evidence = (
                f"Its engine meets the budget, but takes {size_text(size)} where fp32 takes {size_text(full)}. So the "
                "builder chose fp32 for most layers, and the run proves nothing about 16 bits."
            )
        elif engine.half_layers:
            proof.evidence = f"The engine does use 16 bits, in {counted(engine.half_layers, 'layer')}."
        else:
            proof.evidence = "The engine is too small to show whether the builder used 16 bits at all."

    def plain(self, fp16: bool = False) -> Engine:
        """The float model's engine, with no plan."""
        self._bench.progress(f"Building the model in {'fp16' if fp16 else 'fp32'}")
        graph = self._repairs.in_fp32
        config = dataclasses.replace(self._bench.config, fp16=fp16, bf16=False)
        if not graph.quantized:
            config = dataclasses.replace(config, int8=False, fp8=False)
        engine = self._engines.build(graph, config, "plain")
        self._engines.time(engine)
        return engine


def _wider(margin: Margin, gap: float) -> Margin:
    """The margin for a backend whose error is `gap` times the simulation's."""
    if gap > _MOST_ROUNDING_GAP or math.isnan(gap):
        return Margin(2 * margin.gain, 8 * margin.headroom)
    return Margin(max(gap, margin.gain) * Margin().gain, margin.headroom)


def _looks_like_fp32(engine: Engine) -> bool:
    graph = engine.graph
    return engine.size is not None and _half_bytes(graph) > _VISIBLE_SAVING and not has_shrunk(engine.size, graph)


def has_shrunk(size: int, graph: Graph, full: int | None = None) -> bool:
    """Whether an engine has most of the saving of a typed graph's 16-bit weights. `full` is its size in fp32."""
    saving = _half_bytes(graph)
    weights = graph.weight_bytes + saving
    return saving > _VISIBLE_SAVING and size <= (full or weights) * (1 - saving / weights / 2)


def _half_bytes(graph: Graph) -> int:
    return sum(array.nbytes for array in graph.weights.values() if array.dtype in HALF_TYPES)
