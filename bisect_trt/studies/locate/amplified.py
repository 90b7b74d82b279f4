"""Models that magnify rounding, where the envelope of the outputs alone cannot give the verdict."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...compare.metrics import distance
from ...compare.power import VISIBLE
from ...core.results import Row
from ...model import operators
from ...model.graph import Graph, Node
from ...probe.outcome import Probe
from ...reference.recording import Recording
from .scan import Scan


def only_rounding(probe: Probe, scan: Scan) -> bool:
    """Whether a marked build with every node right gave the same failing outputs, so that only rounding is left."""
    assert probe.comparison is not None and probe.failure is not None
    expected, marked = probe.comparison.expected, _marked_outputs(probe, scan)
    if probe.comparison.judge.tolerance or probe.failure.kind in ("zero", "nonfinite"):
        return False
    small = all(found.error <= VISIBLE for found in probe.judgements.values() if found.ratio > 1)
    clean = small and scan.complete and not scan.suspects and marked.keys() == expected.keys()
    return clean and distance(marked, probe.actual) < 0.1 * distance(expected, probe.actual)


def magnifier(graph: Graph, rows: Mapping[Node, Row], output: str) -> Node | None:
    """The node that multiplies the error most, on the way by which the largest error reaches an output.

    A quantiser's result is never marked, so what it does to the error shows only at a later node.
    """
    carried: dict[str, tuple[float, float, Node | None, Node | None]] = {}
    for node in graph.ancestors([output]):
        paths = (carried[name] for name in node.inputs if name in carried)
        before, growth, found, quantizer = max(paths, key=lambda item: item[0], default=(0, 1, None, None))
        error = rows[node].accumulated if node in rows else None
        if error is None:
            error = before
            quantizer = node if node.op_type in operators.QUANTIZERS else quantizer
        else:
            if before and error / before > growth:
                growth, found = error / before, quantizer or node
            quantizer = None
        carried.update(dict.fromkeys(node.outputs, (error, growth, found, quantizer)))
    return carried[output][2] if output in carried else None


def discrete_steps(recording: Recording) -> list[Node]:
    """The nodes that can turn rounding into a whole step. The model without them has a narrow envelope again."""

    def rounds(name: str) -> bool:
        return name not in recording.static and recording.lookup(name).is_float

    return [
        node
        for node in recording.graph.nodes
        if node.op_type in operators.STEPS - operators.QUANTIZERS
        and any(map(rounds, node.inputs))
        and not (node.op_type.startswith("Cast") and rounds(node.outputs[0]))
    ]


def _marked_outputs(probe: Probe, scan: Scan) -> dict[str, np.ndarray]:
    return {name: scan.marked[name].data for name in probe.judgements if name in scan.marked}
