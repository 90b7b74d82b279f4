"""What a judge makes of one result: right, wrong, or no proof of either."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..backends.result import Result
from ..compare.judgement import Judgement
from ..compare.power import FAR_FACTOR, VISIBLE, is_blank
from ..model.case import Case
from ..model.graph import Node
from .comparison import Comparison, worst
from .failure import Failure


class Outcome(enum.Enum):
    RIGHT = "agree"
    WRONG = "fault"
    UNDECIDED = "inconclusive"


@dataclass
class Probe:
    """One case's fate. With no `failure` it passed, unless there is a `doubt` or an output is `doubtful`.

    `rate` is the share of this build's runs that were wrong, and `actual` is the result that was judged.
    """

    case: Case
    result: Result
    failure: Failure | None = None
    doubt: str | None = None
    comparison: Comparison | None = None
    actual: Mapping[str, np.ndarray] = field(default_factory=dict)
    judgements: dict[str, Judgement] = field(default_factory=dict)
    rate: float = 1.0

    @property
    def ratio(self) -> float:
        return worst(self.judgements)

    def named(self, nodes: list[Node]) -> list[Node]:
        """Those of the nodes that the backend's error mentions."""
        assert self.failure is not None
        message, names = self.failure.message, self.failure.names
        return [
            node
            for node in nodes
            if node.name in names and re.search(rf"(?<![\w/]){re.escape(node.name)}(?![A-Za-z0-9/])", message)
        ]

    @property
    def error(self) -> float:
        return max(found.error for found in self.judgements.values())

    @property
    def worst_output(self) -> str:
        return max(self.judgements, key=lambda name: (self.judgements[name].ratio, self.judgements[name].error))

    @property
    def wrong(self) -> dict[str, np.ndarray]:
        return {name: self.actual[name] for name, found in self.judgements.items() if found.ratio > 1}

    @property
    def doubtful(self) -> list[str]:
        """The outputs whose pass is no proof: the judge has no power, or rounding seldom moves them so far."""
        by_envelope = self.comparison is not None and not self.comparison.judge.tolerance
        return [
            name
            for name, found in self.judgements.items()
            if found.powerless or (by_envelope and found.error > max(VISIBLE, FAR_FACTOR * found.typical))
        ]

    @property
    def blank(self) -> list[str]:
        """The outputs with no number to compare, where that leaves some node's work unseen."""
        if self.comparison is None:
            return []
        graph, expected = self.case.graph, self.comparison.expected
        blank = [name for name in graph.output_names if name not in expected or is_blank(expected[name])]
        if not blank:
            return []
        readers = (node for name in self.case.feeds for node in graph.consumers.get(name, ()))
        unseen = {node for node in graph.descendants(readers) if node.op_type != "Identity"}
        unseen.difference_update(graph.ancestors(name for name in expected if name not in blank))
        hiding = [name for name in blank if not unseen.isdisjoint(graph.ancestors([name]))]
        return hiding if len(blank) < len(graph.outputs) else blank

    @property
    def passed(self) -> bool:
        """Nothing speaks against the result. For a whole model, that is not enough: see `outcome`."""
        compared = self.comparison is None or bool(self.judgements)
        return self.failure is None and self.doubt is None and compared and not self.doubtful

    @property
    def outcome(self) -> Outcome:
        if self.failure is not None:
            return Outcome.WRONG
        return Outcome.RIGHT if self.passed and not self.blank else Outcome.UNDECIDED
