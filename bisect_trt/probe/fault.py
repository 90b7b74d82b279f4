"""A fault as the search holds it, before it is written out as a finding."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..core.results import Blame, Kind, NodeRef
from ..model.case import Case
from ..model.graph import Node
from ..model.operators import is_quantizing
from .failure import Failure
from .outcome import Probe


@dataclass(eq=False)
class Fault:
    """`probe` is the smallest case that fails. `cut` is its nodes as they stand in the model, at full size.

    `tries` is how often a case must pass before it counts as passing. `shapes` are the backend's and the
    reference's, for a cause whose wrong shape breaks a later node. `other_places` has each other place with this fault.
    `message` is the untouched model's own error, if this is the fault that stops it. `companions` are the positions
    of the nodes that every cut of the cause brings along, which were never shown to be needed.
    """

    probe: Probe
    cut: Case
    cause: Node | None
    symptom: Node | None = None
    symptom_kind: Kind | None = None
    blame: Blame = "backend"
    minimal: bool = False
    hidden: bool = False
    rate: float | None = None
    tries: int = 1
    shapes: tuple[list[int], list[int]] | None = None
    also: list[NodeRef] = field(default_factory=list)
    other_places: list[list[Node]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    message: str = ""
    companions: frozenset[tuple[int, ...]] = frozenset()
    optimizers: list[str] = field(default_factory=list)
    engine_layers: list[dict[str, Any]] = field(default_factory=list)

    @property
    def failure(self) -> Failure:
        assert self.probe.failure is not None
        return self.probe.failure

    @property
    def kind(self) -> Kind:
        return self.symptom_kind or self.failure.kind

    @property
    def members(self) -> list[Node]:
        return compute_nodes(self.probe.case.graph.nodes)

    @property
    def position(self) -> tuple[int, ...]:
        return (self.cause or self.members[0]).position

    def repeats(self, other: Fault) -> bool:
        """Whether this is the other fault again, in another place."""
        if self.cause is None or other.cause is None or (self.blame, self.kind) != (other.blame, other.kind):
            return False
        if self.shapes and other.shapes:
            return self.cause.op_type == other.cause.op_type
        if self.failure.gave_no_output:
            return self.cause.op_type == other.cause.op_type and self.failure.same(other.failure)
        operators = [sorted(node.op_type for node in compute_nodes(fault.cut.graph.nodes)) for fault in (self, other)]
        return self.cause.signature == other.cause.signature and operators[0] == operators[1]


def compute_nodes(nodes: list[Node]) -> list[Node]:
    """The nodes that do the work, without the constants and Q/DQ pairs that come with them."""
    computing = [node for node in nodes if node.op_type != "Constant"] or nodes
    return [node for node in computing if not is_quantizing(node)] or computing
