"""An "agree" needs a comparison that could have failed, and says what it rests on."""

import json
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
from graphs import chain, normal, parse
from test_rounding import STRICT, comparison

from bisect_trt import load_report
from bisect_trt.core.clock import OutOfTime
from bisect_trt.core.formats import FP16
from bisect_trt.probe.bench import Bench
from bisect_trt.probe.comparison import worst
from bisect_trt.probe.cutter import Cutter
from bisect_trt.probe.turns import Turns
from bisect_trt.reference.precision import Precision

HALF = Precision(half=FP16)
DETECTOR = """g (float[1, 300, 4] boxes, float[1, 1, 300] logits) => (float[1, ?, 4] y) {
    scores = Sigmoid(logits)  kept = NonMaxSuppression(boxes, scores, most, overlap, least)
    at = Gather<axis = 1>(kept, two)  chosen = Gather<axis = 1>(boxes, at)  y = Mul(chosen, gain)
}"""
SETTINGS = {"most": np.array([300]), "overlap": np.float32([0.5]), "least": np.float32([0.55])}
DETECTOR_WEIGHTS = SETTINGS | {"two": np.int64(2), "gain": np.float32(1.7)}


def detections(seed=0):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 100, (1, 300, 2))
    boxes = np.concatenate([corners, corners + random.uniform(10, 30, corners.shape)], 2).astype(np.float32)
    return {"boxes": boxes, "logits": normal(1, 1, 300, seed=seed)}


def rounded(feeds):
    return {name: array.astype(np.float16).astype(np.float32) for name, array in feeds.items()}


def ratio(found, **actual):
    return worst(found.rate(actual))


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_come_and_go_excuse_no_other_row(seed):
    feeds = detections(seed)
    found = comparison(DETECTOR, feeds, HALF, **DETECTOR_WEIGHTS)
    right = found.expected["y"]
    real = found.rate(comparison(DETECTOR, rounded(feeds), **DETECTOR_WEIGHTS).expected)["y"]
    assert (real.ratio <= 1, real.powerless) == (True, False)
    for wrong in (right * 0, right * 1.1, right[:, :20], right[:, ::-1], right[..., ::-1], right * np.nan):
        assert ratio(found, y=wrong) > 2


def test_a_result_that_is_further_off_than_zeros_proves_nothing():
    """The envelope holds the right values plus noise several times their size, and so no decoy passes."""
    text = """g (float[4096] x, float[4096] z) => (float[4096] y) {
        a = Mul(z, three)  b = Add(z, z)  c = Add(b, z)  nothing = Sub(a, c)  noise = Mul(nothing, gain)
        y = Add(x, noise) }"""
    found = comparison(text, {"x": normal(4096), "z": normal(4096, seed=1)}, three=np.float32(3), gain=np.float32(5e5))
    judged = [found.rate({"y": found.expected["y"] + normal(4096, seed=2, scale=size)})["y"] for size in (0.5, 1.5)]
    assert [(item.ratio <= 1, item.powerless) for item in judged] == [(True, False), (True, True)]


