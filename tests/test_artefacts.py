"""A failure that only a cut or a converted copy of the model has is never a finding."""

import ml_dtypes
import numpy as np
import pytest
from graphs import chain, normal, parse
from onnx import numpy_helper

from bisect_trt.model import precision
from bisect_trt.model.graph import nested_nodes
from bisect_trt.model.load import load_model
from bisect_trt.studies.workaround.repair import Repairer

CUT_NOTICE = "Not checked, because they fail only once the model is cut around them: {!r}."


def test_a_type_that_is_refused_only_as_an_output_blames_no_node(run, rtx, monkeypatch):
    monkeypatch.setattr(Repairer, "repair", lambda *_: None)
    model = parse(
        """g (int64[3] ids) => (float[3, 4] y) {
            row = Gather(table, ids)  wide = DequantizeLinear(row, step, zero)  y = Neg(wide)
        }""",
        table=np.arange(20, dtype=np.uint8).reshape(5, 4),
        step=np.float32(0.1),
        zero=np.uint8(7),
    )
    report = run(model, {"ids": np.array([0, 4, 2])}, backend="tensorrt-rtx")
    assert [finding.cause.name for finding in report.findings] == ["wide"]
    assert CUT_NOTICE.format("row") in report.notices


def test_half_of_a_rejected_quantize_pair_is_no_second_finding(run, rtx):
    model = parse(
        """g (float[2, 4] x) => (float[2, 4] y) {
            q = QuantizeLinear(x, step, zero)  y = DequantizeLinear(q, step, zero)
        }""",
        step=np.float32(0.1),
        zero=np.uint8(128),
    )
    assert [finding.cause.name for finding in run(model, backend="tensorrt-rtx").findings] == ["q"]


def test_a_real_fault_beside_the_cut_is_still_found(run, rtx):
    model = parse("g (float[2, 4] x) => (int64[?] y) { at = NonZero(x)  y = Unique(at) }")
    assert [finding.cause.name for finding in run(model, backend="tensorrt-rtx").findings] == ["at", "y"]


@pytest.mark.parametrize("effect", ["crash", "build_error", "run_error"])
def test_a_model_that_ran_is_not_blamed_for_a_cut_that_does_not(run, effect):
    model = parse(
        """g (float[8] x) => (float[8] y) {
            noise = RandomNormalLike(x)  a = Add(x, noise)  b = Softsign(a)  y = Neg(b)
        }"""
    )
    report = run(model, None, [{"effect": effect, "nodes": ["b"], "most_nodes": 3, "message": "no kernel"}])
    assert (report.verdict, report.findings) == ("agree", [])
    assert CUT_NOTICE.format("b") in report.notices


def test_a_model_that_built_is_not_blamed_for_a_cut_that_does_not(run):
    faults = [
        {"effect": "run_error", "nodes": ["n1"], "message": "bad launch"},
        {"effect": "build_error", "nodes": ["n6"], "most_nodes": 7, "message": "no kernel"},
    ]
    assert [finding.cause.name for finding in run(chain(8), None, faults).findings] == ["n1"]


# The converter keeps Min in fp32, so it needs casts around it, inside the bodies.
BODIES = {
    "if": """y = If(flag) <
        then_branch = t () => (float[4] taken) { e = Exp(x) low = Min(e, x) taken = Neg(low) },
        else_branch = f () => (float[4] other) { e = Abs(x) other = Min(e, x) }>""",
    "loop": """y = Loop(trips, flag, x) <body = b (int64 i, bool go, float[4] s) => (bool on, float[4] next) {
        on = Identity(go) low = Min(s, x) lower = Min(low, s) next = Sin(lower) }>""",
}


@pytest.mark.parametrize("body", BODIES)
def test_bodies_with_operators_kept_in_fp32_are_converted(run, body):
    model = parse(f"g (float[4] x, bool flag) => (float[4] y) {{ {BODIES[body]} }}", trips=np.int64(2))
    report = run(model, {"x": normal(4), "flag": np.array(True)}, fp16=True)
    assert report.verdict == "agree", report.summary


QUANTIZED = {
    "pair": "q = QuantizeLinear(a, step, zero)  y = DequantizeLinear(q, step, zero)",
    "dynamic": "q, found, shift = DynamicQuantizeLinear(a)  wide = Cast<to = 1>(q)  y = Mul(wide, found)",
    "fused": """q = QuantizeLinear(a, step, zero)  p = QLinearMatMul(q, step, zero, q, step, zero, step, zero)
        y = DequantizeLinear(p, step, zero)""",
}


@pytest.mark.parametrize("nodes", QUANTIZED)
def test_quantized_models_of_an_old_opset_are_converted(run, nodes):
    text = f"g (float[4, 4] x) => (float[4, 4] y) {{ a = Sin(x) {QUANTIZED[nodes]} }}"
    report = run(parse(text, 13, step=np.float32(0.03), zero=np.int8(0)), fp16=True)
    assert report.verdict == "agree", report.summary


def test_a_broken_conversion_blames_no_node(run, monkeypatch):
    monkeypatch.setattr(precision._Converter, "_read", lambda self, name, *others: name)
    model = parse(f"g (float[4] x, bool flag) => (float[4] y) {{ {BODIES['if']} }}")
    report = run(model, {"x": normal(4), "flag": np.array(True)}, fp16=True)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "could not be converted" in report.summary


@pytest.mark.parametrize("value", [1e6, 1e-10, 1.00391])
def test_no_constant_passes_through_fp16_on_its_way_to_bf16(saved, value):
    """The last value rounds to a tie in fp16, and from there the wrong way."""
    model = parse(
        f"""g (float[2] x, bool c) => (float[2] y, float[1] k) {{
            s = Shape(x)
            filled = ConstantOfShape <value = float[1] {{{value}}}> (s)
            k = Constant <value = float[1] {{{value}}}> ()
            b = If(c) <
                then_branch = t () => (float[2] p) {{ v = Constant <value = float[1] {{{value}}}> () p = Mul(x, v) }},
                else_branch = e () => (float[2] q) <float[1] u = {{{value}}}> {{ q = Mul(x, u) }}
            >
            y = Add(b, filled)
        }}"""
    )
    converted = precision.to_half(load_model(saved(model)), bfloat=True)
    nodes = list(nested_nodes(node.proto for node in converted.nodes))
    tensors = [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
    values = [array.item() for array in (*converted.weights.values(), *map(numpy_helper.to_array, tensors))]
    # The constant that is an output has no need of 16 bits.
    assert values == [float(ml_dtypes.bfloat16(value))] * 3 + [np.float32(value)]
