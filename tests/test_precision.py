"""`bisect-trt precision` on a small model of each kind. Each plan must hold in numpy's true fp16."""

import itertools
import json
import runpy
import shlex
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnx
import pytest
from graphs import normal, parse
from onnx.reference import ReferenceEvaluator

from bisect_trt import Options, load_report
from bisect_trt.api import bisect_with
from bisect_trt.compare.metrics import relative_error
from bisect_trt.core.clock import Clock
from bisect_trt.core.formats import FP16
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.model.precision import to_half
from bisect_trt.model.save import to_model
from bisect_trt.reference.precision import Precision
from bisect_trt.reference.ranges import Narrowing
from bisect_trt.reference.rounding import HalfRounding
from bisect_trt.reference.walk import Reference
from bisect_trt.report.viewer.ranges import ranges_text
from bisect_trt.run.commands import execute
from bisect_trt.studies.precision import largest

STRICT = [{"strict": True}]


@pytest.fixture
def study(tmp_path, saved, planted):
    numbers = itertools.count()

    def call(model, inputs, faults=(), **options):
        options = Options(**{"backend": "ort:cpu", "python": planted(*faults) if faults else None, **options})
        return bisect_with(
            execute, saved(model), inputs, tmp_path / f"study-{next(numbers)}", options, None, "precision"
        )

    return call


def true_error(model, report, feeds):
    repaired = onnx.load(report.directory / report.workaround.model)
    onnx.checker.check_model(repaired, full_check=True)
    assert (repaired.graph.input, repaired.graph.output) == (model.graph.input, model.graph.output)
    with np.errstate(all="ignore"):
        expected, actual = (ReferenceEvaluator(item).run(None, feeds) for item in (model, repaired))
    return max(map(relative_error, expected, actual))


def kept(report):
    return {node.name: node.reason.partition(":")[0] for node in report.precision.kept}


def norm(number, source):
    return f"""square{number} = Pow({source}, two)  mean{number} = ReduceMean<axes = [-1]>(square{number})
        root{number} = Sqrt(mean{number})  unit{number} = Div({source}, root{number})"""


def transformer(blocks=3, gain=2000):
    """Each block's norm overflows on its own."""
    layers = " ".join(f"m{i} = MatMul(unit{i}, w{i}) {norm(i + 1, f'm{i}')}" for i in range(blocks))
    weights = {f"w{i}": normal(32, 32, seed=i, scale=gain / 32**0.5) for i in range(blocks)}
    text = f"g (float[4, 32] unit0) => (float[4, 32] y) {{ {layers} y = Tanh(unit{blocks}) }}"
    return parse(text, two=np.float32(2), **weights)


def sentences(count, first=0):
    return [{"unit0": normal(4, 32, seed=100 + seed)} for seed in range(first, first + count)]


def test_every_norm_gets_an_island_and_the_products_stay_in_fp16(study):
    model = transformer()
    report = study(model, sentences(2))
    assert (report.verdict, report.exit_status) == ("fault", 1)
    assert set(kept(report)) == {f"{part}{i}" for part in ("square", "mean", "root") for i in (1, 2, 3)}
    assert report.precision.explanation[0].startswith("Overflow: 3 RMS norms square values of up to ")
    assert report.precision.error_before > 0.5 > 1e-2 > report.precision.error_after
    assert max(true_error(model, report, feeds) for feeds in sentences(6)) < 1e-2
    assert study(report.directory / "workaround.onnx", sentences(2), fp16=True).exit_status == 0


@pytest.mark.parametrize(("faults", "checked"), [((), "simulation"), (STRICT, "run")])
def test_only_a_backend_that_really_uses_fp16_proves_a_plan(study, faults, checked):
    workaround = study(transformer(), sentences(1), faults).workaround
    assert (workaround.checked, workaround.verified) == (checked, checked == "run")


