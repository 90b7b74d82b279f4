"""What makes two failures the same one, so that a reduction never slips from one fault to another."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..backends.child.refusal import RAISED_AT, headline
from ..backends.result import NO_OUTPUT, Result
from ..core.results import Kind
from ..model.graph import Graph, Node, nested_nodes

# What changes from one cut to the next: the names of fused layers, paths, addresses, shapes and other numbers.
_VARYING = re.compile(r"\{.*\}|\(Unnamed Layer\*[^)]*\)|PWN\(.*\)|\[[^\]\[:]*\]|\S*/job-\d+\S*|0x[0-9a-f]+")
_FIXED = re.compile(r"Error Code \d+|\w+\.(?:cpp|cc|cu|h|hpp):+(?:\w+::)?\d+")
_WORD = re.compile(r"(?<![\w/.:])[A-Za-z]+(?![\w/])")


@dataclass(frozen=True)
class Failure:
    """`names` are the graph's names that occur in the message, and `rejected` is the node that the parser named."""

    kind: Kind
    message: str = ""
    signal: str | None = None
    stage: str = ""
    names: frozenset[str] = frozenset()
    rejected: Node | None = None

    @classmethod
    def of(cls, result: Result, graph: Graph, rejected: Node | None) -> Failure:
        names = {*graph.weights, *(info.name for info in graph.inputs)}
        for proto in nested_nodes(node.proto for node in graph.nodes):
            names.update((proto.name, *proto.output))
        mentioned = frozenset(name for name in names if name and name in result.message)
        return cls(result.status, result.message, result.signal, result.stage, mentioned, rejected)  # type: ignore[arg-type]

    @property
    def gave_no_output(self) -> bool:
        """Whether the backend gave no result at all, as opposed to a wrong one."""
        return self.kind in NO_OUTPUT

    @property
    def needs_run(self) -> bool:
        """Whether building alone cannot show this failure."""
        return not self.gave_no_output or self.stage in ("load", "run")

    def same(self, other: Failure, lifted: bool = False) -> bool:
        """All wrong values are one failure, since zeros here are a mismatch a node later.

        A node that was `lifted` out of a body fails without the words about that body.
        """
        if not (self.gave_no_output or other.gave_no_output):
            return True
        if self.kind != other.kind:
            return False
        if self.kind in ("crash", "timeout"):
            return (self.signal, self.stage) == (other.signal, other.stage)
        names = self.names | other.names
        mine, theirs = _gist(self.message, names), _gist(other.message, names)
        if lifted:
            return theirs <= mine
        if self.rejected and other.rejected and self.rejected.op_type != other.rejected.op_type:
            return False
        here, there = (RAISED_AT.findall(headline(failure.message)) for failure in (self, other))
        return mine == theirs and (here == there or not (here and there))


def _gist(message: str, names: frozenset[str]) -> frozenset[str]:
    """The words and source locations of a message's headline, but for the place that only some versions add."""
    text = RAISED_AT.sub("", headline(message))
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "_", text)
    return frozenset((*_FIXED.findall(text), *_WORD.findall(_VARYING.sub(" ", text))))
