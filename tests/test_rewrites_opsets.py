"""Older forms, expansions and folding give the original's results, at shapes that they have not seen too."""

import numpy as np
import onnx
import pytest
from graphs import normal, parse
from onnx.reference import ReferenceEvaluator
from rewriting import operators, results, seeds, single

from bisect_trt.model.graph import nested_nodes
from bisect_trt.remedies.spellings.convert_opset import newer_opset
from bisect_trt.remedies.spellings.fold_constants import fold_constants, fold_into_bodies
from bisect_trt.remedies.spellings.freeze_inputs import freeze_inputs
from bisect_trt.remedies.spellings.inline_functions import inline_functions
from bisect_trt.remedies.spellings.mean_by_sum import mean_by_sum
from bisect_trt.remedies.spellings.omit_defaults import omit_defaults
from bisect_trt.remedies.spellings.respell import expand_bodies, older_forms, older_opset
from bisect_trt.remedies.spellings.spell_defaults import spell_loop_condition

pytest_plugins = ["rewriting"]


def of_any_shape(random, op_type, rank, weights=None, **more):
    """A model of one node and two samples. Its input is static for some seeds."""
    first, second = ({"x": random.floats(*random.sizes(rank, 5, 9))} for _ in range(2))
    model, _ = single(op_type, first, weights, **more)
    if random.pick(True, False, False):
        return model, first
    for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        dim.dim_param = f"size{axis}"
    return model, first, second


def some_axes(random, rank):
    return random.permutation(rank)[: random.integers(1, rank + 1)] - random.pick(0, rank)


def attributes(model):
    return {item.name for node in nested_nodes(model.graph.node) for item in node.attribute}


def opset(model):
    return next(item.version for item in model.opset_import if not item.domain)


@seeds(12)
def test_shape_without_start_and_end(equal, random):
    ends = random.pick({"start": random.pick(-9, -2, 1)}, {"end": random.pick(-1, 2, 9)}, {"start": 1, "end": -1})
    new = equal(older_forms, *of_any_shape(random, "Shape", 4, **ends))
    assert (attributes(new), opset(new)) == (set(), 18)


@seeds(8)
def test_split_into_uneven_parts(equal, random):
    case = of_any_shape(random, "Split", 3, outputs=(count := random.pick(2, 3)), num_outputs=count, axis=-2)
    assert attributes(equal(older_forms, *case)) == {"axis"}


@seeds(16)
def test_pad_on_some_axes(equal, random):
    axes, mode = some_axes(random, 3), random.pick("constant", "edge", "reflect", "wrap")
    weights = {"pads": random.integers(0, 4, 2 * len(axes)), "value": np.float32(3), "axes": axes}
    new = equal(older_opset, *of_any_shape(random, "Pad", 3, weights, opset=19, mode=mode))
    assert opset(new) == 17


@seeds(10)
def test_resize_on_some_axes(equal, random):
    axes = random.pick([2, 3], [3, 2], [2])
    weights = random.pick({"scales": np.float32([1.5, 2][: len(axes)])}, {"sizes": random.integers(2, 20, len(axes))})
    slots = ["x", "", "scales"] if "scales" in weights else ["x", "", "", "sizes"]
    case = of_any_shape(random, "Resize", 4, weights, slots=slots, axes=axes, mode=random.pick("nearest", "linear"))
    assert "axes" not in attributes(equal(older_forms, *case))


