"""A graph with the data to run it on: the unit that gets probed, reduced and written out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .graph import Graph

Shape = tuple[int, ...]
Profile = dict[str, tuple[Shape, Shape, Shape]]


@dataclass(eq=False)
class Case:
    """`profile` has the min, opt and max shapes of inputs that range. `file` is set for a model used as it is.

    `before` has the feeds of earlier samples, for a fault that shows only once the same engine has run those.
    """

    graph: Graph
    feeds: dict[str, np.ndarray]
    profile: Profile = field(default_factory=dict)
    file: Path | None = None
    before: Sequence[dict[str, np.ndarray]] = ()

    @property
    def dynamic(self) -> bool:
        return bool(self.profile) or self.graph.dynamic

    @property
    def size(self) -> int:
        return self.graph.weight_bytes + sum(array.nbytes for array in self.feeds.values())
