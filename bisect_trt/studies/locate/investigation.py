"""What is wrong with one form of the model on one sample: build it, and take the way that its result calls for."""

from __future__ import annotations

from collections.abc import Collection

from ...core.progress import suspicion
from ...core.text import listing, printable
from ...model.graph import Node
from ...probe.cutter import Cutter
from ...probe.fault import Fault, compute_nodes
from ...probe.prober import PendingResult
from ..explain import sides_with_backend
from .artefacts import fails_sooner, steps_passed
from .breakdown import locate_breakdown
from .effects import Effects
from .inquiry import Inquiry
from .locator import Locator
from .lost_range import plain_range_fault
from .suspects import SuspectCheck
from .uncheckable import set_aside
from .values import ValueCheck


class Investigation(Inquiry):
    """It ends at the first faults, and leaves it to the search to repair them and go on."""

    def run(self, pending: PendingResult) -> None:
        """`pending` is the build of the whole model."""
        self._go_on(*self._examine(self.bench.cutter(self.recording), self.runs, pending))

    def run_without(self, nodes: Collection[Node], steps_passed: int, parse_only: bool) -> None:
        """Check the rest of a model whose `nodes` are known to fail, and which has got through some steps with them."""
        self.steps_passed = steps_passed
        self._go_on(self.bench.cutter(self.recording), list(nodes), parse_only)

    def use_the_wait(self, pending: PendingResult) -> None:
        """Do now what `run` would do while the whole model builds."""
        if not pending.done():
            self._await(self.bench.cutter(self.recording), self.runs, pending)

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
        probe = reducer.best if reducer else self.unplaced
        if probe is None or probe.failure is None:
            return
        if probe.failure.gave_no_output and fails_sooner(probe.result, self.steps_passed):
            return
        if probe.failure.gave_no_output or self.bench.is_wrong(probe):
            members = compute_nodes(probe.case.graph.nodes)
            own = self.whole.failure if self.whole and self.unplaced is self.whole else None
            cause = members[0] if len(members) == 1 else None
            self.add(Fault(probe, probe.case, cause, message=own.message if own else ""))

    def _go_on(self, cutter: Cutter, removed: list[Node], parse_only: bool = False) -> None:
        """Take out the nodes that stand in the way of a verdict, until there is one, or a fault."""
        bench, runs = self.bench, self.runs
        # A cut gives each new input sizes of its own, which can break a build that the model would not. That is
        # risked only where the cut is the one check that the model gets.
        while removed and not self.faults and (rest := cutter.without(removed, dynamic=not self.follows)):
            bench.progress("Checking the rest of the model")
            runs = runs and not parse_only and cutter.recording.guessed.isdisjoint(rest.feeds)
            until = "parse" if parse_only else "run" if runs else "build"
            pending = bench.subject.start(bench.request(rest, "rest", until=until, cached=True))
            if pending.result.status == "built":
                break
            cutter, removed = self._examine(bench.cutter(bench.record(rest)), runs, pending)
        if self.faults and self.recording.uncheckable_nodes:
            self.doubt = None  # The fault may well be why the outputs looked odd.
        elif self.checked is None and self.runs and not self.faults and not self.follows:
            self.doubt = self.doubt or "Every node is random or unknown to ONNX Runtime, so none could be compared."
        involved = {node for fault in self.faults for node in fault.cut.graph.nodes}
        self.notices += [
            f"With every tensor marked, {node!r} differs beyond rounding. "
            "That does not show in the untouched model's outputs, so it is no finding."
            for node in dict.fromkeys(self.harmless)
            if node not in involved
        ]

    def _examine(self, cutter: Cutter, runs: bool, pending: PendingResult) -> tuple[Cutter, list[Node]]:
        """Find what is wrong with one case. If that gives no fault, return the nodes to take out for another look."""
        recording, effects = cutter.recording, self._await(cutter, runs, pending)
        comparison = effects.comparison if effects else None
        probe = self.bench.assess(recording.case, pending.result, comparison, judged=effects is not None)
        if cutter.graph is self.recording.graph:
            self.whole = self.whole or probe
        self.steps_passed = max(self.steps_passed, steps_passed(probe.result))
        removed: list[Node] = []
        self.unplaced = probe
        if probe.doubt is not None:
            self.doubt = printable(probe.doubt, keep_lines=True)
        elif probe.failure is not None and probe.failure.gave_no_output:
            removed = locate_breakdown(self, cutter, probe)
        elif runs and recording.uncheckable_nodes:
            cutter, removed = set_aside(self, cutter, probe)
        elif effects is not None:
            skipped = [name for name in cutter.graph.output_names if name not in probe.judgements]
            if skipped and self.checked is None:
                self.notices.append(f"These outputs are not tensors, and were not compared: {listing(skipped)}.")
            self.checked = self.checked or probe
            removed = ValueCheck(self, cutter, effects, probe).run()
        self.unplaced = None
        return cutter, removed

    def _await(self, cutter: Cutter, runs: bool, pending: PendingResult) -> Effects | None:
        """Get ready to judge the build's values, if they can be judged."""
        recording = cutter.recording
        if not runs or recording.uncheckable_nodes:
            return None
        effects = Effects(recording, self.bench.judge.compare(recording.case, recording.lookup))
        pending.wait_for_parser()
        if not pending.done():
            self._work_ahead(cutter, effects, pending)
        return effects

    def _work_ahead(self, cutter: Cutter, effects: Effects, pending: PendingResult) -> None:
        """While the untouched model builds, scan it and cut the first suspect down. The prober remembers."""
        if self.bench.may_lose_range(effects.comparison) and (lost := plain_range_fault(self.bench, cutter, effects)):
            self.bench.progress(suspicion(lost.cause))
            self.shrunk(lost)
            return
        if self.scanned:
            return
        scan = self.ensure_scan(cutter, pending)
        for hypothesis in self.suspected(cutter):
            if not pending.done() and hypothesis.blame == "backend" and effects.matters(hypothesis):
                probe = SuspectCheck(self.bench, cutter, scan, hypothesis).alone(tries=1)
                if probe is not None and not pending.done():
                    self.shrunk(Fault(probe, probe.case, compute_nodes(probe.case.graph.nodes)[-1]))
                break
        effects.comparison.prepare()
        self.bench.progress("Waiting for the whole model's build")
