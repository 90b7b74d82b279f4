"""Which studies each command runs."""

from __future__ import annotations

import contextlib
from functools import partial

from ..compare.accuracy import Budget
from ..core.errors import machine_errors
from ..core.progress import Progress
from ..core.results import Report
from .bisect import run_studies
from .diff import run_diff
from .precision import run_precision
from .session import Session
from .task import Task


def execute(task: Task, progress: Progress) -> Report:
    """Do a run in this process."""
    with machine_errors(task.directory), contextlib.closing(Session(task, progress)) as session:
        given = task.options.accuracy
        budget = Budget.parse(given, task.options.metric)
        if task.command == "diff":
            return session.follow(run_diff(task, session, budget if given else None))
        if task.command == "precision":
            return session.execute(partial(run_precision, budget))
        return session.execute(partial(run_studies, budget if given else None))
