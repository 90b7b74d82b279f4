"""Build variants of the whole model on the backend, and measure each on every sample."""

from __future__ import annotations

import dataclasses
import json
import logging
from dataclasses import dataclass, field

from ...backends.result import Result
from ...compare.accuracy import Outputs, Scores
from ...config.build import BuildConfig
from ...core.results import Measurement
from ...core.text import printable
from ...model.graph import Graph
from ...model.values import widen
from ...probe.bench import Bench
from ...probe.request import Request
from .simulation import Simulation

_TYPED = ("Inputs", "Outputs", "Weights")

_log = logging.getLogger(__name__)


@dataclass
class Engine:
    """`results` has one for each sample, up to the first that did not run. `scores` is None unless all ran."""

    request: Request
    results: list[Result] = field(default_factory=list)
    scores: Scores | None = None
    latency: float | None = None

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
        return {name: widen(array) for name, array in self.results[index].outputs.items()}

    def measurement(self, name: str) -> Measurement:
        latency = self.latency and round(self.latency * 1000, 4)
        return Measurement(name, "run" if self.scores else "build", self.scores or {}, self.size, latency)


class Engines:
    """The user's own file builds in the background where builds overlap, and a plan's engine beside it."""

    def __init__(self, bench: Bench, simulation: Simulation, build_only: bool) -> None:
        self.runs = bench.runtime.can_run and not build_only
        self._bench = bench
        self._simulation = simulation

    def request(self, config: BuildConfig, graph: Graph | None = None) -> Request:
        """For the first sample, of `graph` or else of the user's own file."""
        request = Request.of(self._simulation.cases[0], config, until="run" if self.runs else "build", keep=True)
        return (
            request
            if graph is None
            else dataclasses.replace(request, graph=graph, file=None, inspect=True, slot="plan")
        )

    def measure(self, request: Request, first: Result | None = None) -> Engine:
        """`first` is the result of the request itself, if it has been made."""
        prober, cases = self._bench.subject, self._simulation.cases
        engine = Engine(request, [first or prober.run(request)])
        while engine.results[-1].status == "ran" and len(engine.results) < len(cases):
            case = cases[len(engine.results)]
            engine.results.append(prober.run(dataclasses.replace(request, samples=[case.feeds], profile=case.profile)))
        if engine.results[-1].status == "ran":
            engine.scores = self._simulation.score(map(engine.outputs, range(len(cases))))
        _log.debug("%s, %d layers in 16 bits", engine.measurement(request.slot or "as is"), engine.half_layers)
        return engine

    def time(self, engine: Engine) -> None:
        """Call this once no build is using the GPU, and before another engine takes this one's place."""
        if engine.scores is not None:
            case = self._simulation.cases[len(engine.results) - 1]
            timed = dataclasses.replace(engine.request, samples=[case.feeds], profile=case.profile, timed=True)
            engine.latency = self._bench.subject.run(timed).latency
