"""A model that ran: which nodes make its values wrong or, if they look right, is that any proof?"""

from __future__ import annotations

from collections.abc import Iterator

from ...config.build import held_in_fp32
from ...model.graph import Node
from ...model.values import FLOAT16
from ...probe.cutter import Cutter
from ...probe.outcome import Probe
from .amplified import only_rounding
from .bisection import bisect
from .effects import Effects, Hypothesis, Replay
from .evidence import weigh_pass
from .inquiry import Inquiry
from .lost_range import chooses_precision, plain_range_fault, range_fault
from .scan import Scan
from .suspects import SuspectCheck


class ValueCheck:
    """Each step says whether it has settled the matter. The cheapest come first."""

    def __init__(self, inquiry: Inquiry, cutter: Cutter, effects: Effects, probe: Probe) -> None:
        self._inquiry = inquiry
        self._bench = inquiry.bench
        self._cutter = cutter
        self._effects = effects
        self._probe = probe
        self._known: list[Hypothesis] = []
        self._unconfirmed: list[Node] = []
        self._removed: list[Node] = []
        self._masked = False

    def run(self) -> list[Node]:
        """Returns the nodes to take out for another look."""
        steps = (
            self._trust_earlier_scan,
            self._find_plain_lost_range,
            self._try_hypotheses,
            self._weigh_pass,
            self._excuse_rounding,
            self._ask_screen,
            self._bisect,
        )
        any(step() for step in steps)
        return self._removed

    @property
    def _scan(self) -> Scan:
        return self._inquiry.ensure_scan(self._cutter)

    @property
    def _fails(self) -> bool:
        return self._probe.failure is not None

    @property
    def _may_have_lost_range(self) -> bool:
        return self._fails and self._bench.may_lose_range(self._effects.comparison)

    def _trust_earlier_scan(self) -> bool:
        """A repaired model that passes is not scanned again."""
        inquiry = self._inquiry
        return not self._fails and inquiry.follows and inquiry.scanned and inquiry.scan is None

    def _find_plain_lost_range(self) -> bool:
        lost = plain_range_fault(self._bench, self._cutter, self._effects) if self._may_have_lost_range else None
        if lost is not None:
            self._inquiry.add(lost)
        return lost is not None

    def _try_hypotheses(self) -> bool:
        inquiry, scan, known = self._inquiry, self._scan, self._known
        if self._probe is inquiry.whole and self._fails and not scan.suspects:
            scan.run_unfused()
        for hypothesis in self._hypotheses():
            confirm = self._confirm_wrong_node if hypothesis.blame == "backend" else self._confirm_lost_range
            if confirm(hypothesis):
                known.append(hypothesis)
                inquiry.unplaced = None
        if known:
            masked = self._masked or (scan.had_wrong_inputs and any(item.blame == "backend" for item in known))
            inquiry.explained = not masked and (not self._fails or self._effects.account_for(known, self._probe.actual))
        return bool(known)

    def _hypotheses(self) -> Iterator[Hypothesis]:
        """Lost range comes first, except after a wrong node, whose NaN or zeros would pass for its own."""
        suspected = self._inquiry.suspected(self._cutter)
        for hypothesis in self._effects.range_hypotheses() if self._may_have_lost_range else ():
            start = hypothesis.nodes[0].position
            earlier = [item for item in suspected if item.blame == "backend" and item.nodes[0].position < start]
            suspected = [item for item in suspected if item not in earlier]
            yield from (*earlier, hypothesis)
        yield from suspected

    def _confirm_wrong_node(self, hypothesis: Hypothesis) -> bool:
        inquiry, check = self._inquiry, SuspectCheck(self._bench, self._cutter, self._scan, hypothesis)
        if not self._fails and self._effects.is_ruinous(hypothesis):
            self._probe = check.confirm_again(self._probe)
        if not self._counts(hypothesis):
            inquiry.harmless.append(hypothesis.nodes[0])
            return False
        faults = check.confirm_suspect(inquiry.locator, self._probe)
        for fault in faults:
            inquiry.add(fault)
        # A wrong node that the suspect's cut brings along takes the blame, and the suspect may still be wrong too.
        self._masked |= not all(map(check.is_own, faults))
        if not faults and self._effects.is_visible(hypothesis):
            self._unconfirmed += hypothesis.nodes
        return bool(faults)

    def _counts(self, hypothesis: Hypothesis) -> bool:
        """A node's error counts if it reaches the outputs, or if they are blank and so cannot say that it does not."""
        effects, probe = self._effects, self._probe
        return (
            not set(self._cutter.graph.ancestors(probe.blank)).isdisjoint(hypothesis.nodes)
            or effects.explains(hypothesis, probe.actual, self._known)
            or (self._fails and effects.matters(hypothesis))
            or effects.shows(hypothesis, probe.actual)
        )

    def _confirm_lost_range(self, hypothesis: Hypothesis) -> bool:
        shown = self._explains_failure(hypothesis) if self._fails else self._is_latent(hypothesis)
        fault = range_fault(self._bench, self._cutter, self._effects, hypothesis, not self._fails) if shown else None
        if fault is not None:
            self._inquiry.add(fault)
        return fault is not None

    def _explains_failure(self, hypothesis: Hypothesis) -> bool:
        effects, actual, known = self._effects, self._probe.actual, self._known
        if known and effects.account_for(known, actual):
            return False
        # The scan has seen this loss on a wrong node's values. If the right ones have it, the next round finds it.
        wrong = [node for item in known if item.blame == "backend" for node in item.nodes]
        if isinstance(hypothesis.hook, Replay) and hypothesis.nodes[0] in self._cutter.graph.descendants(wrong):
            return False
        # Values may leave the range in many places, of which no one explains the outputs.
        return effects.explains(hypothesis, actual, known) or (
            effects.is_ruinous(hypothesis) and effects.explains(effects.of_all_range(), actual, known)
        )

    def _is_latent(self, hypothesis: Hypothesis) -> bool:
        """Whether this build was right only by the builder's luck."""
        return chooses_precision(self._bench) and self._effects.is_ruinous(hypothesis)

    def _weigh_pass(self) -> bool:
        inquiry, config, graph = self._inquiry, self._bench.config, self._cutter.graph
        if self._fails:
            return False
        if self._unconfirmed:
            inquiry.doubt = (
                f"{self._unconfirmed[0]!r} differs beyond rounding, and that shows in the outputs, but it is not "
                "clearly wrong on its own. Try other inputs, or run again with --no-tf32 and without --fp16."
            )
        if config.fp16 or FLOAT16 in self._cutter.recording.values.dtypes.values():
            held = held_in_fp32(config, (node.name for node in graph.nodes))
            inquiry.avoided = inquiry.avoided or self._effects.avoided_range(held)
        self._removed = weigh_pass(inquiry, self._cutter.recording, self._probe, self._scan)
        return True

    def _excuse_rounding(self) -> bool:
        excused = only_rounding(self._probe, self._scan)
        self._inquiry.amplified |= excused
        return excused

    def _ask_screen(self) -> bool:
        """The scan does not see shape arithmetic, nor anything if its build breaks."""
        inquiry, cleared, graph = self._inquiry, self._scan.cleared, self._cutter.graph
        if self._probe is not inquiry.whole:
            return False
        if not cleared.issuperset(node for node in graph.nodes if node.op_type != "Constant"):
            inquiry.screen.run()
        for fault in inquiry.screen.wrong:
            if cleared.isdisjoint(fault.anchors(graph)):
                inquiry.add(fault)
        return bool(inquiry.faults)

    def _bisect(self) -> bool:
        graph, suspects = self._cutter.graph, self._unconfirmed
        near = [graph.neighbours(suspects[:1])] if suspects else []
        self._bench.progress("Bisecting")
        seeds = [*near, *map(graph.neighbours, near), *self._first_wrong_stretch()]
        self._removed = bisect(self._inquiry, self._cutter, self._probe, seeds, suspects)
        return True

    def _first_wrong_stretch(self) -> list[list[Node]]:
        """Outputs along the way, such as each layer's cache, show between which two the error starts."""
        graph, wrong = self._cutter.graph, self._probe.wrong
        before = set(graph.ancestors(name for name in self._probe.judgements if name not in wrong))
        first = min((graph.ancestors([name]) for name in wrong), key=len, default=[])
        stretches = [node for node in first if node not in before], first
        return [nodes for nodes in stretches if 0 < len(nodes) <= len(graph.nodes) // 2]
