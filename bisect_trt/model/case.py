"""A graph with the data to run it on: the unit that gets probed, reduced and written out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
        """Whether there is more to it than one run at fixed shapes."""
        return bool(self.profile or self.before) or self.graph.dynamic

    def after(self, *earlier: dict[str, np.ndarray]) -> Case:
        """The case once its engine has run those of these feeds that it takes, and no others."""
        return replace(self, before=[feeds for feeds in earlier if all(self._takes(*item) for item in feeds.items())])

    def _takes(self, name: str, array: np.ndarray) -> bool:
        low, _, high = self.profile.get(name, (self.feeds[name].shape,) * 3)
        within = len(low) == array.ndim and all(map(int.__le__, (*low, *array.shape), (*array.shape, *high)))
        return within or array.shape == self.feeds[name].shape

    @property
    def size(self) -> int:
        return self.graph.weight_bytes + sum(array.nbytes for array in self.feeds.values())
