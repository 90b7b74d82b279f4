"""The studies of `bisect-trt diff` and of `check_export`, in order. They need no backend."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..bundle.pair import REPRO, write_pair
from ..compare.accuracy import Budget, Outputs
from ..compare.metrics import relative_error
from ..config.build import parsed
from ..config.values import parse_size
from ..core.errors import InputError
from ..core.progress import Loading
from ..core.results import Finding, SampleResult
from ..core.text import error_text, first_few, listing, printable, quoted, scores_text
from ..core.version import VERSION
from ..data.eager import Eager
from ..model.case import Case
from ..model.load import load_model
from ..model.origin import node_text
from ..model.values import Value
from ..probe.comparison import Judge
from ..probe.variant import with_graph
from ..reference.precision import Precision
from ..reference.store import Store
from ..reference.walk import Reference
from ..studies import events
from ..studies.diff import sentences
from ..studies.diff.alignment import Alignment
from ..studies.diff.places import Parting, Place, find_places
from ..studies.diff.ranking import costliest
from ..studies.diff.sides import RealRecording, as_case, with_common_inputs, with_computed_outputs
from ..studies.diff.stretch import PLAINLY_WRONG
from ..studies.diff.table import diff_rows
from ..studies.events import Events
from .session import Session
from .task import Task

_MOST_RANKED, _RANKED_WITH_REPRO = 12, 3
_TRACED = (
    "Look there for a Python number made from a tensor, or an `if` on one: tracing keeps the value or the branch of "
    "its example. Use tensor operations, such as `torch.where`, in their place."
)


def run_diff(task: Task, session: Session, budget: Budget | None) -> Events:
    session.progress(Loading("Loading the models"))
    yield from _Diff(task, session, budget).run()


class _Diff:
    def __init__(self, task: Task, session: Session, budget: Budget | None) -> None:
        self._task, self._session, self._budget = task, session, budget
        self._memory = parse_size(task.options.memory_budget, "--memory-budget") // 8
        good = load_model(task.good) if isinstance(task.good, Path) else None
        self._graph = with_computed_outputs(load_model(task.model))
        self._labels = _labels(task)
        good = good and with_common_inputs(good, self._graph, self._labels)
        self._cases = session.cases(good or self._graph, parsed(task.options))
        if fed := [spec.name for spec in self._cases.specs if spec.name in self._graph.defaults]:
            self._graph = self._graph.fed(fed)
        self._eager = task.good if isinstance(task.good, Eager) else None
        precision = Precision(tf32=bool(self._eager and self._eager.tf32))
        self._judge = Judge(Reference(task.options.reference, session.clock), precision)
        self._outputs = Store(task.scratch, self._memory)
        self._names: list[str] = []

    def run(self) -> Events:
        report, cases = self._session.report, self._cases
        report.backend, report.reference = reversed(self._labels)
        report.environment = {"runtime": self._judge.rounding.label, "bisect-trt": VERSION}
        results = [SampleResult(name, "inconclusive") for name in cases.names]
        yield events.Samples(results)
        worst: tuple[float, int, Alignment] | None = None
        for index, result in enumerate(results):
            parting = self._compare(index)
            alignment = parting.alignment
            result.error = error = self._keep_outputs(index, alignment)
            yield from map(events.Notice, cases.notices[index])
            if parting.places or not parting.related:
                result.verdict = "fault" if parting.related else "inconclusive"
                yield from self._parted(index, parting)
                return
            doubt = _doubt(parting)
            yield from [events.Doubt(doubt)] if doubt else []
            result.verdict = "inconclusive" if doubt else "agree"
            if worst is None or error > worst[0]:
                worst = error, index, alignment
        assert worst is not None
        yield from self._rounded(*worst, results)

    def _compare(self, index: int) -> Parting:
        count, case = len(self._cases), self._cases[index]
        self._session.progress(f"Comparing sample {index + 1:,} of {count:,}" if count > 1 else "Comparing the two")
        theirs = with_graph(case, self._graph)
        if self._eager:
            case = as_case(self._eager.calls[index].tensors(self._graph), theirs)
        good = self._record(case)
        for error in good.failures.values():
            raise InputError(
                f"ONNX Runtime cannot run {self._labels[0]} on this data, at {error}\n"
                "There is no right answer to compare with. Give real data with --input."
            )
        return find_places(Alignment(self._judge, good, self._record(theirs)))

    def _record(self, case: Case) -> RealRecording:
        return RealRecording(case, self._judge.rounding, self._task.scratch, self._memory)

    def _keep_outputs(self, index: int, alignment: Alignment) -> float:
        """Returns their largest error."""
        self._names[:] = [name for name in alignment.ends if alignment.other.outline(name)[1] is not None]
        for name in self._names:
            self._outputs.put(f"good {index} {name}", Value.of(alignment.good.lookup(name).data))
            self._outputs.put(f"other {index} {name}", Value.of(alignment.other.lookup(name).data))
        expected, actual = self._pair(index)
        return max((relative_error(expected[name], actual[name]) for name in expected), default=0.0)

    def _pair(self, index: int) -> tuple[Outputs, Outputs]:
        good, other = (
            {name: self._outputs[f"{side} {index} {name}"].data for name in self._names} for side in ("good", "other")
        )
        return good, other

    def _parted(self, index: int, parting: Parting) -> Events:
        alignment, (good, other) = parting.alignment, self._labels
        if not parting.related:
            yield events.Doubt(
                f"Between {good} and {other} nothing matches, so no node is to blame. "
                "Give two versions of one model, with the same weights."
            )
            return
        overflows = [place for place in parting.places if place.blame == "overflow"]
        groups = [
            overflows if place in overflows else [place] for place in parting.places if place not in overflows[1:]
        ]
        findings = [self._fault(index, alignment, number, group) for number, group in enumerate(groups, 1)]
        yield from self._table(index, alignment, groups)
        yield events.Findings(findings)
        if parting.more:
            yield events.Doubt("The search ended before the outputs agreed.")

    def _fault(self, index: int, alignment: Alignment, number: int, group: Sequence[Place]) -> Finding:
        (good, other), place = self._labels, group[0]
        if place.blame != "backend":
            summary = f"{other} {sentences.lost_range(group)}"
            return self._finding(alignment, number, group, summary, [sentences.KEEP_IN_FP32])
        how = f"at {sentences.where(place)}: {sentences.effect(place)}."
        if self._eager is None:
            notes = list(sentences.differences(place))
            return self._finding(alignment, number, group, f"{other} parts from {good} {how}", notes)
        cause, counterpart = place.cause.ref(), alignment.good.graph.weights[place.match.partner]
        cause.module = self._eager.calls[index].culprit(cause.module, counterpart)
        finding = self._finding(
            alignment,
            number,
            group,
            f"{other} does not reproduce {_module_text(cause.module)}. It parts {how}",
            [_TRACED],
        )
        return dataclasses.replace(finding, cause=cause)

    def _rounded(self, error: float, index: int, alignment: Alignment, results: list[SampleResult]) -> Events:
        """No node is wrong. Whether what rounding adds up to is a fault, only a budget can say."""
        (good, other), budget, cause = self._labels, self._budget, sentences.precision_name(alignment)
        summary = f"{other} agrees with {good}: the outputs are identical."
        if error:
            summary = f"{other} agrees with {good}: the outputs differ by {error_text(error)}, which {cause} explains."
        if budget is not None:
            indices = range(len(results))
            yield from map(events.Notice, budget.check(self._pair(at)[0] for at in indices))
            scores = budget.score(map(self._pair, indices))
            if budget.spent(scores) > 1:
                for at, result in enumerate(results):
                    result.verdict = "fault" if budget.spent(budget.score([self._pair(at)])) > 1 else result.verdict
                miss = f"{other} misses the budget of {budget} by {cause} alone: it has {scores_text(scores)}."
                yield from self._ranked(index, alignment, budget, miss)
                return
            summary += f" That meets the budget of {budget}."
        elif error > PLAINLY_WRONG:
            yield events.Doubt(
                f"No node of {other} is wrong, but {cause} moves its outputs by {error_text(error)}. "
                "Give a budget, such as --accuracy l2=1e-2, to rank the places by what they cost."
            )
        yield from self._table(index, alignment)
        caveats = self._frozen_caveats()
        yield from map(events.Doubt, caveats if self._eager and self._eager.traced else ())
        yield events.Agreement(summary, caveats)

    def _frozen_caveats(self) -> list[str]:
        names = [_module_text(name) for name in (self._eager.unvaried() if self._eager else ())]
        caveat = (
            f"A Python value or an `if` depends on the data in {first_few(names, 4)}, and only one outcome was tried. "
            "Tracing keeps that of its example, so check with arguments that give another."
        )
        return [caveat] if names else []

    def _ranked(self, index: int, alignment: Alignment, budget: Budget, miss: str) -> Events:
        yield events.Miss(miss)
        self._session.progress("Measuring what each place costs")
        costs, expected = costliest(alignment, budget, _MOST_RANKED), self._pair(index)[0]
        texts = [
            f"{sentences.loss(cost.place)} {node_text(cost.place.cause.ref())}, which alone gives "
            f"{scores_text(budget.score([(expected, cost.outputs)]))}"
            for cost in costs
        ]
        groups = [[cost.place] for cost in costs[:_RANKED_WITH_REPRO]]
        findings = []
        for number, (group, text) in enumerate(zip(groups, texts, strict=False), 1):
            summary = f"{miss} The costliest place is {text}." if number == 1 else f"Next is {text}."
            findings.append(self._finding(alignment, number, group, summary, []))
        for finding in findings[-1:]:
            finding.notes += [f"Place {rank}: {text}." for rank, text in enumerate(texts, 1)][len(findings) :]
        yield from self._table(index, alignment, groups)
        yield events.Findings(findings)

    def _table(self, index: int, alignment: Alignment, groups: Sequence[Sequence[Place]] = ()) -> Events:
        yield events.Table(diff_rows(alignment, groups), self._cases.names[index])
        if len(self._cases) > 1:
            yield events.Notice(f"The table is of sample {index + 1:,} of {len(self._cases):,}.")
        yield events.Notice(sentences.coverage(alignment))

    def _finding(
        self, alignment: Alignment, number: int, group: Sequence[Place], summary: str, notes: list[str]
    ) -> Finding:
        place, folder = group[0], f"finding-{number}"
        verified = write_pair(alignment, place, self._task.directory / folder)
        lost = place.blame != "backend" or not place.match.pinned
        return Finding(
            place.kind,
            place.cause.ref() if place.narrowed else None,
            None,
            summary,
            f"{folder}/{REPRO}",
            verified,
            blame=place.blame,
            notes=notes,
            message=place.stretch.run.failure,
            nodes=[node.ref() for node in place.stretch.nodes if node.op_type != "Constant"],
            also=[item.cause.ref() for item in group[1:]],
            category="precision" if lost else "export",
            counterpart=place.match.partner,
        )


def _module_text(name: str) -> str:
    return f"`{printable(name)}`" if name else "the module's own `forward`"


def _labels(task: Task) -> tuple[str, str]:
    if not isinstance(task.good, Path):
        return "the PyTorch module", "The export"
    paths = task.good, task.model
    good, other = (quoted(path.name if task.good.name != task.model.name else str(path)) for path in paths)
    return good, other


def _doubt(parting: Parting) -> str | None:
    """Why a sample on which no place is wrong still proves nothing."""
    alignment = parting.alignment
    for side in (alignment.good, alignment.other):
        if unknown := [node.name for node in side.graph.ancestors(alignment.ends) if node in side.uncheckable_nodes]:
            return (
                f"All else matches, but {listing(unknown, 4)} could not be compared: "
                "ONNX Runtime cannot run such nodes here, or they are random."
            )
    for place in parting.undecided:
        return (
            f"The two differ at {sentences.where(place)}, where rounding is magnified so much "
            "that a fault can be neither shown nor ruled out."
        )
    if parting.more:
        return "The outputs differ, and the search ended before it found a node to blame."
    for name in alignment.ends:
        value = alignment.good.lookup(name)
        if not value.is_tensor:
            return f"The output {quoted(name)} is no tensor, so it could not be compared."
        if not value.data.size or (value.is_float and not np.isfinite(value.data).any()):
            return f"The output {quoted(name)} has no finite value on this data. Give real data with --input."
    return None if alignment.ends else "The model computes none of its outputs, so there is nothing to compare."