@pytest.mark.parametrize("build_only", [False, True])
def test_a_plan_builds_on_a_strongly_typed_builder(study, rtx, build_only):
    report = study(transformer(), sentences(1), backend="tensorrt-rtx", build_only=build_only)
    sizes = {item.name: item.engine_bytes for item in report.precision.measurements if item.engine_bytes}
    assert list(sizes) == ["fp32", "plain fp16", "the plan"]
    if report.workaround.checked != "run":
        assert (report.workaround.checked, report.workaround.verified) == ("build", build_only)


def test_a_plan_needs_no_backend_at_all(study, tmp_path):
    python = tmp_path / "bare"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -S "$@"\n')
    python.chmod(0o755)
    report = study(transformer(), sentences(1), backend=None, python=python)
    assert (report.exit_status, report.workaround.checked, report.probes) == (1, "simulation", 0)


KINDS = {
    "underflow": (
        f"{norm(1, 'x')} y = Tanh(unit1)",
        normal(8, 64, scale=1e-4),
        {"square1": "underflow", "mean1": "underflow", "root1": "underflow"},
    ),
    "constant": ("small = Div(x, huge)  y = Tanh(small)", normal(8, 64, scale=5e3), {"small": "constant"}),
    "long sum": ("a = Sigmoid(x)  total = CumSum(a, first)  y = Log(total)", normal(8192, 2), {"total": "long sum"}),
    "cancellation": (
        "lifted = Add(x, thousand)  back = Sub(lifted, thousand)  y = Tanh(back)",
        normal(8, 64),
        {"lifted": "cancellation", "back": "cancellation"},
    ),
    "moves": (
        "big = Mul(x, x)  turned = Transpose(big)  root = Sqrt(turned)  back = Transpose(root)  y = Log(back)",
        np.abs(normal(8, 8, scale=1e3)) + 10,
        {"big": "overflow", "turned": "overflow", "root": "overflow"},
    ),
    "gap": (
        """big = Mul(x, x)  root = Sqrt(big)  gap = Add(root, two)  again = Mul(gap, gap)  twice = Sqrt(again)
        y = Log(twice)""",
        np.abs(normal(8, 8, scale=1e3)) + 10,
        {"big": "overflow", "root": "overflow", "gap": "casts", "again": "overflow", "twice": "overflow"},
    ),
    "body": (
        """y = Loop(trips, yes, x) <body = b (int64 i, bool go, float[8, 64] s) => (bool on, float[8, 64] next) {
            on = Identity(go)  big = Mul(s, s)  root = Sqrt(big)  next = Add(root, two) }>""",
        normal(8, 64, scale=1e3),
        {"big": "overflow", "root": "overflow"},
    ),
    "loop state": (
        """end = Loop(many, yes, x) <body = b (int64 i, bool go, float[8, 64] s) => (bool on, float[8, 64] next) {
            on = Identity(go)  next = Mul(s, thousand) }>  logs = Log(end)  y = Sqrt(logs)""",
        np.abs(normal(8, 64)) + 1,
        {"end": "overflow", "next": "overflow", "logs": "overflow"},
    ),
}
CONSTANTS = {"two": 2.0, "huge": 1e6, "thousand": 1e3, "first": 0, "trips": 2, "many": 3, "yes": True}


def of_kind(kind):
    nodes, x, _ = KINDS[kind]
    used = {name: np.float32(v) if isinstance(v, float) else v for name, v in CONSTANTS.items() if name in nodes}
    shape = list(x.shape)
    return parse(f"g (float{shape} x) => (float{shape} y) {{ {nodes} }}", **used), {"x": x}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_loss_gets_just_the_nodes_that_it_needs(study, kind):
    model, feeds = of_kind(kind)
    report = study(model, feeds)
    assert kept(report) == KINDS[kind][2]
    assert true_error(model, report, feeds) < 1e-2


def test_a_model_that_is_already_fp16_is_repaired_with_its_own_ends(study):
    model = to_model(to_half(Graph.of_model(transformer(1)), keep_ends=False))
    feeds = {"unit0": normal(4, 32, dtype=np.float16)}
    report = study(model, feeds)
    assert list(kept(report)) == ["square1", "mean1", "root1"]
    repaired = onnx.load(report.directory / "workaround.onnx")
    assert (repaired.graph.input, repaired.graph.output) == (model.graph.input, model.graph.output)
    (expected,) = ReferenceEvaluator(transformer(1)).run(None, {"unit0": feeds["unit0"].astype(np.float32)})
    assert relative_error(expected, ReferenceEvaluator(repaired).run(None, feeds)[0]) < 1e-2


