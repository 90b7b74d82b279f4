"""Try remedies on each repro, then the winners together on the whole model."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from ...config.build import BuildConfig
from ...config.spellings import our_flags, trtexec_flags
from ...core.clock import OutOfTime
from ...core.results import Workaround
from ...model.case import Case
from ...model.graph import Graph, Node
from ...model.save import save_model, to_model
from ...probe.checker import Checker, Probe
from ...probe.comparison import Comparison, Judge, worst
from ...probe.request import Request
from ...reference.kernels import CannotRun
from ...reference.precision import Precision
from ..locate.fault import Fault, compute_nodes
from ..locate.investigation import Investigation
from ..locate.reducer import delta_debug
from .remedies import Remedy, exposing, remedies

_MOST_WHOLE_BUILDS = 6
_MOST_MARKING_BUILDS = 24
_TIMED = {"runs": 200, "timed": True}


class _Cure(NamedTuple):
    changes: list[str]
    case: Case
    config: BuildConfig
    probe: Probe


def find_workaround(checker: Checker, investigation: Investigation, directory: Path) -> Workaround:
    search = _Search(checker, investigation)
    try:
        return search.run(directory)
    except (OutOfTime, KeyboardInterrupt):
        checker.prober.abandon()
        return Workaround(False, tried=[*search.tried, "The search for a workaround was stopped early."])


class _Search:
    def __init__(self, checker: Checker, investigation: Investigation) -> None:
        self.tried: list[str] = []
        self._checker = checker
        self._investigation = investigation
        self._recording = investigation.recording
        self._comparisons: dict[tuple[Graph, Judge], Comparison] = {}

    def run(self, directory: Path) -> Workaround:
        faults, backend = self._investigation.faults, self._checker.prober
        if any(fault.cause is None for fault in faults):
            return Workaround(False, tried=["Nothing, since a finding was not narrowed to its nodes."])
        if self._recording.uncheckable_nodes:
            return Workaround(False, tried=["Nothing, since the reference cannot check all of this model's nodes."])
        queues = [self._working(fault) for fault in faults]
        chosen = [next(queue, None) for queue in queues]
        cure = None
        for attempt in range(_MOST_WHOLE_BUILDS):
            winners = [remedy for remedy in chosen if remedy is not None]
            if len(winners) < len(faults) or (cure := self._on_whole_model(winners)):
                break
            # Which remedy fell short is not known, so each finding moves on to its next in turn.
            turns = [(attempt + step) % len(faults) for step in range(len(faults))]
            index, remedy = next(((i, remedy) for i in turns if (remedy := next(queues[i], None))), (0, None))
            chosen[index] = remedy
        cure = cure or self._fewest_outputs(chosen)
        if cure and backend.runtime.can_run:
            return self._offer(cure, directory)
        if cure:
            self.tried.append(f"{' '.join(cure.changes)} It builds, but needs a GPU to be verified.")
        return Workaround(False, tried=self.tried or ["Nothing, since no remedy applies to these nodes."])

    def _fewest_outputs(self, chosen: list[Remedy | None]) -> _Cure | None:
        """Marking hid a fault that no output of its repro cures. So search the whole model for the marks that do."""
        graph = self._recording.graph
        pairs = list(zip(self._investigation.faults, chosen, strict=True))
        if not any(fault.hidden for fault, _ in pairs) or any(not (fault.hidden or remedy) for fault, remedy in pairs):
            return None
        others = [remedy for fault, remedy in pairs if remedy and not fault.hidden]
        hidden = [nodes for fault, _ in pairs if fault.hidden for nodes in (fault.cut.graph.nodes, *fault.other_places)]
        group = graph.ordered({node for nodes in hidden for node in nodes if node in graph.index})
        cures: list[_Cure] = []
        builds = self._checker.prober.builds

        def works(nodes: list[Node]) -> list[Node] | None:
            affordable = self._checker.prober.builds - builds < _MOST_MARKING_BUILDS
            cure = self._on_whole_model([*others, exposing(nodes)], noted=not cures) if affordable else None
            cures.extend(filter(None, [cure]))
            return nodes if cure else None

        for nodes in (group, graph.neighbours(group), graph.nodes):
            inner = [node for node in compute_nodes(nodes) if not set(node.outputs) <= set(graph.output_names)]
            if works(inner):
                delta_debug(inner, works)
                return cures[-1]
        return None

    def _working(self, fault: Fault) -> Iterator[Remedy]:
        """The remedies that cure the repro, lazily, since each costs a build."""
        checker = self._checker
        cut = fault.cut
        if fault.blame != "backend" or fault.cause is None or fault.cause.path:
            # A cure for lost range reaches past the symptom, and one inside a body has to go through its container.
            positions = {node.position[0] for node in cut.graph.nodes}
            top = [node for node in self._recording.graph.nodes if node.position[0] in positions]
            cut = checker.cutter(self._recording).cut(top)
            fault = dataclasses.replace(fault, cut=cut)
        for remedy in remedies(fault, self._recording, checker.config, checker.runtime):
            changed = self._applied([remedy], cut)
            if changed is None or (changed[0].graph is cut.graph and changed[1] == checker.config):
                continue
            checker.progress(f"Trying a remedy: {remedy.description}")
            problem = self._problem(cut, *changed, fault.tries)
            if isinstance(problem, str):
                self.tried.append(f"{remedy.description} On the repro: {problem}")
            else:
                yield remedy

    def _applied(self, chosen: Sequence[Remedy], case: Case) -> tuple[Case, BuildConfig] | None:
        graph, config = case.graph, self._checker.config
        for remedy in {remedy.description: remedy for remedy in chosen}.values():
            rewritten = remedy.apply(graph, self._recording)
            if rewritten is None:
                return None
            graph, config = rewritten, remedy.adjust(config)
        return (case if graph is case.graph else Case(graph, case.feeds, case.profile)), config

    def _on_whole_model(self, winners: list[Remedy], noted: bool = True) -> _Cure | None:
        self._checker.progress("Trying the workaround on the whole model")
        changes = list(dict.fromkeys(remedy.description for remedy in winners))
        changed = self._applied(winners, self._recording.case)
        tries = max(fault.tries for fault in self._investigation.faults)
        result = self._problem(self._recording.case, *changed, tries, whole=True) if changed else "it does not apply."
        if changed and isinstance(result, Probe):
            return _Cure(changes, *changed, result)
        self.tried += [f"{' '.join(changes)} On the whole model: {result}"] if noted else []
        return None

    def _problem(self, original: Case, case: Case, config: BuildConfig, tries: int, whole: bool = False) -> Probe | str:
        """Why a changed case is no cure, or else its probe. It is always judged against the original's reference."""
        checker = self._checker.with_config(config)
        if case is not original and (reason := self._difference(original, case)):
            return reason
        comparison = self._compare(original, checker.judge)
        for attempt in range(tries):
            result = checker.prober.run(Request.of(case, config, **(_TIMED if whole else {"cached": not attempt})))
            probe = checker.assess(case, result, comparison)
            if not probe.passed:
                return probe.doubt or f"it still fails ({probe.failure.kind if probe.failure else ''})."
        return (whole and self._unchanged_error(probe)) or probe

    def _difference(self, original: Case, case: Case) -> str | None:
        judge = dataclasses.replace(self._checker.judge, precision=Precision(), tolerance=None)
        try:
            if case.graph.weight_bytes < 2**30:
                onnx.checker.check_model(to_model(case.graph))
            rewritten = judge.compare(case).expected
        except (CannotRun, onnx.checker.ValidationError):
            return "the rewritten model is not valid."
        return "it changes the model's results." if worst(self._compare(original, judge).rate(rewritten)) > 1 else None

    def _compare(self, original: Case, judge: Judge) -> Comparison:
        """Every remedy is held against the same few cases, so their reference and noise runs are kept."""
        key = original.graph, judge
        if key not in self._comparisons:
            self._comparisons[key] = judge.compare(original)
        return self._comparisons[key]

    def _unchanged_error(self, probe: Probe) -> str | None:
        """A fault can be small enough to sit inside the whole model's envelope. Then the error must at least fall."""
        before = self._investigation.whole
        if before is None or before.failure is not None or not before.judgements:
            return None
        if all(fault.blame != "backend" for fault in self._investigation.faults):
            return None  # That build was right by luck.
        errors = [max(found.error for found in item.judgements.values()) for item in (before, probe)]
        return "the outputs are as far off as before." if errors[1] > errors[0] / 2 else None

    def _offer(self, cure: _Cure, directory: Path) -> Workaround:
        checker, backend = self._checker, self._checker.prober
        changes, case, config, probe = cure
        workaround = Workaround(True, changes=changes, tried=self.tried)
        converted = checker.runtime.converts(config)
        if case is not self._recording.case or converted:
            workaround.model = "workaround.onnx"
            save_model(backend.as_built(case.graph, config), directory / workaround.model)
        left = checker.runtime.after_conversion(config)
        workaround.flags = list(map(shlex.quote, (trtexec_flags if checker.runtime.is_tensorrt else our_flags)(left)))
        workaround.latency_ms = _milliseconds(probe.result.latency)
        whole = self._investigation.whole
        if whole is not None and whole.result.status == "ran":
            checker.progress("Timing the original model")
            timed = backend.run(Request.of(whole.case, checker.config, keep=True, **_TIMED))
            workaround.original_latency_ms = _milliseconds(timed.latency)
        return workaround


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 4)
