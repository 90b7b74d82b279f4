"""Progress through a long phase whose length is known."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_MOST_REPORTS = 20


class Count(str):
    """A phase that is `done` of `total` steps along. Its text says so too, for where no bar can be drawn."""

    done = total = 0


def report_count(progress: Callable[[str], None], phase: str, done: int, total: int) -> None:
    """Report one step. Of many, only a few are passed on."""
    if done < total and total > 1 and done % -(-total // _MOST_REPORTS) == 0:
        count = Count(f"{phase}: {done:,} of {total:,}")
        count.done, count.total = done, total
        progress(count)


def counting(progress: Callable[[str], None], phase: str, items: Sequence[Item]) -> Iterator[Item]:
    for done, item in enumerate(items):
        report_count(progress, phase, done, len(items))
        yield item
