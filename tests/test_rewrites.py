"""Each rewrite equals the original on random shapes and attributes, and TensorRT-RTX builds what it writes."""

import importlib
import importlib.util
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from graphs import normal, parse
from onnx import helper, numpy_helper
from onnxruntime import quantization
from rewriting import operators, results, seeds, single, spoiled

from bisect_trt.model.save import to_model
from bisect_trt.remedies.fusion import negate_twice, pool_with_itself, remove_no_ops
from bisect_trt.remedies.quantization.quantize_in_float import quantize_in_float
from bisect_trt.remedies.quantization.quantize_symmetrically import quantize_symmetrically
from bisect_trt.remedies.replacements.grid_sample_by_gather import grid_sample_by_gather
from bisect_trt.remedies.replacements.integers import mod_by_division
from bisect_trt.remedies.replacements.lift_conv_to_2d import lift_conv_to_2d
from bisect_trt.remedies.replacements.loops import guard_loop
from bisect_trt.remedies.replacements.pad_non_zero import pad_non_zero
from bisect_trt.remedies.replacements.recurrence_as_loop import recurrence_as_loop
from bisect_trt.remedies.replacements.scatter_in_loop import scatter_in_loop
from bisect_trt.remedies.replacements.slice_by_gather import slice_by_gather
from bisect_trt.remedies.replacements.sort_nms_rows import sort_nms_rows
from bisect_trt.remedies.spellings.declare_shapes import declare_shapes
from bisect_trt.remedies.spellings.fold_constants import dequantize_weights, fold_constants
from bisect_trt.remedies.spellings.freeze_inputs import freeze_inputs
from bisect_trt.remedies.spellings.omit_defaults import omit_defaults
from bisect_trt.remedies.spellings.pad_explicitly import pad_explicitly
from bisect_trt.remedies.spellings.spell_defaults import spell_defaults

pytest_plugins = ["rewriting"]


@seeds(30)
def test_explicit_padding(equal, random):
    rank, op_type = random.pick(1, 2, 3), random.pick("MaxPool", "AveragePool", "Conv")
    kernel = random.sizes(rank, 2, 4)
    attributes = {"kernel_shape": kernel, "strides": random.sizes(rank, 1, 3)}
    if op_type == "Conv" or random.pick(True, False):
        attributes["auto_pad"] = random.pick("SAME_UPPER", "SAME_LOWER")
    else:
        attributes |= {"ceil_mode": 1, "pads": random.sizes(2 * rank, 0, 2)}
    weights = {"w": random.floats(3, 2, *kernel)} if op_type == "Conv" else {}
    case = single(op_type, {"x": random.floats(1, 2, *random.sizes(rank, 4, 9))}, weights, opset=19, **attributes)
    assert not {"auto_pad", "ceil_mode"} & {
        a.name for a in equal(pad_explicitly, *case, atol=1e-5).graph.node[0].attribute
    }


@seeds(30)
def test_grid_sample(equal, random):
    rank = random.pick(2, 3)
    feeds = {"x": random.floats(2, 3, *random.sizes(rank, 2)), "grid": random.floats(2, *random.sizes(rank), rank)}
    attributes = {"padding_mode": random.pick("zeros", "border", "reflection"), "align_corners": random.pick(0, 1)}
    case = single("GridSample", feeds, opset=20, mode=(mode := random.pick("linear", "nearest")), **attributes)
    assert "GridSample" not in operators(equal(grid_sample_by_gather, *case, atol=1e-5))
    if attributes["padding_mode"] == "zeros":
        equal(grid_sample_by_gather, case[0], {**feeds, "x": spoiled(random, feeds["x"])}, atol=1e-5, builds=False)
    if mode == "linear":
        assert "linear" not in onnx.printer.to_text(equal(omit_defaults, *case))


