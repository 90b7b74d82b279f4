"""Which samples does the backend get right? Run the untouched model on each, then look closer where that is needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..core.errors import InputError
from ..core.results import SampleResult
from ..model.case import Case
from ..probe.checker import Checker, Probe
from ..probe.request import Request
from ..reference.kernels import RunFailed
from ..reference.recording import Recording
from .locate.amplified import doubtful_output
from .locate.investigation import Investigation


class Samples:
    """`results` has each sample's verdict so far, and `outputs` what the backend gave for those that it ran."""

    def __init__(self, checker: Checker, names: Sequence[str], cases: Sequence[Case], build_only: bool) -> None:
        self.cases = cases
        self.results = [SampleResult(name, "inconclusive") for name in names]
        self.outputs: dict[int, Mapping[str, np.ndarray]] = {}
        self.notices: list[str] = []
        self._checker = checker
        self._build_only = build_only
        self._recording: Recording | None = None
        self._investigations: dict[int, Investigation] = {}

    def count(self, verdict: str) -> int:
        return len(self._with(verdict))

    def recording(self, index: int) -> Recording:
        if self._recording is None or self._recording.case is not self.cases[index]:
            try:
                self._recording = self._checker.record(self.cases[index])
            except RunFailed as error:
                raise InputError(
                    f"ONNX Runtime cannot run the model on this data, at {error}\n"
                    "There is no right answer to compare with. Give real data with --input, or fix the export."
                ) from error
        return self._recording

    def screen(self) -> list[int]:
        """The samples to investigate: the first that fails, else all that are in doubt, else the closest call."""
        # The reference cannot vouch for the outputs of a model with random or unknown nodes, only for its parts.
        if len(self.cases) == 1 or self.recording(0).uncheckable_nodes:
            return list(range(len(self.cases)))
        checker, ratios = self._checker, []
        for index, case in enumerate(self.cases):
            checker.progress(f"Running sample {index + 1} of {len(self.cases)}")
            request = Request.of(case, checker.config, until="build" if self._build_only else "run", keep=True)
            probe = checker.assess(case, checker.prober.run(request))
            self._note(index, probe)
            if probe.failure is not None:
                self.results[index].verdict = "fault"
            elif (probe.judgements and not doubtful_output(probe)) or (probe.passed and self._build_only):
                self.results[index].verdict = "agree"
            if probe.result.status not in ("ran", "built"):
                return self._with("fault")[:1] or [index]
            ratios.append(probe.ratio)
        doubtful = self._with("inconclusive") if self.outputs else []
        return self._with("fault")[:1] or doubtful or [int(np.argmax(ratios))]

    def investigate(self, indices: Sequence[int]) -> None:
        """Investigate these samples in turn, up to the first with a fault."""
        for index in indices:
            investigation = self._investigate(index)
            if investigation.refuted_on_cpu():
                self.notices.append("ONNX Runtime is wrong on CUDA for this model, so the reference ran on the CPU.")
                self._checker.judge.reference.kernels.device, self._recording = "cpu", None
                investigation = self._investigate(index)
            if investigation.whole is not None:
                self._note(index, investigation.whole)
            agrees = not investigation.doubt and (self._build_only or investigation.checked)
            self.results[index].verdict = "fault" if investigation.faults else "agree" if agrees else "inconclusive"
            self._investigations = dict([self.decisive()])
            if investigation.faults:
                return

    def decisive(self) -> tuple[int, Investigation]:
        """The sample that the verdict is about: the one with a fault, else the first in doubt, else the first."""
        return max(self._investigations.items(), key=lambda item: (bool(item[1].faults), bool(item[1].doubt)))

    def keep_partial_result(self) -> bool:
        """After a stop, keep what the last investigation had found. Say whether there was one."""
        self._checker.prober.abandon()
        for investigation in list(self._investigations.values())[-1:]:
            investigation.keep_partial_result()
        return bool(self._investigations)

    def _investigate(self, index: int) -> Investigation:
        self._investigations[index] = Investigation(self._checker, self.recording(index), self._build_only)
        self._investigations[index].run()
        return self._investigations[index]

    def _note(self, index: int, probe: Probe) -> None:
        if probe.judgements:
            self.results[index].error = max(found.error for found in probe.judgements.values())
            self.outputs[index] = probe.actual

    def _with(self, verdict: str) -> list[int]:
        return [index for index, result in enumerate(self.results) if result.verdict == verdict]
