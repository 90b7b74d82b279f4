"""Real TensorRT on a real GPU. BISECT_TRT_TEST_PYTHON names an interpreter that has TensorRT, if this one has not."""

import os
import re
import subprocess
import sys
import zipfile
from functools import cache

import numpy as np
import onnx
import pytest
from faults import assert_answer, assert_repaired, files, row_id, rows, run_row
from graphs import awkward, normal, parse

from bisect_trt import InputError, Options, bisect
from bisect_trt.backends.child.machine import describe_machine
from bisect_trt.studies.doctor import examine

pytestmark = pytest.mark.gpu
PYTHON = os.environ.get("BISECT_TRT_TEST_PYTHON", sys.executable)
# A misread attribute behind a refusal, a fault of constants and one of fusion.
SMOKE = {"concat_reduce", "trilu_mask", "fusion_only"}
REPLAYED = {"lstm_clip", "int64_hash", "crash_gridsample3d"}


@cache
def tensorrt_version():
    found = subprocess.run(
        [PYTHON, "-c", "import tensorrt; print(tensorrt.__version__)"], capture_output=True, text=True
    )
    return found.stdout.strip()


@pytest.fixture(autouse=True)
def needs_tensorrt():
    if "gpu" not in describe_machine():
        pytest.skip("needs an NVIDIA GPU")
    if not tensorrt_version():
        pytest.skip("needs TensorRT")


def run(model, inputs, tmp_path, name="report", **options):
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, tmp_path / "model.onnx")
        model = tmp_path / "model.onnx"
    return bisect(model, inputs, tmp_path / name, Options(**{"backend": "tensorrt", "python": PYTHON, **options}))


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, marks=[pytest.mark.smoke] * (row["case"] in SMOKE), id=row_id(row))
        for row in sorted(rows("tensorrt"), key=lambda row: "--fp16" not in row["flags"])
    ],
)
def test_known_answer(row, tmp_path):
    if row["verdict"] == "fault" and not tensorrt_version().startswith("8.6"):
        pytest.skip("this fault is known only in TensorRT 8.6")
    report = run_row(row, tmp_path, backend="tensorrt", python=PYTHON)
    assert_answer(report, row)
    if row.get("repaired"):
        assert_repaired(report, files(row["case"])[0])
    if row.get("category") == "bug" and row["kind"] == ["mismatch"]:
        finding = report.findings[0]
        assert any(finding.cause.name in layer["nodes"] for layer in finding.engine_layers)
    if row["case"] in REPLAYED:
        replay(report, tmp_path / "unpacked")


def replay(report, folder):
    """repro.py and the printed Polygraphy command each show the fault, from the zip alone."""
    zipfile.ZipFile(report.directory / report.findings[0].zip).extractall(folder)
    command = re.search(r"^polygraphy run .*", (folder / "report.md").read_text(), re.MULTILINE)[0]
    capture = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        subprocess.Popen([PYTHON, folder / "repro.py"], **capture) as script,
        subprocess.Popen(command, shell=True, cwd=folder, **capture) as peer,
    ):
        printed, logged = script.communicate()[0], peer.communicate()[0]
    crash = report.findings[0].kind == "crash"
    assert script.returncode == 1, printed
    assert re.search("died with status" if crash else r"[1-9]\d* of \d+ elements differ", printed), printed
    assert peer.returncode in (-11, 139) if crash else "Difference exceeds tolerance" in logged, logged


def test_the_opset_20_name_of_a_grid_sample_mode_is_left_out(tmp_path):
    if not tensorrt_version().startswith("8.6"):
        pytest.skip("this fault is known only in TensorRT 8.6")
    model = parse(
        'g (float[1, 2, 6, 6] x) => (float[1, 2, 5, 5] y) { a = Relu(x)  y = GridSample<mode = "linear">(a, grid) }',
        opset=20,
        grid=normal(1, 5, 5, 2, scale=0.5),
    )
    report = run(model, None, tmp_path, tf32=False, workaround=True)
    assert_repaired(report, tmp_path / "model.onnx")
    assert report.workaround.changes == ["Left out the attributes of 'y' that are set to their defaults."]


@pytest.mark.smoke
def test_awkward_tensors_agree(tmp_path):
    model, inputs = awkward()
    report = run(model, [inputs, inputs | {"x": normal(4, 6, seed=2)}], tmp_path)
    assert report.verdict == "agree", report.summary
    assert report.probes <= 3
    assert {row.status for row in report.rows} == {"ok"}