@seeds(20)
def test_top_k_in_rounds_with_ties_and_infinities(equal, random, monkeypatch):
    top_k = importlib.import_module("bisect_trt.remedies.replacements.split_top_k")
    monkeypatch.setattr(top_k, "LARGEST_K", 4)
    shape = random.sizes(random.pick(1, 2, 3), 5, 14)
    axis, x = int(random.integers(-len(shape), len(shape))), random.floats(*shape).round(1)
    x[abs(x) > 0.8] *= np.inf
    weights = {"k": random.integers(5, shape[axis] + 1, 1)}
    case = single("TopK", {"x": x}, weights, outputs=2, opset=random.pick(11, 18), axis=axis, largest=random.pick(0, 1))
    equal(top_k.split_top_k, *case)


@seeds(12)
def test_integer_mod(equal, random):
    dtype, shape = random.pick(np.int32, np.int64), random.sizes(2, 4, 9)
    x = random.integers(-(2**31) + 1, 2**31, shape, dtype) >> random.integers(0, 31, shape, dtype)
    divisor = random.integers(1, random.pick(4, 100, 2**30), shape[1:], dtype) * random.choice(
        [-1, 1], shape[1:]
    ).astype(dtype)
    case = single("Mod", {"x": x, "divisor": divisor}, fmod=random.pick(0, 1))
    assert "Mod" not in operators(equal(mod_by_division, *case))


@seeds(12)
def test_nms_rows_are_put_in_order_from_any_other(equal, random):
    images, classes, count = *random.sizes(2, 1, 4), 20
    feeds = {"boxes": random.floats(images, count, 4), "scores": random.floats(images, classes, count).round(1)}
    weights = {"most": np.int64([6]), "overlap": np.float32([0.4]), "least": np.float32([random.pick(0, 0, 1, 9)])}
    model, _ = single("NonMaxSuppression", feeds, weights, opset=random.pick(11, 17))
    new = equal(sort_nms_rows, model, feeds, builds=False)
    rows = results(model, feeds)[0]
    new.graph.initializer.append(numpy_helper.from_array(random.permutation(rows), new.graph.node[0].output[0]))
    del new.graph.node[0]
    np.testing.assert_array_equal(results(new, feeds)[0], rows)


@seeds(24)
def test_scatter_reductions(equal, random):
    shape = random.sizes(random.pick(1, 2, 3), 2, 5)
    if random.pick(True, False):
        op_type, depth, outer = "ScatterND", int(random.integers(1, len(shape) + 1)), random.sizes(random.pick(1, 2), 3)
        indices, attributes = random.integers(0, shape[:depth], [*outer, depth]), {}
        updates = random.floats(*outer, *shape[depth:])
    else:
        op_type, attributes = "ScatterElements", {"axis": (axis := int(random.integers(-len(shape), len(shape))))}
        sizes = shape.copy()
        sizes[axis] = 7
        indices, updates = random.integers(0, shape[axis], sizes), random.floats(*sizes)
    feeds = {"x": random.floats(*shape), "indices": indices, "updates": updates}
    case = single(op_type, feeds, reduction=random.pick("add", "mul", "max", "min"), **attributes)
    assert "reduction" not in onnx.printer.to_text(equal(scatter_in_loop, *case, atol=1e-5))


@seeds(20)
@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrence_as_loop(equal, random, op_type, gates):
    steps, batch, width, hidden = random.sizes(4, 2)
    direction = random.pick("forward", "reverse", "bidirectional")
    count = 1 + (direction == "bidirectional")
    arrays = {
        "w": random.floats(count, gates * hidden, width),
        "r": random.floats(count, gates * hidden, hidden),
        "b": random.floats(count, 2 * gates * hidden),
        "lengths": random.integers(1, steps + 1, batch, np.int32),
        "h": random.floats(count, batch, hidden),
    }
    optional = {"clip": 0.7}
    if op_type == "LSTM":
        arrays |= {"c": random.floats(count, batch, hidden), "p": random.floats(count, 3 * hidden)}
        optional |= {"input_forget": 1, "activations": ["Sigmoid", "Softsign", "Relu"] * count}
    elif op_type == "GRU":
        optional |= {"linear_before_reset": 1}
    attributes = {name: value for name, value in optional.items() if random.pick(True, False)}
    if op_type == "GRU" and random.pick(True, False):
        attributes |= {"activations": ["HardSigmoid", "Tanh"] * count}
        attributes |= {"activation_alpha": [0.3, 0.1][:count], "activation_beta": [0.4, 0.6][:count]}
    slots = ["x", *(name if name in "wr" or random.pick(True, False) else "" for name in arrays)]
    weights = {name: array for name, array in arrays.items() if name in slots}
    feeds, outputs = {"x": random.floats(steps, batch, width)}, random.pick(1, 2, 2 + (op_type == "LSTM"))
    attributes |= {"hidden_size": hidden, "direction": direction}
    case = single(op_type, feeds, weights, slots, outputs, random.pick(11, 14), **attributes)
    assert op_type not in operators(equal(recurrence_as_loop, *case, atol=1e-4))


