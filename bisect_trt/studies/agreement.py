"""What an investigation with no fault amounts to: an agreement and where it ends, or a doubt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..compare.power import passes_decoy
from ..core.text import counted, first_few, listing, quoted, shape_text
from ..data.dataset import Dataset
from ..model.case import Case
from ..model.spec import TensorSpec
from .events import Agreement, Doubt
from .locate.investigation import Investigation
from .sentences import agreement


def conclusion(
    investigation: Investigation, cases: Dataset, build_only: bool, untried: Sequence[str] = ()
) -> Agreement | Doubt:
    """`untried` has a sentence for each end of the profile that was not run."""
    title, probe = investigation.bench.runtime.title, investigation.checked
    if investigation.doubt:
        return Doubt(investigation.doubt)
    if build_only:
        summary = f"{title} builds the model. It was not run."
    elif probe is None:
        return Doubt(
            f"{title} builds the model, but there is no GPU to run it on, so its results are unchecked. "
            "Run this on a machine with one, or pass --build-only."
        )
    else:
        summary = agreement(probe, title, investigation.amplified, investigation.rows)
    return Agreement(summary, [*_caveats(investigation, cases), *_range_caveat(cases), *untried])


def _range_caveat(cases: Dataset) -> Iterator[str]:
    ranges = [
        f"{quoted(name)} {shape_text(low)} to {shape_text(high)}" for name, (low, _, high) in cases.widened.items()
    ]
    if ranges:
        yield (
            f"The profile was made to cover the data ({first_few(ranges, 4)}), "
            "and another one may get other kernels: give yours with --min-shapes and --max-shapes."
        )


def _caveats(investigation: Investigation, cases: Sequence[Case]) -> Iterator[str]:
    first = cases[0]
    pinned = [s.name for s in map(TensorSpec.of, first.graph.inputs) if s.dynamic and s.name not in first.profile]
    if pinned:
        yield (
            f"The dynamic sizes of {listing(pinned, 4)} were pinned to the data's, so other shapes and profiles are "
            "unchecked: give yours with --min-shapes and --max-shapes."
        )
    probe = investigation.checked
    if probe is None or probe.comparison is None:
        return
    unchecked = sum(row.status == "unchecked" for row in investigation.rows.values())
    if unchecked:
        yield (
            f"{unchecked:,} of the {counted(len(investigation.rows), 'node')} went unchecked, "
            "so a fault in one of those counts only if it shows in other nodes' results."
        )
    if investigation.avoided is not None:
        blame, node = investigation.avoided
        yield (
            f"Values {blame} fp16 at {node!r}, and this backend happened to compute them in fp32: "
            "a build that really uses fp16 there will be wrong."
        )
    tolerance = probe.comparison.judge.tolerance
    for name, expected in probe.comparison.expected.items():
        if expected.dtype.kind == "f" and (missing := np.count_nonzero(np.isnan(expected))):
            yield f"{quoted(name)} has NaN in {missing:,} of its {counted(expected.size, 'value')} on both sides."
        if tolerance and passes_decoy(lambda decoy: tolerance.judge(expected, decoy), expected, expected):  # noqa: B023
            yield f"The tolerance would also pass zeros or shuffled values for {quoted(name)}."
