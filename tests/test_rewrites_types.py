"""A wider type gives the values of the narrow one, wrapped as they were."""

import numpy as np
import onnx
import pytest
from graphs import normal, parse
from rewriting import operators, refusal, results, seeds, single

from bisect_trt.model.graph import Graph
from bisect_trt.model.spec import TensorSpec
from bisect_trt.remedies.spellings.widen_types import widen_operands, widen_types

pytest_plugins = ["rewriting"]


@pytest.fixture
def widened(rewritten):
    """Asserts that the values stay the same, whatever becomes of their types. Returns the model and its feeds."""

    def check(model, feeds, atol=0):
        new = rewritten(widen_types, model, feeds)
        wide = {spec.name: feeds[spec.name].astype(spec.dtype) for spec in map(TensorSpec.of, new.graph.input)}
        for got, expected in zip(results(new, wide), results(model, feeds), strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=atol)
        return new, wide

    return check


def whole_range(random, dtype, *shape):
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@seeds(20)
def test_arithmetic_wraps(widened, random):
    name = random.pick("int8", "uint8", "int16", "uint16", "uint32")
    first, second = (random.pick("Add", "Sub", "Mul") for _ in range(2))
    model = parse(
        f"g ({name}[4, 5] x, {name}[5] k) => ({name}[4, 5] y, bool[4, 5] z) {{"
        f"a = {first}(x, k)  b = Div(a, three)  y = {second}(b, x)  z = Less(y, k) }}",
        three=np.array(3, name),
    )
    widened(model, {"x": whole_range(random, name, 4, 5), "k": whole_range(random, name, 5)})


@seeds(8)
def test_a_cast_into_a_narrow_type_wraps(widened, random):
    code = random.pick(*(getattr(onnx.TensorProto, name) for name in ("INT8", "UINT8", "INT16", "UINT16")))
    text = "g (int64[3, 4] x) => (float[4, 3] y) { a = Cast<to = %d>(x)  b = Transpose(a)  y = Cast<to = 1>(b) }"
    widened(parse(text % code), {"x": random.integers(-(2**40), 2**40, (3, 4))})


def test_uint8_stays_at_the_ends_of_a_model(widened, random, rtx):
    model = parse(
        """g (uint8[1, 4, 4, 3] frame) => (uint8[1, 3, 3, 3] y) {
            planes = Transpose<perm = [0, 3, 1, 2]>(frame)  y = MaxPool<kernel_shape = [2, 2]>(planes)
        }"""
    )
    feeds = {"frame": whole_range(random, np.uint8, 1, 4, 4, 3)}
    new, wide = widened(model, feeds)
    assert (new.graph.input, new.graph.output) == (model.graph.input, model.graph.output)
    assert refusal(model, [feeds])
    assert not refusal(new, [wide])


def test_a_change_of_the_interface_is_said_first(widened, random, rtx):
    model, feeds = single("Add", {name: whole_range(random, np.int16, 5) for name in "ab"})
    new, wide = widened(model, feeds)
    said = widen_types.description(Graph.of_model(model), Graph.of_model(new))
    assert said.startswith("The model's interface changes from int16 to int32 at 'a', 'b', 'y0'.")
    assert not refusal(new, [wide])


def test_float64_in_a_body_becomes_float32(widened):
    model = parse(
        """g (float[3] x) => (float[3] y) {
            start = Cast<to = 11>(x)
            last = Loop(two, , start) <body = b (int64 i, bool c, double[3] old) => (bool go, double[3] new) {
                go = Identity(c)  half = Constant<value = double {0.5}>()  a = Mul(old, half)  new = Add(a, bias)
            }>
            y = Cast<to = 1>(last)
        }""",
        two=np.int64(2),
        bias=np.float64(3),
    )
    assert "double" not in onnx.printer.to_text(widened(model, {"x": normal(3)}, atol=1e-6)[0])


def test_quantised_tensors_keep_their_type(rewritten):
    text = (
        "g (float[2, 3] x) => (float[3, 2] y) { q = QuantizeLinear(x, s) t = Transpose(q) y = DequantizeLinear(t, s) }"
    )
    assert rewritten(widen_types, parse(text, s=np.float32(0.1)), {"x": normal(2, 3)}) is None


@seeds(6)
def test_booleans_and_halves_are_widened_around_one_node(equal, random):
    x = random.floats(*random.sizes(2, 2))
    case = random.pick(
        lambda: single(random.pick("ReduceMax", "ReduceMin"), {"x": x > 0}, {"axes": np.int64([1])}, opset=20),
        lambda: single("Equal", {"a": x > 0, "b": x > 1}),
        lambda: single("Neg", {"x": x.astype(np.float16)}),
    )()
    assert "Cast" in operators(equal(widen_operands, *case))
