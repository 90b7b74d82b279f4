"""A fault as the search holds it, before it is written out as a finding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..config.build import BuildConfig
from ..core.results import Blame, Kind, NodeRef
from ..model.case import Case
from ..model.graph import Graph, Node
from ..model.operators import is_quantizing
from .failure import Failure
from .outcome import Probe


@dataclass(frozen=True, eq=False)
class Fault:
    """`probe` is the smallest case that fails. `cut` is its nodes as they stand in the model, at full size.

    `tries` is how often a case must pass before it counts as passing. `shapes` are the backend's and the
    reference's, for a cause whose wrong shape breaks a later node. `other_places` has each other place with this fault.
    `message` is the untouched model's own error, if this is the fault that stops it. `companions` are the positions
    of the nodes that every cut of the cause brings along, which were never shown to be needed.
    `config` is what the repro was built with, where that is not the user's own. `builds_in_other_type` says that
    the same nodes build once --fp16 is given, or taken away. `boundaries` say at which shapes it shows.
    `inner` is the node to change in the body of a cause that fails only as a whole.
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
    config: BuildConfig | None = None
    builds_in_other_type: bool = False
    boundaries: Sequence[str] = ()
    inner: Node | None = None

    def but(self, **changes: Any) -> Fault:
        return replace(self, **changes)

    def noting(self, *notes: str) -> Fault:
        return self.but(notes=[*self.notes, *notes])

    def also_at(self, causes: Sequence[NodeRef], places: Sequence[list[Node]]) -> Fault:
        known = [*self.also, *([self.cause.ref()] if self.cause else [])]
        fresh = [cause for cause in causes if cause not in known]
        return self.but(also=[*self.also, *fresh], other_places=[*self.other_places, *places])

    def joined(self, other: Fault) -> Fault:
        """One fault for this one and its repeat. The one that comes first in the model stands for both."""
        first, later = sorted((self, other), key=lambda fault: fault.position)
        assert later.cause is not None
        both = first.also_at([later.cause.ref(), *later.also], [later.cut.graph.nodes, *later.other_places])
        return both.but(message=first.message or later.message)

    def anchors(self, graph: Graph) -> list[Node]:
        """The graph's top-level nodes that are the cause in each place, or that hold it in a body."""
        causes = [self.cause.ref(), *self.also] if self.cause else [node.ref() for node in self.members]
        names = {(*cause.path, cause.name)[0] for cause in causes}
        return [node for node in graph.nodes if node.name in names]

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

    @property
    def misshapes(self) -> bool:
        return self.shapes is not None or self.failure.kind == "shape"

    def repeats(self, other: Fault) -> bool:
        """Whether this is the other fault again, in another place."""
        if self.cause is None or other.cause is None or self.blame != other.blame:
            return False
        # A wrong shape breaks each reader in a way of its own.
        if self.misshapes and other.misshapes:
            return self.cause.op_type == other.cause.op_type
        if self.kind != other.kind:
            return False
        if self.failure.gave_no_output:
            return self.cause.op_type == other.cause.op_type and self.failure.same(other.failure)
        operators = [sorted(node.op_type for node in compute_nodes(fault.cut.graph.nodes)) for fault in (self, other)]
        return self.cause.signature == other.cause.signature and operators[0] == operators[1]


def merged(faults: Sequence[Fault], new: Fault) -> list[Fault]:
    """The faults with one more, or with its places. The one that stops the untouched model comes first."""
    same = next((known for known in faults if new.repeats(known)), None)
    every = [*faults, new] if same is None else [same.joined(new) if known is same else known for known in faults]
    return sorted(every, key=lambda fault: (not fault.message, fault.position))


def compute_nodes(nodes: list[Node]) -> list[Node]:
    """The nodes that do the work, without the constants and Q/DQ pairs that come with them."""
    computing = [node for node in nodes if node.op_type != "Constant"] or nodes
    return [node for node in computing if not is_quantizing(node)] or computing
