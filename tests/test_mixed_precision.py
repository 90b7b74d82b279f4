"""Explicit typing in 16 bits, and the simulation of those types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import normal, parse, random_graph
from onnx.reference import ReferenceEvaluator

from bisect_trt.compare.metrics import relative_error
from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph, nested_nodes
from bisect_trt.model.load import load_model
from bisect_trt.model.precision import MixedPrecision, to_half
from bisect_trt.model.save import save_model, to_model
from bisect_trt.model.values import BFLOAT16, FLOAT16
from bisect_trt.reference.rounding import HalfRounding, rounded
from bisect_trt.reference.walk import Reference

MODELS = {
    "if": """g (float[4] x, bool flag) => (float[4] y) { a = Sin(x)  y = If(flag) <
        then_branch = t () => (float[4] out) { c = Constant<value_float = 2.0>()  e = Mul(a, c)  out = Add(e, w) },
        else_branch = f () => (float[4] out) { e = Abs(x)  out = Neg(e) }> }""",
    "loop": """g (float[4] x, bool flag) => (float[4] y, float[3, 4] all) {
        y, all = Loop(trips, flag, x) <body = b (int64 i, bool go, float[4] s) => (bool on, float[4] n, float[4] m) {
            on = Identity(go)  m = Mul(s, w)  step = Cast<to = 1>(i)  n = Add(m, step) }> }""",
    "functions": """g (float[4] x, bool flag) => (float[4] y) { a = local.twice(x)  y = local.twice(a) }
        <domain: "local", opset_import: ["" : 17]>
        twice (p) => (q) { c = Constant<value = float {2}>()  m = Mul(p, c)  q = Sin(m) }""",
    "sequence": """g (float[4] x, bool flag) => (float[8] y) {
        a = Sin(x)  s = SequenceConstruct(a, w)  b = ConcatFromSequence<axis = 0>(s)  y = Cos(b) }""",
    "outputs that are read": "g (float[4] x, bool flag) => (float[4] a, float[4] y) { a = Sin(x)  y = Add(a, x) }",
    "filled": """g (float[4] x, bool flag) => (float[4] y) { s = Shape(x)  z = ConstantOfShape(s)
        o = ConstantOfShape<value = float[1] {3}>(s)  c = CastLike(flag, x)  y = Sum(x, z, o, c) }""",
}


def types(graph):
    model = onnx.shape_inference.infer_shapes(to_model(graph))
    return {info.name: info.type.tensor_type.elem_type for info in model.graph.value_info}


def simulated(graph, feeds):
    values = Reference("cpu", Clock()).outputs(Case(graph, feeds), HalfRounding())
    return [value.data for value in values.values()]


@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_any_choice_of_nodes_gives_a_valid_model_with_the_same_ends(name, half):
    graph = Graph.of_model(parse(MODELS[name], domains=["local"], w=normal(4, seed=1), trips=np.int64(3)))
    feeds = {"x": normal(4), "flag": np.array(True)}
    expected = simulated(graph, feeds)
    mixed, random = MixedPrecision(graph, half), np.random.default_rng(0)
    for share in (0, 0.3, 0.5, 0.7, 1):
        converted = mixed.convert({node for node in mixed.nodes if random.random() < share})
        onnx.checker.check_model(to_model(converted), full_check=True)
        assert (converted.inputs, converted.outputs) == (graph.inputs, graph.outputs)
        error = max(map(relative_error, expected, simulated(converted, feeds)))
        assert error == 0 if share == 1 else error < 8 * ml_dtypes.finfo(half).eps
        assert share or error > 0


@pytest.mark.parametrize("seed", range(5))
def test_the_simulation_is_what_numpy_computes_in_fp16(seed):
    graph = Graph.of_model(random_graph(seed))
    converted, feeds = to_half(graph, keep=[f"n{index}" for index in range(seed, 24, 3)]), {"x": normal(4, 8)}
    true = ReferenceEvaluator(to_model(converted)).run(None, feeds)
    exact = simulated(graph, feeds)
    errors = [max(map(relative_error, exact, outputs)) for outputs in (true, simulated(converted, feeds))]
    assert errors[1] == pytest.approx(errors[0], rel=0.6)


def test_fast_rounding_equals_numpys_on_any_bits():
    values = np.random.default_rng(0).integers(0, 2**32, 2**18, np.uint32).view(np.float32)
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (every_half[1:] + every_half[:-1]) / 2
        values = np.concatenate([values, every_half, ties, np.float32([65519.99, 65520, -65520])])
        np.testing.assert_array_equal(rounded(values, FLOAT16), values.astype(np.float16))


def test_constants_out_of_range_stay_finite_and_not_zero():
    constants = np.float32([-3e38, 1e-12, 0, -np.inf])
    converted = to_half(Graph.of_model(parse("g (float[4] x) => (float[4] y) { y = Add(x, c) }", c=constants)))
    assert [array.tolist() for array in converted.weights.values()] == [[-65504, 2.0**-24, 0, -np.inf]]


def test_an_island_has_casts_only_at_its_edge():
    text = "g (float[4] x) => (float[4] y) { a = Neg(x)  b = Mul(a, a)  c = Sqrt(b)  d = Div(a, c)  y = Sin(d) }"
    converted = to_half(Graph.of_model(parse(text)), keep=["b", "c"])
    assert [types(converted)[name] for name in "abcd"] == [10, 1, 1, 10]
    assert [node.inputs[0] for node in converted.nodes if node.op_type == "Cast"] == ["x", "a", "c", "y/fp16"]


def test_sizes_that_are_computed_in_floats_stay_exact():
    text = """g (float[N] x) => (float[?] y) { s = Shape(x)  f = Cast<to = 1>(s)  m = Mul(f, third)  r = Ceil(m)
        end = Cast<to = 7>(r)  a = Sin(x)  y = Slice(a, start, end) }"""
    converted = to_half(Graph.of_model(parse(text, third=np.float32(1 / 3), start=[0])))
    assert simulated(converted, {"x": normal(30001)})[0].shape == (10001,)
    assert types(converted)["a"] == 10


def test_nodes_after_an_unknown_operator_are_converted():
    text = "g (float[4] x) => (float[4] y) { a = Sin(x)  b = acme.Warp(a)  c = Mul(b, w)  y = Cos(c) }"
    converted = to_half(Graph.of_model(parse(text, domains=["acme"], w=normal(4))))
    assert [node.attribute("to") or node.name for node in converted.nodes] == [10, "a", 1, "b", 10, "c", "y", 1]


def test_keeping_a_container_keeps_its_body():
    graph = Graph.of_model(parse(MODELS["if"], w=normal(4)))
    (branching,) = [node for node in to_half(graph, keep=["y"]).nodes if node.bodies]
    assert {proto.attribute[0].i for proto in nested_nodes([branching.proto]) if proto.op_type == "Cast"} <= {1}


def test_external_weights_are_converted_without_passing_through_a_protobuf(tmp_path, monkeypatch):
    """No protobuf can hold 2 GiB, so this is what lets larger models through."""
    text = "g (float[1, 512] x) => (float[1, 1024] y) { y = MatMul(x, w) }"
    save_model(Graph.of_model(parse(text, w=normal(512, 1024))), tmp_path / "model.onnx", inline_limit=0)
    graph = load_model(tmp_path / "model.onnx")
    monkeypatch.setattr(onnx.numpy_helper, "from_array", None)
    for bfloat in (False, True):
        assert to_half(graph, bfloat).weight_bytes == graph.weight_bytes // 2
