"""What an "agree" rests on, and so where it ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..compare.power import passes_decoy
from ..core.text import counted, listing, quoted
from ..model.case import Case
from ..model.spec import TensorSpec
from .locate.investigation import Investigation


def caveats(investigation: Investigation, cases: Sequence[Case]) -> Iterator[str]:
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
