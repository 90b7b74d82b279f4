"""The user's profile is a claim that all its shapes work, so its ends are run on the engine that ran the samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..compare.power import only_nan
from ..core.text import first_few, quoted, shape_text
from ..data.dataset import Dataset
from ..data.resize import dimensions, resized
from ..model.profile import FLAGS, feeds_at
from ..probe.bench import Bench
from ..probe.outcome import Probe
from ..reference.kernels import CannotRun
from .samples import Samples

# The largest shapes come first, so that a buffer has to grow, and then to serve a smaller shape.
_ORDER = (2, 0, 1)
_MOST_INPUTS_NAMED = 3


def has_given_range(cases: Dataset) -> bool:
    ranges = (cases.profile or {}).items()
    return any(low != high and name not in cases.widened for name, (low, _, high) in ranges)


def try_ends(bench: Bench, samples: Samples) -> Iterator[str]:
    """Yields a caveat for each end that could not be tried. The first that does not pass becomes a sample."""
    cases, passed = samples.cases, []
    points = [[bounds[end] for bounds in (cases.profile or {}).values()] for end in range(len(FLAGS))]
    for end in (end for at, end in enumerate(_ORDER) if all(points[end] != points[other] for other in _ORDER[:at])):
        read = partial(_feeds_at, cases, cases.by_size()[::-1], end)
        case = cases.case(read())
        shapes = [f"{quoted(name)} {shape_text(bounds[end])}" for name, bounds in case.profile.items()]
        where = f"{FLAGS[end]} ({first_few(shapes, _MOST_INPUTS_NAMED)})"
        if _largest_tensor(samples, case.feeds) > bench.budget:
            yield f"The model was not run at {where}, where the reference would need too much memory."
            continue
        bench.progress(f"Running the model at {FLAGS[end]}")
        try:
            run = samples.run(case)
        except CannotRun:
            yield f"The model was not run at {where}, since ONNX Runtime rejects the data at that size."
            continue
        if _needs_a_look(run.probe):
            samples.add(f"the data at {FLAGS[end]}", read, run)
            return
        passed.append(where)
    if passed:
        samples.notices.append(f"The data was also tiled or cropped to the profile, and passes at {', '.join(passed)}.")


def _feeds_at(cases: Dataset, sources: list[int], end: int) -> dict[str, np.ndarray]:
    """Inputs are tiled along each axis, which keeps a mask in step with its tokens. Shape tensors get their bounds."""
    sizes = {item: (item.low, min(max(item.best, item.low), item.high), item.high)[end] for item in dimensions(cases)}
    tiled, plain = resized(cases, sources, sizes), feeds_at(cases[sources[0]], end)
    return plain | {name: tiled[name] for item in sizes for name, _ in item.axes}


def _largest_tensor(samples: Samples, feeds: dict[str, np.ndarray]) -> float:
    """An estimate in bytes, from how much larger the inputs are than the smallest sample's."""
    recording = samples.recording(samples.cases.by_size()[0])
    growth = sum(array.size for array in feeds.values()) / (sum(a.size for a in recording.case.feeds.values()) or 1)
    outlines = (recording.outline(name) for name in recording.graph.producer if name not in recording.constant)
    return growth * max((math.prod(shape or ()) * dtype.itemsize for dtype, shape in outlines), default=0)


def _needs_a_look(probe: Probe) -> bool:
    """Made-up data may leave nothing to compare, which is no reason to doubt the real samples."""
    expected = probe.comparison.expected if probe.comparison else {}
    return bool(probe.failure or probe.doubt) or any(not only_nan(expected[name]) for name in probe.doubtful)
