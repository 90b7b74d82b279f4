"""INT8: ranges that do the work of a Clip, and the way from a float model."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import normal, parse
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from test_precision import kept, study  # noqa: F401

from bisect_trt import InputError
from bisect_trt.compare.metrics import relative_error
from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.model.precision import to_half
from bisect_trt.model.save import to_model
from bisect_trt.reference.walk import Hook, Reference, given
from bisect_trt.studies.precision.baseline import Baseline
from bisect_trt.studies.precision.calibrate import rounded_kernel
from bisect_trt.studies.precision.search import Search

# ruff: noqa: F811


def output(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)[0]


def error(model, report, feeds):
    return relative_error(output(model, feeds), output(report.directory / "workaround.onnx", feeds))


def with_folded_clip(low, high, saved, tmp_path):
    class Reader(CalibrationDataReader):
        samples = iter([{"x": normal(16, 32, seed=seed)} for seed in range(10, 18)])

        def get_next(self):
            return next(self.samples, None)

    text = "g (float[16, 32] x) => (float[16, 8] y) { a = Gemm(x, w)  r = Clip(a, low, high)  y = Gemm(r, v) }"
    weights = {"w": normal(32, 32, seed=1), "v": normal(32, 8, seed=2)}
    original = saved(parse(text, **weights, low=np.float32(low), high=np.float32(high)))
    quantize_static(original, tmp_path / "int8.onnx", Reader())
    assert "Clip" not in [node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node]
    return original, tmp_path / "int8.onnx"


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 1), (-0.5, 2.25), (-3, 0), (-np.pi, np.pi), (-100, 1)])
def test_a_clip_that_was_folded_into_a_range_comes_back(study, saved, tmp_path, low, high):
    original, model = with_folded_clip(low, high, saved, tmp_path)
    feeds = {"x": normal(16, 32, seed=11)}
    report = study(model, feeds, float_model=original, accuracy=["l2=1e-2"], opt_level=0)
    assert report.precision.error_before < 0.1
    assert error(original, report, feeds) < 1e-2
    alone = study(model, feeds, accuracy=["l2=2e-3"], opt_level=0)
    if low in (-np.pi, -100):
        assert (alone.verdict, "--float-model" in alone.summary) == ("inconclusive", True)
    else:
        assert alone.precision.error_before < 0.1
        assert error(original, alone, feeds) < relative_error(output(original, feeds), output(model, feeds))


def network(spike=1.0, opset=17):
    """With a `spike`, one channel before the layer `narrow` is so large that INT8 loses all the others."""
    text = """g (float[2, 4, 6, 6] x) => (float[2, 10] y) {
        c1 = Conv<pads = [1, 1, 1, 1]>(x, w1)  r1 = Relu(c1)  c2 = Conv<pads = [1, 1, 1, 1]>(r1, w2)
        sum = Add(c2, r1)  flat = Flatten(sum)  wide = Gemm<transB = 1>(flat, w3)  lifted = Mul(wide, gains)
        narrow = MatMul(lifted, w4)  y = MatMul(narrow, w5) }"""
    shapes = {"w1": (8, 4, 3, 3), "w2": (8, 8, 3, 3), "w3": (32, 288), "w4": (32, 16), "w5": (16, 10)}
    weights = {name: normal(*shape, seed=seed, scale=0.1) for seed, (name, shape) in enumerate(shapes.items())}
    gains = np.float32([spike] + [1] * 31)
    weights["w4"] /= gains[:, None]
    return parse(text, opset, gains=gains, **weights)


def images(count, first=0):
    return [{"x": normal(2, 4, 6, 6, seed=50 + seed)} for seed in range(first, first + count)]


INT8 = {"int8": True, "accuracy": ["l2=0.15"], "opt_level": 0}


@pytest.mark.parametrize("opset", [11, 17])
def test_a_float_model_is_quantised_in_the_form_that_tensorrt_takes(study, opset):
    model = network(opset=opset)
    onnx.helper.set_model_props(model, {"names": "cat"})
    report = study(model, images(16), **INT8)
    assert (report.exit_status, kept(report), report.workaround.verified) == (0, {}, True)
    assert (report.precision.format, report.precision.recommended) == ("int8", "the plan")
    assert {item.name for item in report.precision.measurements} == {"fp32", "plain fp16", "the plan"}
    written = onnx.load(report.directory / "workaround.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert written.metadata_props == model.metadata_props
    graph = Graph.of_model(written)
    sizes = {}
    for node in (node for node in graph.nodes if node.op_type == "QuantizeLinear"):
        zero = graph.weights[node.slots[2]]
        assert (zero.dtype, zero.any()) == (np.int8, False)
        sizes[node.name] = zero.size
    layers = {"c1": 8, "c2": 8, "wide": 32, "narrow": 16, "y": 10}
    wanted = {f"{name}/quantize{slot}": size if slot else 1 for name, size in layers.items() for slot in (0, 1)}
    assert sizes == wanted | {"sum/quantize1": 1}
    assert [list(node.attribute("kernel_shape")) for node in graph.nodes if node.op_type == "Conv"] == [[3, 3]] * 2
    assert max(error(model, report, feeds) for feeds in images(4, 20)) < 0.15


def test_only_the_layer_that_int8_breaks_stays_in_float(study):
    model = network(spike=300)
    report = study(model, images(16), **INT8)
    assert (report.exit_status, list(kept(report)), report.workaround.verified) == (1, ["narrow"], True)
    assert [row.name for row in report.rows if row.kept] == ["narrow"]
    assert max(error(model, report, feeds) for feeds in images(4, 20)) < 0.15
    assert relative_error(output(model, images(1)[0]), output(report.directory / "fp16.onnx", images(1)[0])) < 1e-2


def test_a_layer_that_the_flags_hold_in_fp32_is_not_quantised(study):
    report = study(network(spike=300), images(16), layer_precisions="narrow:fp32", **INT8)
    assert (report.exit_status, report.workaround.changes) == (0, ["Quantised 4 layers to INT8."])


def test_a_stepped_score_is_met_too(study):
    report = study(network(spike=300), images(24), **INT8 | {"accuracy": ["top1=0.85"]})
    assert (next(iter(kept(report))), report.precision.error_after >= 0.85) == ("narrow", True)
    assert "room for 1.61 times its error" in " ".join(report.precision.explanation)


def test_a_plan_meets_a_score_as_it_is_and_not_only_with_more_error(study, tmp_path):
    """This score is bad only for errors like those of plain INT8, and good for larger ones."""
    (tmp_path / "mine.py").write_text(
        "import numpy\n"
        "def odd(expected, actual):\n"
        "    error = numpy.linalg.norm(expected['y'] - actual['y']) / numpy.linalg.norm(expected['y'])\n"
        "    return float(not 0.15 < error < 1.4)\n"
    )
    options = INT8 | {"metric": [f"{tmp_path / 'mine.py'}:odd"], "accuracy": ["odd=0.9"]}
    report = study(network(spike=3000), images(8), **options)
    assert (report.precision.error_before < 0.9, report.precision.error_after) == (True, 1)
    assert "narrow" in kept(report)


def test_the_samples_that_are_held_out_do_not_calibrate(study):
    samples = [{"x": feeds["x"] * (10 if index % 2 else 1)} for index, feeds in enumerate(images(8))]
    report = study(network(), samples, **INT8)
    assert [sample.verdict for sample in report.samples] == ["agree", "fault"] * 4
    assert (report.workaround.model, report.precision.recommended) == (None, "plain fp16")


@pytest.mark.parametrize("typed", [False, True])
def test_the_layers_in_float_can_be_in_fp16(study, typed):
    model = network(spike=300)
    given_model = to_model(to_half(Graph.of_model(model))) if typed else model
    report = study(given_model, images(16), fp16=not typed, **INT8)
    assert (report.precision.format, list(kept(report))) == ("int8 and fp16", ["narrow"])
    weights = Graph.of_model(onnx.load(report.directory / "workaround.onnx")).weights
    assert {array.dtype.name for array in weights.values()} == {"int8", "float16"}


def test_the_quantised_model_builds_on_a_strongly_typed_builder(study, rtx):
    report = study(network(spike=300), images(4), backend="tensorrt-rtx", build_only=True, int8=True, accuracy="l2=0.3")
    assert (report.workaround.checked, report.workaround.verified) == ("build", True)


def test_calibration_needs_samples_and_layers(study):
    with pytest.raises(InputError, match="needs at least two"):
        study(network(), images(1), **INT8)
    with pytest.raises(InputError, match="no Conv, ConvTranspose, Gemm or MatMul"):
        study(parse("g (float[2, 4, 6, 6] x) => (float[2, 4, 6, 6] y) { y = Tanh(x) }"), images(2), **INT8)


@pytest.mark.parametrize(("step", "has_plan"), [("extend", False), ("prune", True)])
def test_a_stopped_search_hands_back_its_best_plan_and_its_ranking(study, monkeypatch, step, has_plan):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, step, interrupt)
    model = network(spike=300)
    report = study(model, images(16), **INT8)
    assert (report.verdict, report.complete, report.workaround.verified) == ("fault", False, False)
    assert report.precision.ranking[0].name == "narrow"
    assert (report.workaround.model is not None) == has_plan
    assert not has_plan or error(model, report, images(1, 16)[0]) < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_a_kernel_is_rounded_so_that_each_window_keeps_its_sum(seed):
    weight = normal(6, 5, 3, 3, seed=seed)
    scale = np.abs(weight).max((1, 2, 3)) / 127
    steps, exact = (array / scale[:, None, None, None] for array in (rounded_kernel(weight, scale), weight))
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-4)
    assert np.abs(steps - exact).max() < 1
    assert np.abs((steps - exact).sum((2, 3))).max() < 0.501


def test_a_variant_runs_only_from_where_it_differs():
    class Counting(Hook):
        def after(self, node, inputs, outputs):
            ran.append(node.name)
            return outputs

    ran, reference, (feeds,) = [], Reference("cpu", Clock()), images(1)
    graph = Graph.of_model(network())
    variant = Graph.of_model(network(), graph.weights | {"w4": -graph.weights["w4"]})
    baseline = Baseline(reference, graph, given(Case(graph, feeds)), Hook())
    actual = baseline.outputs(variant, given(Case(variant, feeds)), Counting())["y"].data
    assert ran == ["narrow", "y"]
    np.testing.assert_array_equal(actual, reference.outputs(Case(variant, feeds))["y"].data)
