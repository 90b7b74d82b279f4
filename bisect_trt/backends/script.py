"""Run a zip's own repro.py in the backend's interpreter."""

from __future__ import annotations

import contextlib
import re
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ..core.clock import Clock
from . import process
from .repro import source
from .result import ScriptResult


class Script:
    """A runtime's zips all have one repro.py, so it can load the runtime, which takes seconds, before there is a zip.

    The zip is then unpacked around it.
    """

    def __init__(self, python: str, module: str, folder: Path, clock: Clock, environment: Mapping[str, str]) -> None:
        self.module = module
        self._folder = folder
        self._clock = clock
        folder.mkdir()
        (folder / "repro.py").write_bytes(source(module))
        with (folder / "stdout").open("wb") as out, (folder / "stderr").open("wb") as err:
            self._process = process.start(
                [python, str(folder / "repro.py"), "--standby", module], environment, out, err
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
            process.tell(self._process, b"")
            while self._process.returncode is None:
                self._clock.check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(0.1)
        finally:
            self.close()
        said = self._printed("stdout")
        verdict = "".join(said.splitlines()[-1:])
        steady = self.builds == 1 and "Only some runs" not in said
        reproduced = self._process.returncode == 1 and verdict.startswith("FAULT")
        return ScriptResult(reproduced, verdict, steady, self._printed("stderr"), self.builds)

    def close(self) -> None:
        process.end(self._process)

    def _printed(self, stream: str) -> str:
        return process.read_log(self._folder / stream)
