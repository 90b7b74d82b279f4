"""Try remedies on each repro, then the winners together on the whole model. Repeat for the faults behind those."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...config.build import BuildConfig
from ...config.disabled import disabled
from ...config.spellings import our_flags, trtexec_flags
from ...core.clock import OutOfTime
from ...core.results import Workaround
from ...model.case import Case
from ...model.graph import Graph, Node
from ...model.save import save_model
from ...probe.bench import Bench
from ...probe.fault import Fault, compute_nodes
from ...probe.outcome import Probe
from ...probe.request import Request
from ...remedies.tensors import RecordedTensors, profile_corners
from ..locate.investigation import Investigation
from ..locate.reducer import delta_debug
from ..mechanism import name_mechanism
from .checks import Checks, NotEqual, problem, with_graph
from .remedies import FUSION_STOPPERS, Remedy, inlining, remedies, rewriting

_MOST_ROUNDS = 8
_MOST_WHOLE_BUILDS = 12
_MOST_BISECTING_BUILDS = 24
_SAMPLES_FOR_SHAPES = 8
_TIMED = {"runs": 200, "timed": True}


class _Model(NamedTuple):
    """The user's model and flags, after some changes."""

    graph: Graph
    config: BuildConfig
    changes: tuple[str, ...] = ()


class _Attempt(NamedTuple):
    model: _Model
    probe: Probe
    notes: list[str]


def find_workaround(
    bench: Bench, investigation: Investigation, samples: Sequence[Case], build_only: bool, directory: Path
) -> Workaround:
    search = _Search(bench, investigation, samples, build_only)
    try:
        cure = search.run()
        if cure is not None:
            return search.offer(cure, directory)
    except (OutOfTime, KeyboardInterrupt):
        bench.subject.abandon()
        search.tried.append("The search for a workaround was stopped early.")
    return Workaround(False, tried=search.tried or ["Nothing, since no remedy applies to these nodes."])


