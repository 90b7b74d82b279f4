"""The whole model on all samples. Every study that asks whether a variant is right asks here."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..backends.result import Result
from ..compare.accuracy import Outputs, Scores
from ..model.case import Case
from ..model.values import widen
from .outcome import Probe
from .prober import PendingResult
from .request import Request
from .variant import Variant

if TYPE_CHECKING:
    from .bench import Bench


class Evaluation:
    """One engine serves all samples, and each runs when it is first asked for. Results stay on disk.

    The samples are those of the user's own model, so a variant is held to what that computes.
    """

    def __init__(self, bench: Bench, variant: Variant, samples: Sequence[Case], want: Mapping[str, Any]) -> None:
        self.bench = bench
        self.variant = variant
        self.samples = samples
        self._want = {"keep": True, **want}
        self._results: dict[int, Result] = {}
        self._started: tuple[int, PendingResult] | None = None

    def request(self, index: int, **want: Any) -> Request:
        return Request.of(self.variant.on(self.samples[index]), self.variant.config, **(self._want | want))

    def start(self, index: int = 0) -> PendingResult:
        """Where builds overlap, this returns while the engine builds. Otherwise the result is there on return."""
        if index in self._results:
            return PendingResult(lambda: self._results[index])
        if self._started is None or self._started[0] != index:
            self._finish()
            self._started = index, self.bench.subject.start(self.request(index))
        return self._started[1]

    def result(self, index: int = 0) -> Result:
        if index not in self._results:
            self.start(index)
            self._finish()
        return self._results[index]

    def take(self, index: int) -> Result:
        """The result, which is not kept, so that the sample runs again if it is asked for. A failed build is kept."""
        return self._results.pop(index) if self.result(index).status == "ran" else self._results[index]

    def adopt(self, index: int, result: Result) -> None:
        """Take a result that was got elsewhere, such as a failed build that would fail again."""
        self._results[index] = result

    def _finish(self) -> None:
        if self._started is not None:
            self._results[self._started[0]] = self._started[1].result
            self._started = None

    def results(self) -> Iterator[Result]:
        """Each sample's, up to the first that did not run."""
        for index in range(len(self.samples)):
            yield self.result(index)
            if self.result(index).status != "ran":
                return

    def outputs(self, index: int) -> Outputs:
        return {name: widen(array) for name, array in self.result(index).outputs.items()}

    def probe(self, index: int) -> Probe:
        sample, result = self.samples[index], self.result(index)
        probe = self.bench.assess(sample if result.status == "ran" else self.variant.on(sample), result)
        return dataclasses.replace(probe, case=self.variant.on(sample))

    @property
    def ran(self) -> bool:
        return all(result.status == "ran" for result in self.results())

    @cached_property
    def scores(self) -> Scores | None:
        """How the outputs do by the judge's budget, against the bench's truth. None unless every sample ran."""
        budget, truth, config = self.bench.judge.budget, self.bench.truth, self.variant.config
        if budget is None or not self.ran:
            return None
        expected = (truth.run(Request.of(sample, config)).outputs for sample in self.samples)
        return budget.score(zip(expected, map(self.outputs, range(len(self.samples))), strict=True))

    def latency(self, index: int = 0) -> float | None:
        """In seconds. Ask once no build is using the GPU, and before another engine takes this one's place."""
        if self.result(index).status != "ran":
            return None
        return self.bench.subject.run(self.request(index, runs=200, timed=True)).latency
