"""The one place where a case is put to the backend and its result judged."""

from __future__ import annotations

import dataclasses
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from ..compare.comparison import Comparison, Judge, worst
from ..compare.formats import BF16, FP16, Precision
from ..compare.judgement import Judgement
from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.save import is_consistent, tensor_info
from ..model.values import FLOAT32
from ..runtime.backend import Backend, Job
from ..runtime.kernels import CannotRun
from ..runtime.outcome import BREAKDOWNS, Outcome
from ..settings import Settings
from .cutter import Cutter
from .failure import Failure
from .recording import Recording

_MOST_CACHED = 256
_LARGEST_CACHED = 2**23


@dataclass
class Probe:
    """One case's fate. With no `failure` it passed, unless there is a `doubt` or a judgement without power.

    `rate` is the share of this build's runs that were wrong, and `actual` is the result that was judged.
    """

    case: Case
    outcome: Outcome
    failure: Failure | None = None
    doubt: str | None = None
    comparison: Comparison | None = None
    actual: Mapping[str, np.ndarray] = field(default_factory=dict)
    judgements: dict[str, Judgement] = field(default_factory=dict)
    rate: float = 1.0

    @property
    def ratio(self) -> float:
        return worst(self.judgements)

    @property
    def worst_output(self) -> str:
        return max(self.judgements, key=lambda name: (self.judgements[name].ratio, self.judgements[name].error))

    @property
    def wrong(self) -> dict[str, np.ndarray]:
        return {name: self.actual[name] for name, found in self.judgements.items() if found.ratio > 1}

    @property
    def passed(self) -> bool:
        powerless = any(found.powerless for found in self.judgements.values())
        return self.failure is None and self.doubt is None and not powerless


def precision_of(settings: Settings, backend: str) -> Precision:
    return Precision(settings.tf32 and backend != "ort:cpu", BF16 if settings.bf16 else FP16 if settings.fp16 else None)