def test_a_recurrence_of_any_length_and_layout(equal, rewritten):
    text = "g (float[T, N, 3] x) => (float[?, ?, ?, ?] y) { y = GRU<hidden_size = 3, layout = %d>(x, w, w) }"
    model, x = parse(text % 0, w=normal(1, 9, 3)), normal(4, 2, 3)
    equal(recurrence_as_loop, model, {"x": x}, {"x": normal(7, 1, 3)}, atol=1e-5)
    feeds = {"x": x.transpose(1, 0, 2).copy()}
    batch_first = rewritten(recurrence_as_loop, parse(text % 1, w=normal(1, 9, 3)), feeds)
    np.testing.assert_allclose(
        results(batch_first, feeds)[0], results(model, {"x": x})[0].transpose(2, 0, 1, 3), atol=1e-5
    )


def quantized(random, folder, form):
    """What ONNX Runtime's own quantiser makes of a small network, with random options."""
    channels, width = random.sizes(2, 2, 7)
    model = parse(
        """g (float[2, 3, 6, 6] x, int64[2] ids) => (float[2, 4] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  c = LeakyRelu(a)  d = Sigmoid(a)  e = Mul(c, d)
            f = MaxPool<kernel_shape = [2, 2]>(e)  g = GlobalAveragePool(f)  h = Flatten(g)  i = MatMul(h, m)
            j = Gather(table, ids)  k = Add(i, j)  l = Concat<axis = 1>(k, i)  n = Gemm<transB = 1>(l, v, u)
            y = Softmax(n)
        }""",
        w=random.floats(channels, 3, 3, 3),
        b=random.floats(channels),
        m=random.floats(channels, width),
        table=random.floats(9, width),
        v=random.floats(4, 2 * width) / 20,
        u=random.floats(4),
    )
    samples = [{"x": random.floats(2, 3, 6, 6), "ids": random.integers(0, 9, 2)} for _ in range(2)]
    source, target, types = folder / "float.onnx", folder / "quantized.onnx", quantization.QuantType
    onnx.save(model, source)
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=types.QUInt8)
    else:
        reader = SimpleNamespace(get_next=partial(next, iter(samples), None))
        options = {"activation_type": random.pick(types.QInt8, types.QUInt8), "per_channel": random.pick(True, False)}
        # Without VNNI, ONNX Runtime's own sums of full-range products saturate.
        options["reduce_range"] = form == "QOperator"
        quantization.quantize_static(source, target, reader, quantization.QuantFormat[form], **options)
    return onnx.load(target), *samples


@seeds(6)
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantisation_in_float(equal, random, tmp_path, form):
    new = equal(quantize_in_float, *quantized(random, tmp_path, form), atol=0 if form == "QDQ" else 0.01)
    assert not any(name.startswith("Q") or "uantize" in name or "Integer" in name for name in operators(new))


