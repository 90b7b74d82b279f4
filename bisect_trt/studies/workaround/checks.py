"""Whether a changed model is a cure: equal to the original on the reference, and then right on the backend."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ...compare.metrics import relative_error
from ...compare.power import CLOSE
from ...core.text import error_text, quoted, shape_text
from ...model.case import Case
from ...model.graph import Graph
from ...model.save import tensor_info, to_model
from ...probe.bench import Bench
from ...probe.comparison import Comparison, Judge, worst
from ...probe.outcome import Probe
from ...probe.turns import Turns
from ...probe.variant import Variant, with_graph
from ...reference.kernels import CannotRun
from ...reference.precision import Precision
from ...remedies.hold_random_values import hold_random_values
from ...remedies.tensors import RecordedTensors
from ..locate.uncheckable import implausible
from .local_errors import equal_locally
from .shapes import takes

_MOST_NOTES = 4
_FEW_SAMPLES = 4
_FP32_ROUNDING = 1e-5


class NotEqual(Exception):
    """The changed model does not compute what the original does."""


class Checks:
    """`first` shows the fault, and `shapes` has its data at other shapes. `samples` may be many, and read on demand."""

    def __init__(
        self,
        bench: Bench,
        tensors: RecordedTensors,
        first: Case,
        shapes: Sequence[Case] = (),
        samples: Sequence[Case] = (),
    ) -> None:
        self._bench = bench
        self._tensors = tensors
        self._first = first
        self._shapes = shapes
        self._samples = samples
        self._comparisons: dict[Case, Comparison] = {}
        self._reshapes = False

    def possible(self) -> bool:
        """Whether the reference has a result that can be repeated."""
        held = self._held(self._first)
        return not (self._tensors.recording if held is self._first else self._bench.record(held)).uncheckable_nodes

    def on_reference(self, graph: Graph, every_sample: bool = False) -> list[str]:
        """Raises NotEqual, or returns notes on how the outputs changed. Shapes that the graph refuses are left out."""
        errors: dict[str, float] = {}
        count = len(self._samples) if every_sample else min(len(self._samples), _FEW_SAMPLES)
        others = map(self._samples.__getitem__, range(count if len(self._samples) > 1 else 0))
        cases = itertools.chain([self._first], (case for case in self._shapes if takes(graph, case)), others)
        if graph is not self._first.graph and not _is_valid(graph) and _is_valid(self._first.graph):
            raise NotEqual("the rewritten model is not valid ONNX.")
        notes = self._on_reference(graph, cases, errors)
        self._reshapes = bool(notes)
        return [*list(dict.fromkeys(notes))[:_MOST_NOTES], *_magnified(errors)]

    def on_backend(self, variant: Variant, cases: Sequence[Case], tries: int, **want: Any) -> tuple[Probe, Case]:
        """The first probe that does not pass, or else the one that shows most, and its case. Ask the reference first.

        As in the check of the user's own model, each case runs after the one before it.
        """
        bench, real = self._bench, variant.on(cases[0])
        held = Variant(self._held(real).graph, variant.config)
        # With random values held, results can be judged. But it is the real model that has to build and run.
        if held.graph is not variant.graph:
            evaluation = bench.evaluate(variant, cases, **want)
            if evaluation.result().status != "ran":
                return evaluation.probe(0), cases[0]
            if doubt := implausible(bench.record(real), evaluation.result()):
                return Probe(real, evaluation.result(), doubt=doubt), cases[0]
        # An output that has gained an axis can only be compared with the changed model's own.
        truth = held if self._reshapes else Variant(self._held(self._first).graph, variant.config)
        turns, afresh = Turns(), want | {"keep": False, "cached": False}

        def run(case: Case, want: dict[str, Any]) -> tuple[Probe, Case]:
            probe = bench.evaluate(held, [truth.on(case)], **want).probe(0)
            turns.note(dataclasses.replace(case, graph=held.graph), probe.result)
            return probe, case

        best = run(cases[0], want)
        count = len(cases) if best[0].result.status == "ran" else 0
        others = (run(turns.next(cases[at]), want) for at in range(1, count))
        for found in itertools.chain([best], others, (run(cases[0], afresh) for _ in range(tries - 1))):
            if not found[0].passed:
                return found
            best = found if len(found[0].blank) < len(best[0].blank) else best
        return best

    def _on_reference(self, graph: Graph, cases: Iterable[Case], errors: dict[str, float]) -> list[str]:
        """An output may gain or lose axes of size 1, and the result says for which inputs it does.

        `errors` keeps the furthest that each output has been from the original's.
        """
        judge, notes = dataclasses.replace(self._bench.judge, precision=Precision(), tolerance=None), []
        for case in () if graph is self._first.graph else cases:
            inputs = ", ".join(f"{quoted(name)} of {shape_text(array.shape)}" for name, array in case.feeds.items())
            comparison = self._compare(case, judge)
            try:
                results = judge.compare(changed := self._held(with_graph(case, graph))).expected
            except CannotRun as error:
                raise NotEqual(f"the rewritten model does not run for {inputs}.") from error
            if not self._same_sequences(case, changed, comparison.expected.keys()):
                raise NotEqual(f"it changes the model's results for {inputs}.")
            reshaped = _like(results, comparison.expected)
            judgements = comparison.rate(reshaped)
            if worst(judgements) > 1:
                raise NotEqual(f"it changes the model's results for {inputs}.")
            powerless = any(found.powerless for found in judgements.values())
            if powerless and not equal_locally(changed, self._bench.record(self._held(case)), judge.rounding):
                raise NotEqual(
                    f"it changes some tensors for {inputs}, and the outputs cannot show whether that matters."
                )
            errors |= {name: max(found.error, errors.get(name, 0)) for name, found in judgements.items()}
            notes += [
                f"For {inputs}, the output {quoted(name)} now has the shape {shape_text(results[name].shape)} "
                f"instead of {shape_text(array.shape)}. Its values are the same."
                for name, array in reshaped.items()
                if array.shape != results[name].shape
            ]
        return notes

    def _same_sequences(self, case: Case, changed: Case, tensors: Collection[str]) -> bool:
        """An output that is a sequence may have become one tensor, with the items along its first axis."""
        names = [name for name in case.graph.output_names if name not in tensors]
        before, after = (self._bench.reference.outputs(each) if names else {} for each in (self._held(case), changed))
        pairs = [
            [[] if side[name].data is None else list(side[name].data) for side in (before, after)] for name in names
        ]
        return all(
            len(old) == len(new)
            and all(relative_error(a, np.asarray(b)) < _FP32_ROUNDING for a, b in zip(old, new, strict=True))
            for old, new in pairs
        )

    def _compare(self, case: Case, judge: Judge) -> Comparison:
        """Every remedy is held against the same few cases, so their reference and noise runs are kept."""
        comparison = self._comparisons.get(case) or judge.compare(self._held(case))
        if case is self._first or case in self._shapes:
            self._comparisons[case] = comparison
        return comparison

    def _held(self, case: Case) -> Case:
        known = [node for node in case.graph.nodes if self._tensors.knows(node)]
        return with_graph(case, hold_random_values.apply(case.graph, known, self._tensors) or case.graph)


def _is_valid(graph: Graph) -> bool:
    """The checker would look for the files of large weights, so those are shown to it as inputs."""
    infos = [tensor_info(name, array.dtype, array.shape) for name, array in graph.weights.items()]
    model = to_model(dataclasses.replace(graph, inputs=[*graph.inputs, *infos], weights={}))
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError:
        return False
    return True


def problem(probe: Probe) -> str:
    """Why a probe is no proof of a cure, if it is not."""
    if probe.failure is not None:
        return f"it still fails ({probe.failure.kind})."
    if not (probe.passed or probe.doubt or probe.judgements):
        return "no output is a tensor, so nothing could be compared."
    return "" if probe.passed else probe.doubt or "rounding is too large here to tell right from wrong."


def _magnified(errors: Mapping[str, float]) -> list[str]:
    """Equal but for rounding can be far from equal, and the user has to be told."""
    name = max(errors, key=errors.__getitem__, default=None)
    if name is None or errors[name] <= CLOSE:
        return []
    return [
        f"On the reference, the output {quoted(name)} is off the original's by {error_text(errors[name])}. This model "
        "magnifies rounding so much that rounding alone can do that, so check the results that matter to you."
    ]


def _like(results: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The results, in the expected shapes where only axes of size 1 differ."""
    return {
        name: array.reshape(expected[name].shape) if array.squeeze().shape == expected[name].squeeze().shape else array
        for name, array in results.items()
        if name in expected
    }
