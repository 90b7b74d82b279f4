"""A run that is interrupted, is killed or dies."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from graphs import chain, normal, parse

from bisect_trt import InputError, Options, SetupError, bisect, load_report
from bisect_trt.core import signals
from bisect_trt.run.task import InterruptibleClock

psutil = pytest.importorskip("psutil")
CPU = ("--backend", "ort:cpu")
STALLS = {"effect": "build_error", "nodes": ["n20"], "message": "no", "stall_below": 10}


def slow_search(planted, saved, tmp_path):
    """The search is held up once it is down to fewer than about ten nodes."""
    python = planted(STALLS)
    (tmp_path / "scratch").mkdir()
    words = [sys.executable, "-m", "bisect_trt", saved(chain(40)), *CPU, "--python", python, "-o", tmp_path / "out"]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "scratch")}
    process = psutil.Popen(
        list(map(str, words)), stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True
    )
    while not (tmp_path / "python-0.count").exists() and process.poll() is None:
        time.sleep(0.05)
    return process, process.children(recursive=True)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, "Ctrl-C", "Ctrl-C again"], ids=str)
def test_stopping_early_keeps_the_best_repro_and_leaves_nothing_behind(planted, saved, tmp_path, stop):
    process, children = slow_search(planted, saved, tmp_path)
    if stop == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    elif stop == "Ctrl-C again":
        while process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.02)
    else:
        process.send_signal(stop)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    (finding,) = load_report(tmp_path / "out").findings
    assert (process.returncode, finding.minimal, finding.cause, len(finding.nodes)) == (1, False, None, 10)
    onnx.checker.check_model(str(tmp_path / "out" / finding.repro))
    assert children
    assert not any(child.is_running() for child in children)
    assert not list((tmp_path / "scratch").iterdir())


def test_the_time_limit_keeps_the_best_repro_and_leaves_nothing_behind(
    command, cold_processes, planted, saved, tmp_path, monkeypatch
):
    """The clock stands still until the search is held up, and then it is past the search's share of the limit."""
    monkeypatch.setattr(InterruptibleClock, "elapsed", property(lambda _: 900 * (tmp_path / "python-0.count").exists()))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    others = set(psutil.Process().children())
    status, _, _ = command(saved(chain(40)), *CPU, "--python", planted(STALLS), "--time-limit=1000", "-o", "out")
    (finding,) = load_report(tmp_path / "out").findings
    assert (status, finding.minimal, finding.cause, len(finding.nodes)) == (1, False, None, 10)
    onnx.checker.check_model(str(tmp_path / "out" / finding.repro))
    assert (set(psutil.Process().children()) - others, list(scratch.iterdir())) == (set(), [])


@pytest.mark.parametrize("optimised", [True, False])
def test_at_the_time_limit_the_model_comes_back_unoptimised_if_that_is_right(run, tmp_path, monkeypatch, optimised):
    monkeypatch.setattr(InterruptibleClock, "elapsed", property(lambda _: 900 * (tmp_path / "python-0.count").exists()))
    fused = {"effect": "shift", "nodes": ["n20", "n21"], "fused": True, "stall_below": 10, "optimised": optimised}
    report = run(chain(40), None, [fused], time_limit=1000, workaround=True)
    assert (report.complete, report.verdict, report.workaround.verified) == (False, "fault", optimised)
    assert report.workaround.flags == ["--opt-level=0"] * optimised


def test_a_killed_run_takes_its_worker_with_it(planted, saved, tmp_path):
    process, children = slow_search(planted, saved, tmp_path)
    process.kill()
    process.communicate()
    psutil.wait_procs(children, timeout=5)
    assert children
    assert all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children)
    assert not list((tmp_path / "scratch").iterdir())
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_is_refused_and_a_dead_claim_says_how_to_go_on(planted, saved, tmp_path, command):
    (tmp_path / "out").mkdir()
    process, children = slow_search(planted, saved, tmp_path)
    status, _, err = command(saved(chain(3)), *CPU, "-o", "out")
    assert (status, "in use by another run" in err) == (2, True), err
    process.suspend()
    for each in (*children[:1], process):
        each.kill()
    process.communicate()
    status, _, err = command(saved(chain(3)), *CPU, "-o", "out")
    assert (status, "if that run was killed, delete the folder" in err) == (2, True), err