@seeds(6)
def test_symmetric_qoperator_nodes_become_int8_qdq(equal, rewritten, random, tmp_path):
    x, zero, scale = random.floats(1, 2, 5, 5), np.uint8(128), np.float32(0.05)
    model = parse(
        """g (float[1, 2, 5, 5] x) => (float[?, ?, ?, ?] y) {
            q = QuantizeLinear(x, s, z)  c = QLinearConv(q, s, z, w, ws, wz, s, z, b)
            t = Transpose<perm = [0, 1, 3, 2]>(c)  m = QLinearMatMul(t, s, z, v, s, z, s, z)
            y = DequantizeLinear(m, s, z)
        }""",
        s=scale,
        z=zero,
        w=random.integers(-60, 60, (3, 2, 2, 2), np.int8),
        ws=random.uniform(0.002, 0.01, 3).astype(np.float32),
        wz=np.zeros(3, np.int8),
        b=random.integers(-999, 999, 3, np.int32),
        v=random.integers(118, 138, (4, random.pick(2, 5)), np.uint8),
    )
    new = equal(quantize_symmetrically, model, {"x": x}, atol=1.01 * scale)
    assert {"Conv", "MatMul", "QuantizeLinear", "DequantizeLinear"} <= operators(new)
    assert onnx.TensorProto.UINT8 not in {tensor.data_type for tensor in new.graph.initializer}
    assert rewritten(quantize_symmetrically, *quantized(random, tmp_path, "QOperator")) is None


@seeds(4)
def test_folding_a_bias_keeps_the_weights_quantised(equal, random):
    model = parse(
        """g (float[2, 4] x) => (float[2, 3] y) {
            b = DequantizeLinear(b32, s)  w = DequantizeLinear(w8, s)  y = Gemm(x, w, b)
        }""",
        s=np.float32(random.uniform(0.01, 0.1)),
        b32=random.integers(-9999, 9999, 3, np.int32),
        w8=random.integers(-128, 128, (4, 3), np.int8),
    )
    feeds = {"x": random.floats(2, 4)}
    assert [node.name for node in equal(fold_constants, model, feeds, atol=1e-4).graph.node] == ["w", "y"]
    assert [node.name for node in equal(dequantize_weights, model, feeds, atol=1e-4, builds=False).graph.node] == [
        "b",
        "y",
    ]


MASKED = """g (float[N, 5] x, float[N, 5, 3] extra) => (float[N, 5] y) {
    mask = Greater(x, limit)  found = NonZero(mask)  rows = Transpose(found)
    a = GatherND(x, rows)  b = GatherND(extra, rows)  c = Softmax<axis = %d>(b)
    d = ReduceMax<axes = [1], keepdims = 0>(c)  e = Mul(a, d)  y = ScatterND(x, rows, e)
}"""


@seeds(9)
def test_non_zero_between_a_gather_and_a_scatter(equal, rewritten, random):
    samples = [{"x": random.floats(size, 5), "extra": random.floats(size, 5, 3)} for size in random.sizes(2, 2)]
    limit = np.float32(random.pick(-9, 0, 9))
    assert "NonZero" not in operators(equal(pad_non_zero, parse(MASKED % 1, limit=limit), *samples, atol=1e-6))
    assert rewritten(pad_non_zero, parse(MASKED % 0, limit=limit), *samples) is None


def test_non_zero_that_reaches_an_output_has_no_static_form(rewritten):
    assert rewritten(pad_non_zero, *single("NonZero", {"x": normal(3, 4)})) is None


def test_only_a_float_input_that_decides_a_shape_is_frozen(tensors_of):
    model = parse(
        """g (float[1, 1, 4, 4] x, float[4] scales, float[1] gain) => (float[?, ?, ?, ?] y) {
            a = Mul(x, gain)  shape = Shape(a)  b = Reshape(a, shape)  c = Abs(scales)  y = Resize(b, , c)
        }"""
    )
    feeds = {"x": normal(1, 1, 4, 4), "gain": normal(1)}
    tensors = tensors_of(model, every := {**feeds, "scales": np.float32([1, 1, 2, 2])})
    frozen = freeze_inputs.apply(tensors.graph, tensors.graph.nodes, tensors)
    assert "'scales' at [1. 1. 2. 2.]" in freeze_inputs.description(tensors.graph, frozen)
    np.testing.assert_array_equal(results(to_model(frozen), feeds), results(model, every))


