"""Add what the simulation knows to the divergence table."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

import numpy as np

from ...compare.detail import describe
from ...compare.metrics import relative_error
from ...core.results import Row
from ...model.graph import Node
from ...model.values import Value
from ...reference.kernels import CannotRun
from ...reference.recording import Recording
from ...reference.walk import Hook
from .repairs import Proposal, Repairs

_MOST_DETAILED_ROWS = 3000


class _LocalErrors(Hook):
    """Notes how far another hook moves each node's first result."""

    def __init__(self, hook: Hook) -> None:
        self.errors: dict[str, float] = {}
        self._hook = hook

    def after(self, node: Node, inputs: list[Value | None], outputs: list[Value]) -> list[Value]:
        changed = self._hook.after(node, inputs, outputs)
        if outputs and outputs[0].is_tensor:
            self.errors[node.name] = relative_error(outputs[0].data, changed[0].data)
        return changed


def add_ranges(rows: Mapping[Node, Row], repairs: Repairs, proposal: Proposal | None) -> None:
    """A container's row stands for all the nodes inside it."""
    by_name = {row.name: row for row in rows.values()}
    if repairs.planner is not None:
        mixed, ranges = repairs.planner.mixed, repairs.planner.survey.ranges
        for name, found in mixed.nodes.items():
            origin = mixed.origins[name]
            row = by_name.get((*origin.path, origin.name)[0])
            for seen in (ranges[tensor] for tensor in found.writes if row and ranges[tensor].peak):
                assert row is not None
                row.peak, row.median = (
                    max(row.peak or 0, seen.peak),
                    min(row.median or math.inf, seen.median, seen.peak),
                )
    for node in proposal.kept if proposal else ():
        if row := by_name.get((*node.path, node.name)[0]):
            row.kept = row.kept or node.reason
    for start, loss in proposal.out_of_range if proposal else ():
        row = by_name.get((*start.path, start.name)[0])
        if row and row.status == "unchecked":
            row.status = loss


def add_simulated(rows: Mapping[Node, Row], repairs: Repairs, recording: Recording, index: int) -> None:
    """Fill the rows that the backend gave no values for, from sample `index`, whose truth is in `recording`."""
    blank = {row.outputs[0]: row for row in rows.values() if row.accumulated is None and row.status != "ok"}
    if not any(row.dtype.startswith(("float", "bfloat")) for row in blank.values()) or not (
        repairs.planner or repairs.dequantizer
    ):
        return
    simulation, graph = repairs.simulation, repairs.as_is
    hook = _LocalErrors(simulation.rounding())
    local: dict[str, float] = {}
    with contextlib.suppress(CannotRun):
        for node, outputs in simulation.reference.walk(graph, graph.nodes, simulation.lookup(graph, index), hook):
            local[node.name] = hook.errors.get(node.name, 0.0)
            for name, value in outputs.items():
                if name in blank and name in recording.values and value.is_float and value.data.size:
                    row, expected, array = blank[name], recording.lookup(name).data, value.data
                    row.simulated, row.local = True, local.get(row.name, local[node.name]) if repairs.planner else None
                    row.accumulated = relative_error(expected, array)
                    row.zeros = 1 - np.count_nonzero(array) / array.size
                    row.nonfinite = 1 - np.count_nonzero(np.isfinite(array)) / array.size
                    row.detail = describe(name, expected, array, len(rows) <= _MOST_DETAILED_ROWS)


def clear_harmless_range(rows: Mapping[Node, Row]) -> None:
    """For a model in which no loss of range reaches the outputs, such as one whose mask turns to -inf."""
    statuses = {row.status for row in rows.values()}
    cleared = ("overflow", "underflow", *(() if "suspect" in statuses else ("inherited",)))
    if statuses & {"overflow", "underflow"}:
        for row in rows.values():
            if row.status in cleared:
                row.status, row.kind = "ok", None