class _Search:
    def __init__(self, bench: Bench, investigation: Investigation, samples: Sequence[Case], build_only: bool) -> None:
        self.tried: list[str] = []
        self._bench = bench
        self._first = investigation
        self._build_only = build_only
        self._until = "build" if build_only else "run"
        self._case = case = investigation.recording.case
        corners = profile_corners(case, bench.reference)
        self._others = [case, *corners, *(samples[index] for index in range(min(len(samples), _SAMPLES_FOR_SHAPES)))]
        self._start_round(investigation, _Model(case.graph, bench.config))
        self._checks = Checks(bench, self._tensors, case, corners, samples)

    def run(self) -> _Attempt | None:
        if not self._checks.possible():
            self.tried.append("Nothing, since the reference cannot check all of this model's nodes.")
            return None
        for _ in range(_MOST_ROUNDS):
            attempt = self._round()
            if attempt is None or attempt.probe.passed:
                return attempt
            self._look_again(attempt)
        return None

    def _start_round(self, investigation: Investigation, model: _Model) -> None:
        self._model, self._faults, self._before = model, investigation.faults, investigation.whole
        self._recording, reference = investigation.recording, self._bench.reference
        others = [with_graph(case, model.graph) for case in self._others]
        self._last: tuple[list[Remedy], _Attempt | None] | None = None
        self._tensors = RecordedTensors(self._recording, reference, others)

    def _look_again(self, attempt: _Attempt) -> None:
        """Find the next fault, in the model as repaired so far."""
        graph = attempt.model.graph
        graph = dataclasses.replace(graph, nodes=[Node(node.proto, (index,)) for index, node in enumerate(graph.nodes)])
        bench = self._bench.with_config(attempt.model.config)
        investigation = Investigation(bench, bench.record(with_graph(attempt.probe.case, graph)), self._build_only)
        investigation.run(shrink=False)
        for fault in investigation.faults:
            name_mechanism(fault, investigation)
        self._start_round(investigation, attempt.model._replace(graph=graph))
        self.tried += [
            f"After that, {repr(fault.cause) if fault.cause else 'the model'} fails ({fault.kind}). "
            f"{fault.failure.message.partition(chr(10))[0]}".strip()
            for fault in self._faults
        ]

    def _round(self) -> _Attempt | None:
        """A cure, or else a model that gets further than this round's, or else None."""
        queues = [self._working(fault) for fault in self._faults]
        chosen = {index: remedy for index, queue in enumerate(queues) if (remedy := next(queue, None))}
        changed = None
        for turn in range(_MOST_WHOLE_BUILDS if chosen else 0):
            attempt = self._as_widely_as_needed(list(chosen.values()))
            if attempt and (attempt.probe.passed or self._gets_further(attempt.probe)):
                return attempt
            changed = changed or (attempt if attempt and self._changes_error(attempt.probe) else None)
            # Which remedy fell short is not known, so each finding moves on to its next in turn.
            turns = [(turn + step) % len(queues) for step in range(len(queues))]
            index, remedy = next(((i, remedy) for i in turns if (remedy := next(queues[i], None))), (0, None))
            if remedy is None:
                break
            chosen[index] = remedy
        inlined = [remedy for fault in self._faults for remedy in inlining(fault, self._tensors)]
        return self._bisected(chosen) or changed or (self._on_whole_model(inlined) if inlined else None)

    def _as_widely_as_needed(self, winners: list[Remedy]) -> _Attempt | None:
        """If the model stops with the same error again, try the operator's other nodes before searching for each."""
        attempt = self._on_whole_model(winners)
        widened = [remedy.everywhere(self._model.graph) for remedy in winners]
        if attempt is None or widened == winners or not self._stops_alike(attempt.probe):
            return attempt
        wider = self._on_whole_model(widened)
        return wider if wider and not self._stops_alike(wider.probe) else attempt

    def _stops_alike(self, probe: Probe) -> bool:
        before, after = self._before.failure if self._before else None, probe.failure
        return before is not None and after is not None and before.gave_no_output and before.same(after)

    def _gets_further(self, probe: Probe) -> bool:
        """Whether it fails in another way or place than this round's model, or only on another sample."""
        before, after = self._before.failure if self._before else None, probe.failure
        feeds = self._recording.case.feeds
        if after is not None and any(
            array.tobytes() != feeds[name].tobytes() for name, array in probe.case.feeds.items()
        ):
            return True
        if before is None or after is None or not before.gave_no_output:
            return False
        return not before.same(after) or (before.names, repr(before.rejected)) != (after.names, repr(after.rejected))

    def _changes_error(self, probe: Probe) -> bool:
        before = self._before
        return bool(before and before.judgements and probe.judgements and _error(probe) < _error(before) / 2)

    def _bisected(self, chosen: dict[int, Remedy]) -> _Attempt | None:
        """Marking hid a fault that nothing in its repro cures. So search the whole model for where to stop fusions."""
        graph = self._model.graph
        hidden = [fault for fault in self._faults if fault.hidden]
        others = [chosen.get(index) for index, fault in enumerate(self._faults) if not fault.hidden]
        if not hidden or None in others:
            return None
        places = [nodes for fault in hidden for nodes in (fault.cut.graph.nodes, *fault.other_places)]
        group = graph.ordered({node for nodes in places for node in nodes if node in graph.index})
        cures: list[_Attempt] = []
        for stopper in FUSION_STOPPERS:
            budget = self._bench.subject.builds + _MOST_BISECTING_BUILDS

            def works(nodes: list[Node]) -> list[Node] | None:
                together = [*filter(None, others), rewriting(stopper, nodes)]  # noqa: B023
                affordable = self._bench.subject.builds < budget  # noqa: B023
                attempt = self._on_whole_model(together, noted=not cures) if affordable else None
                cures.extend([attempt] if attempt and attempt.probe.passed else [])
                return nodes if attempt and attempt.probe.passed else None

            for nodes in (group, graph.neighbours(group), graph.nodes):
                inner = [node for node in compute_nodes(nodes) if not set(node.outputs) <= set(graph.output_names)]
                if works(inner):
                    delta_debug(inner, works)
                    return cures[-1]
        return None

    def _working(self, fault: Fault) -> Iterator[Remedy]:
        """The remedies that cure the repro, lazily, since each costs a build."""
        bench, config = self._bench, self._model.config
        if fault.blame != "backend" or (fault.cause and fault.cause.path):
            # A cure for lost range reaches past the symptom, and one inside a body has to go through its container.
            positions = {node.position[0] for node in fault.cut.graph.nodes}
            top = [node for node in self._model.graph.nodes if node.position[0] in positions]
            fault = dataclasses.replace(fault, cut=bench.cutter(self._recording).cut(top))
        checks = Checks(bench, self._tensors, fault.cut)
        for remedy in remedies(fault, self._tensors, config, bench.runtime):
            if remedy.whole_model:
                attempt = self._on_whole_model([remedy])
                if attempt and (attempt.probe.passed or self._gets_further(attempt.probe)):
                    yield remedy
                continue
            graph = remedy.apply(fault.cut.graph, self._tensors)
            if graph is None or (graph is fault.cut.graph and remedy.adjust(config) == config):
                continue
            description = remedy.describe(fault.cut.graph, graph)
            bench.progress(f"Trying a remedy: {description}")
            try:
                # A repro that folds to a constant leaves nothing to build.
                request = {"until": self._until, "cached": True}
                reason = graph.nodes and problem(checks.check(graph, remedy.adjust(config), fault.tries, **request)[0])
            except NotEqual as error:
                reason = str(error)
            if reason:
                self.tried.append(f"{description} On the repro: {reason}")
            else:
                yield remedy

    def _applied(self, chosen: Sequence[Remedy]) -> _Model:
        graph, config, changes = self._model
        for remedy in {(remedy.description, remedy.nodes): remedy for remedy in chosen}.values():
            # A remedy finds nothing left to do if another has replaced its nodes.
            if (rewritten := remedy.apply(graph, self._tensors)) is not None:
                changes += (remedy.describe(graph, rewritten),)
                graph, config = rewritten, remedy.adjust(config)
        return _Model(graph, config, changes)

    def _on_whole_model(self, winners: list[Remedy], noted: bool = True) -> _Attempt | None:
        self._bench.progress("Trying the workaround on the whole model")
        model, attempt = self._applied(winners), None
        if model.changes == self._model.changes:
            return None
        if self._last is not None and self._last[0] == winners:
            return self._last[1]
        try:
            tries = max(fault.tries for fault in (*self._first.faults, *self._faults))
            attempt = _Attempt(
                model, *self._checks.check(model.graph, model.config, tries, until=self._until, **_TIMED)
            )
            reason = problem(attempt.probe)
            if not reason and self._as_far_off(attempt.probe):
                attempt, reason = None, "the outputs are as far off as before."
        except NotEqual as error:
            reason = str(error)
        if attempt and self._gets_further(attempt.probe):
            reason = "it gets past that fault."
        if reason and noted:
            self.tried.append(f"{' '.join(model.changes[len(self._model.changes) :])} On the whole model: {reason}")
        self._last = winners, attempt
        return attempt

    def _as_far_off(self, probe: Probe) -> bool:
        """A fault can be small enough to sit inside the whole model's envelope. Then the error must at least fall."""
        before = self._first.whole
        if before is None or before.failure is not None or not before.judgements:
            return False
        # With lost range alone, that build was right by luck.
        return any(fault.blame == "backend" for fault in self._first.faults) and _error(probe) > _error(before) / 2

    def offer(self, cure: _Attempt, directory: Path) -> Workaround:
        bench, runtime = self._bench, self._bench.runtime
        (graph, config, changes), ran = cure.model, cure.probe.result.status == "ran"
        workaround = Workaround(ran or self._build_only, changes=[*changes, *cure.notes], tried=self.tried)
        workaround.checked = "run" if ran else "build"
        if graph is not self._case.graph or runtime.converts(config):
            workaround.model = "workaround.onnx"
            save_model(bench.subject.as_built(graph, config), directory / workaround.model)
        left = runtime.after_conversion(config)
        workaround.flags = list(map(shlex.quote, (trtexec_flags if runtime.is_tensorrt else our_flags)(left)))
        if optimizers := disabled(config)["disabled_optimizers"]:
            workaround.flags.append(f"disabled_optimizers={optimizers}")
        workaround.latency_ms = _milliseconds(cure.probe.result.latency)
        whole = self._first.whole
        if whole is not None and whole.result.status == "ran":
            bench.progress("Timing the original model")
            timed = bench.subject.run(Request.of(whole.case, bench.config, keep=True, **_TIMED))
            workaround.original_latency_ms = _milliseconds(timed.latency)
        return workaround


def _error(probe: Probe) -> float:
    return max(found.error for found in probe.judgements.values())


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 4)
