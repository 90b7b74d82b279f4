"""What a rewrite is, and what it may know of a model's tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from ..model.graph import Graph, Node
from ..probe.fault import Fault

_SHAPED_BY_VALUES = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), slice(1, 2)),
    **dict.fromkeys(("Resize", "Slice", "Upsample"), slice(1, None)),
}


class Tensors(Protocol):
    """The tensors of the whole model, `graph`. A rewrite is applied to that graph or to a cut of it."""

    graph: Graph

    def dtype(self, name: str) -> np.dtype: ...

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """None for each size that varies with the inputs, and for a value that is no tensor."""

    def constant(self, name: str) -> np.ndarray | None:
        """The value, unless it varies with the inputs."""

    def sample(self, name: str) -> np.ndarray:
        """The value on the user's sample."""

    def follows_shapes(self, name: str) -> bool:
        """Whether the value is decided by weights and the inputs' shapes alone."""

    def evaluate(self, graph: Graph, names: Sequence[str], given: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
        """These tensors of a graph on the reference, if it can run. Inputs that are not `given` are the sample's."""


Apply = Callable[[Graph, list[Node], Tensors], Graph | None]


@dataclass(frozen=True)
class Rewrite:
    """A change of the graph, and when to try it. `apply` returns None if it matches none of the nodes, at no build.

    `description` has `{}` for the nodes' names, or is made from the graphs before and after.
    `suits` says for which faults it is worth trying. `reach` says what `apply` gets: the nodes of the blamed
    "operator", or every node of the failing "group", first in the repro and then in the model. One that reaches the
    whole "model" gets the operator's nodes too, but cannot be tried on a repro.
    A `costly` one gives something up, such as an input or INT8's speed, so it comes after all others.
    """

    description: str | Callable[[Graph, Graph], str]
    apply: Apply
    suits: Callable[[Fault], bool] = lambda fault: True
    reach: Literal["operator", "group", "model"] = "operator"
    costly: bool = False


def rewrite(description: str | Callable[[Graph, Graph], str], **when: Any) -> Callable[[Apply], Rewrite]:
    return lambda apply: Rewrite(description, apply, **when)


def is_breakdown(fault: Fault) -> bool:
    """Whether the backend gave no result at all."""
    return fault.failure.gave_no_output


def replaced(
    graph: Graph, replacements: Mapping[Node, list[Node]], weights: Mapping[str, np.ndarray] | None = None
) -> Graph | None:
    """The graph with other nodes in place of some, and without the nodes and weights that this leaves unused."""
    if not replacements:
        return None
    graph = dataclasses.replace(graph, nodes=[new for node in graph.nodes for new in replacements.get(node, [node])])
    nodes = graph.ancestors(graph.output_names)
    used = {*graph.output_names, *(name for node in nodes for name in node.inputs)}
    kept = {name: array for name, array in {**graph.weights, **(weights or {})}.items() if name in used}
    return dataclasses.replace(graph, nodes=nodes, weights=kept)


def shape_operands(node: Node) -> list[str]:
    """The inputs whose values decide the shape of the node's result."""
    if node.op_type not in _SHAPED_BY_VALUES:
        return []
    return list(filter(None, node.slots[_SHAPED_BY_VALUES[node.op_type]]))
