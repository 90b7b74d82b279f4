"""--expected: the training framework's outputs and any of its inner tensors, and where the export leaves them."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...core.results import Diagnosis
from ...data import Source
from ...data.fit import fit_output
from ...data.load import Draft, find_outputs
from ...data.names import match_names
from ...data.records import Entry
from ...data.sources import read_source
from ...model.spec import TensorSpec
from ...model.values import HALF_TYPES
from ...probe.bench import Bench
from ...probe.comparison import Judge
from ...reference.recording import Recording
from ..diff import sentences
from ..diff.alignment import Alignment
from ..diff.places import Parting, find_places
from ..diff.sides import RealRecording, as_case

EXPORT_AGAIN = "Export in eval mode, heed the exporter's tracing warnings, and check that both got the same input."


def find_expected(given: Source | Sequence[Source], outputs: Sequence[TensorSpec], first: Recording) -> list[Draft]:
    """One draft for each sample. Besides the outputs, it has each array that could be an inner tensor."""
    sizes = set(map(math.prod, first.values.shapes.values()))
    single = isinstance(given, str | os.PathLike | Mapping)
    sources: list[Any] = [read_source(source, "output") for source in ([given] if single else given)]  # type: ignore[arg-type, union-attr]
    inner = {}
    for part in (part for parts in sources for part in parts):
        named, rest, _ = match_names(part, outputs, "output")
        for entry in rest:
            # In a folder with no output's name in it, each file is a sample.
            fits = entry.shape is not None and math.prod(entry.shape) in sizes and (named or not entry.loose)
            if entry.key in first.values.shapes or (fits and entry.key not in first.case.feeds):
                inner[entry.key] = TensorSpec(entry.key, None, entry.shape)
    return find_outputs(sources, [*outputs, *inner.values()])


def read_inner(draft: Draft, recording: Recording) -> dict[str, np.ndarray]:
    def read(name: str, entry: Entry) -> np.ndarray:
        if name not in recording.values.shapes:
            return entry.load()
        return fit_output(entry, TensorSpec(name, *recording.outline(name)), True, [])

    return {
        name: read(name, entry) for name, entry in draft.entries.items() if name not in recording.graph.output_names
    }


def lost_range(bench: Bench, recording: Recording) -> Diagnosis | None:
    """On a CPU, ONNX Runtime computes 16-bit nodes in fp32, so an export can pass there that no GPU gets right."""
    if not any(dtype in HALF_TYPES for dtype in recording.values.dtypes.values()):
        return None
    places = [place for place in _parting(bench, bench.judge, recording).places if place.blame != "backend"]
    if not places:
        return None
    evidence = sentences.lost_range([place for place in places if place.blame == places[0].blame])
    return Diagnosis(
        "export", f"The export is at fault: where 16 bits are really used, it {evidence}", sentences.KEEP_IN_FP32
    )


def compare_tensors(bench: Bench, judge: Judge, recording: Recording, tensors: Mapping[str, np.ndarray]) -> Parting:
    return _parting(bench, judge, bench.record(as_case(tensors, recording.case)), recording)


def parting_diagnosis(parting: Parting) -> Diagnosis:
    place = parting.places[0]
    evidence = f"it leaves the framework's tensors at {sentences.where(place)}: {sentences.effect(place)}."
    return Diagnosis("export", f"The export is at fault: {evidence}", EXPORT_AGAIN)


def _parting(bench: Bench, judge: Judge, good: Recording, recording: Recording | None = None) -> Parting:
    other = RealRecording((recording or good).case, bench.reference, bench.scratch, bench.budget // 8)
    return find_places(Alignment(dataclasses.replace(judge, tolerance=None), good, other))
