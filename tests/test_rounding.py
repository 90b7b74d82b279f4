"""Rounding, lost range and a wrong backend are three different things."""

import numpy as np
import onnx
import pytest
from faults import assert_answer, files, repro_nodes, rows
from graphs import normal, parse

from bisect_trt.compare.metrics import classify
from bisect_trt.core.clock import Clock
from bisect_trt.core.formats import FP16
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.probe.comparison import Judge, worst
from bisect_trt.reference import kernels
from bisect_trt.reference.kernels import Kernels
from bisect_trt.reference.precision import Precision
from bisect_trt.reference.walk import Hook, Reference
from bisect_trt.studies.locate import values
from bisect_trt.studies.locate.lost_range import with_half_ends
from bisect_trt.studies.locate.range_blame import range_problem

# Computes with numpy in the model's own types, so fp16 really overflows.
STRICT = [{"strict": True}]


def comparison(text, feeds, precision=None, **weights):
    judge = Judge(Reference("cpu", Clock()), precision or Precision())
    return judge.compare(Case(Graph.of_model(parse(text, domains=["com.microsoft"], **weights)), feeds))


def test_overflow_is_the_models_fault_and_casts_repair_it(run):
    (row,) = [row for row in rows("tensorrt") if row["case"] == "zero_rmsnorm_fp16"]
    report = run(*files(row["case"]), STRICT, workaround=True)
    assert_answer(report, row)
    assert report.findings[0].blame == "overflow"
    assert report.summary == "The model overflows fp16 at 'square' (Mul), so 'normalize' (Div) gives zeros."
    assert report.workaround.changes == [
        "Kept 'square', 'reducemean_3', 'add_4', 'sqrt_5' in fp32 with explicit casts."
    ]
    repaired = report.directory / "workaround.onnx"
    onnx.checker.check_model(str(repaired), full_check=True)
    assert run(repaired, files(row["case"])[1], STRICT).verdict == "agree"


NORMALIZE = """g (float[4, 8] x) => (float[4, 8] y) {
    a = Neg(x)  square = Mul(a, a)  mean = ReduceMean<axes = [1]>(square)  root = Sqrt(mean)  unit = Div(a, root)
    y = Tanh(unit)
}"""


@pytest.mark.parametrize(("scale", "blame"), [(1000, "overflow"), (2e-5, "underflow")])
def test_lost_range_under_the_fp16_flag(run, scale, blame):
    inputs = {"x": normal(4, 8, scale=scale)}
    assert run(parse(NORMALIZE), inputs, STRICT).verdict == "agree"
    report = run(parse(NORMALIZE), inputs, STRICT, fp16=True, workaround=True)
    (finding,) = report.findings
    assert (finding.blame, finding.cause.name, finding.verified) == (blame, "square", True)
    assert finding.kind in ("zero", "nonfinite")
    assert "Cast" in {node.op_type for node in repro_nodes(report.directory / finding.repro)}
    assert report.workaround.verified
    assert run(report.directory / "workaround.onnx", inputs, STRICT).verdict == "agree"


def test_a_mask_that_overflows_harmlessly_is_no_fault(run):
    model = parse(
        """g (float16[4, 8] x, float16[4, 8] hide) => (float16[4, 8] y) {
            mask = Mul(hide, lowest)  twice = Add(mask, mask)  scores = Add(x, twice)  y = Softmax(scores)
        }""",
        lowest=np.float16(-65504),
    )
    inputs = {"x": normal(4, 8, dtype=np.float16), "hide": np.tile(np.arange(8) > 4, (4, 1)).astype(np.float16)}
    assert run(model, inputs, STRICT).verdict == "agree"


def test_ordinary_rounding_is_named_and_measured(run):
    report = run(*files("healthy_transformer"), STRICT, fp16=True)
    assert report.verdict == "agree"
    assert "ordinary fp16 rounding (estimated at" in report.summary