def test_flat_regions_and_saturation_agree(tmp_path):
    model = parse(
        """g (float[1, 1, 30, 30] x)
            => (float[1, 1, 28, 28] edges, float[1, 1, 30, 30] rows, float[1, 1, 30, 30] mask) {
            edges = Conv(x, sobel)  rows = LayerNormalization(x, ones)  low = Mul(x, gain)  mask = Sigmoid(low)
        }""",
        sobel=np.outer([1, 2, 1], [1, 0, -1]).astype(np.float32)[None, None],
        ones=np.ones(30, np.float32),
        gain=np.float32(-70),
    )
    x = np.full((1, 1, 30, 30), 0.3, np.float32)
    x[..., 10:20, 10:20] = normal(10, 10, scale=0.2)
    report = run(model, {"x": x}, tmp_path, tf32=False, reference="cpu")
    assert report.verdict == "agree", report.summary
    assert {row.status for row in report.rows} == {"ok"}


def test_shapes_that_depend_on_the_data_are_compared(tmp_path):
    """With no score threshold, TensorRT takes 0 and drops the last box, which ONNX Runtime keeps."""
    model = parse(
        """g (float[1, 6, 4] boxes, float[1, 1, 6] scores) => (int64[?, 3] kept, int64[3, ?] high) {
            kept = NonMaxSuppression(boxes, scores, most, overlap)  above = Relu(scores)  high = NonZero(above)
        }""",
        most=np.array([4]),
        overlap=np.array([0.5], np.float32),
    )
    corners = np.array([0, 0.1, 3, 3.1, 6, 9], np.float32)[None, :, None] + np.array([0, 0, 1, 1], np.float32)
    scores = np.array([[[0.9, 0.8, 0.7, 0.6, 0.5, -0.4]]], np.float32)
    report = run(model, {"boxes": corners, "scores": scores}, tmp_path)
    assert [(found.cause.name, found.kind, found.verified) for found in report.findings] == [("kept", "shape", True)]
    assert report.summary.endswith("3x3 instead of 4x3.")
    assert [row.status for row in report.rows] == ["cause", "ok", "ok"]


def test_quantized_model_with_a_profile_agrees(tmp_path):
    model = parse(
        """g (float[N, 32, 8, 8] x) => (float[N, 32, 8, 8] y) {
            xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero)
            wq = QuantizeLinear(w, fine, zero)  wd = DequantizeLinear(wq, fine, zero)
            conv = Conv<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(xd, wd)
            relu = Relu(conv)
            rq = QuantizeLinear(relu, step, zero)  rd = DequantizeLinear(rq, step, zero)
            y = Tanh(rd)
        }""",
        w=normal(32, 32, 3, 3, scale=0.06),
        step=np.float32(0.03),
        fine=np.float32(0.002),
        zero=np.int8(0),
    )
    shapes = {"min_shapes": "x:1x32x8x8", "max_shapes": "x:4x32x8x8"}
    report = run(model, {"x": normal(2, 32, 8, 8)}, tmp_path, int8=True, **shapes)
    assert (report.verdict, report.probes) == ("agree", 3), report.summary


def test_engine(tmp_path):
    text = "g (float[2, 8] x) => (float[2, 8] y) { y = Add(x, bias) }"
    onnx.save(parse(text, bias=normal(8)), tmp_path / "old.onnx")
    script = (
        "import sys; from polygraphy.backend.trt import engine_bytes_from_network as b, network_from_onnx_path as n;"
        "open(sys.argv[2], 'wb').write(b(n(sys.argv[1])))"
    )
    engine = tmp_path / "old.engine"
    subprocess.run([PYTHON, "-c", script, tmp_path / "old.onnx", engine], check=True)
    stale = run(parse(text, bias=normal(8, seed=1)), None, tmp_path, "stale", engine=engine)
    assert (stale.verdict, [found.kind for found in stale.diagnoses], stale.findings) == ("fault", ["engine"], [])
    current = run(tmp_path / "old.onnx", None, tmp_path, "current", engine=engine)
    assert current.verdict == "agree"
    assert "Your engine agrees with ONNX Runtime." in current.notices
    # The serialisation version follows the four bytes of magic and four of padding.
    content = bytearray(engine.read_bytes())
    content[8] ^= 1
    engine.write_bytes(content)
    with pytest.raises(InputError, match="another version"):
        run(tmp_path / "old.onnx", None, tmp_path, "foreign", engine=engine)


def test_doctor():
    checkup = examine(PYTHON)
    assert checkup.runtimes["tensorrt"] == f"{tensorrt_version()}, builds and runs a tiny model"
    assert {"gpu", "driver", "driver_cuda"} <= checkup.machine.keys()


def test_cuda_provider_agrees_and_never_falls_back(tmp_path):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    options = {"backend": "ort:cuda", "python": None, "reference": "cpu"}
    assert run(*files("healthy_transformer"), tmp_path, "healthy", **options).verdict == "agree"
    model = parse("g (float[64, 4, 4] x) => (float[64] y) { r = Relu(x) y = Det(r) }")
    report = run(model, None, tmp_path, **options)
    assert report.verdict == "inconclusive"
    assert "fell back" in report.summary
