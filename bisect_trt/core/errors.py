"""The errors that reach users. Each message names the cause and the next step."""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .results import Report
from .text import listing

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


@contextlib.contextmanager
def machine_errors(*folders: Path) -> Iterator[None]:
    """Turn a lack of memory or disk space into SetupError. `folders` are written to, besides the temporary one."""
    try:
        yield
    except MemoryError as error:
        raise SetupError("This process ran out of memory. Lower --memory-budget, or use smaller inputs.") from error
    except OSError as error:
        # tempfile tries to write in each of its candidates, and hides why that failed.
        if error.errno not in DISK_FULL and "No usable temporary directory" not in str(error):
            raise
        places = listing(map(str, [tempfile.tempdir or "TMPDIR", *folders]))
        raise SetupError(
            f"The disk is full. Free space in {places}, or point TMPDIR and -o at a larger disk."
        ) from error