def test_a_plan_leaves_headroom_and_covers_the_one_hard_sample_among_many(study):
    model, feeds = of_kind("moves")
    samples = [{"x": np.full((8, 8), 20 + index, np.float32)} for index in range(20)]
    assert study(model, samples).verdict == "agree"
    assert "little headroom" in study(model, {"x": np.full((8, 8), 250, np.float32)}).notices[-1]
    report = study(model, [*samples, feeds])
    assert [sample.verdict for sample in report.samples] == ["agree"] * 20 + ["fault"]
    assert true_error(model, report, {"x": feeds["x"] * report.precision.headroom}) < 1e-2


def test_an_overflow_that_does_no_harm_keeps_no_node(study):
    text = "g (float[64] x) => (float[64] y) { cube = Pow(x, three)  y = Tanh(cube) }"
    report = study(parse(text, three=np.float32(3)), {"x": normal(64, scale=100)})
    assert (report.exit_status, report.workaround, report.precision.kept) == (0, None, [])


def test_a_plan_leaves_no_overflow_even_where_the_budget_would_bear_it(study):
    text = f"""g (float[4, 32] x, float[256, 32] z) => (float[4, 32] unit1, float[256, 32] y) {{
        {norm(1, "x")} {norm(2, "z")} y = Add(unit2, lift) }}"""
    feeds = {"x": normal(4, 32, scale=1e3), "z": normal(256, 32) * np.float32([[1e3]] + [[1]] * 255)}
    report = study(parse(text, two=np.float32(2), lift=np.float32(10)), feeds)
    assert {"square2", "mean2"} <= set(kept(report))
    tensors = ReferenceEvaluator(onnx.load(report.directory / "workaround.onnx")).run(None, feeds, intermediate=True)
    assert all(np.isfinite(array).all() for array in tensors.values() if array is not None)


# The constants are past 65,504, so every model that starts with these nodes needs a plan.
SCALED = "a = Mul(x, g)  n = Div(a, h)"
LARGE = {"g": np.float32(2e5), "h": np.float32(1e5)}


def test_a_mask_keeps_no_node_unless_it_overflows(study):
    text = f"""g (float[4, 8] x, float[4, 8] scores, bool[4, 8] hide) => (float[4, 8] n, float[4, 8] y) {{ {SCALED}
        mask = Where(hide, lowest, zero)  masked = Add(scores, mask)  p = Softmax(masked)  y = Sin(p) }}"""
    model = parse(text, **LARGE, lowest=np.float32(-3e38), zero=np.float32(0))
    feeds = {"x": normal(4, 8), "hide": np.tile(np.arange(8) > 4, (4, 1))}
    assert set(kept(study(model, feeds | {"scores": normal(4, 8)}))) == {"a", "n"}
    assert "masked" in kept(study(model, feeds | {"scores": normal(4, 8) - 20}))


def test_a_large_value_is_clipped_before_it_is_rounded(study):
    text = f"g (float[64] x) => (float[64] y) {{ {SCALED}  c = Clip(a, low, high)  s = Sin(c)  y = Add(s, n) }}"
    report = study(parse(text, **LARGE, low=np.float32(-1), high=np.float32(1)), {"x": normal(64)})
    assert set(kept(report)) == {"a", "n", "c"}


def rotary():
    text = f"""g (float[1, T, 16] x) => (float[1, T, 16] y) {{ {SCALED}  s = Shape(x)  length = Gather(s, one)
        steps = Range(zero, length, one)  f = Cast<to = 1>(steps)  column = Unsqueeze(f, axes)
        angle = Mul(column, rates)  c = Cos(angle)  y = Mul(n, c) }}"""
    rates = np.float32(1e4 ** (-np.arange(16) / 16))
    return parse(text, **LARGE, one=np.int64(1), zero=np.int64(0), axes=[1], rates=rates)


