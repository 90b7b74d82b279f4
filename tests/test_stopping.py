"""A command that is interrupted, is killed or dies."""

import os
import signal
import subprocess
import sys
import time

import onnx
import psutil
import pytest
from graphs import chain

from bisect_trt import load_report

CPU = ("--backend", "ort:cpu")


def slow_search(planted, saved, tmp_path, *flags):
    """The search is held up once it is down to fewer than about ten nodes."""
    python = planted({"effect": "build_error", "nodes": ["n20"], "message": "no", "stall_below": 10})
    (tmp_path / "scratch").mkdir()
    words = [sys.executable, "-m", "bisect_trt", saved(chain(40)), *CPU, "--python", python, "-o", tmp_path / "out"]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "scratch")}
    process = psutil.Popen(
        [*map(str, words), *flags], stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True
    )
    while not (tmp_path / "python-0.count").exists() and process.poll() is None:
        time.sleep(0.05)
    return process, process.children(recursive=True)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, "Ctrl-C", "--time-limit=10"], ids=str)
def test_stopping_early_keeps_the_best_repro_and_leaves_nothing_behind(planted, saved, tmp_path, stop):
    process, children = slow_search(planted, saved, tmp_path, *([stop] if str(stop).startswith("--") else []))
    if stop == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    elif not isinstance(stop, str):
        process.send_signal(stop)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    (finding,) = load_report(tmp_path / "out").findings
    assert (process.returncode, finding.minimal, finding.cause, len(finding.nodes)) == (1, False, None, 10)
    onnx.checker.check_model(str(tmp_path / "out" / finding.repro))
    assert children
    assert not any(child.is_running() for child in children)
    assert not list((tmp_path / "scratch").iterdir())


def test_a_killed_run_takes_its_worker_with_it(planted, saved, tmp_path):
    process, children = slow_search(planted, saved, tmp_path)
    process.kill()
    process.communicate()
    psutil.wait_procs(children, timeout=5)
    assert children
    assert all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children)


def test_a_run_that_is_killed_for_memory_says_so_and_leaves_nothing_behind(planted, saved, tmp_path):
    process, _ = slow_search(planted, saved, tmp_path)
    (search,) = process.children()
    search.kill()
    error = process.communicate(timeout=60)[1]
    assert (process.returncode, "Lower --memory-budget" in error) == (3, True), error
    assert not list((tmp_path / "scratch").iterdir())
    assert not (tmp_path / "out").exists()


def doomed(saved, tmp_path, model, preamble):
    """Runs the command after some code that makes it die."""
    (tmp_path / "scratch").mkdir()
    script = f"import atexit, os, sys\n{preamble}\nfrom bisect_trt.cli import program\nsys.exit(program())"
    words = [sys.executable, "-c", script, saved(model), *CPU, "-o", tmp_path / "out"]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "scratch")}
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, env=environment, cwd=tmp_path)


ABORT_IN_SESSION = """
def plant():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    onnxruntime.InferenceSession.run = lambda *_: os.abort()
os.register_at_fork(after_in_child=plant)
"""


@pytest.mark.parametrize("own_folder", [False, True])
def test_a_crash_of_the_reference_names_its_node(saved, tmp_path, own_folder):
    model = chain(3)
    model.graph.node[0].name = "größe\x1b[2J"
    if own_folder:
        (tmp_path / "out").mkdir()
    done = doomed(saved, tmp_path, model, ABORT_IN_SESSION)
    assert done.returncode == 3
    assert "ONNX Runtime itself died of SIGABRT at 'größe\\x1b[2J'" in done.stderr
    assert not list((tmp_path / "scratch").iterdir())
    assert (tmp_path / "out").exists() == own_folder


def test_a_crash_after_the_report_leaves_the_verdict_standing(saved, tmp_path):
    done = doomed(saved, tmp_path, chain(3), "os.register_at_fork(after_in_child=lambda: atexit.register(os.abort))")
    assert (done.returncode, done.stdout.startswith("AGREE")) == (0, True), done.stdout


def test_a_process_that_has_threads_is_not_forked(saved, tmp_path):
    thread = "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    done = doomed(saved, tmp_path, chain(3), f"{thread}\nos.register_at_fork(before=os.abort)")
    assert done.returncode == 0, done.stderr
