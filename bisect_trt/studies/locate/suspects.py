"""Try the scan's suspects alone, on recorded inputs. Most faults end here."""

from __future__ import annotations

from ...core.progress import suspicion
from ...model.graph import Node
from ...probe.bench import Bench
from ...probe.cutter import Cutter
from ...probe.fault import Fault
from ...probe.outcome import Probe
from ...probe.request import Request
from .effects import Hypothesis
from .locator import Locator
from .reducer import Reducer, tries_for
from .scan import Scan

_BUILDS = 3
_FLAKY_BUILDS = 6


class SuspectCheck:
    """Builds one hypothesis's suspects on their own."""

    def __init__(self, bench: Bench, cutter: Cutter, scan: Scan, hypothesis: Hypothesis) -> None:
        self._bench = bench
        self._cutter = cutter
        self._suspects = [suspect for suspect in scan.suspects if suspect.node in hypothesis.nodes]
        self._mains = [suspect.main for suspect in self._suspects]

    def alone(self, builds: int = _BUILDS) -> Probe | None:
        """A suspect on its own, if it fails. It has failed once in the scan, so one pass does not clear it."""
        suspects, cutter = self._suspects, self._cutter
        chosen = dict.fromkeys((suspects[0], max(suspects, key=lambda suspect: suspect.ratio)))
        self._bench.progress(f"Trying the suspect {self._mains[0]!r} alone")
        shapes = (False, True)[: 1 + cutter.has_dynamic_shapes]
        cases = [cutter.cut(suspect.nodes, dynamic=dynamic) for suspect in chosen for dynamic in shapes]
        for earlier, case in [*((0, case) for case in cases), *((number, cases[0]) for number in range(1, builds))]:
            probe = self._bench.check(case, again=earlier > 0)
            if self._bench.is_wrong(probe):
                probe.rate /= earlier + 1
                self._bench.progress(suspicion(self._mains[0]))
                return probe
        return None

    def confirm_suspect(self, locator: Locator, whole: Probe) -> tuple[list[Fault], list[Node]]:
        """The faults, if a suspect fails alone, and the nodes to take out in order to look for more."""
        probe = self.alone()
        if probe is None:
            return [], []
        mains = set(self._mains)

        def admits(smaller: Probe) -> bool:
            """A suspect's cut brings other nodes along. A wrong one takes the blame, and a harmless mask does not."""
            return not mains.isdisjoint(smaller.case.graph.nodes) or locator.blame(smaller)[0] == "backend"

        reducer = Reducer(self._bench, probe, admits)
        reducer.tries = tries_for(min(whole.rate, probe.rate))
        faults, removed = locator.finish(reducer, self._cutter, self._mains)
        others = [node for node in self._mains if node not in probe.case.graph.index]
        faults = [fault.also_at([node.ref() for node in others], [[node] for node in others]) for fault in faults]
        return faults, [*removed, *others] if faults else []

    def confirm_again(self, whole: Probe) -> Probe:
        """The untouched model passed, though this fault should have shown. It may be one that comes and goes."""
        bench = self._bench
        for builds in range(2, 2 + _FLAKY_BUILDS) if self.alone(_FLAKY_BUILDS) else ():
            bench.progress("Building the untouched model again")
            again = bench.assess(whole.case, bench.subject.run(Request.of(whole.case, bench.config)), whole.comparison)
            if again.failure and not again.failure.gave_no_output:
                again.rate /= builds
                return again
        return whole
