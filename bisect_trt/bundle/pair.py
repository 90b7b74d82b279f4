"""The repro of a diff: the two stretches as small models with the same inputs and output, and their data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import helper

from ..compare.metrics import relative_error
from ..data import write_npz
from ..model.case import Case
from ..model.graph import Node
from ..model.load import load_model
from ..model.rename import renamed
from ..model.save import save_model, tensor_info
from ..model.values import widen
from ..probe.cutter import Cutter
from ..probe.variant import with_graph
from ..reference.kernels import CannotRun
from ..reference.recording import Recording
from ..reference.rounding import HalfRounding
from ..studies.diff.alignment import Alignment
from ..studies.diff.places import Place
from ..studies.diff.stretch import Stretch

REPRO = "other.onnx"


def write_pair(alignment: Alignment, place: Place, folder: Path) -> bool:
    """Say whether the written files give the same difference when they are read back and run."""
    folder.mkdir(exist_ok=True)
    name, other = place.stretch.name, _cut(alignment.other, place.stretch)
    cases, feeds = {REPRO: other}, dict(other.feeds)
    if alignment.good.graph.nodes:
        cases["good.onnx"] = good = _as_counterpart(_cut(alignment.good, place.good), other, alignment)
        feeds |= good.feeds
    for file, case in cases.items():
        # Each takes what only the other reads, too, so that one sample serves both.
        spare = [tensor_info(key, array.dtype, array.shape) for key, array in feeds.items() if key not in case.feeds]
        save_model(dataclasses.replace(case.graph, inputs=[*case.graph.inputs, *spare]), folder / file)
    write_npz(folder / "inputs.npz", feeds)
    write_npz(folder / "expected.npz", {name: place.expected})
    if place.actual is not None:
        write_npz(folder / "actual.npz", {name: place.actual})
    wanted = {REPRO: place.actual, "good.onnx": alignment.good.lookup(place.match.partner).data}
    return all(_gives(place.stretch, folder / file, feeds, wanted[file], place.error) for file in cases)


def _cut(recording: Recording, stretch: Stretch) -> Case:
    """With the values that the stretch was judged on, and nothing that a builder would want beside it."""
    others = set(stretch.graph.nodes).difference(stretch.nodes)
    case = Cutter(recording, stretch.judge, narrows_int64=False).cut(stretch.nodes, [stretch.name], banned=others)
    feeds, weights = (
        {name: stretch.lookup(name).narrow() for name in names} for names in (case.feeds, case.graph.weights)
    )
    dtype, shape = recording.outline(stretch.name)
    graph = dataclasses.replace(
        case.graph,
        inputs=[tensor_info(name, array.dtype, array.shape) for name, array in feeds.items()],
        outputs=[tensor_info(stretch.name, dtype, (None,) * len(shape or ()))],
        weights=weights,
    )
    return Case(graph.without_metadata(), feeds)


def _as_counterpart(good: Case, other: Case, alignment: Alignment) -> Case:
    """The good stretch, with the other one's names for its output and for the inputs that they share."""
    (result,), (name,) = good.graph.output_names, other.graph.output_names
    if not good.graph.nodes:
        copy = Node(helper.make_node("Identity", [result], [result := f"{result}/copy"], "copy"))
        outputs = [helper.make_value_info(result, good.graph.outputs[0].type)]
        good = Case(dataclasses.replace(good.graph, nodes=[copy], outputs=outputs), good.feeds)
    names = {result: name}
    for key, array in other.feeds.items():
        match = alignment.matches[key]
        if match.layout.plain and match.partner in good.feeds and good.feeds[match.partner].shape == array.shape:
            names[match.partner] = key
    taken = {name, *other.feeds, *other.graph.producer, *other.graph.weights}
    return renamed(good, lambda key: names.get(key) or (f"good/{key}" if key in taken else key))


def _gives(
    stretch: Stretch, file: Path, feeds: Mapping[str, np.ndarray], wanted: np.ndarray | None, error: float
) -> bool:
    graph = load_model(file)
    try:
        case = with_graph(Case(stretch.graph, dict(feeds)), graph)
        result = stretch.judge.rounding.outputs(case, HalfRounding())[stretch.name].data
    except CannotRun:
        return wanted is None
    return wanted is not None and relative_error(widen(wanted), result) <= min(error, 1) / 10
