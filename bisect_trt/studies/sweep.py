"""At which shapes is the backend wrong? Try the profile's range on the engine that ran the samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from ..core.errors import InputError
from ..core.text import counted, first_few
from ..data.resize import Dimension, dimensions, resized
from ..probe.bench import Bench
from ..reference.kernels import CannotRun
from .samples import Samples

Point = tuple[int, ...]

_MOST_CORNERS = 16
# With more changes between right and wrong than this, the fault follows a pattern, such as odd sizes.
_MOST_BOUNDARIES = 4
# A model that needs multiples of 32 rejects this many sizes in a row.
_MOST_SKIPS = 32
_MOST_LISTED = 8


class Sweep:
    """A point has a size for each dimension. Each point that the reference accepts becomes one of the `samples`."""

    def __init__(self, bench: Bench, samples: Samples) -> None:
        self.dimensions = dimensions(samples.cases)
        if not self.dimensions:
            raise InputError(
                "--sweep needs a range of shapes to try. Give your profile with --min-shapes and --max-shapes."
                if samples.cases.graph.dynamic
                else "--sweep needs a model with dynamic shapes, and this one's are all fixed. Drop --sweep."
            )
        self._bench = bench
        self._samples = samples
        self._sources = samples.cases.by_size()[::-1]
        self._tried: dict[Point, int | None] = {}
        self._wrong_at: Point | None = None

    def run(self) -> None:
        cases, axes = self._samples.cases, range(len(self.dimensions))
        if cases.profile is None:
            self._samples.notices.append("No shapes were swept, since no one engine covers the samples.")
            return
        usual = self._point_of(self._sources[len(self._sources) // 2])
        ends = [(dimension.low, dimension.high) for dimension in self.dimensions]
        corners = [*itertools.islice(itertools.product(*ends), _MOST_CORNERS), tuple(high for _, high in ends)]
        self._bench.progress("Sweeping the profile's corners")
        for point in (*corners, tuple(dimension.best for dimension in self.dimensions)):
            self._verdict(point)
        for axis in axes:
            self._try_line(usual, axis)
        wrong = [point for point in self._tried if self._verdict(point) == "fault"]
        if wrong:
            # A point that differs from the data in one size alone shows that size's part best.
            self._wrong_at = min(wrong, key=lambda point: (sum(map(int.__ne__, point, usual)), point))
            for axis in axes:
                self._try_line(self._wrong_at, axis)
                self._bisect(self._wrong_at, axis)
        skipped = sum(index is None for index in self._tried.values())
        ranges = ", ".join(f"{item.name} {item.low} to {item.high}" for item in self.dimensions)
        self._samples.notices.append(
            f"The sweep ran {counted(len(self._tried) - skipped, 'shape')} in {ranges}"
            + (f", and skipped {skipped:,} that ONNX Runtime rejects." if skipped else ".")
        )

    def boundaries(self) -> list[str]:
        """A sentence for each dimension along which the backend is right at some sizes and wrong at others."""
        sentences = []
        for dimension, line in self._lines():
            name, wrong = dimension.name, [size for size, verdict in line if verdict == "fault"]
            runs = [verdict for verdict, _ in itertools.groupby(verdict for _, verdict in line)]
            if runs == ["agree", "fault"]:
                where = f"from {name} {wrong[0]} up"
            elif runs == ["fault", "agree"] and len(wrong) > 1:
                where = f"up to {name} {wrong[-1]}"
            elif runs == ["agree", "fault", "agree"] and len(wrong) > 1:
                where = f"from {name} {wrong[0]} to {wrong[-1]}"
            else:
                where = f"at {name} {first_few(list(map(str, wrong)), _MOST_LISTED)}"
            pairs = zip(self.dimensions, self._wrong_at or (), strict=True)
            others = " and ".join(f"{other.name} {size}" for other, size in pairs if other is not dimension)
            sentences.append(f"Of the shapes tried, it is wrong {where}{f', with {others}' if others else ''}.")
        return sentences

    def right_ranges(self) -> Iterator[tuple[Dimension, int, int]]:
        """For each of those dimensions, the longest stretch of sizes in which none was wrong."""
        for dimension, line in self._lines():
            groups = itertools.groupby(line, key=lambda item: item[1])
            stretches = [[size for size, _ in items] for verdict, items in groups if verdict == "agree"]
            longest = max(stretches, key=lambda sizes: sizes[-1] - sizes[0])
            if sum(verdict == "fault" for verdict, _ in itertools.groupby(item[1] for item in line)) == 1:
                yield dimension, longest[0], longest[-1]

    def _lines(self) -> Iterator[tuple[Dimension, list[tuple[int, str]]]]:
        for axis, dimension in enumerate(self.dimensions):
            line = self._line(self._wrong_at, axis) if self._wrong_at else []
            if {"agree", "fault"} <= {verdict for _, verdict in line}:
                yield dimension, line

    def _point_of(self, index: int) -> Point:
        shapes = self._samples.cases.shapes[index]
        return tuple(dimension.size_in(shapes) for dimension in self.dimensions)

    def _verdict(self, point: Point) -> str | None:
        """None for a point that the reference rejects."""
        cases, sizes = self._samples.cases, dict(zip(self.dimensions, point, strict=True))
        if point not in self._tried and all(item.low <= size <= item.high for item, size in sizes.items()):
            read = partial(resized, cases, self._sources, sizes)
            name = "sweep: " + ", ".join(f"{dimension.name}={size}" for dimension, size in sizes.items())
            try:
                self._tried[point] = self._samples.add(name, read, self._samples.run(cases.case(read())))
            except CannotRun:
                self._tried[point] = None
        index = self._tried.get(point)
        return None if index is None else self._samples.results[index].verdict

    def _try_line(self, point: Point, axis: int) -> None:
        """Kernels change at powers of two, so those and their neighbours are tried."""
        dimension = self.dimensions[axis]
        self._bench.progress(f"Sweeping {dimension.name}")
        sizes = {2**power + step for power in range(dimension.high.bit_length() + 1) for step in (-1, 0, 1)}
        for size in sorted({dimension.low, dimension.high, *sizes}):
            self._verdict(_moved(point, axis, size))

    def _line(self, point: Point, axis: int) -> list[tuple[int, str]]:
        """The sizes that ran along one dimension, in order, with their verdicts."""
        sizes = sorted(other[axis] for other in self._tried if other == _moved(point, axis, other[axis]))
        return [(size, verdict) for size in sizes if (verdict := self._verdict(_moved(point, axis, size)))]

    def _bisect(self, point: Point, axis: int) -> None:
        pairs = itertools.pairwise(self._line(point, axis))
        changes = [(first, second) for first, second in pairs if (first[1] == "fault") != (second[1] == "fault")]
        for (low, below), (high, _) in changes if len(changes) <= _MOST_BOUNDARIES else ():
            while True:
                middle = (low + high) // 2
                near = (middle + step * sign for step in range(_MOST_SKIPS // 2 + 1) for sign in (1, -1))
                size = next((s for s in near if low < s < high and self._verdict(_moved(point, axis, s))), None)
                if size is None:
                    break
                like_low = (self._verdict(_moved(point, axis, size)) == "fault") == (below == "fault")
                low, high = (size, high) if like_low else (low, size)


def _moved(point: Point, axis: int, size: int) -> Point:
    return (*point[:axis], size, *point[axis + 1 :])
