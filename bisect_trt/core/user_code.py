"""A function in a file of the user's. Whatever goes wrong in it is the user's input, and is told with its line."""

from __future__ import annotations

import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import BisectError, InputError
from .text import printable, quoted


class UserFunction:
    """`given` is the FILE:FUNCTION that `flag` got. The file runs once, here."""

    def __init__(self, given: str, flag: str) -> None:
        self.path, _, self.name = given.rpartition(":")
        if not (self.path and self.name.isidentifier()):
            raise InputError(f"{flag} cannot be {quoted(given)}. Write it as FILE.py:FUNCTION.")
        if not Path(self.path).is_file():
            raise InputError(f"The {flag} file {quoted(self.path)} does not exist. Check the path.")
        with self.running(quoted(self.path)):
            self._function: Any = runpy.run_path(self.path).get(self.name)
        if not callable(self._function):
            raise InputError(
                f"{quoted(self.path)} has no function {self.name}(). Define it, or name another as FILE:FUNCTION."
            )

    def __str__(self) -> str:
        return f"{self.name}() in {quoted(self.path)}"

    def __call__(self, *arguments: Any) -> Any:
        with self.running(str(self)):
            return self._function(*arguments)

    @contextlib.contextmanager
    def running(self, what: str) -> Iterator[None]:
        """Around any use of the file's code, such as reading from a generator that it returned."""
        folder = str(Path(self.path).absolute().parent)
        sys.path.insert(0, folder)  # The file may import the modules beside it.
        try:
            yield
        except (BisectError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
            where = f" at line {lines[-1]}" if lines else ""
            raise InputError(
                f"{what} failed{where}: {type(error).__name__}: {printable(str(error))}. Fix the file, which runs in "
                "bisect-trt's own Python."
            ) from None
        finally:
            sys.path.remove(folder)
