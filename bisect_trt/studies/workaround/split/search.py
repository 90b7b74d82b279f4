"""Check each engine of a split on the backend, and move what still fails to ONNX Runtime until all pass."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from ....core.results import Workaround
from ....core.text import listing
from ....model.case import Case, Profile, Shape
from ....model.graph import Graph, Node
from ....model.spec import TensorSpec
from ....model.values import Value
from ....probe.bench import Bench
from ....probe.comparison import worst
from ....probe.outcome import Probe
from ....probe.request import Request
from ....probe.variant import Variant
from ....reference.kernels import CannotRun
from ....reference.precision import Precision
from ....reference.recording import Recording
from ....remedies.tensors import RecordedTensors, profile_corners
from .handback import PartModel, config_of, hand_back
from .partition import Partition, Stage

# After this many failures, an engine that fails is given up whole.
_MOST_SEARCHED_FAILURES = 8


def split_workaround(
    bench: Bench,
    variant: Variant,
    left_out: Collection[Node],
    samples: Sequence[Case],
    directory: Path,
    build_only: bool,
) -> Workaround | None:
    """`variant` is the model as repaired so far, `left_out` its nodes that nothing repairs, and `samples` the user's.

    None if the parts do not compute what the user's model does.
    """
    bench = bench.with_config(variant.config)
    try:
        search = _Search(bench, variant, samples, build_only)
        left_out = search.settle(left_out)
        if not search.equals_original():
            return None
    except CannotRun:
        return None
    parts = [search.part(stage) for stage in search.partition.stages]
    workaround = hand_back(bench, variant, parts, left_out, directory, repaired=variant.graph is not samples[0].graph)
    workaround.changes += search.doubts
    workaround.tried = search.tried
    workaround.checked = "run" if search.ran else "build"
    workaround.verified = (search.ran or build_only) and not search.doubts
    return workaround


class _Search:
    def __init__(self, bench: Bench, variant: Variant, samples: Sequence[Case], build_only: bool) -> None:
        self.tried: list[str] = []
        self._bench = bench
        self._variant = variant
        self._samples = samples
        self._corners = profile_corners(samples[0], bench.reference)
        self._build_only = build_only
        self._first = bench.record(variant.on(samples[0]))
        self._shapes = [_shapes_of(recording) for recording in self._recordings()]
        self._passed: dict[tuple[Stage, int], Probe] = {}

    def settle(self, left_out: Collection[Node]) -> list[Node]:
        """Find a partition whose engines all pass. Returns the nodes that TensorRT must not get."""
        graph, cutter = self._variant.graph, self._bench.cutter(self._first)
        tensors = RecordedTensors(self._first, self._bench.reference)
        left_out = set(left_out)
        while True:
            self.partition = Partition(cutter, tensors, left_out)
            moved = next(self._failures(left_out), None)
            if moved is None:
                return graph.ordered(left_out)
            left_out.update(moved)

    def part(self, stage: Stage) -> PartModel:
        graph = self.partition.graph(stage.nodes)
        return PartModel(graph, stage.is_engine, self._profile(graph) if stage.is_engine else {})

    @property
    def ran(self) -> bool:
        return self._bench.runtime.can_run and all(probe.result.status == "ran" for probe in self._proofs())

    @property
    def doubts(self) -> list[str]:
        """Why the checks prove less than they should."""
        unclear = "Rounding is too large in an engine to tell right from wrong."
        doubts = [probe.doubt or unclear for probe in self._proofs() if not probe.passed]
        borrowed = self._bench.reference.kernels.borrowed
        outside = [node for stage in self.partition.stages if not stage.is_engine for node in stage.nodes]
        if unknown := [n.name for n in outside if n in self._first.unsupported_nodes or n.op_type in borrowed]:
            doubts.append(
                f"The ONNX Runtime of the reference cannot run {listing(unknown)}. The parts need one that can: "
                "a later version, another provider, or the operator's own library."
            )
        return list(dict.fromkeys(doubts))

    def equals_original(self) -> bool:
        """Whether the chain of parts gives the user's outputs on the reference, wherever that can repeat them."""
        if self._first.unsupported_nodes:
            return True
        judge = dataclasses.replace(self._bench.judge, precision=Precision(), tolerance=None)
        graphs = [self.partition.graph(stage.nodes) for stage in self.partition.stages]
        drawn = {name for node in self._variant.graph.descendants(self._first.random) for name in node.outputs}
        for sample in self._cases():
            values = {name: Value.of(array) for name, array in self._variant.on(sample).feeds.items()}
            for graph in graphs:
                known = values | {name: Value.of(array) for name, array in graph.weights.items()}
                values |= judge.rounding.evaluate(graph, graph.nodes, known.__getitem__, graph.output_names)
            outputs = {name: values[name].data for name in self._variant.graph.output_names if name not in drawn}
            if worst(judge.compare(sample).rate(outputs)) > 1:
                return False
        return True

    def _cases(self) -> Iterator[Case]:
        return itertools.chain(self._samples, self._corners)

    def _recordings(self) -> Iterator[Recording]:
        yield self._first
        for case in itertools.islice(self._cases(), 1, None):
            yield self._bench.record(self._variant.on(case))

    def _proofs(self) -> list[Probe]:
        return [probe for (stage, _), probe in self._passed.items() if stage in self.partition.stages]

    def _failures(self, left_out: Collection[Node]) -> Iterator[Sequence[Node]]:
        """The nodes to move, for each engine that fails. Each gets the reference's values for its inputs."""
        engines = [stage for stage in self.partition.stages if stage.is_engine]
        for index, recording in enumerate(self._recordings()):
            for number, stage in enumerate(engines):
                if (stage, index) in self._passed:
                    continue
                self._bench.progress(f"Checking engine {number + 1} of {len(engines)} of the split model")
                probe = self._probe(stage, recording, slot=f"part-{number}")
                if probe.failure is not None:
                    moved = self._to_blame(stage, recording, probe, left_out)
                    reason = f"an engine still fails ({probe.failure.kind})"
                else:
                    moved, reason = self._shaped_by_values(probe), "an engine would be built for one value of a size"
                if moved:
                    self.tried.append(f"A split with {listing(node.name for node in moved)} on TensorRT: {reason}.")
                    yield moved
                # Only the verdict is kept, since the case and the comparison hold the part's tensors.
                self._passed[stage, index] = dataclasses.replace(
                    probe, case=self._first.case, comparison=None, actual={}
                )

    def _probe(self, stage: Stage, recording: Recording, slot: str = "") -> Probe:
        part = self.part(stage)
        feeds = {info.name: recording.lookup(info.name).narrow() for info in part.graph.inputs}
        case, config = Case(part.graph, feeds, part.profile), config_of(part.graph, self._variant.config)
        checkable = not self._build_only and self._first.uncheckable_nodes.isdisjoint(stage.nodes)
        request = Request.of(case, config, until="run" if checkable else "build", keep=bool(slot), slot=slot)
        return self._bench.assess(case, self._bench.subject.run(request))

    def _profile(self, graph: Graph) -> Profile:
        """The user's own bounds, and for each tensor between parts the range of the shapes that it was seen with."""
        given = self._first.case.profile
        profile = {}
        for spec in map(TensorSpec.of, graph.inputs):
            shapes = [seen[spec.name] for seen in self._shapes]
            if spec.name in given:
                profile[spec.name] = given[spec.name]
            elif spec.dynamic and len(set(map(len, shapes))) == 1:
                sizes = list(zip(*shapes, strict=True))
                profile[spec.name] = tuple(map(min, sizes)), shapes[0], tuple(map(max, sizes))
        return profile

    def _shaped_by_values(self, probe: Probe) -> list[Node]:
        """The readers of tensors from other parts whose values, as TensorRT found, decide a shape."""
        graph = probe.case.graph
        names = [graph.inputs[index].name for index in probe.result.shape_inputs]
        return [node for name in names if name in self._variant.graph.producer for node in graph.consumers[name]]

    def _to_blame(self, stage: Stage, recording: Recording, probe: Probe, left_out: Collection[Node]) -> Sequence[Node]:
        """The node that the parser names, or else the last of the shortest beginning of the stage that fails.

        The second refusal of one form stands for all nodes of that form.
        """
        if len(self.tried) >= _MOST_SEARCHED_FAILURES:
            return stage.nodes
        assert probe.failure is not None
        if (rejected := probe.failure.rejected) is not None:
            alike = [node for node in self._variant.graph.nodes if node.signature == rejected.signature]
            return [rejected] if set(alike).isdisjoint(left_out) else alike

        def fails(last: int) -> bool:
            return self._probe(Stage(stage.nodes[: last + 1], True), recording).failure is not None

        return [stage.nodes[bisect.bisect_left(range(len(stage.nodes) - 1), True, key=fails)]]


def _shapes_of(recording: Recording) -> Mapping[str, Shape]:
    return {name: array.shape for name, array in recording.case.feeds.items()} | recording.values.shapes
