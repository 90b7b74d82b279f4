"""Whether a changed model is a cure: equal to the original on the reference, and then right on the backend."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ...compare.power import CLOSE
from ...config.build import BuildConfig
from ...core.text import error_text, quoted, shape_text
from ...model.case import Case
from ...model.graph import Graph
from ...model.save import to_model
from ...probe.bench import Bench
from ...probe.comparison import Comparison, Judge, worst
from ...probe.outcome import Probe
from ...probe.request import Request
from ...reference.kernels import CannotRun
from ...reference.precision import Precision
from ...remedies.hold_random_values import hold_random_values
from ...remedies.tensors import RecordedTensors
from .local_errors import equal_locally

_MOST_NOTES = 4


class NotEqual(Exception):
    """The changed model does not compute what the original does."""


class Checks:
    """`first` shows the fault, and `corners` are the ends of its profile. `samples` may be many, and read on demand."""

    def __init__(
        self,
        bench: Bench,
        tensors: RecordedTensors,
        first: Case,
        corners: Sequence[Case] = (),
        samples: Sequence[Case] = (),
    ) -> None:
        self._bench = bench
        self._tensors = tensors
        self._first = first
        self._corners = corners
        self._samples = samples if len(samples) > 1 else ()
        self._comparisons: dict[tuple[Case, Judge], Comparison] = {}

    def possible(self) -> bool:
        """Whether the reference has a result that can be repeated."""
        held = self._held(self._first)
        return not (self._tensors.recording if held is self._first else self._bench.record(held)).uncheckable_nodes

    def check(self, graph: Graph, config: BuildConfig, tries: int, **request: Any) -> tuple[Probe, list[str]]:
        """The first probe that does not pass, or else the first sample's, and notes on how the outputs changed.

        Raises NotEqual. The other samples are read only once the first has passed.
        """
        bench, case = self._bench.with_config(config), with_graph(self._first, graph)
        errors: dict[str, float] = {}
        notes = self._on_reference(graph, [self._first, *self._corners], errors)
        held = self._held(case).graph

        def run(original: Case, **changes: Any) -> Probe:
            changed = with_graph(original, held)
            result = bench.subject.run(Request.of(changed, config, **(request | changes)))
            comparison = self._compare(changed if notes else original, bench.judge) if result.status == "ran" else None
            return bench.assess(with_graph(original, graph), result, comparison)

        # With random values held, results can be judged. But it is the real model that has to build and run.
        real = None if held is graph else bench.subject.run(Request.of(case, config, **request))
        if real is not None and real.status != "ran":
            probe = bench.assess(case, real)
        else:
            probe = run(self._first, keep=bool(self._samples))
            again = (run(self._first, cached=False) for _ in range(tries - 1))
            probe = next((other for other in itertools.chain([probe], again) if not other.passed), probe)
            probe.result = real if real is not None and probe.passed else probe.result
        for sample in self._samples if probe.passed else ():
            notes += self._on_reference(graph, [sample], errors)
            if probe.result.status == "ran" and not (other := run(sample, keep=True, timed=False, runs=2)).passed:
                return other, notes
        return probe, [*list(dict.fromkeys(notes))[:_MOST_NOTES], *_magnified(errors)]

    def _on_reference(self, graph: Graph, cases: list[Case], errors: dict[str, float]) -> list[str]:
        """An output may gain or lose axes of size 1, and the result says for which inputs it does.

        `errors` keeps the furthest that each output has been from the original's.
        """
        judge, notes = dataclasses.replace(self._bench.judge, precision=Precision(), tolerance=None), []
        for case in () if graph is self._first.graph else cases:
            inputs = ", ".join(f"{quoted(name)} of {shape_text(array.shape)}" for name, array in case.feeds.items())
            comparison = self._compare(case, judge)
            try:
                if case is self._first and graph.weight_bytes < 2**30:
                    onnx.checker.check_model(to_model(graph))
                results = judge.compare(changed := self._held(with_graph(case, graph))).expected
            except (CannotRun, onnx.checker.ValidationError) as error:
                raise NotEqual(f"the rewritten model does not run for {inputs}.") from error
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

    def _compare(self, case: Case, judge: Judge) -> Comparison:
        """Every remedy is held against the same few cases, so their reference and noise runs are kept."""
        comparison = self._comparisons.get((case, judge)) or judge.compare(self._held(case))
        if case is self._first or case in self._corners:
            self._comparisons[case, judge] = comparison
        return comparison

    def _held(self, case: Case) -> Case:
        known = [node for node in case.graph.nodes if self._tensors.knows(node)]
        return with_graph(case, hold_random_values.apply(case.graph, known, self._tensors) or case.graph)


def with_graph(case: Case, graph: Graph) -> Case:
    if graph is case.graph:
        return case
    names = [info.name for info in graph.inputs]
    return Case(
        graph, {name: case.feeds[name] for name in names}, {n: case.profile[n] for n in names if n in case.profile}
    )


def problem(probe: Probe) -> str:
    """Why a probe is no proof of a cure, if it is not."""
    if probe.failure is not None:
        return f"it still fails ({probe.failure.kind})."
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
