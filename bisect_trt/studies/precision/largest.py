"""Sums and positions grow with the shapes, so a plan has to hold at the largest that its profile allows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from ...compare.accuracy import Outputs
from ...core.text import first_few, quoted, shape_text
from ...model.case import Case
from ...model.profile import feeds_at
from ...reference.kernels import CannotRun

# A simulation holds several copies of a tensor at once.
_LARGEST_TENSOR = 2**29


class WithLargest(Sequence[Case]):
    """The given samples and, after `extend`, the first one tiled to the profile's largest shapes.

    `notice` says why there is no such case, or only a smaller one, where the profile calls for it.
    """

    def __init__(self, given: Sequence[Case]) -> None:
        self.notice = ""
        self._given = given
        self._added: list[Case] = []

    def __len__(self) -> int:
        return len(self._given) + len(self._added)

    def __getitem__(self, index: int) -> Case:  # type: ignore[override]
        return self._given[index] if index < len(self._given) else self._added[index - len(self._given)]

    def extend(self, most_bytes: int, run: Callable[[], Outputs]) -> list[Outputs]:
        """`run` gives the added case's outputs. `most_bytes` is the size of the largest tensor on the given samples."""
        first = self._given[0]
        if not first.profile:
            return []
        shapes = [_shapes(case) for case in self._given]
        sizes = {name: max(case.feeds[name].size for case in self._given) for name in first.profile}
        for number, case in enumerate(_largest_first(first)):
            if _shapes(case) in shapes:
                return []
            growth = max(case.feeds[name].size / (size or 1) for name, size in sizes.items())
            if growth > 1 and growth * most_bytes > _LARGEST_TENSOR:
                self.notice = "The profile's largest shapes are too large to simulate, so nothing was checked at them."
                continue
            self._added = [case]
            if number:
                self.notice = f"The profile's largest batch is too large to simulate, so {_text(case)} took its place."
            try:
                return [run()]
            except CannotRun as error:
                self._added = []
                self.notice = f"Nothing was checked at {_text(case)}, since the reference cannot run that: {error}"
                break
        return []


def _largest_first(case: Case) -> Iterator[Case]:
    """At the largest shapes, and then at those with the sample's own first axes."""
    one_batch = {
        name: (low, best, (*case.feeds[name].shape[:1], *high[1:]) if case.feeds[name].ndim > 1 else high)
        for name, (low, best, high) in case.profile.items()
    }
    for profile in (case.profile, one_batch):
        yield dataclasses.replace(case, feeds=feeds_at(dataclasses.replace(case, profile=profile), 2))


def _shapes(case: Case) -> list[object]:
    """A shape tensor is known by its values."""
    arrays = (case.feeds[name] for name in sorted(case.profile))
    return [array.tolist() if array.ndim < 2 and array.dtype.kind == "i" else array.shape for array in arrays]


def _text(case: Case) -> str:
    return first_few([f"{quoted(name)} of {shape_text(case.feeds[name].shape)}" for name in case.profile], 4)
