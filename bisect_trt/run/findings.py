"""Turn each fault into a finding: anonymise it, write its zip, verify that, and write what the checks showed."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..bundle.anonymize import anonymize
from ..bundle.bundle import Bundle, Evidence
from ..bundle.verify import retry, verify
from ..core.results import Finding
from ..probe.bench import Bench
from ..probe.fault import Fault
from ..probe.prober import Prober
from ..probe.request import Request
from ..reference.kernels import CannotRun
from ..studies.advice import advise
from ..studies.events import Findings
from ..studies.explain import second_opinion, why
from ..studies.mechanism import mechanism_notes
from .session import Session


class FindingWriter:
    """Keeps the folder's findings in step with the faults, which gain places and change order as the search goes on.

    Each repro is checked once. After a stop in the middle of a finding, it builds and runs nothing more.
    """

    def __init__(self, session: Session, bench: Bench) -> None:
        self._session = session
        self._bench = bench
        self._checked: dict[bytes, Evidence] = {}
        self._written: list[tuple[Fault, Finding] | None] = []
        self._busy = False
        self._hurries = False

    def write(self, faults: Sequence[Fault], confirmed: bool = True) -> Findings:
        self._hurries |= self._busy or self._session.interrupted
        self._busy, findings = True, []
        for number in range(len(faults) + 1, len(self._written) + 1):
            self._remove(number)
        self._written = (self._written + [None] * len(faults))[: len(faults)]
        with self._session.whole_time_limit():
            for number, (fault, written) in enumerate(zip(faults, self._written, strict=True), 1):
                if written is None or written[0] is not fault:
                    self._written[number - 1] = None
                    self._remove(number)
                    written = self._written[number - 1] = fault, self._write(number, fault)
                findings.append(dataclasses.replace(written[1], confirmed=confirmed))
        self._busy = False
        return Findings(findings)

    def tries(self, fault: Fault) -> int:
        """The builds that a pass needs, which are more if the check of its zip showed that it comes and goes."""
        evidence = self._checked.get(self._key(fault))
        return (evidence.fault if evidence else fault).tries

    def _key(self, fault: Fault) -> bytes:
        case = fault.probe.case
        return Request.of(case, fault.config or self._bench.config).digest(case.feeds) + repr(fault.cause).encode()

    @cached_property
    def _others(self) -> dict[str, Prober]:
        """The backends of --retry-with, by the interpreter's path."""
        return {str(python): self._session.start_backend(python) for python in self._session.options.retry_with}

    def _folder(self, number: int) -> Path:
        return self._session.report.directory / f"finding-{number}"

    def _remove(self, number: int) -> None:
        folder = self._folder(number)
        shutil.rmtree(folder, ignore_errors=True)
        for suffix in (".zip", "-names.json"):
            folder.with_name(folder.name + suffix).unlink(missing_ok=True)

    def _write(self, number: int, fault: Fault) -> Finding:
        session, options, folder = self._session, self._session.options, self._folder(number)
        bench = self._bench.with_config(fault.config or self._bench.config)
        subject, evidence = bench.subject, self._checked.setdefault(self._key(fault), Evidence(fault))
        evidence.fault = fault.but(rate=fault.rate or evidence.fault.rate, tries=max(fault.tries, evidence.fault.tries))
        # Nothing is written before this, so that no file ever holds a real name.
        if options.anonymize and evidence.anonymous is None:
            if not self._hurries:
                bench.progress(f"Anonymising finding {number}")
            evidence.anonymous = anonymize(fault, bench, search=not self._hurries)
        if evidence.shared.probe.comparison is not None:
            evidence.expected = evidence.shared.probe.comparison.expected
        elif not (self._hurries or evidence.script):
            with contextlib.suppress(CannotRun):
                evidence.expected = bench.judge.compare(evidence.shared.probe.case).expected
        private = [str(bench.scratch), *subject.plugins, *map(str, options.retry_with)]
        bundle = Bundle(folder, evidence, bench.runtime, bench.config, subject.plugins, subject.timeouts, private)
        archive = bundle.write_repro(subject.as_built(bundle.case.graph, bench.config))
        # A group that was not narrowed is no bug report, and its repro can be as slow to build as the model.
        if not (self._hurries or evidence.script) and fault.cause is not None:
            bench.progress(f"Verifying finding {number} with its repro.py")
            self._check(bench, bundle, evidence, archive)
        notes = evidence.notes
        if fault.rate is None and evidence.fault.rate is not None:
            # It was taken for steady, so whatever seemed to hide or to cure it may have been luck.
            fault = evidence.fault = evidence.fault.but(optimizers=[], hidden=False)
        evidence.notes = [*notes, *mechanism_notes(fault)]
        finding = bundle.finish(session.report.environment)
        evidence.notes = notes
        finding.summary = " ".join([finding.summary, *fault.boundaries])
        # The advice is for the user, so it stays out of the zip.
        finding.category, advice = advise(fault, bench.runtime.title, options.workaround)
        finding.notes += filter(None, [advice])
        finding.optimizers, finding.engine_layers = fault.optimizers, fault.engine_layers
        return finding

    def _check(self, bench: Bench, bundle: Bundle, evidence: Evidence, archive: Path) -> None:
        anonymous = evidence.anonymous
        plugins = dict(zip(bundle.plugins, bench.subject.plugins, strict=True)) if anonymous else {}
        evidence.script, shared = verify(bench, evidence.shared, archive, plugins)
        if anonymous:
            evidence.anonymous = dataclasses.replace(anonymous, fault=shared)
        fault = evidence.fault = evidence.fault.but(rate=evidence.fault.rate or shared.rate, tries=shared.tries)
        evidence.clause = why(fault, bench.judge)
        evidence.notes = second_opinion(fault, bench)
        for python, other in self._others.items():
            evidence.retries.append(
                retry(bench.with_config(bundle.config), other, python, shared, bundle.case, archive.with_suffix(""))
            )
