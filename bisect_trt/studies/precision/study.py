"""`bisect-trt precision`: does the model meet the budget and, if not, what is the least that makes it?"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...compare.accuracy import Budget, Outputs
from ...compare.power import only_nan
from ...config.build import BuildConfig
from ...core.clock import OutOfTime
from ...core.errors import InputError
from ...core.results import Report, SampleResult, Workaround
from ...core.text import error_text, quoted, scores_text
from ...model import operators
from ...model.case import Case
from ...model.graph import Graph
from ...model.precision import ConversionError
from ...model.values import BFLOAT16, FLOAT16
from ...probe.bench import Bench
from ...reference.kernels import RunFailed, Unsupported
from ..locate.table import blank_rows
from .engines import Engine, Engines
from .handback import format_name, hand_back, precision_record
from .proof import Proof, Prover, has_shrunk
from .repairs import Repairs, flagged_half, held_nodes, own_half
from .simulation import Margin
from .table import add_ranges, add_simulated

# A simulated error of this many budgets is more than a backend's own rounding could make up for.
_CLEAR_MISS = 2


class Untellable(Exception):
    """The model cannot be held to a budget. The message says why."""


def simulate(bench: Bench, cases: Sequence[Case], budget: Budget, float_model: Graph | None) -> Repairs:
    """With no flag, a model is studied in the types that it has, or else in fp16."""
    graph, config = cases[0].graph, bench.config
    if float_model is not None and not graph.quantized:
        raise InputError("--float-model is for a model with QuantizeLinear and DequantizeLinear nodes. Drop it.")
    if any(proto.op_type in operators.RANDOM for proto in graph.reached(node.proto for node in graph.nodes)):
        raise Untellable("The model draws random numbers, so no two runs agree. Export it with those as inputs.")
    own, flagged = own_half(graph), flagged_half(config)
    half = next((dtype for dtype in (flagged, own) if dtype is not None), None if graph.quantized else FLOAT16)
    bench.progress("Simulating the model")
    try:
        repairs = Repairs(
            bench.reference,
            cases,
            budget,
            half,
            held_nodes(config, graph),
            typed=own is not None and own == half,
            dequantize=graph.quantized,
            float_model=float_model,
        )
    except RunFailed as error:
        raise InputError(
            f"ONNX Runtime cannot run the model on this data, at {error}\n"
            "There is no right answer to compare with. Give real data with --input, or fix the export."
        ) from error
    except Unsupported as error:
        raise Untellable(f"ONNX Runtime cannot run {quoted(str(error))}, so the model cannot be simulated.") from error
    except ConversionError as error:
        raise Untellable(f"The model cannot be converted to 16 bits: {error}. Export it at a later opset.") from error
    if half is None and repairs.dequantizer and not repairs.dequantizer.removable:
        raise Untellable(
            "The model has no Q/DQ pair on an activation to take out. If only its weights are quantised, give the "
            "original with --float-model. If it uses integer operators, quantise it again in the QDQ format."
        )
    for outputs in repairs.simulation.expected:
        if not outputs or any(only_nan(array) for array in outputs.values()):
            raise Untellable("In fp32 too, an output is all NaN or no tensor. Give data that suits the model.")
    return repairs


def config_for(repairs: Repairs, bench: Bench) -> BuildConfig:
    """The flags that build the model as it was simulated."""
    by_flag = not repairs.typed or bench.runtime.picks_types(bench.config)
    flags = {"fp16": by_flag and repairs.half == FLOAT16, "bf16": by_flag and repairs.half == BFLOAT16}
    return dataclasses.replace(bench.config, **flags)  # type: ignore[arg-type]


class PrecisionStudy:
    """Fills in the report. Without `engines`, it rests on the simulation alone."""

    def __init__(self, report: Report, bench: Bench, repairs: Repairs, engines: Engines | None) -> None:
        self._report = report
        self._bench = bench
        self._repairs = repairs
        self._engines = engines
        self._simulation = repairs.simulation
        self._budget = repairs.simulation.budget

    def run(self, names: Sequence[str]) -> None:
        report, repairs, engines = self._report, self._repairs, self._engines
        prover = Prover(self._bench, repairs, engines) if engines else None
        as_is = None
        if prover is not None:
            needs_plan = self._budget.spent(repairs.scores) > _CLEAR_MISS
            as_is = prover.as_is(lambda: needs_plan and prover.attempt(Margin()))
        results = self._decisive_results(as_is)
        miscomputed = self._give_verdict(as_is, results, names)
        proof = Proof()
        if report.verdict == "fault":
            try:
                if prover and as_is:
                    proof = prover.prove(as_is, with_fp32=True, backend_is_wrong=miscomputed)
                else:
                    self._bench.progress("Choosing what to keep in higher precision")
                    proof = Proof(repairs.propose(Margin()), evidence="No backend has built it.")
                report.workaround = hand_back(report, self._bench, repairs, as_is, proof)
            except (OutOfTime, KeyboardInterrupt):
                self._bench.subject.abandon()
                report.workaround = Workaround(False, tried=["The search for a plan was stopped early."])
            if proof.proposal is None and not miscomputed:
                report.summary += f" {report.workaround.tried[-1]}"
        self._simulation.reference.clock.limit = np.inf
        report.precision = precision_record(repairs, as_is, proof, self._simulation.score(results), report.directory)
        self._add_table(proof, names)

    def _decisive_results(self, as_is: Engine | None) -> list[Outputs]:
        """The backend's, unless it met the budget only by avoiding the 16 bits that the simulation has."""
        repairs, budget = self._repairs, self._budget
        if as_is is None or as_is.scores is None:
            return repairs.results
        if budget.spent(as_is.scores) <= 1 < budget.spent(repairs.scores) and repairs.half is not None:
            picks = self._bench.runtime.picks_types(self._bench.config)
            real = as_is.size is not None and (not picks or has_shrunk(as_is.size, repairs.as_is))
            if not real or repairs.error_in_range is not None:
                self._report.notices.append(
                    f"{self._bench.runtime.title} gave {scores_text(as_is.scores)} this time, by computing some or "
                    "all nodes in fp32 of its own accord. A build that really uses 16 bits there will not."
                )
                return repairs.results
        return [as_is.outputs(index) for index in range(len(as_is.results))]

    def _give_verdict(self, as_is: Engine | None, results: list[Outputs], names: Sequence[str]) -> bool:
        """Say whether the backend is wrong, as opposed to imprecise."""
        report, repairs, budget = self._report, self._repairs, self._budget
        scores, simulated = self._simulation.score(results), results is repairs.results
        missed = budget.spent(scores) > 1
        report.samples = [
            SampleResult(name, "fault" if missed and budget.spent(found) > 1 else "agree", found["l2"])
            for name, found in zip(names, self._simulation.score_each(results), strict=True)
        ]
        where = "in simulation" if simulated else f"on {self._bench.runtime.title}"
        report.verdict = "fault" if missed else "agree"
        report.summary = (
            f"In {format_name(repairs)}, the model {'misses' if missed else 'meets'} the budget of {budget}: "
            f"it gives {scores_text(scores)} {where}."
        )
        if as_is is not None and not as_is.built:
            report.notices.append(f"The backend fails on it ({as_is.problem}). `bisect-trt MODEL` finds the node.")
        if not missed and repairs.half == FLOAT16 and not self._simulation.meets(repairs.as_is, Margin(gain=1)):
            report.notices.append("There is little headroom: values twice as large as these would overflow fp16.")
        if as_is is None or simulated or not missed or repairs.error_in_range is not None:
            return False
        if repairs.has_own_islands and self._bench.runtime.picks_types(self._bench.config):
            report.summary += " A builder that picks types itself is free to ignore the model's own fp32 nodes."
            return False
        index = max(range(len(names)), key=lambda at: report.samples[at].error or 0)
        probe = self._bench.assess(self._simulation.cases[index], as_is.results[index])
        if not self._bench.is_wrong(probe):
            cause = "quantisation" if repairs.dequantizer else "rounding"
            report.summary += f" That is lost to {cause}, and no fault of {self._bench.runtime.title}'s."
            return False
        what = "quantised model" if repairs.dequantizer else "model"
        report.summary += (
            f" {format_name(repairs)} itself accounts for {scores_text(repairs.scores)}. Beyond that, "
            f"{self._bench.runtime.title} computes the {what} wrongly: it is "
            f"{error_text(probe.judgements[probe.worst_output].error)} from ONNX Runtime's run of the same {what}. "
            "`bisect-trt MODEL` finds the node."
        )
        return True

    def _add_table(self, proof: Proof, names: Sequence[str]) -> None:
        report = self._report
        index = max(range(len(names)), key=lambda at: report.samples[at].error or 0)
        recording = self._bench.record(self._simulation.cases[index])
        rows = blank_rows(recording)
        add_ranges(rows, self._repairs, proof.proposal)
        if dequantizer := self._repairs.dequantizer:
            unquantized = dequantizer.quantizers.without(dequantizer.removable)
            recording = self._bench.record(Case(unquantized, recording.case.feeds))
        add_simulated(rows, self._repairs, recording, index)
        report.sample, report.rows = names[index], list(rows.values())