def test_a_plan_holds_at_the_largest_shapes_of_the_profile(study):
    feeds = {"x": normal(1, 16, 16)}
    assert "angle" not in kept(study(rotary(), feeds))
    report = study(rotary(), feeds, max_shapes="x:1x4096x16")
    assert [sample.name for sample in report.samples][1:] == ["the profile's largest shapes"]
    assert true_error(rotary(), report, {"x": normal(1, 4096, 16, seed=1)}) < 1e-2


def test_shapes_that_are_too_large_to_simulate_are_said_to_be(study, monkeypatch):
    monkeypatch.setattr(largest, "_LARGEST_TENSOR", 2**12)
    report = study(rotary(), {"x": normal(1, 16, 16)}, max_shapes="x:1x4096x16")
    assert "too large to simulate" in " ".join(report.notices)


def test_ids_that_pass_through_floats_stay_exact_and_a_label_need_not(study):
    text = f"""g (float[8, 16] x, int64[512] ids) => (int64[8, 1] label, int64[512] same) {{ {SCALED}
        t = Tanh(n)  label = ArgMax<axis = 1>(t)  f = Cast<to = 1>(ids)  m = Mul(f, one)  same = Cast<to = 7>(m) }}"""
    feeds = {"x": normal(8, 16, scale=0.5), "ids": np.array([*range(511), 11503])}
    report = study(parse(text, **LARGE, one=np.float32(1)), feeds, accuracy=["l2=0.1"])
    assert (kept(report)["m"], "t" in kept(report)) == ("integers", False)
    _, same = ReferenceEvaluator(onnx.load(report.directory / "workaround.onnx")).run(None, feeds)
    assert same.tolist() == feeds["ids"].tolist()


@pytest.mark.parametrize("options", [{}, {"bf16": True}])
def test_a_plan_keeps_the_metadata_and_the_inputs_with_defaults(study, options):
    text = (
        f"g (float[64] x, float gain) => (float[64] y) {{ {SCALED}  b = Add(n, h)  c = Sub(b, h)  y = Mul(c, gain) }}"
    )
    model = parse(text, **LARGE, gain=np.float32(1))
    onnx.helper.set_model_props(model, {"stride": "32"})
    report = study(model, {"x": normal(64, scale=10)}, **options)
    assert onnx.load(report.directory / "workaround.onnx").metadata_props == model.metadata_props
    assert true_error(model, report, {"x": normal(64, scale=10), "gain": np.float32(3)[...]}) < 1e-2


@pytest.mark.parametrize(
    ("node", "overflows"),
    [
        ("LayerNormalization(x, ones)", False),
        ("LayerNormalization<stash_type = 10>(x, ones)", True),
        ("LpNormalization(x)", True),
        ("ReduceL2<axes = [1]>(x)", True),
        ("ReduceMean<axes = [1]>(x)", False),
        ("ReduceMean<axes = [0]>(x)", True),
    ],
)
def test_the_search_and_the_simulation_agree_on_what_overflows_inside(node, overflows):
    graph = Graph.of_model(parse(f"g (float[256, 256] x) => (float[?, ?] y) {{ y = {node} }}", ones=np.ones(256, "f")))
    reference, feeds = Reference("cpu", Clock()), {"x": 300 + normal(256, 256)}
    reference.outputs(Case(graph, feeds), narrowing := Narrowing(Precision(half=FP16)))
    simulated = reference.outputs(Case(to_half(graph), feeds), HalfRounding())["y"].data
    assert (narrowing.inside is not None, not np.isfinite(simulated).all()) == (overflows, overflows)