@pytest.mark.parametrize(
    ("call", "removed"),
    [
        ("Transpose<perm = [0, 1]>(x)", True),
        ("Transpose(x)", False),
        ("Slice(x, zero, big)", True),
        ("Slice(x, big, small, zero, back)", False),
        ("Pad(x, none)", True),
        ("Pad(x, shift)", False),
    ],
)
def test_only_nodes_that_do_nothing_are_removed(equal, rewritten, call, removed):
    values = {"zero": [0], "big": [99], "small": [-99], "back": [-1], "none": [0] * 4, "shift": [1, 0, -1, 0]}
    case = parse(f"g (float[3, 3] x) => (float[3, 3] y) {{ y = {call} }}", **values), {"x": normal(3, 3)}
    assert (
        operators(equal(remove_no_ops, *case)) == {"Identity"} if removed else rewritten(remove_no_ops, *case) is None
    )


@seeds(30)
def test_slice_by_gather(equal, random):
    rank = random.pick(1, 2, 3)
    axes = random.permutation(rank)[: random.integers(1, rank + 1)] - random.pick(0, rank)
    starts, ends = random.integers(-9, 9, (2, len(axes)))
    weights = {"starts": starts, "ends": ends, "axes": axes, "steps": random.choice([-2, -1, 1, 2, 3], len(axes))}
    case = single("Slice", {"x": random.floats(*random.sizes(rank, 2))}, weights)
    assert operators(equal(slice_by_gather, *case, builds=results(*case)[0].size)) == {"Gather"}


@seeds(6)
@pytest.mark.parametrize("barrier", [negate_twice, pool_with_itself], ids=["negate", "pool"])
def test_a_barrier_is_exact(equal, random, barrier):
    x = random.floats(*random.sizes(random.pick(1, 2, 5), 2))
    assert len(equal(barrier, *single("TopK", {"x": x}, {"k": np.int64([2])}, outputs=2)).graph.node) > 2


@seeds(8)
def test_a_guarded_loop_is_unmoved_by_one_more_trip(equal, random):
    model = parse(
        """g (float[2] x) => (float[2] y) { y = Loop(most, start, x) <body = b (int64 i, bool c, float[2] old)
            => (bool go, float[2] new) { new = Add(old, one)  sum = ReduceSum<keepdims = 0>(new)  go = Less(sum, end) }>
        }""",
        most=np.int64(20),
        start=np.array(random.pick(True, True, False)),
        one=np.float32(1),
        end=np.float32(random.uniform(0, 50)),
    )
    feeds = {"x": random.floats(2)}
    new = equal(guard_loop, model, feeds)
    body = new.graph.node[0].attribute[0].g
    body.node.append(helper.make_node("Identity", ["c"], ["never_stops"]))
    body.output[0].name = "never_stops"
    np.testing.assert_array_equal(results(new, feeds), results(model, feeds))


def test_a_convolution_gets_its_kernel_shape(equal):
    case = single("Conv", {"x": normal(1, 2, 6, 6)}, {"w": normal(4, 2, 3, 1)})
    (node,) = equal(spell_defaults, *case).graph.node
    assert {attribute.name: attribute.ints for attribute in node.attribute}["kernel_shape"] == [3, 1]


@seeds(12)
def test_a_1d_convolution_as_a_2d_one(equal, random):
    weights = {"w": random.floats(4, 2, random.pick(1, 3)), **random.pick({}, {"b": random.floats(4)})}
    attributes = {"group": 2, "pads": random.sizes(2, 0, 2), "strides": [2], "dilations": random.sizes(1, 1, 3)}
    op_type, extra = random.pick(("Conv", {}), ("ConvTranspose", {"output_padding": [1]}))
    case = single(op_type, {"x": random.floats(2, 4, 9)}, weights, opset=random.pick(11, 18), **attributes, **extra)
    # TensorRT-RTX has no ConvTranspose with both strides and dilations, of any rank.
    builds = op_type == "Conv" or attributes["dilations"] == [1]
    assert "Unsqueeze" in operators(equal(lift_conv_to_2d, *case, atol=1e-5, builds=builds))


def test_every_shape_is_declared_and_only_fixed_sizes_as_numbers(equal):
    model = parse("g (float[N, 4] x) => (float[?, ?] y) { a = Transpose(x)  y = Neg(a) }")
    (info,) = equal(declare_shapes, model, {"x": normal(2, 4)}, {"x": normal(3, 4)}).graph.value_info
    assert [dim.dim_value or dim.dim_param for dim in info.type.tensor_type.shape.dim] == [4, "a_1"]