class Oracle:
    def __init__(
        self,
        backend: Backend,
        judge: Judge,
        settings: Settings,
        scratch: Path,
        budget: int,
        report: Callable[[str], None] = lambda phase: None,
    ) -> None:
        self.backend = backend
        self.judge = judge
        self.settings = settings
        self.scratch = scratch
        self.budget = budget
        self.report = report
        self._cache: OrderedDict[bytes, Probe] = OrderedDict()

    def with_settings(self, settings: Settings, backend: Backend | None = None) -> Oracle:
        backend = backend or self.backend
        judge = dataclasses.replace(self.judge, precision=precision_of(settings, backend.runtime.name))
        return Oracle(backend, judge, settings, self.scratch, self.budget, self.report)

    def record(self, case: Case, adopted: Mapping[str, np.ndarray] | None = None) -> Recording:
        # A few recordings are alive at once, beside the scan's slices and the comparison's own arrays.
        return Recording(case, self.judge.reference, self.scratch, self.budget // 8, adopted)

    def cutter(self, recording: Recording) -> Cutter:
        return Cutter(recording, self.judge, self.backend.runtime.narrows_int64)

    def recut(self, case: Case, dynamic: bool = False) -> Case | None:
        """A rewritten case with its types and shapes stated afresh, or None if the rewrite broke it."""
        try:
            cutter = self.cutter(self.record(case))
        except CannotRun:
            return None
        nodes = case.graph.ancestors(case.graph.output_names)
        cut = cutter.cut(nodes, case.graph.output_names, dynamic)
        return cut if nodes and is_consistent(cut.graph) else None

    def probe(self, case: Case, like: Failure | None = None, again: bool = False) -> Probe:
        """Go only as far as a failure `like` this one needs. `again` builds afresh, whatever is cached."""
        kind = like.kind if like else None
        job = Job(run=kind not in ("parse_error", "build_error"), parse_only=kind == "parse_error", cache=not again)
        judged = like is None or not like.breaks
        key = _digest(case, job, judged) if case.size < _LARGEST_CACHED else None
        if key is not None and key in self._cache and not again:
            return self._cache[key]
        outcome = self.backend.run(case, self.settings, job)
        probe = self.assess(case, outcome, judged=judged)
        if key is not None and not again:
            self._cache[key] = probe
            if len(self._cache) > _MOST_CACHED or sum(p.case.size for p in self._cache.values()) > self.budget // 16:
                self._cache.popitem(last=False)
        return probe

    def assess(self, case: Case, outcome: Outcome, comparison: Comparison | None = None, judged: bool = True) -> Probe:
        if outcome.status in BREAKDOWNS:
            return Probe(case, outcome, Failure.of(outcome, case.graph, self._rejected(case, outcome)))
        if outcome.status != "ran" or not judged:
            return Probe(case, outcome, doubt=outcome.message or None)
        try:
            comparison = comparison or self.judge.compare(case)
        except CannotRun as error:
            return Probe(case, outcome, doubt=f"The reference cannot run {error}")
        rated = [(comparison.rate(actual), actual, count) for actual, count in outcome.variants]
        judgements, actual, _ = max(rated, key=lambda item: worst(item[0]))
        probe = Probe(case, outcome, None, None, comparison, actual, judgements)
        if not judgements:
            probe.doubt = "The model has no tensor among its outputs, so nothing could be compared."
        elif probe.ratio > 1:
            probe.failure = Failure(judgements[probe.worst_output].kind or "mismatch")
            probe.rate = sum(count for found, _, count in rated if worst(found) > 1) / sum(item[2] for item in rated)
        return probe

    def may_lose_range(self, comparison: Comparison) -> bool:
        """Whether these nodes may be computed in fp16, the one format whose range a model can leave."""
        return comparison.coarsest is FP16 or self.settings.fp16

    def is_wrong(self, probe: Probe) -> bool:
        """Whether a case ran, and gave values that are wrong by enough to blame a node for them."""
        return probe.failure is not None and not probe.failure.breaks and probe.ratio >= self.judge.blame_ratio

    def control(self, case: Case, failure: Failure) -> str | None:
        """Why the backend fails even on trivial models in this one's opset, if it does. Then no node is to blame."""
        if "" not in case.graph.opsets:
            return None
        infos = [tensor_info(name, FLOAT32, (1, 4)) for name in "xy"]
        message = None
        # One operator could be the very one at fault.
        for op_type in ("Relu", "Identity"):
            node = Node(onnx.helper.make_node(op_type, ["x"], ["y"], "control"))
            graph = Graph([node], infos[:1], infos[1:], {}, case.graph.header)
            found = self.probe(Case(graph, {"x": np.ones((1, 4), FLOAT32)}), failure).failure
            if found is None or not failure.same(found):
                return None
            message = found.message
        return message

    def _rejected(self, case: Case, outcome: Outcome) -> Node | None:
        """The parser's count of nodes may be of a body, or of a converted graph, so a name is trusted first."""
        nodes = case.graph.nodes
        named = [node for node in nodes if node.name == outcome.node_name]
        if named or outcome.node is None or outcome.node_name or self.backend.converts(self.settings):
            return named[0] if named else None
        if case.file is not None:
            nodes = sorted(nodes, key=lambda node: node.file_index)
        return nodes[outcome.node] if 0 <= outcome.node < len(nodes) else None


def _digest(case: Case, job: Job, judged: bool) -> bytes:
    graph = case.graph
    digest = hashlib.sha256(repr((job, judged, case.profile, graph.opsets)).encode())
    messages: list[onnx.NodeProto | onnx.ValueInfoProto] = [node.proto for node in graph.nodes]
    for message in [*messages, *graph.inputs, *graph.outputs]:
        digest.update(message.SerializeToString() + b"\0")
    digest.update(repr([node.position for node in graph.nodes]).encode())
    for name, array in (*graph.weights.items(), *case.feeds.items()):
        digest.update(repr((name, array.dtype, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.digest()
