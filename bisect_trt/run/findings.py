"""Turn each fault into a finding: anonymise it, write its zip, verify that, and write what the checks showed."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..bundle.anonymize import anonymize
from ..bundle.bundle import Bundle, Evidence
from ..bundle.verify import retry, verify
from ..core.clock import OutOfTime
from ..core.results import Finding, Report
from ..probe.bench import Bench
from ..probe.fault import Fault
from ..probe.prober import Prober
from ..reference.kernels import CannotRun
from ..studies.advice import advise
from ..studies.explain import second_opinion, why
from ..studies.locate.investigation import Investigation
from ..studies.mechanism import mechanism_notes, name_mechanism


class FindingWriter:
    """`others` are the backends of --retry-with, by the interpreter's path.

    Once `stopped`, it writes findings without building or running anything.
    """

    def __init__(
        self,
        bench: Bench,
        investigation: Investigation,
        report: Report,
        anonymous: bool,
        others: Mapping[str, Prober],
        stopped: bool,
    ) -> None:
        self.stopped = stopped
        self._bench = bench
        self._investigation = investigation
        self._report = report
        self._anonymous = anonymous
        self._others = others

    def write(self, number: int, fault: Fault) -> Finding:
        folder, evidence = self._report.directory / f"finding-{number}", Evidence(fault)
        try:
            return self._write(number, evidence, folder)
        except (OutOfTime, KeyboardInterrupt):
            self.stopped = True
            self._bench.subject.abandon()
            shutil.rmtree(folder, ignore_errors=True)
            return self._write(number, evidence, folder)

    def _write(self, number: int, evidence: Evidence, folder: Path) -> Finding:
        bench, prober, fault = self._bench, self._bench.subject, evidence.fault
        # Nothing is written before this, so that no file ever holds a real name.
        if self._anonymous and evidence.anonymous is None:
            if not self.stopped:
                bench.progress(f"Anonymising finding {number}")
            evidence.anonymous = anonymize(fault, bench, search=not self.stopped)
        shared = evidence.shared
        if shared.probe.comparison is not None:
            evidence.expected = shared.probe.comparison.expected
        elif not self.stopped:
            with contextlib.suppress(CannotRun):
                evidence.expected = bench.judge.compare(shared.probe.case).expected
        private = [str(bench.scratch), *prober.plugins, *self._others]
        bundle = Bundle(folder, evidence, bench.runtime, bench.config, prober.plugins, prober.timeouts, private)
        archive = bundle.write_repro(prober.as_built(bundle.case.graph, bench.config))
        if not self.stopped:
            bench.progress(f"Verifying finding {number} with its repro.py")
            plugins = dict(zip(bundle.plugins, prober.plugins, strict=True)) if self._anonymous else {}
            evidence.script = verify(bench, shared, archive, plugins)
            evidence.clause = why(fault, bench.judge)
            name_mechanism(fault, self._investigation)
            evidence.notes += [*second_opinion(fault, bench), *mechanism_notes(fault, named=not self._anonymous)]
            for python, other in self._others.items():
                evidence.retries.append(retry(bench, other, python, shared, bundle.case, folder))
        fault.rate = fault.rate or shared.rate
        finding = bundle.finish(self._report.environment)
        # The advice is for the user, so it stays out of the zip.
        finding.category, advice = advise(fault, bench.runtime.title)
        finding.notes += filter(None, [advice])
        finding.optimizers, finding.engine_layers = fault.optimizers, fault.engine_layers
        return finding
