"""Put a case to the backend, and judge its result against the reference."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..backends.result import NO_OUTPUT, Result
from ..backends.runtime import Runtime
from ..config.build import BuildConfig, held_in_fp32
from ..core.formats import BF16, FP16
from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.save import is_consistent, tensor_info
from ..model.values import FLOAT32
from ..reference.kernels import CannotRun
from ..reference.precision import Precision
from ..reference.recording import Recording
from ..reference.walk import Reference
from .comparison import Comparison, Judge, worst
from .cutter import Cutter
from .evaluation import Evaluation
from .failure import Failure
from .outcome import Probe
from .prober import Prober
from .request import Request
from .sides import Side
from .variant import Variant

_log = logging.getLogger(__name__)


def precision_of(config: BuildConfig, backend: type[Runtime]) -> Precision:
    half = BF16 if config.bf16 else FP16 if config.fp16 else None
    return Precision(
        config.tf32 and backend.uses_tf32,
        half,
        frozenset(held_in_fp32(config)),
        int8_activations=not backend.has_builder,
    )


@dataclass(frozen=True)
class Bench:
    """What a study works with. `budget` is the memory for tensors, and `scratch` the folder for those past it.

    When it `shares_engines`, the same cuts will be asked for on other samples, so they keep the profile and an engine.
    """

    truth: Side
    subject: Prober
    judge: Judge
    config: BuildConfig
    scratch: Path
    budget: int
    progress: Callable[[str], None] = lambda phase: None
    shares_engines: bool = False

    @property
    def runtime(self) -> Runtime:
        return self.subject.runtime

    @property
    def reference(self) -> Reference:
        """What records tensors, and simulates faults and rounding. It need not be the truth."""
        return self.judge.rounding

    def evaluate(self, variant: Variant, samples: Sequence[Case], **want: Any) -> Evaluation:
        """One engine of the whole model, on every sample. `want` has the fields of a `Request` that differ."""
        return Evaluation(self.with_config(variant.config), variant, samples, want)

    def with_config(self, config: BuildConfig) -> Bench:
        judge = dataclasses.replace(self.judge, precision=precision_of(config, self.subject.kind))
        return dataclasses.replace(self, judge=judge, config=config)

    def request(self, cut: Case, slot: str, **others: Any) -> Request:
        """`slot` names the cut, so that the next sample finds its engine."""
        request = (
            Request.of(cut, self.config, keep=True, slot=slot) if self.shares_engines else Request.of(cut, self.config)
        )
        return dataclasses.replace(request, **others)

    def record(
        self, case: Case, adopted: Mapping[str, np.ndarray] | None = None, like: Recording | None = None
    ) -> Recording:
        # A few recordings are alive at once, beside the scan's slices and the comparison's own arrays.
        return Recording(case, self.reference, self.scratch, self.budget // 8, adopted, like)

    def cutter(self, recording: Recording) -> Cutter:
        return Cutter(recording, self.judge, self.runtime.narrows_int64)

    def recut(self, case: Case, dynamic: bool = False) -> Case | None:
        """A rewritten case with its types and shapes stated afresh, or None if the rewrite broke it."""
        try:
            cutter = self.cutter(self.record(case))
        except CannotRun:
            return None
        nodes = case.graph.ancestors(case.graph.output_names)
        cut = cutter.cut(nodes, case.graph.output_names, dynamic)
        return cut if nodes and is_consistent(cut.graph) else None

    def check(self, case: Case, like: Failure | None = None, again: bool = False, until: str = "run") -> Probe:
        """Go only as far as a failure `like` this one needs. `again` builds afresh, whatever is cached.

        A cut may hang the builder where the model does not. Unless a hang is what is sought, that is not waited for.
        """
        until = {"parse_error": "parse", "build_error": "build"}.get(like.kind if like else "", until)
        optional = like is not None and like.kind != "timeout"
        result = self.subject.run(Request.of(case, self.config, until=until, cached=not again, optional=optional))
        return self.assess(case, result, judged=like is None or not like.gave_no_output)

    def assess(self, case: Case, result: Result, comparison: Comparison | None = None, judged: bool = True) -> Probe:
        if result.status in NO_OUTPUT:
            return Probe(case, result, Failure.of(result, case.graph, self._rejected(case, result)))
        if result.status != "ran" or not judged:
            return Probe(case, result, doubt=result.message or None)
        try:
            comparison = comparison or self.judge.compare(case)
        except CannotRun as error:
            return Probe(case, result, doubt=f"The reference cannot run {error}")
        rated = [(comparison.rate(actual), actual, count) for actual, count in result.variants]
        judgements, actual, _ = max(rated, key=lambda item: worst(item[0]))
        probe = Probe(case, result, None, None, comparison, actual, judgements)
        if probe.ratio > 1:
            probe.failure = Failure(judgements[probe.worst_output].kind or "mismatch")
            _log.debug("Wrong: %.400a", {name: f"{found.error:.1e}" for name, found in judgements.items()})
            probe.rate = sum(count for found, _, count in rated if worst(found) > 1) / sum(item[2] for item in rated)
        else:
            probe.doubt = result.message or None
        return probe

    def may_lose_range(self, comparison: Comparison) -> bool:
        """Whether these nodes may be computed in fp16, the one format whose range a model can leave."""
        return comparison.coarsest is FP16 or self.config.fp16

    def is_wrong(self, probe: Probe) -> bool:
        """Whether a case ran, and gave values that are wrong by enough to blame a node for them."""
        return probe.failure is not None and not probe.failure.gave_no_output and probe.ratio >= self.judge.blame_ratio

    def fails_on_trivial_model(self, case: Case, failure: Failure) -> str | None:
        """Why the backend fails even on trivial models in this one's opset, if it does. Then no node is to blame."""
        if "" not in case.graph.opsets:
            return None
        infos = [tensor_info(name, FLOAT32, (1, 4)) for name in "xy"]
        message = None
        # One operator could be the very one at fault.
        for op_type in ("Relu", "Identity"):
            node = Node(onnx.helper.make_node(op_type, ["x"], ["y"], "control"))
            graph = Graph([node], infos[:1], infos[1:], {}, case.graph.header)
            found = self.check(Case(graph, {"x": np.ones((1, 4), FLOAT32)}), failure).failure
            if found is None or not failure.same(found):
                return None
            message = found.message
        return message

    def _rejected(self, case: Case, result: Result) -> Node | None:
        """The parser's count of nodes may be of a body, or of a converted graph, so a name is trusted first."""
        nodes = case.graph.nodes
        named = [node for node in nodes if node.name == result.node_name]
        if named or result.node is None or result.node_name or self.runtime.converts(self.config):
            return named[0] if named else None
        if case.file is not None:
            nodes = sorted(nodes, key=lambda node: node.file_index)
        return nodes[result.node] if 0 <= result.node < len(nodes) else None
