"""Build variants of the whole model on the backend, and measure each on every sample."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass

from ...backends.result import Result
from ...compare.accuracy import Outputs, Scores
from ...config.build import BuildConfig
from ...core.results import Measurement
from ...core.text import printable
from ...model.graph import Graph
from ...model.values import widen
from ...probe.bench import Bench
from ...probe.evaluation import Evaluation
from ...probe.variant import Variant
from .simulation import Simulation

_TYPED = ("Inputs", "Outputs", "Weights")

_log = logging.getLogger(__name__)


@dataclass
class Engine:
    """`results` has one for each sample, up to the first that did not run. `scores` is None unless all ran.

    Where repeated inferences differ, the worst one counts.
    """

    evaluation: Evaluation
    simulation: Simulation
    results: list[Result]
    scores: Scores | None = None
    latency: float | None = None

    @property
    def graph(self) -> Graph:
        return self.evaluation.variant.graph

    @property
    def config(self) -> BuildConfig:
        return self.evaluation.variant.config

    @property
    def built(self) -> bool:
        return self.results[-1].status in ("built", "ran")

    @property
    def problem(self) -> str:
        result = self.results[-1]
        return printable(f"{result.status.replace('_', ' ')}: {result.message.strip()}".splitlines()[0])

    @property
    def size(self) -> int | None:
        return self.results[0].engine_bytes

    @property
    def half_layers(self) -> int:
        """How many layers have a 16-bit weight or tensor. Those that only convert formats compute nothing."""
        layers = [layer for layer in self.results[0].layers or () if isinstance(layer, dict)]
        computing = (layer for layer in layers if layer.get("LayerType") not in ("Reformat", "NoOp", "Constant"))
        texts = (json.dumps([value for key, value in layer.items() if key in _TYPED]) for layer in computing)
        return sum(any(word in text for word in ("FP16", "BF16", '"Half"', '"BFloat16"')) for text in texts)

    def outputs(self, index: int) -> Outputs:
        runs = [{name: widen(array) for name, array in run.items()} for run, _ in self.results[index].variants]
        return max(runs, key=lambda actual: self.simulation.error_of(index, actual)) if len(runs) > 1 else runs[0]

    def measurement(self, name: str) -> Measurement:
        latency = self.latency and round(self.latency * 1000, 4)
        return Measurement(name, "run" if self.scores else "build", self.scores or {}, self.size, latency)


class Engines:
    """The user's own file builds in the background where builds overlap, and a plan's engine beside it."""

    def __init__(self, bench: Bench, simulation: Simulation, build_only: bool) -> None:
        self.runs = bench.runtime.can_run and not build_only
        self._bench = bench
        self._simulation = simulation

    def start(self, graph: Graph, config: BuildConfig, slot: str = "") -> Evaluation:
        """An engine in a `slot` is built at once, and leaves those of other slots in place."""
        want = {"until": "run" if self.runs else "build", "inspect": bool(slot), "slot": slot}
        evaluation = self._bench.evaluate(Variant(graph, config), self._simulation.cases, **want)
        evaluation.start()
        return evaluation

    def measure(self, evaluation: Evaluation) -> Engine:
        engine = Engine(evaluation, self._simulation, list(evaluation.results()))
        if evaluation.ran:
            engine.scores = self._simulation.score(map(engine.outputs, range(len(engine.results))))
        _log.debug("%s, %d layers in 16 bits", engine.measurement("engine"), engine.half_layers)
        return engine

    def build(self, graph: Graph, config: BuildConfig, slot: str = "plan") -> Engine:
        return self.measure(self.start(graph, config, slot))

    def time(self, engine: Engine) -> None:
        """Call this once no build is using the GPU, and before another engine takes this one's place."""
        if engine.scores is not None and engine.latency is None:
            engine.latency = engine.evaluation.latency(len(self._simulation.given) - 1)
