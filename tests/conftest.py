import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import venv
from functools import cache, partial
from pathlib import Path

import onnx
import pytest
from warm_python import FAULTY, WarmPython

from bisect_trt import Options
from bisect_trt.api import bisect_with
from bisect_trt.backends import process
from bisect_trt.backends.child.machine import cuda_driver
from bisect_trt.backends.pool import Pool
from bisect_trt.cli import main
from bisect_trt.run.commands import execute

pytest_plugins = ["rewriting"]

OLD_RUNTIME = "onnxruntime==1.23.2"

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# In this process, a run sees what a test has patched, and need not import onnx again.
bisect = partial(bisect_with, execute)

_COLD_START = process.start


def _planted_variables(python):
    """What a script that starts this interpreter with planted faults sets. None for any other interpreter."""
    if python == sys.executable:
        return {}
    with contextlib.suppress(OSError, ValueError):
        *words, program, _ = shlex.split(Path(python).read_text())
        variables = dict(word.split("=", 1) for word in words if "=" in word)
        if program == sys.executable and variables.get("PYTHONPATH") == str(FAULTY):
            return variables
    return None


@pytest.fixture(scope="session", autouse=True)
def warm_processes():
    """Workers and repro.py are forked from a warm Python, unless there is a GPU, whose driver forbids that."""
    if sys.platform != "linux" or cuda_driver():
        yield
        return
    warm = cache(WarmPython)
    paths = os.environ.get("PYTHONPATH")

    def start(words, variables, stdout, stderr):
        planted = _planted_variables(words[0])
        if planted is None or os.environ.get("PYTHONPATH") != paths:
            return _COLD_START(words, variables, stdout, stderr)
        return warm().start(words[1:], {**os.environ, **variables, **planted}, stdout, stderr)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "start", start)
        yield
    if warm.cache_info().currsize:
        warm().close()


@pytest.fixture
def cold_processes(monkeypatch):
    """Workers and repro.py start as they do for a user."""
    monkeypatch.setattr(process, "start", _COLD_START)


def run_script(script, python=sys.executable):
    """Runs a Python file as `python script` would, and returns its status and all that it printed."""
    with tempfile.TemporaryFile() as log:
        started = process.start([str(python), str(script)], {}, log, log)
        started.wait()
        process.end(started)
        log.seek(0)
        return started.returncode, log.read().decode()


def force_overlap(monkeypatch):
    """Builds overlap only on a GPU, so here they are made to."""
    monkeypatch.setattr(Pool, "can_overlap", lambda self, weight_bytes: True)


@pytest.fixture
def planted(tmp_path):
    """Makes an interpreter whose ONNX Runtime has these faults. See faulty/sitecustomize.py."""
    numbers = itertools.count()

    def make(*faults):
        path = tmp_path / f"python-{next(numbers)}"
        variables = {
            "PLANTED_FAULTS": json.dumps(faults),
            "PLANTED_COUNTER": f"{path}.count",
            "PYTHONPATH": str(FAULTY),
        }
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        path.write_text(f'#!/bin/sh\n{settings} exec {shlex.quote(sys.executable)} "$@"\n')
        path.chmod(0o755)
        return path

    return make


@pytest.fixture
def saved(tmp_path):
    numbers = itertools.count()

    def save(model):
        if not isinstance(model, onnx.ModelProto):
            return model
        path = tmp_path / f"model-{next(numbers)}.onnx"
        onnx.save(model, path)
        return path

    return save


@pytest.fixture
def run(tmp_path, saved, planted):
    """Runs bisect-trt, by default on the real `ort:cpu`, or on one with `faults` planted."""
    numbers = itertools.count()

    def call(model, inputs=None, faults=(), **options):
        options = {"backend": "ort:cpu", "python": planted(*faults) if faults else None, **options}
        return bisect(saved(model), inputs, tmp_path / f"report-{next(numbers)}", Options(**options))

    return call


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("BISECT_TRT_DEBUG", raising=False)

    def call(*words):
        return main([str(word) for word in words], bisect), *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def old_python(tmp_path_factory):
    """An environment with onnxruntime 1.23.2 and numpy, and without bisect-trt."""
    if "BISECT_TRT_OLD_PYTHON" in os.environ:
        return Path(os.environ["BISECT_TRT_OLD_PYTHON"])
    if sys.version_info >= (3, 14):
        pytest.skip(f"{OLD_RUNTIME} has no wheel for this Python")
    folder = tmp_path_factory.mktemp("old")
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    install = ["--python", python, "install", "-q", "--no-compile", "--no-deps", OLD_RUNTIME, "numpy"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return python


@pytest.fixture
def rtx():
    pytest.importorskip("tensorrt_rtx", reason="needs the rtx extra")
