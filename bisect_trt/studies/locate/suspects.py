"""Try the scan's suspects alone, on recorded inputs. Most faults end here."""

from __future__ import annotations

from ...core.progress import suspicion
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.fault import Fault
from ...probe.outcome import Probe
from ...probe.request import Request
from ...probe.retries import FLAKY_BUILDS, SUSPECT_BUILDS, builds, first_failure, tries_for
from .effects import Hypothesis
from .locator import Locator
from .reducer import Reducer
from .scan import Scan


class SuspectCheck:
    """Builds one hypothesis's suspects on their own."""

    def __init__(self, bench: Bench, cutter: Cutter, scan: Scan, hypothesis: Hypothesis) -> None:
        self._bench = bench
        self._cutter = cutter
        self._suspects = [suspect for suspect in scan.suspects if suspect.node in hypothesis.nodes]
        self._mains = [suspect.main for suspect in self._suspects]

    def alone(self, tries: int = SUSPECT_BUILDS) -> Probe | None:
        """A suspect on its own, if it fails. It has failed once in the scan, so one pass does not clear it."""
        bench, suspects, cutter = self._bench, self._suspects, self._cutter
        chosen = dict.fromkeys((suspects[0], max(suspects, key=lambda suspect: suspect.ratio)))
        bench.progress(f"Trying the suspect {self._mains[0]!r} alone")
        shapes = (False, True)[: 1 + cutter.has_dynamic_shapes]
        cases = [cutter.cut(suspect.nodes, dynamic=dynamic) for suspect in chosen for dynamic in shapes]
        probe = next(filter(bench.is_wrong, map(bench.check, cases)), None) or first_failure(
            builds(bench, cases[0], tries - 1, anew=True), bench.is_wrong, passed=1
        )
        if probe is not None:
            bench.progress(suspicion(self._mains[0]))
        return probe

    def confirm_suspect(self, locator: Locator, whole: Probe) -> list[Fault]:
        """The faults, if a suspect fails alone."""
        probe = self.alone()
        if probe is None:
            return []
        mains = set(self._mains)

        def admits(smaller: Probe) -> bool:
            """A suspect's cut brings other nodes along. A wrong one takes the blame, and a harmless mask does not."""
            return not mains.isdisjoint(smaller.case.graph.nodes) or locator.blame(smaller)[0] == "backend"

        reducer = Reducer(self._bench, probe, admits)
        reducer.tries = tries_for(min(whole.rate, probe.rate))
        faults, _ = locator.finish(reducer, self._cutter, self._mains)
        others = [node for node in self._mains if node not in probe.case.graph.index]
        refs, places = [node.ref() for node in others], [[node] for node in others]
        return [fault.also_at(refs, places) if self.is_own(fault) else fault for fault in faults]

    def is_own(self, fault: Fault) -> bool:
        """Whether the cause is one of the suspects, or lies inside one."""
        return any(fault.position[0] == node.position[0] for node in self._mains)

    def confirm_again(self, whole: Probe) -> Probe:
        """The untouched model passed, though this fault should have shown. It may be one that comes and goes."""
        bench = self._bench

        def rebuild() -> Probe:
            bench.progress("Building the untouched model again")
            return bench.assess(whole.case, bench.subject.run(Request.of(whole.case, bench.config)), whole.comparison)

        again = (rebuild() for _ in range(FLAKY_BUILDS if self.alone(FLAKY_BUILDS) else 0))
        return first_failure(again, lambda probe: probe.ratio > 1, passed=1) or whole
