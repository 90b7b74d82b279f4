"""The errors that reach users. Each message names the cause and the next step."""

from .results import Report


class BisectError(Exception):
    """Base of every error that bisect-trt raises on purpose."""

    exit_status = 3


class InputError(BisectError):
    """The model, the data or the arguments cannot be used."""

    exit_status = 2


class SetupError(BisectError):
    """The machine is at fault: a runtime, a driver, memory or disk space is missing.

    `report` is the inconclusive report that was saved, if the run got as far as that.
    """

    report: Report | None = None
