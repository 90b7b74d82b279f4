"""Q/DQ models in the main command: what integer kernels may round, and how the search cuts them."""

import numpy as np
import pytest
from graphs import normal, parse
from test_rounding import comparison

from bisect_trt.probe.comparison import worst
from bisect_trt.probe.prober import Prober
from bisect_trt.reference.precision import Precision

STEP, ZERO = np.float32(0.05), np.int8(0)
SHAPES = {"Conv": ((1, 8, 6, 6), (8, 8, 1, 1)), "ConvTranspose": ((1, 8, 6, 6), (8, 8, 1, 1)), "Gemm": ((6, 8), (8, 8))}


def integers(*shape, seed=0):
    return normal(*shape, seed=seed, scale=30).clip(-127, 127).astype(np.int8)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("op", SHAPES)
def test_a_float_bias_may_be_rounded_to_the_step_of_the_sum_and_no_further(op, per_channel):
    (data, kernel), bias = SHAPES[op], normal(8, seed=1)
    scale = np.linspace(0.01, 0.02, 8, dtype=np.float32) if per_channel else np.float32(0.01)
    text = f"""g (int8[{str(data)[1:-1]}] q) => (float y) {{ shared = Identity(step)  x = DequantizeLinear(q, shared)
        w = DequantizeLinear<axis = {int(op != "Conv")}>(kernel, scale)  y = {op}(x, w, bias) }}"""

    def compared(bias):
        weights = {"step": STEP, "kernel": integers(*kernel, seed=2), "scale": scale, "bias": bias}
        return comparison(text, {"q": integers(*data)}, **weights)

    step = STEP * scale
    assert worst(compared(bias).rate(compared(np.rint(bias / step) * step).expected)) <= 1
    assert worst(compared(bias).rate(compared(bias + 4 * step).expected)) > 2


def layers(count):
    """In the order that quantisers write: first the nodes of all the weights."""
    weights = " ".join(f"w{i} = DequantizeLinear(k{i}, scale, zero)" for i in range(count))
    body = " ".join(
        f"c{i} = Conv(t{i}, w{i}, b{i})  q{i} = QuantizeLinear(c{i}, step, zero) "
        f"t{i + 1} = DequantizeLinear(q{i}, step, zero)"
        for i in range(count)
    )
    text = f"""g (float[1, 16, 16, 16] x) => (float[1, 16, 16, 16] t{count}) {{ {weights}
        q = QuantizeLinear(x, step, zero)  t0 = DequantizeLinear(q, step, zero)  {body} }}"""
    kernels = {f"k{i}": integers(16, 16, 1, 1, seed=i) for i in range(count)}
    biases = {f"b{i}": normal(16, seed=i, scale=0.1) for i in range(count)}
    return parse(text, step=STEP, zero=ZERO, scale=np.float32(0.008), **kernels, **biases)


def test_the_biases_that_onnx_runtime_rounds_are_no_fault(run):
    """The input is on the quantiser's grid, as after a Relu or a MaxPool, so no flipped step widens the envelope."""
    report = run(layers(1), {"x": integers(1, 16, 16, 16) * STEP})
    assert (report.verdict, report.probes) == ("agree", 2), report.summary
    assert "suspect" not in {row.status for row in report.rows}


def test_the_search_keeps_weights_with_their_readers(run, monkeypatch):
    marked, submit = [], Prober._submit

    def counting(prober, request, feeds):
        if request.optional:
            marked.append(sum(name.startswith("w") for name in request.graph.output_names))
        return submit(prober, request, feeds)

    monkeypatch.setattr(Prober, "_submit", counting)
    report = run(
        layers(16), {"x": normal(1, 16, 16, 16)}, [{"effect": "build_error", "nodes": ["c9"], "message": "no"}]
    )
    assert report.findings[0].cause.name == "c9"
    assert max(marked) <= 1


def test_a_quantiser_is_named_for_the_rounding_that_it_magnifies(run):
    text = """g (float[4096] x) => (float[4096] y) { a = Sin(x)  q = QuantizeLinear(a, step, zero)
        d = DequantizeLinear(q, step, zero)  y = Relu(d) }"""
    on_ties = np.arcsin((np.arange(4096) % 19 + 0.5) * STEP).astype(np.float32)
    report = run(parse(text, step=STEP, zero=ZERO), {"x": on_ties}, [{"effect": "shift", "by": 2e-7, "nodes": ["a"]}])
    assert report.summary.endswith("most of all at 'q' (QuantizeLinear)."), report.summary


@pytest.mark.parametrize("fused", [False, True])
def test_onnx_runtime_may_round_the_input_of_a_product_with_quantised_weights(run, fused):
    product = "y = com.microsoft.MatMulNBits<K = 128, N = 64, bits = 8, block_size = 128, accuracy_level = 4>(x, q, s)"
    body = product if fused else "w = DequantizeLinear<axis = 1>(q, s)  y = MatMul(x, w)"
    weights = {"q": integers(64, 1, 128).view(np.uint8) if fused else integers(128, 64), "s": np.abs(normal(64))}
    model = parse(f"g (float[4, 128] x) => (float[4, 64] y) {{ {body} }}", 21, ["com.microsoft"], **weights)
    assert run(model).verdict == "agree"
    assert run(model, faults=[{"effect": "zero", "nodes": ["y"]}]).findings[0].cause.name == "y"


def test_tensorrt_may_not_round_that_input():
    text = "g (float[4, 128] x) => (float[4, 64] y) { w = DequantizeLinear(q, s)  y = MatMul(x, w) }"
    x, weights = normal(4, 128), {"q": integers(128, 64), "s": STEP}
    step = np.abs(x).max(1, keepdims=True) / 127
    rounded = comparison(text, {"x": np.rint(x / step) * step}, **weights).expected
    assert worst(comparison(text, {"x": x}, **weights).rate(rounded)) > 2
    assert worst(comparison(text, {"x": x}, Precision(int8_activations=True), **weights).rate(rounded)) <= 1


def test_what_rounded_biases_do_counts_as_typical():
    """Other noise is injected at several times its real size, and `typical` is scaled down from it."""
    text = """g (int8[6, 8] q) => (float y) { x = DequantizeLinear(q, step)  w = DequantizeLinear(kernel, step)
        y = Gemm(x, w, bias) }"""

    def compared(bias):
        weights = {"step": np.float32(1), "kernel": np.eye(8, dtype=np.int8), "bias": bias}
        return comparison(text, {"q": integers(6, 8) // 32}, **weights)

    (found,) = compared(normal(8)).rate(compared(np.rint(normal(8))).expected).values()
    assert found.ratio <= 1
    assert found.error > 0.1
    assert found.typical == pytest.approx(found.error)
