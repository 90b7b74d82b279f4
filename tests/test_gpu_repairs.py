"""Faults of TensorRT 8.6 on a GPU, each of which gets a model that works and has the same inputs and outputs."""

import onnx
import pytest
from faults import files
from graphs import normal, parse
from test_gpu import needs_tensorrt, run, tensorrt_version  # noqa: F401 - a fixture

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_version_8_6(needs_tensorrt):  # noqa: F811
    if not tensorrt_version().startswith("8.6"):
        pytest.skip("these faults are known only in TensorRT 8.6")


def assert_repaired(report, model):
    assert report.workaround.verified, report.workaround.tried
    assert report.workaround.checked == "run"
    repaired = onnx.load(report.directory / report.workaround.model) if report.workaround.model else model
    assert [info.name for info in repaired.graph.output] == [info.name for info in model.graph.output]


@pytest.mark.parametrize(
    ("case", "cause", "category"),
    [
        ("qdq_deconv", "deconv", "bug"),
        ("fusion_only", None, "bug"),
        ("slice_after_reduce", None, "bug"),
        ("detector_nms", "nms", "limit"),
        ("mod_bucket", "bucket", "bug"),
        ("lstm_clip", "lstm_b", "bug"),
        ("resize_antialias", "downsample", "bug"),
        ("loop_extra_trip", "while", "bug"),
        ("crash_gridsample3d", "warp", "bug"),
    ],
)
def test_a_fault_is_repaired(case, cause, category, tmp_path):
    model, inputs = files(case)
    report = run(model, inputs, tmp_path, tf32=False, workaround=True)
    assert_repaired(report, onnx.load(model))
    finding = report.findings[0]
    assert (finding.cause.name, finding.category) == (cause or finding.cause.name, category)
    assert finding.kind == "crash" or any(finding.cause.name in layer["nodes"] for layer in finding.engine_layers)


def test_the_opset_20_name_of_a_grid_sample_mode_is_left_out(tmp_path):
    model = parse(
        'g (float[1, 2, 6, 6] x) => (float[1, 2, 5, 5] y) { a = Relu(x)  y = GridSample<mode = "linear">(a, grid) }',
        opset=20,
        grid=normal(1, 5, 5, 2, scale=0.5),
    )
    report = run(model, None, tmp_path, tf32=False, workaround=True)
    assert_repaired(report, model)
    assert report.workaround.changes == ["Left out the attributes of 'y' that are set to their defaults."]