def test_a_nan_from_a_wrong_node_is_not_put_down_to_a_later_overflow(run):
    """ONNX Runtime computes the square in fp32, so on this backend it never overflows."""
    model = parse(
        """g (float[8] x) => (float[8] y) {
            first = Softsign(x)  large = Mul(first, gain)  square = Mul(large, large)  ratio = Div(square, square)
            y = Softsign(ratio)
        }""",
        gain=np.float32(5000),
    )
    report = run(model, {"x": np.ones(8, np.float32)}, [{"effect": "nan", "ops": ["Softsign"]}], fp16=True)
    assert [(finding.cause.name, finding.blame) for finding in report.findings] == [("first", "backend")]


def test_a_wrong_node_in_fp16_is_still_the_backends_fault(run):
    report = run(*files("healthy_transformer"), [{"effect": "zero", "nodes": ["add_6"]}], fp16=True)
    assert [(finding.cause.name, finding.blame) for finding in report.findings] == [("add_6", "backend")]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "step",
    ["Floor(product)", "Round(product)", "Cast<to = 6>(product)", "Greater(product, x)", "ArgMax<axis = 1>(product)"],
)
def test_a_step_that_flips_on_rounding_is_no_fault(seed, step):
    x, w = normal(256, 256, seed=seed), normal(256, 256, seed=seed + 9)
    text = f"g (float[256, 256] x) => (float y) {{ product = MatMul(x, w) y = {step} }}"
    exact = comparison(text, {"x": x}, Precision(half=FP16), w=w)
    rounded = comparison(
        text, {"x": x.astype(np.float16).astype(np.float32)}, w=w.astype(np.float16).astype(np.float32)
    )
    assert worst(exact.rate(rounded.expected)) <= 1
    assert worst(exact.rate({"y": np.roll(exact.expected["y"], 1)})) > 1


def test_ties_in_top_k_may_come_in_any_order():
    text = "g (float[6] x) => (float[3] top, int64[3] at) { top, at = TopK(x, k) }"
    found = comparison(text, {"x": np.array([0, 5, 5, 5, 1, 2], np.float32)}, k=np.array([3]))
    assert worst(found.rate({"top": np.full(3, 5, np.float32), "at": np.array([3, 1, 2])})) <= 1
    assert worst(found.rate({"top": np.array([5, 5, 2], np.float32), "at": np.array([1, 2, 5])})) > 1


def test_huge_elements_do_not_hide_an_error_in_the_rest():
    x = np.where(np.arange(400) % 2, -1e9, normal(400)).astype(np.float32)
    found = comparison("g (float[400] x) => (float[400] y) { y = Add(x, x) }", {"x": x})
    assert found.rate({"y": 2 * x + 1})["y"].kind == "mismatch"


@pytest.mark.parametrize("level", [1.9998, 3.0])
@pytest.mark.parametrize("node", ["LayerNormalization(x, ones)", "InstanceNormalization(x, ones, zeros)"])
def test_normalising_a_constant_row_magnifies_rounding_and_is_no_fault(node, level):
    x = np.round(normal(2, 7, 7) * 4)
    x[:, :3] = level
    weights = {"ones": np.ones(7, np.float32), "zeros": np.zeros(7, np.float32)}
    found = comparison(f"g (float[2, 7, 7] x) => (float y) {{ y = {node} }}", {"x": x}, **weights)
    # The mean of the constant rows is one step off, and the division by the root of epsilon magnifies that.
    rounded = found.expected["y"].copy()
    rounded[:, :3] += np.spacing(np.float32(level)) / np.sqrt(np.float32(1e-5))
    assert worst(found.rate({"y": rounded})) <= 1
    assert worst(found.rate({"y": found.expected["y"] * 1.01})) > 2


