"""The main command's use of the precision study: for lost range, for --accuracy, and for the table's gaps."""

from __future__ import annotations

import contextlib
import dataclasses

from ...compare.accuracy import Budget
from ...compare.metrics import distance
from ...core.clock import OutOfTime
from ...core.progress import suspicion
from ...core.results import Diagnosis, Report, Workaround
from ...core.text import scores_text
from ...model.precision import ConversionError
from ...probe.bench import Bench
from ...probe.fault import Fault
from ...reference.kernels import CannotRun
from ...reference.ranges import Narrowing, leaves_range
from ...reference.recording import Recording
from ..locate.effects import Effects, Hypothesis
from ..locate.investigation import Investigation
from ..locate.locator import Locator
from ..locate.lost_range import range_fault
from ..samples import Samples
from .engines import Engine, Engines
from .handback import format_name, hand_back, precision_record
from .proof import Proof, Prover, weakly_typed_config
from .repairs import VISIBLE_LOSS, Proposal, Repairs, flagged_half, held_nodes, own_half
from .simulation import Margin
from .table import add_ranges, add_simulated, clear_harmless_range


class PrecisionRoute:
    """Made only for a run in 16 bits or with a budget, of a model that can be simulated."""

    def __init__(self, bench: Bench, samples: Samples, repairs: Repairs, budget: Budget | None) -> None:
        self._bench = bench
        self._samples = samples
        self._repairs = repairs
        self._budget = budget
        self._as_is: Engine | None = None
        self._proof: Proof | None = None
        self._held: Bench | None = None
        self._range_bench = bench
        if budget is None and repairs.error_in_range is not None:
            # The user asked for no more than a cure of the lost range.
            least = repairs.simulation.budget.limits["l2"]
            repairs.simulation.budget = Budget({"l2": max(least, float(f"{2 * repairs.error_in_range:.2g}"))})
        if bench.subject.overlaps and repairs.error_in_range is not None:
            bench.progress("Choosing what to keep in higher precision")
            repairs.propose(Margin())  # TensorRT is still loading, and the next line waits for it.
        self._prover = Prover(bench, repairs, Engines(bench, repairs.simulation, build_only=False))

    @classmethod
    def of(cls, bench: Bench, samples: Samples, budget: Budget | None) -> PrecisionRoute | None:
        graph, config = samples.cases[0].graph, bench.config
        flagged = flagged_half(config)
        half = own_half(graph) if flagged is None else flagged
        if (half is None and budget is None) or samples.recording(0).uncheckable_nodes:
            return None
        with contextlib.suppress(CannotRun, ConversionError):
            reference, held = bench.reference, held_nodes(config, graph)
            repairs = Repairs(reference, samples.cases, budget or Budget.parse([]), half, held, typed=flagged is None)
            return cls(bench, samples, repairs, budget)
        return None

    def bench_of(self, fault: Fault) -> Bench:
        """A fault that lay under an overflow was found with the plan's nodes in fp32, and its repro needs them so."""
        return (self._held or self._bench) if fault.blame == "backend" else self._range_bench

    def investigate_range(self) -> bool:
        """If values leave the format's range, find the faults from the plan, with no scan or bisection."""
        bench, samples, prover = self._bench, self._samples, self._prover
        if self._repairs.error_in_range is None:
            return False
        # The plan goes second. Begun together, two builds of one model time the same layers at once, and both crawl.
        as_is = self._as_is = prover.as_is(self._show_range_early, lambda: prover.attempt(Margin()))
        if as_is.scores is None or self._repairs.simulation.budget.spent(as_is.scores) <= 1:
            return False
        samples.screen()
        index = next((at for at in samples.suspicious() if samples.results[at].verdict == "fault"), None)
        if index is None or not (prover.last or prover.attempt(Margin())):
            return False
        assert prover.last is not None
        proposal, engine = prover.last
        if engine.scores is None:
            return False
        beneath = self._fault_beneath(proposal, engine)
        if beneath is None:
            self._proof = prover.prove(as_is, with_fp32=False)
        investigation = beneath or Investigation(bench, samples.recording(index))
        fault = self._range_fault(index, proposal, engine, investigation)
        if fault is None and not investigation.faults:
            return False
        investigation.faults[:0] = filter(None, [fault])
        samples.adopt(index, investigation)
        return True

    def drop_harmless(self, investigation: Investigation) -> None:
        """Cutting a model around a fault makes outputs of inner tensors, such as a mask that overflows harmlessly."""
        real = [fault for fault in investigation.faults if fault.blame == "backend"]
        if 0 < len(real) < len(investigation.faults) and self._repairs.scores["l2"] <= VISIBLE_LOSS:
            investigation.faults[:] = real

    def check_budget(self) -> list[Diagnosis]:
        """For a run with no fault so far: a loss beyond the budget is one, although rounding explains it."""
        if self._budget is None:
            return []
        as_is = self._as_is = self._as_is or self._prover.as_is()
        if as_is.scores is None or self._budget.spent(as_is.scores) <= 1:
            return []
        found = self._repairs.simulation.score_each(map(as_is.outputs, range(len(as_is.results))))
        for result, scores in zip(self._samples.results, found, strict=False):
            result.verdict = "fault" if self._budget.spent(scores) > 1 else result.verdict
        title, config = self._bench.runtime.title, self._bench.config
        if self._repairs.half is not None:
            name, fix = format_name(self._repairs), "--workaround finds the nodes to keep in fp32."
        elif config.tf32 and self._bench.runtime.uses_tf32:
            name, fix = "TF32", "Build with --no-tf32."
        else:
            name, fix = "fp32", "Allow a larger error."
        evidence = (
            f"{title} gives {scores_text(as_is.scores)}, which misses the budget of {self._budget}. "
            f"That is {name} rounding, and no node is computed wrongly."
        )
        return [Diagnosis("rounding", evidence, fix)]

    def finish(self, report: Report, investigation: Investigation, index: int, workaround: bool) -> bool:
        """Add the study to the report. Say whether it gave the `workaround`, as it does if only precision is wrong."""
        repairs, faults = self._repairs, investigation.faults
        imprecise = bool(faults) or any(found.kind == "rounding" for found in report.diagnoses)
        repair = workaround and imprecise and repairs.half is not None and all(f.blame != "backend" for f in faults)
        if not faults and investigation.avoided is None:
            clear_harmless_range(investigation.rows)
        try:
            if repair:
                self._as_is = self._as_is or self._prover.as_is()
                self._proof = self._proof or self._prover.prove(self._as_is, False, lost_range=bool(faults))
                report.workaround = hand_back(report.directory, self._bench, repairs, self._as_is, self._proof)
            proof = self._proof or Proof()
            if self._as_is is not None and self._as_is.scores is not None:
                report.precision = precision_record(repairs, self._as_is, proof, self._as_is.scores, report.directory)
            add_ranges(investigation.rows, repairs, proof.proposal)
            add_simulated(investigation.rows, repairs, investigation.recording, index)
        except (OutOfTime, KeyboardInterrupt):
            self._bench.subject.abandon()
            if repair and report.workaround is None:
                report.workaround = Workaround(False, tried=["The search for a plan was stopped early."])
        return repair

    def _fault_beneath(self, proposal: Proposal, engine: Engine) -> Investigation | None:
        """If the backend is wrong even with the plan, investigate it so."""
        bench, simulation = self._bench, self._repairs.simulation
        errors = [scores["l2"] for scores in simulation.score_each(map(engine.outputs, range(len(engine.results))))]
        index = errors.index(max(errors))
        if not bench.is_wrong(bench.assess(simulation.cases[index], engine.results[index])):
            return None
        held = bench.with_config(weakly_typed_config(bench.config, self._repairs, proposal))
        precision = dataclasses.replace(held.judge.precision, held=frozenset(proposal.layers))
        self._held = dataclasses.replace(held, judge=dataclasses.replace(held.judge, precision=precision))
        investigation = Investigation(self._held, self._samples.recording(index))
        investigation.run()
        return investigation

    def _show_range_early(self) -> None:
        """Name the node from the sample that is likely to fail. The prober remembers the builds for `_range_fault`."""
        samples, simulation = self._samples, self._repairs.simulation
        each = enumerate(simulation.score_each(self._repairs.results))
        missed = [index for index, scores in each if simulation.budget.spent(scores) > 1]
        proposal = self._repairs.propose(Margin())
        if not missed or proposal is None:
            return
        recording = samples.recording(min(missed, key=samples.cases.size))
        if (hypothesis := self._hypothesis(recording, proposal)) is None:
            return
        builder = self._quick_bench()
        effects = Effects(recording, self._bench.judge.compare(recording.case, recording.lookup))
        fault = range_fault(builder, builder.cutter(recording), effects, hypothesis, latent=False, whole_way=True)
        if fault is not None:
            self._bench.progress(suspicion(fault.cause))
            Locator(builder).shrink_repro(fault)

    def _hypothesis(self, recording: Recording, proposal: Proposal) -> Hypothesis | None:
        """The plan's nodes at which this sample leaves the range, in the same direction as at the first of them."""
        precision, named = self._bench.judge.precision, {node.name: node for node in recording.graph.nodes}
        starts = {cause.node: cause.kind for cause in proposal.causes.values()}
        blames = {
            node: "underflow" if starts[name] == "underflow" else "overflow"
            for name, node in named.items()
            if starts.get(name) in ("overflow", "underflow", "constant")
            and any(leaves_range(recording.lookup(tensor), precision) for tensor in (*node.inputs, *node.outputs))
        }
        if not blames:
            return None
        blame = next(iter(blames.values()))
        hook = Narrowing(precision, {named[name] for name in proposal.layers if name in named}, saturate=True)
        return Hypothesis([node for node in blames if blames[node] == blame], hook, blame)  # type: ignore[arg-type]

    def _quick_bench(self) -> Bench:
        """Lost range needs no one kernel, and timing the fp16 ones can take a minute even for a few nodes."""
        bench = self._bench
        if bench.runtime.is_tensorrt and bench.config.opt_level is None:
            return bench.with_config(dataclasses.replace(bench.config, opt_level=0))
        return bench

    def _range_fault(self, index: int, proposal: Proposal, engine: Engine, known: Investigation) -> Fault | None:
        bench, recording, as_is = self._bench, self._samples.recording(index), self._as_is
        assert as_is is not None
        if (hypothesis := self._hypothesis(recording, proposal)) is None:
            return None
        effects = Effects(recording, bench.judge.compare(recording.case, recording.lookup))
        actual = as_is.outputs(index)
        # A single node always overflows once its result is an output. That shows the model's fault only if the whole
        # model's outputs bear it out: they are as predicted or, beside another fault, the plan changes them.
        if known.faults:
            borne_out = distance(engine.outputs(index), actual) > 0.1
        else:
            simulated, exact = self._repairs.results[index], effects.comparison.expected
            as_simulated = distance(simulated, actual) < distance(exact, actual) / 2
            borne_out = as_simulated or effects.explains(hypothesis, actual)
        faulty = {node.position[0] for fault in known.faults for node in fault.members}
        quick = bench if known.faults else self._quick_bench()
        for builder in [bench] if quick is bench else [quick, bench]:
            fault = range_fault(builder, builder.cutter(recording), effects, hypothesis, False, not borne_out, faulty)
            if fault is not None:
                self._range_bench = builder
                bench.progress(f"Shrinking the repro of {fault.cause!r}")
                Locator(builder).shrink_repro(fault)
                if not known.faults:
                    whole = bench.assess(recording.case, as_is.results[index], effects.comparison)
                    known.whole = known.checked = whole
                return fault
        return None
