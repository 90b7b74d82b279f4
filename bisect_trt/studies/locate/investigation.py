"""What is wrong with one form of the model on one sample: build it, then screen, scan, try the suspects and bisect."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator

from ...backends.result import NO_OUTPUT
from ...compare.power import VISIBLE, only_nan
from ...config.build import held_in_fp32
from ...core.formats import FP32
from ...core.progress import suspicion
from ...core.results import Blame, Row
from ...core.text import counted, error_text, listing, printable, quoted
from ...model.graph import Node
from ...model.values import FLOAT16
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.fault import Fault, compute_nodes, merged
from ...probe.outcome import Probe
from ...probe.prober import PendingResult
from ...reference.recording import Recording
from ..explain import sides_with_backend
from .amplified import discrete_steps, doubtful_output, only_rounding
from .artefacts import fails_sooner, needs_new_ends, steps_passed
from .effects import Effects, Hypothesis, suspect_hypotheses
from .locator import Locator
from .lost_range import chooses_precision, plain_range_fault, range_fault
from .reducer import tries_for
from .scan import Scan
from .screen import Screen
from .suspects import SuspectCheck
from .table import blank_rows, unchecked_rows


class Investigation:
    """It ends at the first faults, and leaves it to the search to repair them and go on.

    `whole` is the probe of the model itself, and `checked` that of the largest part whose values were compared.
    `doubt` says why no verdict can be given, if none can. `explained` says that the faults account for all that is
    wrong. `avoided` is where values leave fp16's range in a model that the backend nonetheless got right.
    An investigation that comes `after` another fills in the rows that the other left unchecked.
    """

    def __init__(
        self, bench: Bench, recording: Recording, build_only: bool = False, after: Investigation | None = None
    ) -> None:
        self.bench = bench
        self.recording = recording
        self.rows = unchecked_rows(after.table, recording.graph) if after else blank_rows(recording)
        self.table: dict[Node, Row] = after.table if after else self.rows
        self.faults: list[Fault] = []
        self.notices: list[str] = []
        self.whole: Probe | None = None
        self.checked: Probe | None = None
        self.doubt: str | None = None
        self.amplified = False
        self.explained = False
        self.avoided: tuple[Blame, Node] | None = None
        self.locator = Locator(bench)
        self.runs = bench.runtime.can_run and not build_only
        self.scanned: bool = after is not None and after.scanned
        self.seen_forms: set[Hashable] = after.seen_forms if after else set()
        self.screen = Screen(bench, bench.cutter(recording), self.seen_forms)
        self._follows = after is not None
        self._scan: Scan | None = None
        self._unplaced: Probe | None = None
        self._harmless: list[Node] = []
        self.steps_passed = 0

    def run(self, pending: PendingResult) -> None:
        """`pending` is the build of the whole model."""
        self._go_on(*self._examine(self.bench.cutter(self.recording), self.runs, pending))

    def run_without(self, nodes: Collection[Node], steps_passed: int, parse_only: bool) -> None:
        """Check the rest of a model whose `nodes` are known to fail, and which has got through some steps with them."""
        self.steps_passed = steps_passed
        self._go_on(self.bench.cutter(self.recording), list(nodes), parse_only)

    def _go_on(self, cutter: Cutter, removed: list[Node], parse_only: bool = False) -> None:
        """Take out the nodes that stand in the way of a verdict, until there is one, or a fault."""
        bench, runs = self.bench, self.runs
        # A cut gives each new input sizes of its own, which can break a build that the model would not. That is
        # risked only where the cut is the one check that the model gets.
        while removed and not self.faults and (rest := cutter.without(removed, dynamic=not self._follows)):
            bench.progress("Checking the rest of the model")
            runs = runs and not parse_only and cutter.recording.guessed.isdisjoint(rest.feeds)
            until = "parse" if parse_only else "run" if runs else "build"
            pending = bench.subject.start(bench.request(rest, "rest", until=until, cached=True))
            if pending.result.status == "built":
                break
            cutter, removed = self._examine(bench.cutter(bench.record(rest)), runs, pending)
        if self.checked is None and self.runs and not self.faults and not self._follows:
            self.doubt = self.doubt or "Every node is random or unknown to ONNX Runtime, so none could be compared."
        involved = {node for fault in self.faults for node in fault.cut.graph.nodes}
        self.notices += [
            f"With every tensor marked, {node!r} differs beyond rounding. "
            "That does not show in the untouched model's outputs, so it is no finding."
            for node in dict.fromkeys(self._harmless)
            if node not in involved
        ]

    def refuted_on_cpu(self) -> bool:
        """Whether a reference on CUDA was the wrong side of some fault: the CPU gives the backend's result."""
        judge = self.bench.judge
        on_cuda = judge.rounding.kernels.device == "cuda"
        return on_cuda and any(sides_with_backend(fault.probe, judge, "cpu") for fault in self.faults)

    def shrunk(self, fault: Fault) -> Fault:
        return Locator(self.bench.with_config(fault.config or self.bench.config)).shrunk(fault)

    def keep_partial_result(self) -> None:
        """Keep the failure that was being reduced when the run was stopped."""
        reducer = self.locator.active
        probe = reducer.best if reducer else self._unplaced
        if probe is None or probe.failure is None:
            return
        if probe.failure.gave_no_output and fails_sooner(probe.result, self.steps_passed):
            return
        if probe.failure.gave_no_output or self.bench.is_wrong(probe):
            members = compute_nodes(probe.case.graph.nodes)
            own = self.whole.failure if self.whole and self._unplaced is self.whole else None
            cause = members[0] if len(members) == 1 else None
            self._add(Fault(probe, probe.case, cause, message=own.message if own else ""))

    def _examine(self, cutter: Cutter, runs: bool, pending: PendingResult) -> tuple[Cutter, list[Node]]:
        """Find what is wrong with one case. If that gives no fault, return the nodes to take out for another look."""
        bench, recording = self.bench, cutter.recording
        effects = None
        if runs and not recording.uncheckable_nodes:
            effects = Effects(recording, bench.judge.compare(recording.case, recording.lookup))
            pending.wait_for_parser()
            if not pending.done():
                self._work_ahead(cutter, effects, pending)
        probe = bench.assess(
            recording.case, pending.result, effects.comparison if effects else None, effects is not None
        )
        if cutter.graph is self.recording.graph:
            self.whole = self.whole or probe
        self.steps_passed = max(self.steps_passed, steps_passed(probe.result))
        if probe.doubt is not None:
            self.doubt = printable(probe.doubt, keep_lines=True)
        elif probe.failure is not None and probe.failure.gave_no_output:
            return cutter, self._no_output(cutter, probe)
        elif runs and recording.uncheckable_nodes:
            return self._skip_uncheckable(cutter, probe)
        elif effects is not None:
            skipped = [name for name in cutter.graph.output_names if name not in probe.judgements]
            if skipped and self.checked is None:
                self.notices.append(f"These outputs are not tensors, and were not compared: {listing(skipped)}.")
            self.checked = self.checked or probe
            self._unplaced = probe
            removed = self._wrong_values(cutter, effects, probe)
            self._unplaced = None
            return cutter, removed
        return cutter, []

    def _work_ahead(self, cutter: Cutter, effects: Effects, pending: PendingResult) -> None:
        """While the untouched model builds, scan it and cut the first suspect down. The prober remembers."""
        if self.bench.may_lose_range(effects.comparison) and (lost := plain_range_fault(self.bench, cutter, effects)):
            self.bench.progress(suspicion(lost.cause))
            self.shrunk(lost)
            return
        if self.scanned:
            return
        scan = self._ensure_scan(cutter, pending)
        for hypothesis in self._suspected(cutter):
            if not pending.done() and hypothesis.blame == "backend" and effects.matters(hypothesis):
                probe = SuspectCheck(self.bench, cutter, scan, hypothesis).alone(builds=1)
                if probe is not None and not pending.done():
                    self.shrunk(Fault(probe, probe.case, compute_nodes(probe.case.graph.nodes)[-1]))
                break
        effects.comparison.prepare()
        self.bench.progress("Waiting for the whole model's build")

    def _ensure_scan(self, cutter: Cutter, pending: PendingResult | None = None) -> Scan:
        def broke() -> bool:
            return pending is not None and pending.done() and pending.result.status in (*NO_OUTPUT, "environment")

        if self._scan is None:
            self.bench.progress("Scanning every tensor")
            # Marked constants can break the build, and matter only if something is wrong.
            wrong = self.screen.wrong or (self.checked and self.checked.failure)
            scan = Scan(self.bench, cutter, self.rows, constants=bool(wrong))
            scan.run(broke)
            self._scan = None if broke() and not scan.complete else scan
            self.scanned |= self._scan is not None
            if self._scan and not scan.complete:
                self.notices.append(
                    "Some nodes are unchecked in the table: the build failed with their tensors marked."
                )
            return scan
        return self._scan

    def _suspected(self, cutter: Cutter) -> list[Hypothesis]:
        hypotheses = suspect_hypotheses(self._scan, self.recording) if self._scan else []
        return [found for found in hypotheses if all(node in cutter.graph.index for node in found.nodes)]

    def _no_output(self, cutter: Cutter, probe: Probe) -> list[Node]:
        assert probe.failure is not None
        self._unplaced = probe
        screens = self.runs and probe is self.whole
        untried = probe is self.whole and not self._follows
        problem = self.bench.fails_on_trivial_model(probe.case, probe.failure) if untried else None
        if problem is not None:
            self._unplaced = None
            self.doubt = (
                f"The backend fails in the same way on a model of one Relu or Identity, so no node is to blame: "
                f"{printable(problem.splitlines()[0])} Run `bisect-trt doctor`, and check the model's opset."
            )
            return []
        if screens and self._take_screened(probe):
            self._unplaced = None
            return []
        self.bench.progress(f"Locating the {probe.failure.kind.replace('_', ' ')}")
        if screens and not (probe.failure.rejected or probe.named(cutter.graph.nodes) or self._seeds(probe)):
            self.screen.run(products=True)
        return self._bisect(cutter, probe, self._seeds(probe) if screens else [], [])

    def _seeds(self, probe: Probe) -> list[list[Node]]:
        """The nodes that broke the screen as the model breaks."""
        assert probe.failure is not None
        alike = [node for node, failure in self.screen.broken.items() if probe.failure.same(failure)]
        return [[node] for node in alike if node in self.recording.graph.index]

    def _take_screened(self, probe: Probe) -> bool:
        """Take the screen's faults for those of a model that breaks down. Say whether they may be why it does.

        A node that gives a wrong shape breaks its readers, and what they then say is only a symptom. Whether it was
        one shows once the node is repaired.
        """
        failure = probe.failure
        assert failure is not None
        self.screen.run()
        refusals = list(self.screen.refusals(failure))
        own = next((fault for fault in refusals if failure.same(fault.failure)), None)
        for fault in (*refusals, *self.screen.wrong):
            self._add(fault.but(message=failure.message) if fault is own else fault)
        static = self.recording.static
        shaping = any(fault.misshapes or static.issuperset(fault.probe.wrong) for fault in self.screen.wrong)
        return own is not None or (shaping and not self._seeds(probe))

    def _skip_uncheckable(self, cutter: Cutter, probe: Probe) -> tuple[Cutter, list[Node]]:
        """Take the backend's word for the nodes that the reference cannot vouch for, and check all the others."""
        recording, adopted = cutter.recording, with_backend_values(self.bench, cutter)
        if adopted is None:
            names = [name for node in recording.unsupported_nodes for name in node.outputs]
            self.doubt = f"The backend gave no values for {listing(names)}, which ONNX Runtime cannot compute."
            return cutter, []
        cutter = adopted
        for nodes, why in (
            (cutter.recording.unsupported_nodes, "ONNX Runtime cannot run them"),
            (recording.random, "they are random"),
        ):
            if nodes:
                self.notices.append(f"Not checked, because {why}: {listing(node.name for node in nodes)}.")
        return cutter, list(cutter.recording.uncheckable_nodes)

    def _wrong_values(self, cutter: Cutter, effects: Effects, probe: Probe) -> list[Node]:
        if probe.failure is None and self.scanned and self._follows and self._scan is None:
            return []
        narrow = probe.failure is not None and self.bench.may_lose_range(effects.comparison)
        if narrow and (lost := plain_range_fault(self.bench, cutter, effects)):
            self._add(lost)
            return []
        scan = self._ensure_scan(cutter)
        if probe is self.whole and probe.failure is not None and not scan.suspects:
            scan.run_unfused()
        known: list[Hypothesis] = []
        unconfirmed: list[Node] = []
        for hypothesis in self._hypotheses(cutter, effects, probe):
            if known and hypothesis.blame != "backend" and effects.account_for(known, probe.actual):
                continue
            if probe.failure is None and hypothesis.blame == "backend" and effects.is_ruinous(hypothesis):
                probe = SuspectCheck(self.bench, cutter, scan, hypothesis).confirm_again(probe)
            proven = effects.explains(hypothesis, probe.actual, known)
            if hypothesis.blame != "backend":
                latent = probe.failure is None and chooses_precision(self.bench) and effects.is_ruinous(hypothesis)
                # Values may leave the range in many places, of which no one explains the outputs.
                together = effects.is_ruinous(hypothesis) and effects.explains(
                    effects.of_all_range(), probe.actual, known
                )
                shown = latent or ((proven or together) and probe.failure is not None)
                found = self._out_of_range(cutter, effects, hypothesis, probe) if shown else []
            elif proven or (probe.failure and effects.matters(hypothesis)) or effects.shows(hypothesis, probe.actual):
                faults, found = SuspectCheck(self.bench, cutter, scan, hypothesis).confirm_suspect(self.locator, probe)
                for fault in faults:
                    self._add(fault)
                unconfirmed += hypothesis.nodes if not found and effects.is_visible(hypothesis) else []
            else:
                found = []
                self._harmless.append(hypothesis.nodes[0])
            if found:
                known.append(hypothesis)
                self._unplaced = None
        if known:
            masked = scan.had_wrong_inputs and any(hypothesis.blame == "backend" for hypothesis in known)
            self.explained = not masked and (probe.failure is None or effects.account_for(known, probe.actual))
            return []
        if probe.failure is None and unconfirmed:
            self.doubt = (
                f"{unconfirmed[0]!r} differs beyond rounding, and that shows in the outputs, but it is not clearly "
                "wrong on its own. Try other inputs, or run again with --no-tf32 and without --fp16."
            )
        if probe.failure is None:
            if self.bench.config.fp16 or FLOAT16 in cutter.recording.values.dtypes.values():
                held = held_in_fp32(self.bench.config, (node.name for node in cutter.graph.nodes))
                self.avoided = self.avoided or effects.avoided_range(held)
            return self._check_without_steps(cutter, probe, scan)
        if only_rounding(probe, scan):
            self.amplified = True
            return []
        if probe is self.whole and self._screen_explains(scan):
            return []
        near = [cutter.graph.neighbours(unconfirmed[:1])] if unconfirmed else []
        self.bench.progress("Bisecting")
        return self._bisect(cutter, probe, near + [cutter.graph.neighbours(nodes) for nodes in near], unconfirmed)

    def _screen_explains(self, scan: Scan) -> bool:
        """The scan does not see shape arithmetic, nor anything if its build breaks."""
        nodes = [node for node in self.recording.graph.nodes if node.op_type != "Constant"]
        if not scan.cleared.issuperset(nodes):
            self.screen.run()
        for fault in self.screen.wrong:
            if scan.cleared.isdisjoint(fault.anchors(self.recording.graph)):
                self._add(fault)
        return bool(self.faults)

    def _hypotheses(self, cutter: Cutter, effects: Effects, probe: Probe) -> Iterator[Hypothesis]:
        """Lost range comes first, except after a wrong node, whose NaN or zeros would pass for its own."""
        suspected = self._suspected(cutter)
        if probe.failure is not None and self.bench.may_lose_range(effects.comparison):
            for hypothesis in effects.range_hypotheses():
                start = hypothesis.nodes[0].position
                earlier = [item for item in suspected if item.blame == "backend" and item.nodes[0].position < start]
                suspected = [item for item in suspected if item not in earlier]
                yield from (*earlier, hypothesis)
        yield from suspected

    def _out_of_range(self, cutter: Cutter, effects: Effects, hypothesis: Hypothesis, whole: Probe) -> list[Node]:
        fault = range_fault(self.bench, cutter, effects, hypothesis, latent=whole.failure is None)
        if fault is None:
            return []
        self._add(fault)
        return hypothesis.nodes

    def _check_without_steps(self, cutter: Cutter, probe: Probe, scan: Scan) -> list[Node]:
        name = doubtful_output(probe, scan)
        if name is None:
            self.amplified |= not probe.passed
            return []
        assert probe.comparison is not None
        found = probe.judgements[name]
        if only_nan(probe.comparison.expected[name]):
            self.doubt = (
                f"The output {quoted(name)} is all NaN on ONNX Runtime too, starting at "
                f"{cutter.recording.first_nan(name)}, so there is nothing to compare. Give data that suits the model."
            )
            return []
        steps = discrete_steps(cutter.recording) if probe.comparison.stepped else []
        if steps and not (found.powerless and found.error > VISIBLE):
            self.amplified = True
            return steps
        how = "a plainly wrong result would pass too" if found.powerless else "a fault cannot be ruled out"
        step = (
            "Try other inputs" if probe.comparison.coarsest is FP32 else "Run again with --no-tf32 and without --fp16"
        )
        self.doubt = (
            f"The output {quoted(name)} is off by {error_text(found.error)}. This model magnifies rounding so much "
            f"that {how}. {step}, or set the line with --atol and --rtol."
        )
        return []

    def _bisect(self, cutter: Cutter, probe: Probe, seeds: list[list[Node]], suspects: list[Node]) -> list[Node]:
        faults, removed = self.locator.locate(cutter, probe, seeds, suspects, tries_for(probe.rate))
        self.locator.active = self._unplaced = None
        if faults and probe is self.whole and probe.failure is not None:
            faults[0] = faults[0].but(message=probe.failure.message)
        for fault in faults:
            if self._comes_of_cutting(fault, cutter):
                self.notices.append(
                    f"Not checked, because they fail only once the model is cut around them: "
                    f"{listing(node.name for node in fault.members)}."
                )
                continue
            cleared = self._scan is not None and self._scan.cleared.issuperset(fault.members)
            self._add(fault.but(hidden=cleared and fault.rate is None and not fault.failure.gave_no_output))
        if not faults:
            assert probe.failure is not None
            if probe.failure.gave_no_output:
                reason = printable(probe.failure.message.splitlines()[0])
                self.doubt = f"The model's file fails, but no cut of its nodes does, not even all of them: {reason}"
            else:
                error = error_text(probe.judgements[probe.worst_output].error)
                self.doubt = (
                    f"The output {quoted(probe.worst_output)} is off by {error}, more than rounding should give, "
                    f"but none of the {counted(len(cutter.graph.nodes), 'node')} is clearly wrong. "
                    "Try other inputs, or set the line yourself with --atol and --rtol."
                )
        return removed

    def _comes_of_cutting(self, fault: Fault, cutter: Cutter) -> bool:
        model = self.recording.graph
        in_rest = fault.failure.gave_no_output and cutter.graph is not model
        if not in_rest:
            return False
        return fails_sooner(fault.probe.result, self.steps_passed) or needs_new_ends(
            self.bench, fault, model, cutter.graph
        )

    def _add(self, fault: Fault) -> None:
        if fault.cause is not None:
            self.bench.progress(suspicion(fault.cause))
        self.faults = merged(self.faults, fault)


def with_backend_values(bench: Bench, cutter: Cutter) -> Cutter | None:
    """Record the case again, with the backend's results for the nodes that the reference cannot run."""
    case = cutter.recording.case
    names = [name for node in cutter.recording.unsupported_nodes for name in node.outputs]
    if not names:
        return cutter
    marked = cutter.cut(cutter.graph.ancestors(names), names, bench.shares_engines and bool(case.profile))
    result = bench.subject.run(bench.request(marked, "unsupported", runs=1))
    return bench.cutter(bench.record(case, result.outputs)) if result.status == "ran" else None