@seeds(16)
def test_a_reduction_gets_its_axes_as_an_attribute(equal, random):
    op_type = "Reduce" + random.pick("Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
    weights = random.pick({}, *[{"axes": some_axes(random, 3)}] * 3)
    case = of_any_shape(random, op_type, 3, weights, keepdims=random.pick(0, 1), noop_with_empty_axes=0)
    new = equal(older_opset, *case, atol=1e-5)
    assert (opset(new), [len(node.input) for node in new.graph.node]) == (17, [1])


@seeds(6)
def test_a_mean_as_a_sum(equal, random):
    case = of_any_shape(random, "ReduceMean", 3, {"axes": some_axes(random, 3)}, keepdims=random.pick(0, 1))
    assert "ReduceMean" not in operators(equal(mean_by_sum, *case, atol=1e-6))


def test_only_a_reshape_that_has_no_zero_loses_allowzero(equal, rewritten):
    text = "g (float[N, 4] x) => (float[?, ?] y) { sizes = Shape(x)  y = Reshape<allowzero = 1>(x, %s) }"
    feeds = {"x": normal(3, 4)}
    assert attributes(equal(older_forms, parse(text % "pairs", pairs=[-1, 2]), feeds)) == set()
    assert rewritten(older_forms, parse(text % "sizes"), feeds) is None


def test_the_sign_of_integers(equal):
    x = np.int64([np.iinfo(np.int64).min, -1, 0, 1, 2**40])
    assert "Sign" not in operators(equal(older_forms, *single("Sign", {"x": x})))


@pytest.mark.parametrize(("mode", "older"), [("cubic", "bicubic"), ("linear", "bilinear")])
def test_grid_sample_gets_the_older_name_of_its_mode(equal, mode, older):
    case = single("GridSample", {"x": normal(1, 2, 4, 4), "grid": normal(1, 3, 3, 2)}, opset=20, mode=mode)
    assert f'"{older}"' in onnx.printer.to_text(equal(older_opset, *case, atol=1e-6))


def test_a_default_that_kept_its_name_is_not_worth_a_build(rewritten):
    assert rewritten(omit_defaults, *single("Gelu", {"x": normal(3)}, opset=20, approximate="none")) is None


@pytest.mark.parametrize("other", ['ScatterElements<reduction = "max">(m, at, m)', "ReduceMax(m, axes)"])
def test_no_opset_is_lowered_where_a_node_has_no_older_form(rewritten, other):
    text = f"g (float[1, 3] x, int64[1] axes) => (float[1, 1] y) {{ m = ReduceMax(x, one)  y = {other} }}"
    feeds = {"x": normal(1, 3), "axes": np.int64([0])}
    assert rewritten(older_opset, parse(text, 18, one=[1], at=[[0]]), feeds) is None


NESTED = """g (float[N, 6] x) => (float[N, 6] y) {
    untouched = Tanh(x)
    y = Loop(two, , untouched) <body = b (int64 i, bool c, float[N, 6] old) => (bool go, float[N, 6] new) {
        go = Identity(c)  soft = Gelu(old)  new = local.centre(soft)
    }>
}
<domain: "local", opset_import: ["" : 20]>
centre (a) => (b) { axes = Constant<value_ints = [1]>()  mean = ReduceMean(a, axes)  b = Sub(a, mean) }"""


def test_bodies_and_local_functions_are_lowered_and_other_nodes_stay(equal, tensors_of):
    model, samples = parse(NESTED, 20, ["local"], two=np.int64(2)), [{"x": normal(n, 6)} for n in (2, 5)]
    new = equal(older_opset, equal(spell_loop_condition, model, *samples), *samples, atol=1e-6)
    assert (opset(new), len(new.functions), "Gelu" in operators(new)) == (17, 0, False)
    tensors = tensors_of(model, samples[0])
    assert older_opset.apply(tensors.graph, tensors.graph.nodes[1:], tensors).nodes[0] is tensors.graph.nodes[0]
    assert older_opset.apply(tensors.graph, tensors.graph.nodes[:1], tensors) is None


def test_two_calls_of_one_function_are_inlined_apart(equal):
    text = """g (float[3] x) => (float[3] y) { a = local.f(x)  y = local.f(a) }
        <domain: "local", opset_import: ["" : 17]> f (a) => (b) { t = Tanh(a)  b = Neg(t) }"""
    new = equal(inline_functions, parse(text, domains=["local"]), {"x": normal(3)})
    assert [node.name for node in new.graph.node] == ["t", "b", "y/t", "y/b"]


def test_a_very_old_opset_is_raised(equal):
    assert opset(equal(newer_opset, *single("Squeeze", {"x": normal(1, 3)}, opset=11, axes=[0]))) == 17


@pytest.mark.parametrize(
    ("op_type", "version", "weights", "more"),
    [
        ("Gelu", 20, {}, {"approximate": "tanh"}),
        ("Gelu", 22, {}, {}),
        ("Relu", 14, {}, {}),
        ("HardSwish", 21, {}, {}),
        ("MeanVarianceNormalization", 18, {}, {"axes": [0, 2]}),
        ("CenterCropPad", 18, {"sizes": np.int64([3, 10])}, {"axes": [1, 2]}),
        ("RMSNormalization", 23, {"gain": np.float32([2])}, {"axis": 1}),
    ],
)
def test_an_expansion_is_plain(equal, random, op_type, version, weights, more):
    new = equal(expand_bodies, *of_any_shape(random, op_type, 3, weights, opset=version, **more), atol=1e-5)
    assert not operators(new) & {op_type, "CastLike", "Constant", "Identity"}
    assert not any(node.op_type.startswith("Reduce") and len(node.input) > 1 for node in new.graph.node)
    assert all(set(node.input) - {item.name for item in new.graph.initializer} for node in new.graph.node)


@seeds(12)
def test_normalisations_keep_their_digits_far_from_zero(equal, random):
    x = random.floats(2, 6, *random.sizes(random.pick(1, 2), 3)) + 100
    channels = {name: random.floats(6) for name in "sb"}
    axis = random.pick(1, -1)
    case = random.pick(
        lambda: single("LayerNormalization", {"x": x}, {"s": random.floats(*x.shape[axis:])}, outputs=3, axis=axis),
        lambda: single("GroupNormalization", {"x": x - 100}, channels, opset=21, num_groups=random.pick(1, 3)),
        lambda: single(
            "BatchNormalization",
            {"x": x},
            channels | {n: random.floats(6) ** 2 for n in "mv"},
            outputs=3,
            training_mode=1,
        ),
    )()
    assert case[0].graph.node[0].op_type not in operators(equal(expand_bodies, *case, atol=1e-3))


@seeds(6)
def test_a_product_with_a_vector(equal, random):
    left, right = random.pick(([4], [2, 4, 3]), ([2, 3, 4], [4]), ([4], [4]))
    equal(expand_bodies, *single("MatMul", {"a": random.floats(*left), "b": random.floats(*right)}), atol=1e-5)


def test_only_a_dropout_that_drops_nothing_is_removed(equal, rewritten):
    kept, dropping = (
        single("Dropout", {"x": normal(3, 4)}, {"ratio": np.float32(ratio), "training": np.array(True)}, outputs=2)
        for ratio in (0, 0.5)
    )
    assert "Dropout" not in operators(equal(expand_bodies, *kept))
    assert rewritten(expand_bodies, *dropping) is None


@seeds(24)
def test_attention(equal, random):
    groups, width, packed, cached = random.pick(1, 2), 4, random.pick(True, False), random.pick(True, False)
    mask = random.pick(None, bool, np.float32)
    more = {"is_causal": random.pick(0, 1), **random.pick({}, {"scale": 0.3})}
    more |= {"q_num_heads": 2 * groups, "kv_num_heads": 2} if packed else {}

    def sample():
        batch, length, past = random.sizes(3, 2)

        def heads(count):
            return random.floats(*((batch, length, count * width) if packed else (batch, count, length, width)))

        feeds = {"q": heads(2 * groups), "k": heads(2), "v": heads(2)}
        if mask:
            values = random.floats(length, length + cached * past)
            values[:, 0] = 1
            feeds["mask"] = values > 0 if mask is bool else values
        return feeds | {name: random.floats(batch, 2, past, width) for name in ("pk", "pv") if cached}

    first, second = sample(), sample()
    slots = ["q", "k", "v", "mask" if mask else "", *["pk", "pv"] * cached]
    model, _ = single("Attention", first, None, slots, 1 + 2 * cached, 23, **more)
    for info in model.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, second[info.name].shape, strict=True):
            if dim.dim_value != size:
                dim.Clear()
    new = equal(expand_bodies, model, first, second, atol=1e-5)
    assert not operators(new) & {"Attention", "And", "Or", "Not", "IsNaN", "ConstantOfShape"}


