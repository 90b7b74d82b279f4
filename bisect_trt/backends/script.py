"""Run a zip's own repro.py in the backend's interpreter."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ..core.clock import Clock
from .repro import source
from .result import ScriptResult

_MOST_LOG_BYTES = 2**24


class Script:
    """A runtime's zips all have one repro.py, so it can load the runtime, which takes seconds, before there is a zip.

    The zip is then unpacked around it.
    """

    def __init__(self, python: str, module: str, folder: Path, clock: Clock, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._clock = clock
        folder.mkdir()
        (folder / "repro.py").write_bytes(source(module))
        with (folder / "stdout").open("wb") as out, (folder / "stderr").open("wb") as err:
            # Its own session keeps Ctrl-C from it, and lets us end whatever it starts.
            self._process = subprocess.Popen(
                [python, str(folder / "repro.py"), "--standby", module],
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    @property
    def builds(self) -> int:
        return len(re.findall(r"^Build \d+ of", self._printed("stdout"), re.MULTILINE))

    def run(self, archive: Path, plugins: Mapping[str, str]) -> ScriptResult:
        """`plugins` maps each file that the zip's reader must put beside the script to the real library."""
        try:
            with zipfile.ZipFile(archive) as files:
                assert files.read("repro.py") == (self._folder / "repro.py").read_bytes()
                files.extractall(self._folder, set(files.namelist()) - {"repro.py"})
            for name, library in plugins.items():
                (self._folder / name).symlink_to(library)
            line: bytes | None = b"\n"
            while self._process.returncode is None:
                self._clock.check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.communicate(line, timeout=0.1)
                line = None
        finally:
            self.close()
        said = self._printed("stdout")
        verdict = "".join(said.splitlines()[-1:])
        steady = self.builds == 1 and "Only some runs" not in said
        reproduced = self._process.returncode == 1 and verdict.startswith("FAULT")
        return ScriptResult(reproduced, verdict, steady, self._printed("stderr"), self.builds)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._process.returncode is None and sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()

    def _printed(self, stream: str) -> str:
        return (self._folder / stream).read_bytes()[-_MOST_LOG_BYTES:].decode(errors="replace")
