"""Run the untouched model on every sample, and choose the samples that need a closer look."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..model.case import Case
from ..results import SampleResult
from ..runtime.backend import Job
from .investigation import Investigation
from .magnified import doubtful_output
from .oracle import Oracle, Probe


class Samples:
    """`results` has each sample's verdict so far, and `outputs` what the backend gave for those that it ran."""

    def __init__(self, names: Sequence[str], cases: Sequence[Case]) -> None:
        self.cases = cases
        self.results = [SampleResult(name, "inconclusive") for name in names]
        self.outputs: dict[int, Mapping[str, np.ndarray]] = {}

    def count(self, verdict: str) -> int:
        return sum(result.verdict == verdict for result in self.results)

    def screen(self, oracle: Oracle, run: bool) -> list[int]:
        """The samples to investigate: the first that fails, else all that are in doubt, else the closest call."""
        ratios = []
        for index, case in enumerate(self.cases):
            oracle.report(f"Running sample {index + 1} of {len(self.cases)}")
            probe = oracle.assess(case, oracle.backend.run(case, oracle.settings, Job(run=run, reuse=True), "confirm"))
            self._note(index, probe)
            if probe.failure is not None:
                self.results[index].verdict = "fault"
            elif (probe.judgements and not doubtful_output(probe)) or (probe.passed and not run):
                self.results[index].verdict = "agree"
            if probe.outcome.status not in ("ran", "built"):
                return self._with("fault")[:1] or [index]
            ratios.append(probe.ratio)
        doubtful = self._with("inconclusive") if self.outputs else []
        return self._with("fault")[:1] or doubtful or [int(np.argmax(ratios))]

    def settle(self, index: int, investigation: Investigation, build_only: bool) -> None:
        """An investigation has the last word on its sample."""
        if investigation.whole is not None:
            self._note(index, investigation.whole)
        agrees = not investigation.doubt and (build_only or investigation.checked)
        self.results[index].verdict = "fault" if investigation.faults else "agree" if agrees else "inconclusive"

    def _note(self, index: int, probe: Probe) -> None:
        if probe.judgements:
            self.results[index].error = max(found.error for found in probe.judgements.values())
            self.outputs[index] = probe.actual

    def _with(self, verdict: str) -> list[int]:
        return [index for index, result in enumerate(self.results) if result.verdict == verdict]
