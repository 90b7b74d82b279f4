"""The one place that turns the studies' events into a report, decides its verdict, and keeps it on disk."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..core.results import Diagnosis, PrecisionReport, Report, Steps, Workaround
from ..report.overview import MORE_FAULTS
from ..studies import events
from ..studies.events import Event


class Ledger:
    """`save` writes the report as it stands. It is called for each event that a killed run must not lose."""

    def __init__(self, report: Report, save: Callable[[], object]) -> None:
        self.report = report
        self.salvage: Callable[[], Iterable[Event]] = tuple
        self._save = save
        self._agreement: events.Agreement | None = None
        self._doubt: str | None = None
        self._miss: str | None = None

    def take(self, event: Event) -> None:
        report = self.report
        match event:
            case events.Notice():
                report.notices += [] if event.text in report.notices else [event.text]
            case events.Agreement():
                self._agreement = event
            case events.Doubt():
                self._doubt = self._doubt or event.text
            case events.Miss():
                self._miss = event.summary
            case events.Findings():
                report.findings = list(event.findings)
            case events.Table():
                report.rows, report.sample = list(event.rows), event.sample
            case events.Samples():
                report.samples = event.results
            case events.IfStopped():
                self.salvage = event.salvage
            case Diagnosis():
                report.diagnoses.append(event)
            case Workaround():
                report.workaround = event
            case PrecisionReport():
                report.precision = event
            case Steps():
                report.steps = event
        if isinstance(event, events.Findings | Workaround):
            self._decide("The run has not ended.")
            self._save()

    def close(self, stopped: str | None = None) -> None:
        """`stopped` says why the run ended early and how far it got, if it did."""
        report = self.report
        report.complete = stopped is None
        self._decide(stopped)
        doubt = stopped or self._doubt
        if (report.verdict == "fault" or report.findings) and doubt not in (None, report.summary):
            report.notices.append(f"{MORE_FAULTS} {doubt}")

    def _decide(self, unfinished: str | None) -> None:
        report, doubt = self.report, unfinished or self._doubt
        confirmed = [finding for finding in report.findings if finding.confirmed]
        report.verdict, report.caveats = "fault", []
        if confirmed:
            report.summary = confirmed[0].summary
            if len(report.findings) > 1:
                report.summary = f"{report.summary.rstrip('.')} (finding 1 of {len(report.findings)})."
        elif report.diagnoses or self._miss:
            report.summary = self._miss or report.diagnoses[0].evidence
        elif report.findings:
            report.verdict = "inconclusive"
            report.summary = f"{report.findings[0].summary} Whether the untouched model fails too is not yet known."
        elif unfinished and any(sample.verdict == "fault" for sample in report.samples):
            report.summary = unfinished
        elif doubt or self._agreement is None:
            report.verdict, report.summary = "inconclusive", doubt or "Nothing could be compared."
        else:
            report.verdict, report.caveats = "agree", list(self._agreement.caveats)
            report.summary = " ".join([self._agreement.summary, *report.caveats])
