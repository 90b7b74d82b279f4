"""What a judge makes of one result: right, wrong, or no proof of either."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..backends.result import Result
from ..compare.judgement import Judgement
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
    """One case's fate. With no `failure` it passed, unless there is a `doubt` or a judgement without power.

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
    def passed(self) -> bool:
        powerless = any(found.powerless for found in self.judgements.values())
        return self.failure is None and self.doubt is None and not powerless

    @property
    def outcome(self) -> Outcome:
        return Outcome.RIGHT if self.passed else Outcome.UNDECIDED if self.failure is None else Outcome.WRONG