def test_a_query_that_sees_no_key_gives_zeros(rewritten):
    feeds = {name: normal(1, 1, 2, 4) for name in "qkv"} | {"mask": np.array([[True, False], [False, False]])}
    (result,) = results(rewritten(expand_bodies, *single("Attention", feeds, opset=23)), feeds)
    np.testing.assert_allclose(result[0, 0], [feeds["v"][0, 0, 0], np.zeros(4)])


@seeds(6)
def test_rotary_embedding(equal, random):
    feeds = {"x": random.floats(2, 3, 5, 8), "ids": random.integers(0, 9, (2, 5))}
    turned = random.pick(4, 8)
    weights = {name: random.floats(9, turned // 2) for name in ("cos", "sin")}
    more = {"interleaved": random.pick(0, 1), "rotary_embedding_dim": turned % 8}
    case = single("RotaryEmbedding", feeds, weights, ["x", "cos", "sin", "ids"], opset=23, **more)
    assert not attributes(equal(expand_bodies, *case, atol=1e-5)) & {"start", "end", "num_outputs"}


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 28, reason="needs opset 28")
def test_the_remainder_of_floats_has_the_divisors_sign(rewritten):
    model = parse("g (float[6] x, float[6] d) => (float[6] y) { y = Mod(x, d) }", 28)
    feeds = {"x": np.float32([5, -5, 5, -5, 6, -6]), "d": np.float32([3, 3, -3, -3, -3, 3])}
    new = rewritten(older_forms, model, feeds)
    assert ReferenceEvaluator(new).run(None, feeds)[0].tolist() == [2, 1, -1, -2, 0, 0]


def test_constants_are_folded_into_a_branch(equal):
    model = parse(
        """g (float[N, 4] x, bool c) => (float[N, 2] y) {
            ends = Unsqueeze(two, zero)
            y = If(c) <then_branch = t () => (float[N, 2] a) { at = Unsqueeze(one, zero) a = Slice(x, zero, ends, at) },
                       else_branch = e () => (float[N, 2] b) { b = Gather<axis = 1>(x, pair) }>
        }""",
        zero=[0],
        one=np.int64(1),
        two=np.int64(2),
        pair=[3, 1],
    )
    samples = [{"x": normal(n, 4), "c": np.array(n > 2)} for n in (2, 3)]
    assert operators(equal(fold_into_bodies, model, *samples)) == {"If", "Slice", "Gather"}


def test_only_the_sizes_that_are_fixed_are_folded(equal, rewritten):
    text = "g (float[N, 4] x) => (int64[1] y) { sizes = Shape(x)  y = Gather(sizes, axis) }"
    samples = [{"x": normal(n, 4)} for n in (2, 3)]
    assert operators(equal(fold_constants, parse(text, axis=[1]), *samples)) == {"Identity"}
    assert rewritten(fold_constants, parse(text, axis=[0]), *samples) is None


def test_an_input_that_is_a_setting_is_frozen(rewritten):
    model, feeds = single("HannWindow", {"size": np.array(8)})
    new = rewritten(freeze_inputs, model, feeds)
    assert (len(new.graph.input), operators(new)) == (0, {"Identity"})
    np.testing.assert_array_equal(results(new, {}), results(model, feeds))
