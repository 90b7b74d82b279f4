"""`bisect-trt precision` on models that already have Q/DQ pairs."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import normal, parse
from test_precision import kept, sentences, study, transformer, true_error  # noqa: F401

from bisect_trt import InputError
from bisect_trt.config.build import BuildConfig
from bisect_trt.model.graph import Graph
from bisect_trt.model.values import FLOAT16
from bisect_trt.studies.precision.proof import weakly_typed_config

# ruff: noqa: F811


def quantized(steps=None, weight_steps=None, relu=False, opset=19):
    """Six layers, and the float model. The steps replace well calibrated ones."""
    floats = {f"w{i}": np.linalg.qr(normal(32, 32, seed=i))[0] for i in range(6)}
    weights, layers = {"zero": np.int8(0), "low": np.int8(-128)}, ""
    for i in range(6):
        weights[f"s{i}"] = np.float32((steps or {}).get(i, 0.03))
        weights[f"u{i}"] = np.float32((weight_steps or {}).get(i, 0.005))
        weights[f"k{i}"] = np.rint(floats[f"w{i}"] / weights[f"u{i}"]).clip(-127, 127).astype(np.int8)
        zero = "low" if relu and i == 2 else "zero"
        layers += f"""q{i} = QuantizeLinear(t{i}, s{i}, {zero})  d{i} = DequantizeLinear(q{i}, s{i}, {zero})
            v{i} = DequantizeLinear(k{i}, u{i}, zero)  t{i + 1} = MatMul(d{i}, v{i})\n"""
    plain = " ".join(
        f"a{i} = {'Relu' if relu and i == 2 else 'Identity'}(t{i}) t{i + 1} = MatMul(a{i}, w{i})" for i in range(6)
    )
    head = "g (float[16, 32] t0) => (float[16, 32] t6)"
    return parse(f"{head} {{ {layers} }}", opset, **weights), parse(f"{head} {{ {plain} }}", opset, **floats)


ACTIVATIONS = {"t0": normal(16, 32)}
LOOSE = {"accuracy": ["l2=0.06"], "opt_level": 0}


def test_the_harmful_quantisers_are_ranked_with_their_kind_of_error(study):
    assert study(quantized()[0], ACTIVATIONS, **LOOSE).exit_status == 0
    report = study(quantized({1: 0.5, 4: 0.004})[0], ACTIVATIONS, **LOOSE)
    assert list(kept(report).items()) == [("q4", "clipping"), ("q1", "coarse step")]
    assert "lost to quantisation, and no fault of" in report.summary
    assert report.workaround.verified
    assert report.rows[-1].accumulated == pytest.approx(report.precision.error_before, rel=0.05)
    left = [node.op_type for node in onnx.load(report.directory / "workaround.onnx").graph.node]
    assert (left.count("QuantizeLinear"), left.count("DequantizeLinear")) == (4, 10)


def test_weights_count_only_with_the_float_model(study, saved):
    model, original = quantized(weight_steps={3: 0.1})
    assert study(model, ACTIVATIONS, **LOOSE).exit_status == 0
    report = study(model, ACTIVATIONS, float_model=saved(original), **LOOSE)
    assert kept(report) == {"v3": "coarse step"}
    assert true_error(original, report, ACTIVATIONS) < 0.06


def test_a_pair_that_does_the_work_of_a_relu_leaves_one_behind(study, saved):
    model, original = quantized({2: 0.5}, relu=True)
    for options in ({}, {"float_model": saved(original)}):
        report = study(model, ACTIVATIONS, **options, **LOOSE)
        assert kept(report) == {"q2": "coarse step"}
        assert true_error(original, report, ACTIVATIONS) < 0.06


def test_a_backend_that_computes_a_quantised_model_wrongly_is_told_apart(study):
    report = study(quantized()[0], ACTIVATIONS, [{"effect": "shift", "nodes": ["t6"], "by": 2}], **LOOSE)
    assert "computes the quantised model wrongly" in report.summary
    assert (report.exit_status, report.precision.kept, report.workaround.model) == (1, [], None)


def test_a_float_model_that_does_not_match_is_refused(study, saved):
    model, original = quantized()
    original.graph.node[-1].input[1] = "w0"
    for other, words in ((original, "still differ by"), (transformer(), "its inputs are 'unit0', not 't0'")):
        with pytest.raises(InputError, match=f"does not match.*{words}"):
            study(model, ACTIVATIONS, float_model=saved(other))
    with pytest.raises(InputError, match="--float-model is for a model with QuantizeLinear"):
        study(original, ACTIVATIONS, float_model=saved(original))


@pytest.mark.parametrize(
    ("dtype", "name", "flags"),
    [
        (np.int8, "int8", (True, False)),
        (np.uint8, "int8", (True, False)),
        (ml_dtypes.int4, "int4", (False, False)),
        (ml_dtypes.float8_e4m3fn, "fp8", (False, True)),
    ],
)
def test_a_quantised_model_gets_its_own_formats_name_and_flag(study, dtype, name, flags):
    text = """g (float[64] x) => (float[64] y) {
        a = Abs(x)  q = QuantizeLinear(a, step, zero)  d = DequantizeLinear(q, step, zero)  y = Neg(d) }"""
    model = parse(text, 21, step=np.float32(0.5), zero=np.zeros((), dtype))
    model.ir_version = 10
    report = study(model, {"x": normal(64)}, accuracy=["l2=0.5"], opt_level=0)
    assert (report.precision.format, report.summary.startswith(f"In {name}, ")) == (name, True)
    proposal = SimpleNamespace(graph=Graph.of_model(model), layers=[])
    for half in (None, FLOAT16):
        config = weakly_typed_config(BuildConfig(), SimpleNamespace(half=half), proposal)
        assert (config.int8, config.fp8) == flags


def test_quantisers_and_fp16_are_planned_together(study):
    model = quantized({1: 0.5})[0]
    report = study(model, ACTIVATIONS, fp16=True, **LOOSE)
    assert (kept(report), report.precision.format) == ({"q1": "coarse step"}, "int8 and fp16")
    weights = onnx.load(report.directory / "workaround.onnx").graph.initializer
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.INT8, onnx.TensorProto.FLOAT16}


def test_a_format_that_cannot_be_studied_is_refused(study):
    for model, feeds in ((transformer(), sentences(1)), (quantized()[0], ACTIVATIONS)):
        with pytest.raises(InputError, match="--fp8 needs a model with"):
            study(model, feeds, fp8=True)