def test_plain_fp16_is_written_and_recommended_if_it_meets_the_budget(study):
    model, feeds = transformer(gain=1), sentences(1)
    report = study(model, feeds)
    assert (report.exit_status, report.precision.recommended) == (0, "plain fp16")
    sizes = {item.name: item.weight_bytes for item in report.precision.measurements}
    assert sizes["fp32"] == 2 * sizes["plain fp16"]
    written = onnx.load(report.directory / "fp16.onnx")
    assert {tensor.data_type for tensor in written.graph.initializer} == {onnx.TensorProto.FLOAT16}
    report = study(transformer(), feeds)
    assert (report.precision.recommended, (report.directory / "fp16.onnx").exists()) == ("the plan", False)


def test_bf16_is_offered_where_it_needs_no_islands(study):
    model, feeds = transformer(1), sentences(1)
    assert "bf16 meets the budget" in study(model, feeds, accuracy=["l2=5e-2"]).precision.explanation[-1]
    assert study(model, feeds, accuracy=["l2=5e-2"], bf16=True).exit_status == 0
    assert "bf16" not in " ".join(study(model, feeds, accuracy=["l2=2e-3"]).precision.explanation)


@pytest.mark.parametrize("budget", ["l2=3e-4", "cosine=0.99999995", "psnr=76"])
def test_a_tight_budget_is_met_short_of_fp32(study, budget):
    model, feeds = transformer(gain=1), sentences(1)
    report = study(model, feeds, accuracy=[budget])
    assert 0 < len(report.precision.kept) < len(model.graph.node)
    assert true_error(model, report, feeds[0]) < 4e-4


def test_a_budget_that_only_fp32_meets_is_said_to(study):
    report = study(transformer(), sentences(1), accuracy=["l2=1e-6"])
    assert (report.exit_status, report.workaround.model) == (1, None)
    assert "Nothing short of fp32 meets the budget of l2=1e-06" in report.summary
    assert not (report.directory / "workaround.onnx").exists()


def test_a_plan_that_the_backend_gets_wrong_is_not_handed_back(study):
    report = study(transformer(), sentences(1), [{"effect": "shift", "nodes": ["y"]}])
    assert (report.workaround.verified, report.workaround.model) == (False, None)


@pytest.mark.parametrize("nodes", ["y = RandomNormalLike(x)", "y = acme.Warp(x)", "a = Abs(x) b = Neg(a) y = Log(b)"])
def test_a_model_with_no_right_answer_is_inconclusive(study, nodes):
    model = parse(f"g (float[4] x) => (float[4] y) {{ {nodes} }}", domains=["acme"])
    assert study(model, {"x": normal(4)}).exit_status == 3


def test_the_command_writes_a_report_that_opens_again(command, saved, tmp_path, monkeypatch):
    np.savez("x.npz", **sentences(1)[0])
    status, out, _ = command("precision", saved(transformer()), "--input=x.npz", "--backend=ort:cpu", "-o", "out")
    assert status == 1
    assert all(words in " ".join(out.split()) for words in ("3 RMS norms", "out/workaround.onnx", "weakly_typed.py"))
    fields = json.loads((tmp_path / "out/report.json").read_text())["precision"]
    assert fields["budget"] == {"l2": 0.01}
    assert fields["kept"][1]["reason"] == "overflow: it handles the values of 'square1'"
    report = load_report("out")
    assert len(report.precision.kept) == 9
    assert (tmp_path / "out/report.html").read_text().count('<rect class="island"') == 9
    assert ranges_text(report.rows, 80).plain.count("▲") == 9 + 1

    assert "--layerPrecisions=square1:fp32,mean1:fp32," in (tmp_path / "out/weakly_typed.sh").read_text()
    monkeypatch.setitem(sys.modules, "tensorrt", trt := MagicMock())
    layers = [SimpleNamespace(name=name, num_outputs=0, precision=None) for name in ("m0", "square1")]
    runpy.run_path("out/weakly_typed.py")["hold_in_fp32"](layers, config := MagicMock())
    assert [layer.precision for layer in layers] == [None, trt.float32]
    config.set_flag.assert_any_call(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)


@pytest.mark.parametrize("words", [["precision"], []])
def test_an_unknown_metric_is_refused(command, saved, words):
    status, _, error = command(*words, saved(transformer()), "--accuracy=mse=1")
    assert (status, "no metric 'mse'" in error) == (2, True)
