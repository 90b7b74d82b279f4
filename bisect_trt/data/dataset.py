"""The samples as cases of one model, with one profile that covers them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.text import listing, quoted
from ..model.case import Case, Profile, Shape
from ..model.graph import Graph
from ..model.profile import make_profile
from ..model.spec import TensorSpec
from .load import StoredSample
from .records import Sample


class Dataset(Sequence[Case]):
    """Holds no arrays: a case is read when it is asked for. `given` are the user's min, opt and max shapes.

    `names`, `notices` and `shapes` have an item for each sample. Reading them all once here refuses a bad one early.
    `before` reads the feeds that an engine is to run before a sample, for those samples that have any.
    An input with a default becomes one of `graph`'s inputs if any sample has another value for it, unless the backend
    `fixes_defaults`. Then that sample is refused.
    """

    def __init__(
        self,
        graph: Graph,
        file: Path,
        samples: Sequence[StoredSample],
        given: Sequence[Mapping[str, Shape]],
        fixes_defaults: bool = False,
    ) -> None:
        defaults = _overridden(graph, samples, fixes_defaults)
        self.graph = graph = graph.fed(defaults) if defaults else graph
        self.specs = [TensorSpec.of(info) for info in graph.inputs]
        self.names: list[str] = []
        self.notices: list[list[str]] = []
        self.shapes: list[dict[str, Shape]] = []
        self._file = file
        self._readers: list[Callable[[], dict[str, np.ndarray]]] = []
        self._own_profiles: list[Profile] = []
        self.before: dict[int, Callable[[], dict[str, np.ndarray]]] = {}
        self._given = given

        def feeds(sample: Sample) -> dict[str, np.ndarray]:
            arrays = defaults | sample.arrays
            return {spec.name: arrays[spec.name] for spec in self.specs}

        def read(stored: StoredSample) -> dict[str, np.ndarray]:
            return feeds(stored.read())

        for stored in samples:
            sample = stored.read()
            self.add(stored.name, partial(read, stored), feeds(sample), sample.notices)
        self.profile: Profile | None = self._covering_profile()

    def add(
        self,
        name: str,
        read: Callable[[], dict[str, np.ndarray]],
        feeds: Mapping[str, np.ndarray],
        notices: Sequence[str] = (),
    ) -> int:
        """`feeds` are what `read` gives. Returns the sample's index."""
        self._own_profiles.append(make_profile(self._given, self.specs, feeds))
        self._readers.append(read)
        self.names.append(name)
        self.notices.append(list(notices))
        self.shapes.append({name: array.shape for name, array in feeds.items()})
        return len(self) - 1

    def with_samples(self, samples: Sequence[StoredSample]) -> Dataset:
        """Other samples of the same model, within the same bounds."""
        return Dataset(self.graph, self._file, samples, self._given)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Case:  # type: ignore[override]
        case = self.case(self.feeds(index))
        return case.after(self.before[index]()) if index in self.before else case

    def feeds(self, index: int) -> dict[str, np.ndarray]:
        return self._readers[index]()

    def case(self, feeds: dict[str, np.ndarray]) -> Case:
        profile = make_profile(self._given, self.specs, feeds) if self.profile is None else self.profile
        return Case(self.graph, feeds, profile, self._file)

    def __iter__(self) -> Iterator[Case]:
        return map(self.__getitem__, range(len(self)))

    def size(self, index: int) -> int:
        return sum(map(math.prod, self.shapes[index].values()))

    def by_size(self) -> list[int]:
        """The samples' indices, smallest first, and equal shapes together."""
        return sorted(range(len(self)), key=lambda index: (self.size(index), list(self.shapes[index].values())))

    @property
    def widened(self) -> Profile:
        """The ranges that come from the data alone."""
        ranges = (self.profile or {}).items()
        return {name: bounds for name, bounds in ranges if not any(name in shapes for shapes in self._given)}

    def pin(self) -> bool:
        """Give up the covering profile, so that each sample has its own. Say whether that changes anything.

        Every sample can be valid while a corner of their range is not, and that is no fault of the backend.
        """
        changes = self.profile is not None and any(own != self.profile for own in self._own_profiles)
        self.profile = None if changes else self.profile
        return changes

    def _covering_profile(self) -> Profile:
        middle, profile = self.by_size()[len(self) // 2], {}
        for name in self.shapes[0]:
            pairs = zip(self._own_profiles, self.shapes, strict=True)
            bounds = [own.get(name, (shapes[name],) * 3) for own, shapes in pairs]
            lows, _, highs = zip(*bounds, strict=True)
            if len(set(map(len, lows))) == 1:
                low, high = tuple(map(min, zip(*lows, strict=True))), tuple(map(max, zip(*highs, strict=True)))
                if low != high or name in self._own_profiles[0]:
                    profile[name] = low, bounds[middle][1], high
        return profile


def _overridden(graph: Graph, samples: Sequence[StoredSample], refuse: bool) -> dict[str, np.ndarray]:
    """The defaults for which some sample has another value."""
    found: dict[str, np.ndarray] = {}
    for stored in samples if graph.defaults else ():
        sample = stored.read()
        given = [name for name in graph.defaults if name in sample.arrays]
        found |= {name: graph.weights[name] for name in given if not _equal(sample.arrays[name], graph.weights[name])}
        if found and refuse:
            raise InputError(
                f"{quoted(sample.label)} has another value for {listing(found)} than the model's default. TensorRT's "
                "parser turns an input with a default into a constant, so its engine ignores that value, which ONNX "
                "Runtime uses. To feed it, remove the initializer of that name from the model. Otherwise, leave it "
                "out of the data."
            )
    return found


def _equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