@pytest.mark.parametrize("background", [0.0, 0.3, 200.0])
def test_a_convolution_through_a_transform_leaves_dust_on_flat_regions(background):
    x = np.full((1, 1, 32, 32), background, np.float32)
    x[..., 12:20, 12:20] += np.round(normal(8, 8) * 50)
    sobel = np.outer([1, 2, 1], [1, 0, -1]).astype(np.float32)
    found = comparison("g (float[1, 1, 32, 32] x) => (float y) { y = Conv(x, w) }", {"x": x}, w=sobel[None, None])
    spectra = [np.fft.rfft2(array, (32, 32)).astype(np.complex64) for array in (x, sobel)]
    through_fft = np.fft.irfft2(spectra[0] * spectra[1].conj())[..., :30, :30].astype(np.float32)
    assert np.count_nonzero(through_fft) > 4 * np.count_nonzero(np.abs(found.expected["y"]) > 1e-3)
    assert worst(found.rate({"y": through_fft})) <= 1
    assert worst(found.rate({"y": found.expected["y"] + 0.1})) > 2


def test_a_sigmoid_that_is_exact_where_the_reference_saturates_is_no_fault():
    x = normal(20, 50, scale=6) - 14
    found = comparison("g (float[20, 50] x) => (float y) { y = Sigmoid(x) }", {"x": x})
    exact = (1 / (1 + np.exp(-x.astype(float)))).astype(np.float32)
    assert worst(found.rate({"y": exact})) <= 1
    assert worst(found.rate({"y": exact + 1e-3})) > 2


@pytest.mark.parametrize("product", ["MatMul", "com.microsoft.FusedMatMul"])
@pytest.mark.parametrize("half", [None, FP16], ids=["tf32", "fp16"])
def test_truncating_to_tf32_adds_up_over_layers_and_is_no_fault(half, product):
    """Some kernels drop the operands' low bits. That shrinks every product, and no mean takes it out again."""

    class Truncation(Hook):
        def before(self, node, inputs):
            if "MatMul" not in node.op_type:
                return inputs
            return [value._replace(data=(value.data.view(np.uint32) & 0xFFFFE000).view(np.float32)) for value in inputs]

    layers = " ".join(f"t{index + 1} = {product}(t{index}, w{index})" for index in range(60))
    weights = {f"w{index}": np.abs(normal(64, 64, seed=index)) / 51 for index in range(60)}
    text = f"g (float[256, 64] t0) => (float y) {{ {layers} y = ReduceMean<axes = [0]>(t60) }}"
    found = comparison(text, {"t0": np.abs(normal(256, 64))}, Precision(True, half), **weights)
    assert worst(found.rate(found.rerun(Truncation()))) <= 0.6


def test_an_error_too_faint_to_blame_is_given_up_in_few_builds(run):
    nodes = " ".join(f"n{index + 1} = Neg(n{index})" for index in range(40))
    model = parse(f"g (float[8] n0) => (float[8] n40) {{ {nodes} }}")
    faint = [{"effect": "shift", "by": 1.2e-5, "nodes": ["n20", "n21"], "fused": True}]
    report = run(model, {"n0": np.ones(8, np.float32)}, faint)
    assert report.verdict == "inconclusive", report.summary
    assert report.probes < 25


def test_integers_are_compared_exactly():
    x = np.array([2**60, 7])
    found = comparison("g (int64[2] x) => (int64[2] y) { y = Identity(x) }", {"x": x})
    assert (found.rate({"y": x})["y"].kind, found.rate({"y": x + np.array([1, 0])})["y"].kind) == (None, "mismatch")


def test_a_tensor_that_is_zero_on_the_reference_too_has_not_collapsed(run):
    model = parse("g (float[8] x) => (float[8] y) { a = Abs(x) n = Neg(a) y = Relu(n) }")
    report = run(model)
    assert (report.verdict, report.rows[-1].zeros, report.rows[-1].status) == ("agree", 1, "ok")
    assert classify(np.array([0.0, 0, 0, 1]), np.array([0.0, 0, 0, 2])) == "mismatch"


