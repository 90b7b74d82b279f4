"""The real faults that need no GPU: TensorRT-RTX's parser and builder, and ONNX Runtime's optimiser."""

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import bisect
from faults import assert_answer, assert_repaired, files, options_of, repro_nodes, row_id, rows, run_row
from graphs import awkward, normal, parse

from bisect_trt.backends.child.machine import describe_machine


@pytest.mark.parametrize("row", rows("tensorrt-rtx"), ids=row_id)
def test_tensorrt_rtx(row, rtx, tmp_path):
    report = run_row(row, tmp_path, backend="tensorrt-rtx")
    assert_answer(report, row)
    if row["repaired"]:
        assert_repaired(report, files(row["case"])[0], "run" if "gpu" in describe_machine() else "build")


@pytest.mark.parametrize("row", rows("onnxruntime"), ids=row_id)
def test_onnx_runtime_is_diagnosed_and_repaired(row, old_python, tmp_path):
    model, inputs = files(row["case"])
    before = model.read_bytes()
    report = run_row(row, tmp_path, backend="ort:cpu", python=old_python)
    assert_answer(report, row)
    assert report.findings[0].hidden_by_marking
    assert (report.workaround.verified, report.workaround.model) == (True, "workaround.onnx")
    assert min(report.workaround.latency_ms, report.workaround.original_latency_ms) > 0
    assert model.read_bytes() == before
    assert_repaired(report, model)
    repaired = report.directory / "workaround.onnx"
    passes = {"pad_maxpool_fusion": "Pad_Fusion", "gemm_identity_transpose": "GemmTransposeFusion"}
    assert report.findings[0].optimizers == [passes[row["case"]]]
    feeds = dict(np.load(inputs))
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    got, wanted = (onnxruntime.InferenceSession(path, plain).run(None, feeds) for path in (repaired, model))
    np.testing.assert_allclose(got, wanted, rtol=1e-5)
    again = bisect(repaired, inputs, tmp_path / "again", options_of(row, backend="ort:cpu", python=old_python))
    assert again.verdict == "agree"


@pytest.mark.parametrize("case", ["healthy_cnn", "healthy_transformer", "lstm_clip", "loop_extra_trip", "int64_hash"])
@pytest.mark.parametrize("fp16", [False, True])
def test_onnx_runtime_agrees_with_itself(run, case, fp16):
    report = run(*files(case), fp16=fp16)
    assert (report.verdict, report.findings) == ("agree", [])


def test_a_model_that_builds_is_inconclusive_without_a_gpu(run, rtx):
    if "gpu" in describe_machine():
        pytest.skip("needs a machine with no GPU")
    report = run(*files("healthy_cnn"), backend="tensorrt-rtx")
    assert (report.verdict, report.exit_status, report.probes) == ("inconclusive", 3, 1)
    assert "no GPU" in report.summary


@pytest.mark.parametrize("flags", [{}, {"fp16": True}, {"bf16": True}], ids=str)
@pytest.mark.parametrize("case", ["healthy_cnn", "healthy_transformer"])
def test_build_only(run, rtx, case, flags):
    report = run(*files(case), backend="tensorrt-rtx", build_only=True, **flags)
    assert (report.verdict, report.exit_status) == ("agree", 0), report.summary


@pytest.mark.parametrize(("flag", "element_type"), [("fp16", 10), ("bf16", 16)])
def test_a_strongly_typed_backend_gets_a_converted_repro(run, rtx, flag, element_type):
    report = run(*files("concat_shape"), backend="tensorrt-rtx", **{flag: True})
    (finding,) = report.findings
    assert (finding.cause.name, finding.symptom.name, finding.verified) == ("pool", "merge", True)
    casts = [node for node in repro_nodes(report.directory / finding.repro) if node.op_type == "Cast"]
    assert {node.attribute[0].i for node in casts} == {1, element_type}


def test_operators_that_onnx_runtime_cannot_load_are_located(run, rtx):
    model = parse(
        """g (float[1, 3, 8, 8] x) => (float[1, 3, ?, ?] y) {
            a = Relu(x)  first = acme.Warp(a)  b = Neg(first)  second = acme.Warp(b)  c = Abs(second)
            y = Resize<mode = "linear", antialias = 1>(c, , scales)
        }""",
        opset=18,
        domains=["acme"],
        scales=np.array([1, 1, 0.5, 0.5], np.float32),
    )
    report = run(model, backend="tensorrt-rtx")
    found = [([node.name for node in (item.cause, *item.also)], item.kind, item.verified) for item in report.findings]
    assert found == [(["first", "second"], "parse_error", True), (["y"], "parse_error", True)]
    assert [len(repro_nodes(report.directory / item.repro)) for item in report.findings] == [1, 1]


def test_a_wrong_shape_is_traced_under_dynamic_shapes_too(run, rtx):
    path, inputs = files("concat_shape")
    model = onnx.load(path)
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_param = "batch"
    report = run(model, inputs, backend="tensorrt-rtx", min_shapes="image:1x3x14x14", max_shapes="image:8x3x14x14")
    (finding,) = report.findings
    assert (finding.cause.name, finding.symptom.name, finding.verified) == ("pool", "merge", True)
    dims = onnx.load(report.directory / finding.repro).graph.input[0].type.tensor_type.shape.dim
    assert all(dim.dim_value for dim in dims)


@pytest.mark.parametrize("backend", ["ort:cpu", "tensorrt-rtx"])
def test_awkward_tensors(run, request, backend):
    if backend != "ort:cpu":
        request.getfixturevalue("rtx")
    report = run(*awkward(), backend=backend, build_only=backend != "ort:cpu")
    assert report.verdict == "agree", report.summary
    assert [row.shape for row in report.rows] == [[4, 6], [4, 6], [4, 6], [3, 8], [], [3]]


def test_a_node_is_not_blamed_for_a_wrong_guess_at_an_unknown_operators_output(run, rtx):
    model = parse("g (float[8] x) => (float[?] y) { at = acme.Pick(x) y = Gather(x, at) }", domains=["acme"])
    assert [finding.cause.name for finding in run(model, backend="tensorrt-rtx").findings] == ["at"]


def test_an_input_that_is_also_an_output(run, rtx):
    model = parse("g (float[N] x) => (float[N] x, float[N] y) { y = Neg(x) }")
    assert run(model, backend="tensorrt-rtx", build_only=True).verdict == "agree"


def test_an_input_with_no_declared_shape_blames_no_node(run, rtx):
    report = run(parse("g (float[] x) => (float[] y) { y = Neg(x) }"), {"x": normal(3, 2)}, backend="tensorrt-rtx")
    assert (report.verdict, "no declared shape" in report.summary) == ("inconclusive", True)


def test_an_unsupported_operator_is_called_that(run, rtx):
    report = run(parse("g (float[2, 2] x) => (float y) { y = Det(x) }"), backend="tensorrt-rtx")
    assert report.summary.endswith("'y' (Det): UNSUPPORTED_NODE: the operator is not supported")
