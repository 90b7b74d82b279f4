"""Which model to ship: fp32, a plain lower precision or the plan. The smallest that meets the budget is the best."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...compare.accuracy import Scores
from ...core.results import Measurement, PrecisionReport
from ...core.text import size_text
from ...model.graph import Graph
from ...model.operators import QUANTIZERS
from ...model.precision import ConversionError, to_half
from ...model.save import save_model
from ...model.values import FLOAT16
from .engines import Engine
from .handback import MODEL, PLAN, format_name, measured
from .proof import Proof, Prover
from .repairs import Repairs

_PLAIN_FP16 = "plain fp16"


@dataclass(frozen=True)
class Choice:
    """`scores` are the simulation's. `file` is where the model is handed back, if it is."""

    name: str
    graph: Graph
    scores: Scores
    engine: Engine | None
    meets: bool
    file: str | None = None

    @property
    def weight_bytes(self) -> int:
        """As an engine stores them: a weight that only quantisers read takes one byte for each element."""
        graph = self.graph

        def is_quantized(name: str) -> bool:
            return all(node.op_type in QUANTIZERS and node.slots[0] == name for node in graph.consumers.get(name, ()))

        return sum(array.size if is_quantized(name) else array.nbytes for name, array in graph.weights.items())


def choices(
    repairs: Repairs, prover: Prover | None, as_is: Engine | None, meets: bool, proof: Proof
) -> Iterator[Choice]:
    """`meets` is the verdict on the model as it is. Plain fp16 is measured here, if another format was studied."""
    simulation, name = repairs.simulation, f"plain {format_name(repairs)}"
    builds = prover if as_is is not None and as_is.size is not None else None

    def holds(scores: Scores, engine: Engine | None) -> bool:
        return not any(simulation.misses(found) for found in (scores, engine and engine.scores) if found)

    exact, engine = simulation.score(simulation.expected), proof.fp32 or (builds.plain() if builds else None)
    yield Choice("fp32", repairs.in_fp32, exact, engine, holds(exact, engine))
    if repairs.dequantizer or repairs.half != FLOAT16:
        with contextlib.suppress(ConversionError):
            graph = to_half(repairs.in_fp32)
            scores, engine = simulation.score(simulation.results(graph)), builds.plain(fp16=True) if builds else None
            fits = holds(scores, engine)
            yield Choice(_PLAIN_FP16, graph, scores, engine, fits, "fp16.onnx" if fits else None)
    proposal = proof.proposal
    file = "fp16.onnx" if name == _PLAIN_FP16 and meets and not repairs.typed else None
    if proposal is None or proposal.graph is not repairs.as_is:
        yield Choice(name, repairs.as_is, repairs.scores, as_is, meets and (proposal is None), file)
    if proposal is not None:
        yield Choice(PLAN, proposal.graph, proposal.scores, proof.engine, holds(proposal.scores, proof.engine), MODEL)


def show(record: PrecisionReport, found: Sequence[Choice], directory: Path) -> None:
    """List the choices in the record, recommend one, and write the plain model that a strongly typed builder needs."""
    record.measurements = []
    for choice in found:
        rows = [Measurement(choice.name, "simulation", choice.scores), *measured(choice.name, choice.engine)]
        for row in rows:
            row.weight_bytes, row.file = choice.weight_bytes, choice.file
        # That fp32 is exact in simulation is no news beside its engine.
        record.measurements += rows[-1:] if choice.name == "fp32" else rows
        if choice.file not in (None, MODEL):
            save_model(choice.graph, directory / str(choice.file))
            record.explanation.append(
                f"Plain fp16 meets the budget. {choice.file} has it in explicit types, as TensorRT 11 needs."
            )
    # A model that the backend cannot build is no choice, unless it builds none.
    able = [choice for choice in found if choice.meets]
    able = [choice for choice in able if choice.engine is None or choice.engine.built] or able
    engines = [choice.engine.size for choice in able if choice.engine and choice.engine.size]
    sizes, of = (engines, "engine") if len(engines) == len(able) else ([c.weight_bytes for c in able], "weights")
    if able:
        # Of equal sizes, the later one has the lower precision.
        size, best = min(reversed(list(zip(sizes, able, strict=True))), key=lambda item: item[0])
        record.recommended = best.name
        room = " and leaves room for other data" if best.name == PLAN and record.kept else ""
        record.explanation.append(
            f"Recommended: {best.name}{f' ({best.file})' if best.file else ''}. "
            f"It is the smallest that meets the budget{room}, with {size_text(size)} of {of}."
        )
