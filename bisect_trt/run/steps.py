"""--carry, for the commands that take it."""

from __future__ import annotations

from collections.abc import Generator

from ..data.dataset import Dataset
from ..probe.bench import Bench
from ..probe.variant import Variant
from ..studies.events import Event, Notice
from ..studies.steps.carry import Carry, suggestion
from ..studies.steps.follow import Course, follow
from ..studies.steps.loop import Loop
from .options import Options


def unroll(options: Options, bench: Bench, cases: Dataset) -> Generator[Event, None, Loop | None]:
    """Run the reference through the loop, if one was asked for."""
    if not options.carry:
        yield from map(Notice, filter(None, [suggestion(cases.graph)]))
        return None
    loop = Loop(bench, cases, Carry.parse(options.carry, cases.graph), options.steps)
    yield from map(Notice, loop.notices())
    return loop


def follow_untouched(options: Options, bench: Bench, loop: Loop) -> Generator[Event, None, Course | None]:
    """Run the user's own file through the loop. Its engine is kept for the search."""
    if options.build_only or not bench.runtime.can_run:
        yield Notice("The model was built for every step of the loop, but not run.")
        return None
    course = follow(bench, loop, Variant(loop.graph, bench.config))
    # The search tells why a model does not build.
    yield from () if course.unbuilt else course.events()
    return course