def test_a_large_difference_is_traced_to_the_node_that_magnifies_rounding(run):
    model = parse(
        "g (float[64] x) => (float[64] y) { a = Exp(x) phase = Mul(a, rate) wave = Sin(phase) y = Neg(wave) }",
        rate=np.float32(1e5),
    )
    report = run(model, {"x": normal(64, scale=0.1)}, [{"effect": "shift", "by": 5e-7, "nodes": ["a"]}])
    assert report.verdict == "agree"
    assert report.summary.endswith("the model magnifies fp32 rounding, most of all at 'wave' (Sin).")


def test_random_operators_are_stepped_over(run):
    model = parse("g (float[8] x) => (float[8] y) { noise = RandomNormalLike(x) a = Add(x, noise) y = Softsign(a) }")
    report = run(model)
    assert (report.verdict, [row.status for row in report.rows]) == ("agree", ["unchecked", "ok", "ok"])
    assert run(model, None, [{"effect": "zero", "nodes": ["y"]}]).findings[0].cause.name == "y"


def test_an_overflow_that_one_build_avoids_by_luck_is_still_reported(run, monkeypatch):
    """ONNX Runtime stands in for a builder that kept the whole model in fp32, though not its cuts."""
    inputs = files("zero_rmsnorm_fp16")
    fault = [{"strict": True, "unless_outputs": ["tanh_8:0"]}]
    assert run(*inputs, fault).verdict == "agree"
    monkeypatch.setattr(values, "chooses_precision", lambda bench: True)
    report = run(*inputs, fault, workaround=True)
    (finding,) = report.findings
    assert (finding.kind, finding.cause.name, finding.symptom.name, finding.verified) == (
        "zero",
        "square",
        "normalize",
        True,
    )
    assert "happened to keep these nodes in fp32" in finding.notes[0]
    assert report.workaround.verified


def test_a_cut_can_be_typed_as_fp16_throughout():
    case = with_half_ends(Case(Graph.of_model(parse(NORMALIZE)), {"x": normal(4, 8, scale=1000)}))
    assert case.feeds["x"].dtype == np.float16
    assert [info.type.tensor_type.elem_type for info in (*case.graph.inputs, *case.graph.outputs)] == [10, 10]
    blame, node = range_problem(Judge(Reference("cpu", Clock()), Precision()).compare(case))
    assert (blame, node.name, node.position) == ("overflow", "square", (1,))


def test_a_reference_that_is_wrong_on_cuda_blames_no_node(run, monkeypatch):
    right = Kernels.run

    def wrong_on_cuda(self, node, graph, inputs):
        values = right(self, node, graph, inputs)
        shifted = self.device == "cuda" and node.op_type == "Sqrt"
        return [value._replace(data=value.data + 1) for value in values] if shifted else values

    monkeypatch.setattr(Kernels, "cuda_problem", lambda self: None)
    monkeypatch.setitem(kernels._FALLBACKS, "cuda", ("cpu",))
    monkeypatch.setattr(Kernels, "run", wrong_on_cuda)
    report = run(parse(NORMALIZE), {"x": normal(4, 8)})
    assert (report.verdict, report.reference.endswith("(CPU)")) == ("agree", True)
    assert "wrong on CUDA" in report.notices[0]


def test_a_hidden_fault_is_found_behind_a_step_that_makes_the_outputs_unjudgeable(run):
    """Values sit on the threshold, so rounding alone changes how many are kept."""
    model = parse(
        """g (float[512] x) => (float[?] y) {
            a = Mul(x, third)  b = Mul(a, three)  keep = Greater(b, x)  y = Compress(x, keep)
        }""",
        third=np.float32(1 / 3),
        three=np.float32(3),
    )
    assert run(model).verdict == "agree"
    report = run(model, None, [{"effect": "shift", "nodes": ["a", "b"], "fused": True}])
    assert [[node.name for node in finding.nodes] for finding in report.findings] == [["a", "b"]]