def test_ctrl_c_at_any_point_saves_a_report_and_keeps_what_was_found(run, monkeypatch):
    def stopped_at(last):
        checks = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(InterruptibleClock, "interrupted", property(lambda _: next(checks) >= last))
            report = run(chain(4), None, [{"effect": "zero", "nodes": ["n2"]}], anonymize=True, workaround=True)
        assert load_report(report.directory).verdict == report.verdict
        assert all((report.directory / finding.repro).exists() for finding in report.findings)
        return report.verdict, next(checks)

    verdict, total = stopped_at(float("inf"))
    verdicts = [stopped_at(last)[0] for last in (0, total // 2, total * 3 // 4, total - 1)]
    assert (verdict, verdicts[0], verdicts[-1]) == ("fault", "inconclusive", "fault")
    assert "agree" not in verdicts


def test_a_run_that_is_killed_for_memory_says_so_and_leaves_nothing_behind(planted, saved, tmp_path):
    process, _ = slow_search(planted, saved, tmp_path)
    (search,) = process.children()
    search.kill()
    error = process.communicate(timeout=60)[1]
    assert (process.returncode, "Lower --memory-budget" in error) == (3, True), error
    assert not list((tmp_path / "scratch").iterdir())
    assert not (tmp_path / "out").exists()


@pytest.fixture
def doomed(tmp_path, monkeypatch):
    """Has the run's process, and neither the caller nor a worker, start with some code."""

    def plant(code):
        for name in ("scratch", "hook"):
            (tmp_path / name).mkdir()
        hook = f"import atexit, os, sys\nif 'bisect_trt.run.supervisor' in ' '.join(sys.orig_argv): exec({code!r})"
        (tmp_path / "hook" / "sitecustomize.py").write_text(hook)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hook"), prepend=os.pathsep)
        monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))

    return plant


def run_command(saved, tmp_path, model, preamble=""):
    script = f"import os, sys\n{preamble}\nfrom bisect_trt.cli import program\nsys.exit(program())"
    words = [sys.executable, "-c", script, saved(model), *CPU, "-o", tmp_path / "out"]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True)


SIGNAL_AT_EVERY_CALL = """
import glob, signal, bisect_trt.cli
seen = []
def send(*_):
    if seen or glob.glob({pattern!r}):
        seen[:] = [True]
        signal.raise_signal({number})
sys.settrace(lambda *_: sys.setprofile(send))  # Python drops a profiler that raises.
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize(("since", "status"), [("scratch/*/current-node", 3), ("out/report.json", 0)])
def test_repeated_signals_spoil_no_cleanup_and_no_verdict(doomed, saved, tmp_path, number, since, status):
    doomed("pass")
    preamble = SIGNAL_AT_EVERY_CALL.format(pattern=str(tmp_path / since), number=int(number))
    done = run_command(saved, tmp_path, chain(3), preamble)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    assert not list((tmp_path / "scratch").iterdir())
    assert done.stdout.startswith("AGREE") == (tmp_path / "out").exists() == (status == 0)
    assert not list(tmp_path.glob("out/.*"))


def test_a_stuck_run_can_be_abandoned_and_the_handler_is_put_back(monkeypatch):
    asked, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with signals.stop_handler() as stop:
        stop.on_stop = lambda: asked.append(True)
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "PATIENCE_SECONDS", -1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert (asked, signal.signal(signal.SIGINT, before)) == ([True], signal.default_int_handler)


ABORT_IN_SESSION = """
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
onnxruntime.InferenceSession.run = lambda *_: os.abort()
"""


@pytest.mark.parametrize("own_folder", [False, True])
def test_a_crash_of_the_reference_names_its_node(doomed, saved, tmp_path, own_folder):
    model = chain(3)
    model.graph.node[0].name = "größe\x1b[2J"
    if own_folder:
        (tmp_path / "out").mkdir()
    doomed(ABORT_IN_SESSION)
    done = run_command(saved, tmp_path, model)
    assert done.returncode == 3
    assert "ONNX Runtime itself died of SIGABRT at 'größe\\x1b[2J'" in done.stderr
    assert not list((tmp_path / "scratch").iterdir())
    assert (tmp_path / "out").exists() == own_folder


def test_a_crash_of_the_reference_spares_the_calling_program(doomed, saved, tmp_path):
    doomed(ABORT_IN_SESSION)
    with pytest.raises(SetupError, match="died of SIGABRT at 'n0'"):
        bisect(saved(chain(3)), None, tmp_path / "out", Options(backend="ort:cpu"))


def test_a_crash_after_the_report_leaves_the_verdict_standing(doomed, saved, tmp_path):
    doomed("print('a hook that prints', flush=True); atexit.register(os.abort)")
    done = run_command(saved, tmp_path, chain(3))
    assert (done.returncode, done.stdout.startswith("AGREE")) == (0, True), done.stdout


def test_a_process_that_has_threads_is_not_forked(saved, tmp_path):
    thread = "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    done = run_command(saved, tmp_path, chain(3), f"{thread}\nos.register_at_fork(before=os.abort)")
    assert done.returncode == 0, done.stderr


def test_arrays_progress_and_errors_cross_to_a_calling_thread(saved, tmp_path):
    model, x = saved(parse("g (float[512,512] x) => (float[512,512] y) { y = Neg(x) }")), normal(512, 512)
    np.savez(tmp_path / "x.npz", x=x)
    options, phases = Options(backend="ort:cpu", expected={"y": -x}), []
    with np.load(tmp_path / "x.npz") as arrays, ThreadPoolExecutor() as pool:
        call = pool.submit(bisect, model, arrays, tmp_path / "out", options, lambda phase, _: phases.append(phase))
        report = call.result()
    assert (report.verdict, len(report.rows), phases[0]) == ("agree", 1, "Loading the model")
    with pytest.raises(InputError, match="'x'"):
        bisect(model, {"x": x[0]}, tmp_path / "refused", options)
    assert not (tmp_path / "refused").exists()
