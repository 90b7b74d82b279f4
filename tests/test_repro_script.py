"""repro.py's three answers, and that `verified` is its answer."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from conftest import force_overlap, run_script
from faults import files
from graphs import chain, normal, parse

from bisect_trt.backends import script
from bisect_trt.backends.onnxruntime import OrtTensorRT
from bisect_trt.backends.result import Result
from bisect_trt.bundle import commands
from bisect_trt.config.build import BuildConfig
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.probe.outcome import Probe


def unpacked(report, tmp_path):
    assert report.findings[0].verified, report.findings[0].notes
    zipfile.ZipFile(report.directory / report.findings[0].zip).extractall(tmp_path / "zip")
    return tmp_path / "zip"


def answer(folder, *python):
    status, said = run_script(folder / "repro.py", *python)
    assert ("FAULT" in said) == (status == 1), said
    return status


def at_neg(effect, message=""):
    return {"effect": effect, "ops": ["Neg"], "message": message}


NO_KERNEL = "No kernel for 'a' of size 12"


@pytest.mark.parametrize(
    ("recorded", "others"),
    [
        (at_neg("shift"), [(at_neg("shape"), 2), (at_neg("crash"), 2), (at_neg("oom", "out of memory"), 2)]),
        (at_neg("shape"), [(at_neg("run_error", NO_KERNEL), 2)]),
        (at_neg("crash"), [(at_neg("kill"), 2), (at_neg("hang"), 2)]),
        (at_neg("hang"), [(at_neg("crash"), 2)]),
        (
            at_neg("build_error", NO_KERNEL),
            [
                (at_neg("build_error", "No kernel for 'other' of size 7"), 1),
                (at_neg("build_error", "No memory for 'a' of size 12"), 2),
            ],
        ),
        (at_neg("run_error", NO_KERNEL), [(at_neg("build_error", NO_KERNEL), 2)]),
    ],
    ids=["values", "shape", "crash", "hang", "build_error", "run_error"],
)
def test_only_the_recorded_failure_gives_1(run, planted, tmp_path, recorded, others):
    model = parse("g (float[2, 8] x) => (float[?, 8] y) { y = Neg(x) }")
    folder = unpacked(run(model, None, [recorded], timeout=3), tmp_path)
    assert answer(folder) == 0
    assert [answer(folder, planted(fault)) for fault, _ in others] == [status for _, status in others]


@pytest.mark.parametrize("module", ["onnxruntime", "tensorrt"])
def test_the_script_that_is_put_together_defines_each_name_once(module):
    pytest.importorskip("ruff")
    words = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", "-"]
    done = subprocess.run(words, input=script.source(module), capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_what_is_missing_gives_2(run, planted, tmp_path):
    python = planted(at_neg("zero"))
    folder = unpacked(run(chain(3), python=python), tmp_path)
    for name in ("repro.onnx", "repro.json", "inputs.npz", "expected.npz"):
        (folder / name).rename(folder / "away")
        assert answer(folder, python) == 2, name
        (folder / "away").rename(folder / name)
    no_numpy = subprocess.run([sys.executable, "-I", "-S", folder / "repro.py"], capture_output=True, text=True)
    assert (no_numpy.returncode, "FAULT" in no_numpy.stdout) == (2, False)
    assert answer(folder, python) == 1


def test_a_builder_flag_that_the_runtime_lacks_gives_2(run, rtx, tmp_path):
    folder = unpacked(run(*files("concat_shape"), backend="tensorrt-rtx"), tmp_path)
    # The parser renames an input that is also an output.
    onnx.save(parse("g (float[N, 4] x) => (float[N, 4] x, float[N, 4] y) { y = Relu(x) }"), folder / "repro.onnx")
    np.savez(folder / "inputs.npz", x=normal(2, 4))
    assert answer(folder) == 0
    config = json.loads((folder / "repro.json").read_text())
    (folder / "repro.json").write_text(json.dumps(config | {"builder_flags": {"FP16": True}}))
    assert answer(folder) == 2


def test_bf16_inputs_and_outputs(run, tmp_path):
    model = parse(
        "g (bfloat16[8] x) => (bfloat16[8] y) { a = Cast<to = 1>(x)  b = Neg(a)  y = Cast<to = 16>(b) }",
    )
    folder = unpacked(run(chain(3), None, [at_neg("zero")]), tmp_path)
    onnx.save(model, folder / "repro.onnx")
    np.savez(folder / "inputs.npz", x=np.arange(8, dtype="f"))
    config = json.loads((folder / "repro.json").read_text())
    (folder / "repro.json").write_text(json.dumps(config | {"tolerances": {"y": [0, 0]}}))
    for sign, status in ((-1, 0), (1, 1)):
        np.savez(folder / "expected.npz", y=sign * np.arange(8, dtype="f"))
        assert answer(folder) == status


def test_no_tf32_reaches_the_tensorrt_provider(tmp_path):
    probe = Probe(Case(Graph.of_model(chain(1)), {"x": normal(2, 8)}), Result("ran"))
    runtime = OrtTensorRT("1.23.2")
    repro = commands.Repro(probe, {}, runtime, BuildConfig(tf32=False), [], 1, {})
    commands.write_script(repro, tmp_path)
    assert json.loads((tmp_path / "repro.json").read_text())["environment"] == {"NVIDIA_TF32_OVERRIDE": "0"}
    assert commands.polygraphy_command(repro, tmp_path).startswith("NVIDIA_TF32_OVERRIDE=0 polygraphy")


@pytest.mark.parametrize("code", ["print('OK: the fault is gone')", "raise KeyError"])
def test_a_script_that_does_not_show_the_fault_is_not_verified(run, monkeypatch, tmp_path, code):
    for module in (script, commands.script):
        monkeypatch.setattr(module, "source", lambda module: code.encode())
    (finding,) = run(chain(3), None, [at_neg("zero")]).findings
    assert (finding.verified, "repro.py did not show the fault" in " ".join(finding.notes)) == (False, True)


def test_every_build_is_counted_and_a_script_started_ahead_verifies(run, monkeypatch, tmp_path):
    force_overlap(monkeypatch)
    # A fault with a rate notes each build in the counter.
    report = run(parse("g (float[8] x) => (float[8] y) { y = Neg(x) }"), None, [at_neg("zero") | {"rate": 1}])
    assert report.findings[0].verified
    assert report.probes == (tmp_path / "python-0.count").stat().st_size
    assert np.load(report.directory / "finding-1/actual.npz")["y"].tolist() == [0] * 8
