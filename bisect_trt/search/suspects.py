"""Try the scan's suspects alone, on recorded inputs. Most faults end here."""

from __future__ import annotations

from ..model.graph import Node
from ..runtime.backend import Job
from .cutter import Cutter
from .effects import Hypothesis
from .fault import Fault
from .locate import Locator
from .oracle import Oracle, Probe
from .reducer import Reducer, tries_for
from .scan import Scan

_BUILDS = 3
_FLAKY_BUILDS = 6


class Trial:
    """The trial of one hypothesis's suspects."""

    def __init__(self, oracle: Oracle, cutter: Cutter, scan: Scan, hypothesis: Hypothesis) -> None:
        self._oracle = oracle
        self._cutter = cutter
        self._suspects = [suspect for suspect in scan.suspects if suspect.node in hypothesis.nodes]
        self._mains = [suspect.main for suspect in self._suspects]

    def alone(self, builds: int = _BUILDS) -> Probe | None:
        """A suspect on its own, if it fails. It has failed once in the scan, so one pass does not clear it."""
        suspects, cutter = self._suspects, self._cutter
        chosen = dict.fromkeys((suspects[0], max(suspects, key=lambda suspect: suspect.ratio)))
        self._oracle.report(f"Trying the suspect {self._mains[0]!r} alone")
        shapes = (False, True)[: 1 + cutter.has_dynamic_shapes]
        cases = [cutter.cut(suspect.nodes, dynamic=dynamic) for suspect in chosen for dynamic in shapes]
        for earlier, case in [*((0, case) for case in cases), *((number, cases[0]) for number in range(1, builds))]:
            probe = self._oracle.probe(case, again=earlier > 0)
            if self._oracle.is_wrong(probe):
                probe.rate /= earlier + 1
                return probe
        return None

    def convict(self, locator: Locator, whole: Probe) -> tuple[list[Fault], list[Node]]:
        """The faults, if a suspect fails alone, and the nodes to take out in order to look for more."""
        probe = self.alone()
        if probe is None:
            return [], []
        reducer = Reducer(self._oracle, probe)
        reducer.tries = tries_for(min(whole.rate, probe.rate))
        faults, removed = locator.finish(reducer, self._cutter, self._mains)
        others = [node for node in self._mains if node not in probe.case.graph.index]
        for fault in faults:
            fault.also += [node.ref() for node in others]
            fault.twins += [[node] for node in others]
        return faults, [*removed, *others] if faults else []

    def confirm_again(self, whole: Probe) -> Probe:
        """The untouched model passed, though this fault should have shown. It may be one that comes and goes."""
        oracle = self._oracle
        for builds in range(2, 2 + _FLAKY_BUILDS) if self.alone(_FLAKY_BUILDS) else ():
            oracle.report("Building the untouched model again")
            again = oracle.assess(whole.case, oracle.backend.run(whole.case, oracle.settings, Job()), whole.comparison)
            if again.failure and not again.failure.breaks:
                again.rate /= builds
                return again
        return whole
