"""The model as it has been repaired so far, on the sample that is being looked at."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...data.dataset import Dataset
from ...model.case import Case
from ...model.graph import Node
from ...probe.bench import Bench
from ...probe.evaluation import Evaluation
from ...probe.fault import Fault
from ...probe.outcome import Probe
from ...probe.variant import Variant
from ...reference.recording import Recording
from ...remedies.tensors import RecordedTensors
from ..precision.route import PrecisionRoute
from .shapes import corners


@dataclass(frozen=True, eq=False)
class Stage:
    """A variant, with its tensors on one sample."""

    variant: Variant
    recording: Recording
    bench: Bench

    @cached_property
    def tensors(self) -> RecordedTensors:
        return RecordedTensors(self.recording, self.bench.reference)

    def after(self, variant: Variant) -> Stage:
        bench, old = self.bench.with_config(variant.config), self.recording
        same = variant.graph is old.graph
        return Stage(variant, old if same else bench.record(variant.on(old.case), like=old), bench)


class Draft:
    """`original` is the user's own model. `held` has the flags of a precision plan, while a fault beneath it is sought.

    `version` grows with each change, and so says whether there is anything new to look at. `only_refusals` says that
    no node was left out for wrong results.
    """

    def __init__(self, bench: Bench, recording: Recording, cases: Dataset, runs: bool) -> None:
        self.stage = self.original = Stage(Variant(recording.graph, bench.config), recording, bench)
        self.sample = recording.case
        self.cases = cases
        self.until = "run" if runs else "build"
        self.held: Variant | None = None
        self.version = 0
        self.only_refusals = True
        self._left_out: set[str] = set()
        self._route: PrecisionRoute | None = None
        self._evaluation: Evaluation | None = None

    @property
    def variant(self) -> Variant:
        return self.stage.variant

    @cached_property
    def corners(self) -> list[Case]:
        return corners(self.original.recording.case, self.original.bench.reference)

    def advance(self, stage: Stage) -> None:
        first = self.stage is self.original
        self.stage, self.held, self._route = stage, None, None
        self.version += 1
        # Each sample may be valid where a corner of their common range is not, and no builder takes such a profile.
        if first and self.cases.widened and len(self.corners) < 3 and self.cases.pin():
            self.look_at(self.cases.case(self.sample.feeds))

    def look_at(self, sample: Case) -> None:
        self.sample = sample
        self.stage = dataclasses.replace(self.stage, recording=self.stage.bench.record(self.variant.on(sample)))
        self.version += 1

    def hold(self, variant: Variant) -> None:
        self.held = variant
        self.version += 1

    def leave_out(self, faults: Sequence[Fault]) -> None:
        """For faults that nothing repairs. Their nodes are known by their results, whose names rewrites keep."""
        names = {name for fault in faults for node in fault.anchors(self.variant.graph) for name in node.outputs}
        self.version += not names <= self._left_out
        self._left_out |= names
        self.only_refusals &= all(fault.failure.gave_no_output for fault in faults)

    def left_out(self, variant: Variant | None = None) -> list[Node]:
        nodes = (variant or self.variant).graph.nodes if self._left_out else ()
        return [node for node in nodes if not self._left_out.isdisjoint(node.outputs)]

    def route(self) -> PrecisionRoute | None:
        """The study of its precision, if it is in 16 bits or has a budget."""
        if self._route is None and self.until == "run":
            self._route = PrecisionRoute.of(self.stage.bench, self.variant.on_all(self.cases), self.stage.recording)
        return self._route

    def evaluate(self, variant: Variant) -> Evaluation:
        """The whole model on the sample. The last one is kept, since a remedy's trial may be the next round's build."""
        known, bench = self._evaluation, self.stage.bench
        key = variant.graph, variant.config, self.sample
        if known is None or (known.variant.graph, known.variant.config, known.samples[0]) != key:
            known = bench.evaluate(variant, [self.sample], until=self.until, inspect=bench.runtime.is_tensorrt)
        self._evaluation = known
        return known

    def probe(self, variant: Variant) -> Probe:
        """A variant on the sample, without the nodes that are known to fail."""
        if nodes := self.left_out(variant):
            stage = self.stage.after(variant)
            if (rest := stage.bench.cutter(stage.recording).without(nodes)) is not None:
                return stage.bench.check(rest, until=self.until)
        return self.evaluate(variant).probe(0)