@pytest.mark.parametrize("empty_first", [False, True])
def test_zeros_after_suppression_are_a_fault(run, empty_first):
    feeds = detections()
    given = [feeds | {"logits": feeds["logits"] - 9}] * empty_first + [feeds]
    report = run(parse(DETECTOR, **DETECTOR_WEIGHTS), given, [{"effect": "zero", "nodes": ["y"]}], fp16=True)
    assert [finding.cause.name for finding in report.findings] == ["y"]
    assert [sample.verdict for sample in report.samples] == ["inconclusive"] * empty_first + ["fault"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_may_differ_only_as_rounding_lets_it(seed, centred):
    text = f"""g (float[1, 300, 4] boxes, float[1, 3, 300] logits) => (int64[?, 3] kept) {{
        kept = NonMaxSuppression<center_point_box = {centred}>(boxes, logits, most, overlap, least) }}"""
    feeds = detections(seed) | {"logits": normal(1, 3, 300, seed=seed)}
    found = comparison(text, feeds, HALF, **SETTINGS)
    right = found.expected["kept"]
    assert ratio(found, **comparison(text, rounded(feeds), **SETTINGS).expected) <= 1
    other = right.copy()
    other[0, 2] = feeds["logits"][0, 0].argmin()
    for wrong in (other, right[1:], right[::-1], right * 0, right + 1, np.repeat(right, 2, 0)):
        assert ratio(found, kept=wrong) > 2


@pytest.mark.parametrize("precision", [Precision(), HALF], ids=["fp32", "fp16"])
def test_a_tie_excuses_only_the_tied_indices(precision):
    x = normal(1, 1000)
    x[0, [3, 900]] = 5
    text = "g (float[1, 1000] x) => (int64[1, 100] at) { a = Sigmoid(x)  top, at = TopK(a, k) }"
    found = comparison(text, {"x": x}, precision, k=np.array([100]))
    right = found.expected["at"]
    assert ratio(found, at=right[:, [1, 0, *range(2, 100)]]) <= 1
    last = np.concatenate([right[:, :-1], [[x.argmin()]]], 1)
    for wrong in (right + 1, right * 0, right[:, ::-1], last, right[:, [0, 0, *range(2, 100)]], right + 1000):
        assert ratio(found, at=wrong) > 2


def test_one_wrong_label_shows_among_many_ties():
    x = normal(4, 64, 64)
    x[1, :32] = x[0, :32]
    found = comparison("g (float[4, 64, 64] x) => (int64 y) { y = ArgMax<keepdims = 0>(x) }", {"x": x}, HALF)
    labels = 3 - x[::-1].argmax(0)
    assert (labels != found.expected["y"]).sum() > 500
    assert ratio(found, y=labels) <= 1
    labels[40, 40] = x[:, 40, 40].argmin()
    assert ratio(found, y=labels) > 2


BESIDE = {
    "padding": np.where(np.arange(128) < 12, 0, -1e9) * np.ones((128, 1)),
    "causal": np.triu(np.full((128, 128), -1e4), 1),
    "scattered": np.where(normal(128, 128, seed=1) > 0.2, -1e9, 0) * (np.arange(128) > 0),
    "coordinates": normal(128, 128, seed=1, scale=300) * (np.arange(128) > 0),
}


@pytest.mark.parametrize("precision", [Precision(), HALF], ids=["fp32", "fp16"])
@pytest.mark.parametrize("large", BESIDE)
def test_large_values_hide_no_error_in_one_small_one(large, precision):
    text = "g (float[128, 128] x) => (float y) { y = Add(x, m) }"
    found = comparison(text, {"x": normal(128, 128)}, precision, m=BESIDE[large].astype(np.float32))
    wrong = found.expected["y"].copy()
    wrong[100, 0] += 0.5
    judgement = found.rate({"y": wrong})["y"]
    assert (judgement.ratio > 2, judgement.element[0]) == (True, 100 * 128)


def test_a_wrong_node_beside_a_mask_is_no_overflow(run):
    mask = np.where(np.arange(16) < 12, 0, -1e9).astype(np.float32)
    model = parse("g (float[16, 16] x) => (float[16, 16] y) { a = Add(x, mask)  y = Softmax(a) }", mask=mask)
    (finding,) = run(model, None, [{"effect": "zero", "nodes": ["a"]}], fp16=True).findings
    assert (finding.cause.name, finding.blame) == ("a", "backend")


@pytest.mark.parametrize("node", ["a", "y"])
def test_a_computed_mask_takes_no_blame_from_the_node_that_reads_it(run, node):
    text = """g (float[16, 16] x, float[16] hide) => (float[16, 16] y) {
        m = Mul(hide, low)  a = Add(x, m)  y = Softmax(a) }"""
    inputs = {"x": normal(16, 16), "hide": (np.arange(16) > 11).astype(np.float32)}
    fault = {"effect": "corrupt", "corruption": {"kind": "zeros", "slot": 0}, "nodes": [node]}
    report = run(parse(text, low=np.float32(-1e9)), inputs, [fault], fp16=True)
    assert [(finding.cause.name, finding.blame) for finding in report.findings] == [(node, "backend")]


def test_a_suspect_takes_no_blame_for_a_wrong_node_that_its_cut_brings_along(run, monkeypatch):
    """TensorRT 8 cannot be fed `spread`. `y` is wrong only in the whole model, so its cut fails by the other fault."""
    monkeypatch.setattr(Bench, "cutter", lambda self, recording: Cutter(recording, self.judge, True))
    text = "g (int64[8] x) => (int64[8] y) { a = Abs(x)  spread = Mul(a, large)  y = Mod(spread, prime) }"
    model = parse(text, large=np.int64(2**33), prime=np.int64(101))
    wrong = {"effect": "corrupt", "corruption": {"kind": "element", "slot": 0, "at": 0.5, "by": 1}}
    faults = [wrong | {"nodes": ["spread"]}, {"effect": "zero", "nodes": ["y"], "least_nodes": 3}]
    report = run(model, {"x": np.arange(1, 9)}, faults)
    assert [finding.cause.name for finding in report.findings] == ["spread"]


def test_nodes_that_the_user_holds_in_fp32_are_not_right_by_luck(run):
    model = parse("g (float[8] x) => (float[8] y) { square = Mul(x, x)  y = Sqrt(square) }")
    report = run(model, {"x": 1000 + normal(8)}, fp16=True, layer_precisions="square:fp32,y:fp32")
    assert (report.verdict, report.caveats) == ("agree", [])


def test_holding_one_node_in_fp32_does_not_excuse_the_next(run):
    model = parse(
        "g (float[8] x) => (float[8] y) { first = Mul(x, x)  a = Sqrt(first)  second = Mul(a, a)  y = Sqrt(second) }"
    )
    report = run(model, {"x": 1000 + normal(8)}, fp16=True, layer_precisions="first:fp32,a:fp32")
    assert (report.verdict, "overflow fp16 at 'second'" in " ".join(report.caveats)) == ("agree", True)


def quantized(layers=24):
    weights = {"step": np.float32(0.25), "zero": np.int8(0), "gain": np.ones(64, np.float32)}
    weights |= {f"w{i}": normal(64, 64, seed=i + 1) / 8 for i in range(layers)}
    body = " ".join(
        f"q{i} = QuantizeLinear(t{i}, step, zero)  d{i} = DequantizeLinear(q{i}, step, zero)  "
        f"m{i} = MatMul(d{i}, w{i})  t{i + 1} = LayerNormalization(m{i}, gain)"
        for i in range(layers)
    )
    return parse(f"g (float[16, 64] t0) => (float[16, 64] t{layers}) {{ {body} }}", **weights)


def outputs_of(model, **feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((info.name for info in model.graph.output), session.run(None, feeds), strict=True))


def test_a_deep_quantized_model_does_not_admit_everything(run):
    model, inputs = quantized(), {"t0": normal(16, 64)}
    right = outputs_of(model, **inputs)["t24"]
    assert run(model, inputs, observed={"t24": right}, expected={"t24": right}).verdict == "agree"
    for wrong in (right * 0, normal(16, 64, seed=3)):
        assert run(model, inputs, observed={"t24": wrong}).verdict == "fault"
    assert run(model, inputs, observed={"t24": right + normal(16, 64, seed=3, scale=0.6)}).verdict != "agree"
    report = run(model, inputs, expected={"t24": right + normal(16, 64, seed=3, scale=0.4)})
    assert [(found.kind, "quantisation" in found.fix) for found in report.diagnoses] == [("export", True)]


def test_a_judge_that_passes_noise_gives_no_agreement(run):
    """The phase is so large that rounding scrambles it, and the fault is gone once `phase` is marked."""
    text = "g (float[64] x) => (float[64] y) { phase = Mul(x, rate)  y = Sin(phase) }"
    model, inputs = parse(text, rate=np.float32(3e6)), {"x": 2 + normal(64, scale=0.1)}
    report = run(model, inputs, [{"effect": "zero", "nodes": ["phase", "y"], "fused": True}])
    assert (report.verdict, "a plainly wrong result would pass too" in report.summary) == ("inconclusive", True)
    assert run(model, inputs).verdict == "agree"


@pytest.mark.parametrize("options", [{}, {"atol": 0.1}], ids=str)
def test_a_reference_of_nan_alone_is_nothing_to_agree_with(run, options):
    model = parse("g (float[8] x) => (float[8] y) { a = Log(x)  b = ReduceSum(a)  y = Add(x, b) }")
    report = run(model, [{"x": np.ones(8, np.float32)}, {"x": -np.ones(8, np.float32)}], **options)
    assert (report.verdict, "all NaN on ONNX Runtime too, starting at 'a'" in report.summary) == ("inconclusive", True)
    assert [sample.verdict for sample in report.samples] == ["agree", "inconclusive"]


RECTIFIER = "g (float[8] x) => (float[8] y) { a = Relu(x)  y = Neg(a) }"
SAMPLES = [{"x": -np.ones(8, np.float32)}, {"x": np.arange(8, dtype=np.float32)}]


def test_a_random_node_skips_no_sample(run):
    model = parse("g (float[8] x) => (float[8] y) { a = Relu(x)  noise = RandomNormalLike(x)  y = Add(a, noise) }")
    assert [sample.verdict for sample in run(model, SAMPLES).samples] == ["agree", "agree"]
    assert run(model, SAMPLES, [{"effect": "zero", "nodes": ["a"]}]).findings[0].cause.name == "a"


@pytest.mark.parametrize("flag", ["observed", "expected"])
def test_the_users_outputs_are_checked_on_every_sample(run, flag):
    right = [outputs_of(parse(RECTIFIER), **sample) for sample in SAMPLES]
    assert run(parse(RECTIFIER), SAMPLES, **{flag: right}).verdict == "agree"
    report = run(parse(RECTIFIER), SAMPLES, **{flag: [right[0], right[0]]})
    assert (report.verdict, report.summary.startswith("On sample 2")) == ("fault", True)
    assert (
        f"--{flag} has outputs for only the first 1 of 2 samples."
        in run(parse(RECTIFIER), SAMPLES, **{flag: right[:1]}).notices
    )


def test_a_mask_hides_no_mistake_in_the_users_program(run):
    model = parse("g (float[8] x) => (float[8] y) { y = Add(x, m) }", m=np.float32([0, 0, 0, 0, 0, 0, 0, -1e9]))
    wrong = outputs_of(model, **SAMPLES[1])["y"] * np.float32([1, 1, 5, 1, 1, 1, 1, 1])
    assert run(model, SAMPLES[1], observed={"y": wrong}).verdict == "fault"


SQUARES = "g (float[8, 16] x) => (float[8, 16] y) { s = Mul(x, x)  r = Sqrt(s)  y = Div(x, r) }"


@pytest.mark.parametrize(
    ("text", "scale", "options", "caveat"),
    [
        ("g (float[N, 16] x) => (float[N, 16] y) { y = Neg(x) }", 1, {}, "sizes of 'x' were pinned"),
        ("g (float[N, 16] x) => (float[N, 16] y) { y = Neg(x) }", 1, {"build_only": True}, "were pinned"),
        ("g (float[8, 16] x) => (float[8, 16] y) { r = RandomNormalLike(x)  y = Neg(r) }", 1, {}, "1 of the 2 nodes"),
        ("g (float[8, 16] x) => (float[8, 16] y) { y = Log(x) }", 1, {}, "'y' has NaN in"),
        (SQUARES, 400, {"fp16": True}, "Values overflow fp16 at 's' (Mul)"),
        (SQUARES, 1, {"atol": 5}, "would also pass zeros"),
    ],
)
def test_an_agreement_says_what_it_rests_on(run, text, scale, options, caveat):
    report = run(parse(text), {"x": normal(8, 16, scale=scale)}, **options)
    (stored,) = json.loads((report.directory / "report.json").read_text())["caveats"]
    assert (report.verdict, caveat in stored, report.summary.endswith(stored)) == ("agree", True, True)
    assert load_report(report.directory).samples == report.samples


def test_a_plain_agreement_has_no_caveat(run):
    assert run(parse(SQUARES), {"x": 3 + normal(8, 16, scale=0.1)}, STRICT, fp16=True).caveats == []


def test_samples_that_passed_are_counted_when_time_runs_out(run, monkeypatch):
    monkeypatch.setattr(Turns, "note", Mock(side_effect=[None, None, OutOfTime]))
    report = run(chain(3), [{"x": normal(2, 8, seed=seed)} for seed in range(5)])
    assert (report.verdict, report.summary.endswith("Of 5 samples, 2 passed.")) == ("inconclusive", True)


def test_a_tolerance_is_quoted_with_the_quantity_that_it_tests(run):
    model = parse("g (float[8] x) => (float[8] y) { y = Neg(x) }")
    report = run(
        model, {"x": np.full(8, 64, np.float32)}, [{"effect": "shift", "nodes": ["y"], "by": 2**-7}], atol=1e-3
    )
    assert report.summary.endswith("element [0] is off by 7.8e-03 where the tolerance given allows 1.0e-03.")


def test_a_number_in_place_of_nan_is_called_that(run):
    model = parse("g (float[4] x) => (float[4] y) { y = Clip(x, low) }", low=np.float32(0))
    inputs = {"x": np.float32([-1, np.nan, -2, -3])}
    report = run(model, inputs, [{"effect": "drop_nan", "nodes": ["y"]}])
    assert report.findings[0].kind == "nonfinite"
    assert "gives 0 where the reference has NaN at 'y' (Clip)" in report.summary


def test_rows_in_another_order_are_called_that(run):
    model = parse(DETECTOR, **DETECTOR_WEIGHTS)
    report = run(
        model, detections(), [{"effect": "corrupt", "corruption": {"kind": "reversed", "slot": 0}, "nodes": ["kept"]}]
    )
    assert "gives the right rows in another order at 'kept' (NonMaxSuppression)" in report.summary


def test_a_node_that_fails_alone_is_given_no_company(run, rtx):
    text = """g (float[2, 4] x) => (float[2, 4] y) {
        a = Sigmoid(x)  q = QuantizeLinear(a, step, zero)  d = DequantizeLinear(q, step, zero)  y = Neg(d) }"""
    report = run(parse(text, step=np.float32(0.1), zero=np.int8(5)), backend="tensorrt-rtx")
    assert (report.findings[0].cause.name, "together with" in report.summary) == ("q", False)


def test_the_headline_is_the_untouched_models_own_error(run, rtx):
    model = parse(
        """g (float[1, 1, T] logw, float[3] scales) => (int64[?] y) {
            conv = Conv(logw, kernel)  s = Gather(scales, one)  grown = Exp(conv)  scaled = Mul(grown, s)
            total = ReduceSum<keepdims = 0>(scaled)  count = Cast<to = 7>(total)  y = Range(zero, count, one)
        }""",
        zero=np.int64(0),
        one=np.int64(1),
        kernel=np.ones((1, 1, 1), np.float32),
    )
    report = run(
        model, {"logw": np.ones((1, 1, 4), np.float32), "scales": np.ones(3, np.float32)}, backend="tensorrt-rtx"
    )
    assert any(f"input {name}" in report.summary for name in ("scales", "logw")), report.summary
