"""Is there a profile with which the untouched model is right? Each one that is offered was built and run."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterator

from ..core.text import counted, printable, shape_text
from ..model.case import Case, Profile
from ..model.profile import FLAGS
from ..probe.bench import Bench
from ..probe.outcome import Outcome
from .samples import Samples
from .sweep import Sweep


def profile_advice(bench: Bench, samples: Samples, index: int, sweep: Sweep | None) -> Iterator[str]:
    """`index` is the sample that showed the fault."""
    case, shapes = samples.cases[index], samples.cases.shapes
    bench.progress("Trying narrower profiles")

    def is_right(case: Case) -> bool:
        probe = samples.probe(case.after())
        return probe.outcome is Outcome.RIGHT and bool(probe.judgements)

    ranging = [
        name for name, (low, _, high) in case.profile.items() if low != high and len(low) == case.feeds[name].ndim
    ]
    pinned = case.profile | {name: (case.feeds[name].shape,) * 3 for name in ranging}
    if ranging and is_right(dataclasses.replace(case, profile=pinned)):
        yield f"The fault needs dynamic shapes: the same data comes out right with {_flags(pinned)}."
    for dimension, low, high in sweep.right_ranges() if sweep else ():
        narrow = dict(case.profile)
        for name, axis in dimension.axes:
            clipped = [(*bound[:axis], min(max(bound[axis], low), high), *bound[axis + 1 :]) for bound in narrow[name]]
            narrow[name] = clipped[0], clipped[1], clipped[2]
        inside = [at for at in samples.cases.by_size() if low <= dimension.size_in(shapes[at]) <= high]
        if all(is_right(dataclasses.replace(samples.cases[at], profile=narrow)) for at in inside):
            yield f"This profile avoids it, on the {counted(len(inside), 'sample')} in its range: {_flags(narrow)}."


def _flags(profile: Profile) -> str:
    texts = (",".join(f"{name}:{shape_text(bounds[at])}" for name, bounds in profile.items()) for at in range(3))
    return printable(" ".join(f"{flag} {shlex.quote(text)}" for flag, text in zip(FLAGS, texts, strict=True)))
