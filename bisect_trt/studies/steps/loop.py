"""The loop as the reference runs it. Each of its steps is an ordinary sample, with the right state among its feeds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ...compare.accuracy import Outputs
from ...core.count import report_count
from ...core.errors import InputError
from ...core.text import printable, quoted, shape_text
from ...data import Sample
from ...data.dataset import Dataset
from ...data.load import StoredSample
from ...data.shapes import fits
from ...model.case import Case, Profile
from ...model.values import Value
from ...probe.bench import Bench
from ...probe.request import Request
from ...reference.store import Store
from .carry import Carry

_DEFAULT_STEPS = 16
# A search runs each sample many times, so it gets as many steps as amount to this many bytes of weights.
_SEARCH_BYTES = 2**31
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 16


@dataclass(frozen=True)
class Step:
    """`number` counts from 1 in each text. `sample` is the index of the user's prompt or frame."""

    number: int
    sample: int
    name: str
    previous: Step | None = field(compare=False, repr=False)


class Loop:
    """Runs the bench's truth for `count` steps of each prompt, or over the frames. Tensors past the budget go to disk.

    `profile` covers every step, so that one engine serves them all.
    """

    def __init__(self, bench: Bench, cases: Dataset, carry: Carry, count: int | None) -> None:
        self.graph, self.carry = cases.graph, carry
        self.texts = len(cases) if carry.language else 1
        self.count = count or (_DEFAULT_STEPS if carry.language or len(cases) == 1 else len(cases))
        self.steps: list[Step] = []
        self._cases = cases
        self._store = Store(bench.scratch, bench.budget // 8)
        self._keys: dict[tuple[Step, str], dict[str, str]] = {}
        for text in range(self.texts):
            self._run(bench, text)
        self._all = cases.with_samples([self._stored(step) for step in self.steps])
        self.profile: Profile = self._all.profile or {}
        if carry.language:
            self.profile |= carry.language.consistent(self._all.widened, self._all.shapes)

    def notices(self) -> Iterator[str]:
        frames = len(self._cases)
        if self.carry.language:
            yield str(self.carry.language)
        elif frames > 1:
            yield f"The {frames:,} samples are the frames of one loop, in order, and only its first state is read."
            if self.count != frames:
                fate = "the last frames were not run" if self.count < frames else "the frames were repeated"
                yield f"With --steps {self.count}, {fate}."

    def expected(self, step: Step) -> Outputs:
        return self._get(step, "outputs")

    def case(self, step: Step, earlier: Outputs | None = None) -> Case:
        """The step on the state in the `earlier` outputs, which by default are the reference's."""
        return self._all.case(self._feeds(step, earlier))

    def samples(self, suspects: Mapping[Step, Case] | None = None) -> Dataset:
        """Steps for a search to work on: the `suspects`, and a few more from the first to the last."""
        most = np.clip(_SEARCH_BYTES // (self.graph.weight_bytes + 1), _FEWEST_SAMPLES, _MOST_SAMPLES)
        spread = {self.steps[round(at)] for at in np.linspace(0, len(self.steps) - 1, most)}
        feeds = {step: case.feeds for step, case in (suspects or {}).items()}
        chosen = [step for step in self.steps if step in spread or step in feeds]
        dataset = self._cases.with_samples([self._stored(step, feeds.get(step)) for step in chosen])
        dataset.profile = self.profile
        return dataset

    def _run(self, bench: Bench, text: int) -> None:
        language, step, feeds = self.carry.language, None, self._cases[text].feeds
        for number in range(1, self.count + 1):
            index = text if language else (number - 1) % len(self._cases)
            name = self._cases.names[index]
            where = "" if len(self._cases) == 1 else f" of {name}" if language else f" ({name})"
            step = Step(number, index, f"step {number}{where}", step)
            report_count(bench.progress, "Running the loop on the reference", len(self.steps), self.texts * self.count)
            if step.previous is not None:
                earlier = self.expected(step.previous)
                feeds = feeds | language.advance(feeds, earlier) if language else self._cases[index].feeds
                feeds = self._fitting(feeds | self.carry.state(earlier), step)
            result = bench.truth.run(Request.of(Case(self.graph, feeds), bench.config))
            if result.status != "ran":
                raise InputError(
                    f"ONNX Runtime cannot run {printable(step.name)}, at {result.message}\n"
                    "There is no right answer to compare with. Check --carry and the data, or give fewer --steps."
                )
            self.steps.append(step)
            fresh = {name: feeds[name] for name in feeds if number == 1 or name not in self.carry.sources}
            self._put(step, "feeds", fresh)
            self._put(step, "outputs", result.outputs)

    def _fitting(self, feeds: dict[str, np.ndarray], step: Step) -> dict[str, np.ndarray]:
        for name, spec in self.carry.specs.items():
            if not fits(feeds[name].shape, spec):
                raise InputError(
                    f"At {printable(step.name)}, {quoted(name)} would get the shape {shape_text(feeds[name].shape)}, "
                    f"but the model has {shape_text(spec.shape)}. Check --carry, or export with that axis dynamic."
                )
        return feeds

    def _feeds(self, step: Step, earlier: Outputs | None = None) -> dict[str, np.ndarray]:
        state = self.carry.state(earlier or self.expected(step.previous)) if step.previous else {}
        feeds = self._get(step, "feeds") | state
        return {spec.name: feeds[spec.name] for spec in self._cases.specs}

    def _stored(self, step: Step, feeds: dict[str, np.ndarray] | None = None) -> StoredSample:
        return StoredSample(step.name, partial(self._sample, step, feeds))

    def _sample(self, step: Step, feeds: dict[str, np.ndarray] | None) -> Sample:
        return Sample(step.name, feeds or self._feeds(step), self._cases.notices[step.sample])

    def _put(self, step: Step, side: str, arrays: Mapping[str, np.ndarray]) -> None:
        keys = self._keys[step, side] = {name: f"{len(self._keys)} {name}" for name in arrays}
        for name, key in keys.items():
            self._store.put(key, Value(arrays[name], arrays[name].dtype))

    def _get(self, step: Step, side: str) -> dict[str, np.ndarray]:
        return {name: self._store[key].data for name, key in self._keys[step, side].items()}
