"""Which samples does the backend get right? Run the untouched model on each, then look closer where that is needed."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..backends.result import Result
from ..core.errors import InputError
from ..core.results import SampleResult
from ..core.text import printable, quoted
from ..data.dataset import Dataset
from ..model.case import Case
from ..model.values import Value
from ..probe.bench import Bench
from ..probe.evaluation import Evaluation
from ..probe.outcome import Outcome, Probe
from ..probe.request import Request
from ..probe.turns import Turns
from ..probe.variant import Variant
from ..reference.kernels import RunFailed
from ..reference.recording import Recording
from ..reference.store import Store
from .locate.investigation import Investigation
from .locate.uncheckable import implausible, with_backend_values

# A sample this far outside the envelope stays outside it while its repro is cut down.
_CLEAR_RATIO = 10
# A run that fails ends its worker, so each such sample costs a build.
_MOST_BROKEN_RUNS = 3
# Once a sample is in doubt the verdict cannot be "agree", and each further one may cost a bisection.
_MOST_DOUBTS = 3
_PROGRESS_STEPS = 20


class Run(NamedTuple):
    """The probe is of the case itself, or of the part of it that can be judged."""

    case: Case
    probe: Probe


class Samples:
    """`results` has each sample's verdict so far, and `ratios` how far outside the envelope those that ran are.

    With `keep_outputs`, `outputs` has what the backend gave for them, on disk.
    """

    def __init__(self, bench: Bench, cases: Dataset, build_only: bool, keep_outputs: bool = False) -> None:
        self.cases = cases
        self.results = [SampleResult(name, "inconclusive") for name in cases.names]
        self.ratios: dict[int, float] = {}
        self.outputs: dict[int, Mapping[str, np.ndarray]] = {}
        self.notices: list[str] = []
        self._bench = bench
        self._build_only = build_only
        self._keep_outputs = keep_outputs
        self._recorded: dict[int, Recording] = {}
        self._investigations: dict[int, Investigation] = {}
        self._prepared: tuple[int, Investigation] | None = None
        self._turns = Turns()
        self._history = Store(bench.scratch, 0)
        self._has_uncheckable_nodes = False
        # An output that is blank in some samples is still checked, if others give it values.
        self._witnessed: set[str] = set()
        self._only_blank: dict[int, list[str]] = {}

    @cached_property
    def untouched(self) -> Evaluation:
        """The user's own file, with the user's own flags."""
        bench = self._bench
        until = "run" if bench.runtime.can_run and not self._build_only else "build"
        variant = Variant(self.cases.graph, bench.config)
        return bench.evaluate(variant, self.cases, until=until, inspect=bench.runtime.is_tensorrt)

    def prepare(self) -> Investigation:
        """The investigation of the smallest sample, not yet run. If builds overlap, the untouched model starts now."""
        index = self.cases.by_size()[0]
        self._prepared = index, Investigation(self._bench, self.recording(index), self._build_only)
        self._has_uncheckable_nodes = bool(self._prepared[1].recording.uncheckable_nodes)
        self._bench.progress("Building the untouched model")
        if self._bench.subject.overlaps:
            self.untouched.start(index)
        return self._prepared[1]

    def count(self, verdict: str) -> int:
        return sum(result.verdict == verdict for result in self.results)

    def file_of(self, index: int) -> str:
        """To follow a sample's number."""
        name = self.results[index].name
        return "" if name == str(index) else f" ({printable(name)})"

    def notice(self, index: int) -> list[str]:
        """Which of several samples the report is about, and how the others did."""
        verbs = {
            "agree": ("agrees", "agree"),
            "fault": ("fails", "fail"),
            "inconclusive": ("is undecided", "are undecided"),
        }
        tally = ", ".join(f"{count:,} {forms[count > 1]}" for key, forms in verbs.items() if (count := self.count(key)))
        role = {
            "fault": "the smallest that fails clearly",
            "inconclusive": "the one that this verdict is about",
            "agree": "the one in the table",
        }[self.results[index].verdict]
        total = len(self.results)
        return [f"Sample {index + 1} of {total}{self.file_of(index)} is {role}; {tally}."] if total > 1 else []

    def recording(self, index: int) -> Recording:
        if index not in self._recorded:
            self._recorded.clear()
            with self._as_input_error(index):
                self._recorded[index] = self._bench.record(self.cases[index])
        return self._recorded[index]

    def truth(self) -> Iterator[Mapping[str, np.ndarray]]:
        """Each sample's right outputs."""
        return (self._bench.truth.run(Request.of(case, self._bench.config)).outputs for case in self.cases)

    def run_all(self) -> bool:
        """Run every sample on one engine, each after the one before. Say whether there is an engine that runs."""
        order, total, broken = self.cases.by_size(), len(self.cases), 0
        if total == 1 and self._prepared:
            self._prepared[1].use_the_wait(self.untouched.start(0))
        for done, index in enumerate(order):
            if done % math.ceil(total / _PROGRESS_STEPS) == 0:
                self._bench.progress(f"Running sample {done + 1:,} of {total:,}")
            case, probe = self._run_sample(index)
            unbuilt = probe.failure is not None and not probe.failure.needs_run
            if unbuilt and probe.result.stage != "parse" and not self._is_screened_faulty and self.cases.pin():
                self._start_again()
                runs = self.run_all()
                if self.ratios[index] < math.inf:
                    self.notices.append(
                        "The model does not build with one profile that covers every sample, so each shape got an "
                        f"engine of its own. The backend said: {quoted(probe.result.message.splitlines()[0])}"
                    )
                return runs
            self.note(index, case, probe)
            broken += probe.result.status not in ("ran", "built")
            if (
                unbuilt
                or broken == (1 if self._is_screened_faulty else _MOST_BROKEN_RUNS)
                or (probe.result.status == "built" and not self._build_only)
            ):
                return False
        # The shapes have only grown so far, and some faults need them to shrink.
        grown = self.cases.profile and self.cases.shapes[order[0]] != self.cases.shapes[order[-1]]
        if grown and not (self._build_only or self.count("fault")):
            case, probe = self._run_sample(order[0])
            if probe.failure is not None:
                self.note(order[0], case, probe)
        return not self._build_only

    def run(self, case: Case) -> Run:
        """Run other data, after the last sample. Raises CannotRun, and runs nothing, if the reference rejects it."""
        case = self._turns.next(case)
        return Run(case, self.probe(case))

    def probe(self, case: Case, recording: Recording | None = None, result: Result | None = None) -> Probe:
        """Run the untouched model. If it has random or unknown nodes, judge the rest of it in its place."""
        bench = self._bench
        recording = recording or (bench.record(case) if self._has_uncheckable_nodes else None)
        checkable = not (recording and recording.uncheckable_nodes)
        comparison = bench.judge.compare(case, recording.lookup if recording else None) if checkable else None
        result = result or bench.subject.run(Request.of(case, bench.config, until=self._until, keep=True))
        self._turns.note(case, result)
        if recording and not checkable and result.status == "ran":
            return self._probe_rest(recording, result)
        return bench.assess(case, result, comparison)

    def note(self, index: int, case: Case, probe: Probe) -> None:
        """Give a sample the verdict that its outputs alone allow."""
        outcome, failure = probe.outcome, probe.failure
        faint = failure is not None and not failure.gave_no_output and not self._bench.is_wrong(probe)
        unrun = outcome is Outcome.RIGHT and not (probe.judgements or self._build_only)
        self.results[index].verdict = (Outcome.UNDECIDED if faint or unrun else outcome).value
        self.ratios[index] = math.inf if failure and failure.gave_no_output else probe.ratio
        self._note_blanks(index, probe)
        self._note_error(index, probe)
        if case.before and not probe.passed:
            self._keep_history(index, case)

    def add(self, name: str, read: Callable[[], dict[str, np.ndarray]], run: Run) -> int:
        """Make a sample of other data that has been run. `read` gives its feeds again."""
        index = self.cases.add(name, read, run.case.feeds)
        self.results.append(SampleResult(name, "inconclusive"))
        self.note(index, *run)
        return index

    def suspicious(self) -> list[int]:
        """The samples that have not agreed: first those that fail clearly, by size, and then the others, by error."""

        def order(index: int) -> tuple[float, int]:
            return -min(self.ratios.get(index, 0), _CLEAR_RATIO), self.cases.size(index)

        return sorted((index for index, item in enumerate(self.results) if item.verdict != "agree"), key=order)

    def investigate(self) -> None:
        """Investigate the suspicious samples up to the first with a fault or, if there are none, the closest call."""
        bench, doubts = self._bench, 0
        queue = self.suspicious() or [max(self.ratios, key=lambda at: (at not in self._only_blank, self.ratios[at]))]
        for index in queue:
            investigation = self._investigate(bench, index)
            if investigation.refuted_on_cpu():
                self.notices.append("ONNX Runtime is wrong on CUDA for this model, so the reference ran on the CPU.")
                bench.reference.kernels.device = "cpu"
                self._start_again()
                self.results[:] = [SampleResult(name, "inconclusive") for name in self.cases.names]
                if len(self.cases) > 1:
                    self.run_all()
                return self.investigate()
            if investigation.whole is not None:
                self._note_error(index, investigation.whole)
            if self.results[index].verdict == "fault" and not (investigation.faults or investigation.amplified):
                investigation.doubt = investigation.doubt or (
                    f"Sample {index + 1}{self.file_of(index)} failed once, and then passed. "
                    "That may be a fault that comes and goes: run again."
                )
            agrees = not investigation.doubt and (self._build_only or investigation.checked)
            self.results[index].verdict = "fault" if investigation.faults else "agree" if agrees else "inconclusive"
            self._investigations = dict([self.decisive()])
            if investigation.faults:
                return None
            doubts += not agrees
            if doubts == _MOST_DOUBTS or not (agrees or investigation.checked):
                break
            # The samples after the first have the same cuts built, so their engines are made to fit them all.
            bench = dataclasses.replace(bench, shares_engines=True)
        for result in self.results:
            result.verdict = "inconclusive" if result.verdict == "fault" else result.verdict
        return None

    def decisive(self) -> tuple[int, Investigation]:
        """The sample that the verdict is about: the one with a fault, else the first in doubt, else the first."""
        return max(self._investigations.items(), key=lambda item: (bool(item[1].faults), bool(item[1].doubt)))

    def keep_partial_result(self) -> bool:
        """After a stop, keep what the last investigation had found. Say whether there was one."""
        for investigation in list(self._investigations.values())[-1:]:
            investigation.keep_partial_result()
        return bool(self._investigations)

    @property
    def _until(self) -> str:
        return "build" if self._build_only else "run"

    @property
    def _is_screened_faulty(self) -> bool:
        return self._prepared is not None and bool(self._prepared[1].screen.wrong)

    @contextlib.contextmanager
    def _as_input_error(self, index: int) -> Iterator[None]:
        try:
            yield
        except RunFailed as error:
            which = f"sample {index + 1}{self.file_of(index)}" if len(self.cases) > 1 else "this data"
            raise InputError(
                f"ONNX Runtime cannot run the model on {which}, at {error}\n"
                "There is no right answer to compare with. Give real data with --input, or fix the export."
            ) from error

    def _run_sample(self, index: int) -> Run:
        case = self._turns.next(self.cases[index])
        if case.before:
            with self._as_input_error(index):
                recording = self._bench.record(case)
            return Run(case, self.probe(case, recording))
        # One sample alone is investigated on this very result, which has had the longest run.
        get = self.untouched.take if len(self.cases) > 1 else self.untouched.result
        return Run(case, self.probe(case, self.recording(index), get(index)))

    def _probe_rest(self, recording: Recording, result: Result) -> Probe:
        bench = self._bench
        sharing = dataclasses.replace(bench, shares_engines=True)
        cutter = with_backend_values(sharing, bench.cutter(recording))
        if cutter and (doubt := implausible(cutter.recording, result)):
            return Probe(recording.case, result, doubt=doubt)
        rest = cutter and cutter.without(cutter.recording.uncheckable_nodes, dynamic=True)
        probe = rest and bench.assess(rest, bench.subject.run(sharing.request(rest, "rest", cached=True)))
        # A cut that does not build says nothing of the model.
        return probe if probe and probe.judgements else Probe(recording.case, result)

    def _note_blanks(self, index: int, probe: Probe) -> None:
        self._only_blank.pop(index, None)
        if not probe.passed:
            return
        blank, known = probe.blank, len(self._witnessed)
        self._witnessed.update(name for name in probe.judgements if name not in blank)
        self._only_blank |= {index: blank} if blank else {}
        for at in self._only_blank if len(self._witnessed) > known else [index] * bool(blank):
            if self._witnessed.issuperset(self._only_blank[at]):
                self.results[at].verdict = "agree"

    def _keep_history(self, index: int, case: Case) -> None:
        """From now on, the sample runs after the one that it failed after. That waits on disk."""
        store, keys = self._history, {name: f"{index}/{name}" for name in case.feeds}
        for name, key in keys.items():
            store.put(key, Value.of(case.before[-1][name]))
        self.cases.before[index] = lambda: {name: store[key].narrow() for name, key in keys.items()}
        self._recorded.pop(index, None)

    def _start_again(self) -> None:
        self._turns = Turns()
        self._recorded.clear()
        self._investigations.clear()
        self._prepared = None
        del self.untouched

    def _investigate(self, bench: Bench, index: int) -> Investigation:
        prepared, self._prepared = self._prepared, None
        fresh = prepared is None or prepared[0] != index or index in self.cases.before
        investigation = Investigation(bench, self.recording(index), self._build_only) if fresh else prepared[1]  # type: ignore[index]
        self._investigations[index], investigation.witnessed = investigation, self._witnessed
        investigation.run(self.untouched.start(index))
        return investigation

    def _note_error(self, index: int, probe: Probe) -> None:
        if probe.judgements:
            self.results[index].error = max(found.error for found in probe.judgements.values())
            if self._keep_outputs and probe.case.file is not None:
                self.outputs[index] = probe.actual
