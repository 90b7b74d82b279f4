"""The user's model and flags, after any changes. Remedies and precision plans return one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..config.build import BuildConfig
from ..model.case import Case
from ..model.graph import Graph
from ..model.spec import TensorSpec


@dataclass(frozen=True)
class Variant:
    """`changes` has a sentence for each way in which it differs from what the user gave."""

    graph: Graph
    config: BuildConfig
    changes: tuple[str, ...] = ()

    def on(self, sample: Case) -> Case:
        return with_graph(sample, self.graph)

    def on_all(self, samples: Sequence[Case]) -> Sequence[Case]:
        return _Cases(self, samples)


@dataclass(frozen=True)
class _Cases(Sequence[Case]):
    """Each sample is still read only when it is asked for."""

    variant: Variant
    samples: Sequence[Case]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Case:  # type: ignore[override]
        return self.variant.on(self.samples[index])


def with_graph(case: Case, graph: Graph) -> Case:
    """The same data for another form of the model, which may take fewer inputs, or wider types."""
    if graph is case.graph:
        return case
    specs = [TensorSpec.of(info) for info in graph.inputs]
    *earlier, feeds = (
        {spec.name: arrays[spec.name].astype(spec.dtype, copy=False) for spec in specs}
        for arrays in (*case.before, case.feeds)
    )
    # An input whose sizes were fixed has no range any more.
    before = set(map(TensorSpec.of, case.graph.inputs))
    ranging = [spec.name for spec in specs if spec.name in case.profile and (spec.dynamic or spec in before)]
    return Case(graph, feeds, {name: case.profile[name] for name in ranging}).after(*earlier)
