"""ONNX Runtime's fused operators equal their standard forms, at sizes that the rewrite never saw."""

import numpy as np
import onnx
import pytest
from graphs import parse
from onnx import helper, numpy_helper
from rewriting import operators, refusal, results, seeds

from bisect_trt.model.graph import Graph
from bisect_trt.model.save import tensor_info, to_model
from bisect_trt.remedies.contrib.unfuse import unfuse

pytest_plugins = ["rewriting"]


def fused(op_type, slots, samples, weights, outputs=("y",), opset=17, **attributes):
    """A model of one node. Slots that are neither fed nor weights are left out, and sizes that differ are dynamic."""
    slots = [name if name in samples[0] or name in weights else "" for name in slots.split()]
    while not slots[-1]:
        slots.pop()
    domain = "" if op_type == "SimplifiedLayerNormalization" else "com.microsoft"
    node = helper.make_node(op_type, slots, outputs, "n", domain=domain, **attributes)
    inputs = []
    for name, array in samples[0].items():
        sizes = zip(*(feeds[name].shape for feeds in samples), strict=True)
        inputs.append(tensor_info(name, array.dtype, [size[0] if len(set(size)) == 1 else None for size in sizes]))
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(
        [node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs if name], tensors
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    for info, array in zip(model.graph.output, results(model, samples[0]), strict=True):
        info.CopyFrom(tensor_info(info.name, array.dtype, [None] * array.ndim))
    return model


@pytest.fixture
def unfused(tensors_of, random, seed):
    """Rewrites a node with the first sample alone, and holds it to the original on all."""

    def check(op_type, slots, samples, weights, atol=2e-5, builds=True, **attributes):
        model = fused(op_type, slots, samples, weights, opset=random.pick(11, 14, 17, 18, 21), **attributes)
        tensors = tensors_of(model, samples[0])
        new = to_model(unfuse.apply(tensors.graph, tensors.graph.nodes, tensors))
        onnx.checker.check_model(new, full_check=True)
        assert op_type not in operators(new)
        for feeds in samples:
            for got, expected in zip(results(new, feeds), results(model, feeds), strict=True):
                np.testing.assert_allclose(got, expected, rtol=atol, atol=atol, strict=True)
        if builds and seed == 0:
            pytest.importorskip("tensorrt_rtx")
            assert not (message := refusal(new, samples)), message

    return check


def some(random, **choices):
    return {name: value for name, value in choices.items() if random.pick(True, False)}


def lengths(random):
    """The batch, the new tokens and the cached ones of two samples."""
    batch, new, past = random.sizes(3, 1, 4)
    return [(batch, new, past), (batch + 1, new + 2, past + 3)]


def padding(random, form, batch, new, total):
    masks = {
        "keys": random.integers(0, 2, (batch, total)),
        "pairs": random.integers(0, 2, (batch, new, total)),
        "ends": random.integers(1, total + 1, batch),
        "ends and starts": np.concatenate([np.full(batch, total), random.integers(0, total, batch)]),
    }
    masks["keys"][:, 0] = masks["pairs"][..., 0] = 1
    return {"mask": masks[form].astype(np.int32)} if form else {}


@seeds(4)
@pytest.mark.parametrize("op_type", ["Gelu", "BiasGelu", "FastGelu", "QuickGelu"])
def test_gelus(unfused, random, op_type):
    biased = op_type == "BiasGelu" or (op_type == "FastGelu" and random.pick(True, False))
    attributes = some(random, alpha=0.7) if op_type == "QuickGelu" else {}
    samples = [{"x": 3 * random.floats(batch, new, 5)} for batch, new, _ in lengths(random)]
    unfused(op_type, "x bias", samples, {"bias": random.floats(5)} if biased else {}, **attributes)


@seeds(10)
@pytest.mark.parametrize("kind", ["", "Simplified"])
def test_skip_norms(unfused, random, kind):
    dtype, shared = random.pick(np.float32, np.float16), random.pick(True, False)
    samples = [
        {"x": 300 * random.floats(batch, new, 8), "skip": random.floats(1 if shared else batch, new, 8)}
        for batch, new, _ in lengths(random)
    ]
    weights = {"gamma": random.floats(8), **some(random, bias=random.floats(8))}
    weights |= {} if kind else some(random, beta=random.floats(8))
    weights, *samples = ({name: array.astype(dtype) for name, array in item.items()} for item in (weights, *samples))
    unfused(
        f"Skip{kind}LayerNormalization",
        "x skip gamma bias" if kind else "x skip gamma beta bias",
        samples,
        weights,
        atol=2e-5 if dtype == np.float32 else 5e-3,
        outputs=random.pick(["y"], ["y", "", "", "total"]),
        **some(random, epsilon=0.1),
    )


@seeds(6)
def test_rms_norm(unfused, random):
    axis = random.pick(-1, 2, -2)
    samples = [{"x": random.floats(batch, 3, 8)} for batch, _, _ in lengths(random)]
    weights = {"scale": random.floats(*(0, 3, 8)[axis:])}
    unfused("SimplifiedLayerNormalization", "x scale", samples, weights, axis=axis, **some(random, epsilon=0.1))


@seeds(10)
def test_embedding(unfused, random):
    given = ["ids", *some(random, kinds=0, mask=0, places=0)]
    samples = [
        {name: random.integers(0, 2, (batch, new), np.int32) for name in given} for batch, new, _ in lengths(random)
    ]
    for feeds in samples if "mask" in given else ():
        feeds["mask"] = -np.sort(-feeds["mask"])
    weights = {name: random.floats(9, 8) for name in ("words", "positions", *["segments"] * ("kinds" in given))}
    weights |= {"gamma": random.floats(8), "beta": random.floats(8)}
    slots = "ids kinds words positions segments gamma beta mask places"
    unfused("EmbedLayerNormalization", slots, samples, weights, outputs=["y", "count", "total"][: random.pick(2, 3)])


@seeds(30)
def test_attention(unfused, random):
    heads, cached, biased = random.pick(1, 2, 3), random.pick(True, False), random.pick(True, False)
    widths = [4 * heads, 4 * heads, (4 if cached else random.pick(2, 4)) * heads]
    form, samples = random.pick(None, "keys", "pairs", "ends", "ends and starts"), []
    for batch, new, past in lengths(random):
        total = new + past * cached
        feeds = {"x": random.floats(batch, new, 5), **padding(random, form, batch, new, total)}
        feeds |= {"past": random.floats(2, batch, heads, past, 4)} if cached else {}
        samples.append(feeds | ({"added": random.floats(batch, heads, new, total)} if biased and not cached else {}))
    attributes = some(random, unidirectional=1, scale=0.3, mask_filter_value=-2.0)
    attributes |= {"qkv_hidden_sizes": widths} if widths[2] != widths[0] else {}
    weights = {"w": random.floats(5, sum(widths)), "bias": random.floats(sum(widths))}
    outputs = ["y", "present"][: 1 + cached]
    unfused(
        "Attention", "x w bias mask past added", samples, weights, 1e-4, outputs=outputs, num_heads=heads, **attributes
    )


@seeds(30)
def test_multi_head_attention(unfused, random):
    heads, kind = random.pick(1, 2, 3), random.pick("self", "cached", "cross", "cross by head")
    form, biased, samples = random.pick(None, "keys", "pairs", "ends"), random.pick(True, False), []
    for batch, new, other in lengths(random):
        keys = other if "cross" in kind else new
        total = keys + other * (kind == "cached")
        shape = (batch, heads, keys, 4) if "head" in kind else (batch, keys, 4 * heads)
        feeds = {"q": random.floats(batch, new, 4 * heads), "k": random.floats(*shape), "v": random.floats(*shape)}
        feeds |= {name: random.floats(batch, heads, other, 4) for name in ("past_k", "past_v") if kind == "cached"}
        feeds |= {"added": random.floats(1, heads, new, total)} if biased else {}
        samples.append(feeds | padding(random, form, batch, new, total))
    attributes = some(random, scale=0.3, mask_filter_value=-2.0, unidirectional=int("cross" not in kind))
    outputs = ["y", "present_k", "present_v"][: 1 if "head" in kind else 3 if kind == "cached" else random.pick(1, 3)]
    weights = some(random, bias=random.floats(12 * heads))
    slots = "q k v bias mask added past_k past_v"
    unfused("MultiHeadAttention", slots, samples, weights, outputs=outputs, num_heads=heads, **attributes)


@pytest.mark.parametrize("together", ["qkv", "kv"])
def test_packed_attention_which_the_cpu_has_no_kernel_for(tensors_of, random, together):
    feeds, weights = {name: random.floats(2, 5, 8) for name in "qkv"}, {}
    model = fused("MultiHeadAttention", "q k v", [feeds], weights, num_heads=2)
    (expected,) = results(model, feeds)
    feeds[together[0]] = np.stack([feeds.pop(name).reshape(2, 5, 2, 4) for name in together], 3)
    model.graph.node[0].input[:] = feeds
    del model.graph.input[:]
    model.graph.input.extend(tensor_info(name, array.dtype, array.shape) for name, array in feeds.items())
    tensors = tensors_of(model, feeds)
    np.testing.assert_allclose(tensors.sample("y"), expected, atol=1e-5)
    new = to_model(unfuse.apply(tensors.graph, tensors.graph.nodes, tensors))
    np.testing.assert_allclose(results(new, feeds)[0], expected, atol=1e-5)


@seeds(12)
def test_rotary_embedding(unfused, random):
    by_head, offset, turned = random.pick(True, False), random.pick(True, False), random.pick(4, 8)
    samples = [
        {
            "x": random.floats(*((batch, 3, new, 8) if by_head else (batch, new, 24))),
            "places": random.integers(0, 9, 1 if offset else (batch, new)),
        }
        for batch, new, _ in lengths(random)
    ]
    weights = {"cos": random.floats(20, turned // 2), "sin": random.floats(20, turned // 2)}
    attributes = some(random, interleaved=1) | ({"rotary_embedding_dim": 4, "num_heads": 3} if turned == 4 else {})
    unfused("RotaryEmbedding", "x places cos sin", samples, weights, **attributes)


@seeds(40)
def test_group_query_attention(unfused, random):
    shared, size = random.pick(1, 2), 32
    heads, packed, room = shared * random.pick(1, 3), random.pick(True, False), random.pick(0, 0, 9)
    attributes = some(random, scale=0.1, softcap=2.0, local_window_size=3, do_rotary=1, smooth_softmax=1)
    weights, extras = some(random, sink=random.floats(heads)), some(random, added=0, places=0)
    if "do_rotary" in attributes:
        half = random.pick(8, 16)
        weights |= {"cos": random.floats(20, half), "sin": random.floats(20, half)}
        attributes |= some(random, rotary_interleaved=1)
    samples = []
    # A step of rows that differ in length, a padded prompt, and a later chunk.
    for batch, new, past in ((2, 1, 5), (3, 4, 0), (1, 3, 2)):
        q, k, v = (random.floats(batch, new, count * size) for count in (heads, shared, shared))
        feeds = {"q": np.concatenate([q, k, v], 2)} if packed else {"q": q, "k": k, "v": v}
        feeds |= {name: random.floats(batch, shared, room or past, size) for name in ("past_k", "past_v")}
        # ONNX Runtime's own kernels differ on the window of a padded token.
        padded = past or "local_window_size" not in attributes
        feeds["last"] = (past + new - 1 - np.arange(batch) * bool(padded)).astype(np.int32)
        feeds["total"] = np.array(past + new, np.int32)
        feeds |= {"added": random.floats(batch, 1, new, past + new)} if "added" in extras else {}
        feeds |= {"places": np.tile(past + 2 + np.arange(new), (batch, 1))} if "places" in extras else {}
        samples.append(feeds)
    unfused(
        "GroupQueryAttention",
        "q k v past_k past_v last total cos sin places added sink",
        samples,
        weights,
        builds=False,
        outputs=["y", "present_k", "present_v"],
        num_heads=heads,
        kv_num_heads=shared,
        **attributes,
    )


def test_grouped_attention_builds_with_lengths_from_the_mask(equal, random):
    text = """g (float[B, S, 64] qkv, int64[B, T] mask, float[B, 1, P, 16] k, float[B, 1, P, 16] v)
        => (float[B, S, 32] y, float[B, 1, T, 16] present_k, float[B, 1, T, 16] present_v) {
        count = ReduceSum(mask, ones)  before = Sub(count, ones)  last = Cast<to = 6>(before)
        shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1>
            (qkv, , , k, v, last, total, cos, sin) }"""
    weights = {"cos": random.floats(20, 8), "sin": random.floats(20, 8), "one": np.int64(1), "ones": np.int64([1])}
    samples = [
        {"qkv": random.floats(1, new, 64), "mask": np.ones((1, past + new), np.int64)}
        | {name: random.floats(1, 1, past, 16) for name in "kv"}
        for new, past in ((2, 3), (1, 0), (5, 9))
    ]
    equal(unfuse, parse(text, domains=["com.microsoft"], **weights), *samples, atol=1e-5)


@seeds(12)
def test_fused_conv(unfused, random):
    activation, params = random.pick(
        ("Relu", 0), ("Tanh", 0), ("Sigmoid", 0), ("LeakyRelu", 1), ("Clip", 2), ("HardSigmoid", 2)
    )
    attributes = {"activation": activation, **({"activation_params": [0.2, 0.6][:params]} if params else {})}
    names = ["x", *some(random, z=0)]
    samples = [{name: random.floats(batch, 2, new, 4) for name in names} for batch, new, _ in lengths(random)]
    weights = {"w": random.floats(2, 2, 3, 3), **some(random, bias=random.floats(2))}
    unfused("FusedConv", "x w bias z", samples, weights, pads=[1] * 4, **attributes)


@seeds(8)
def test_fused_gemm(unfused, random):
    attributes = random.pick(
        {"activation": "Relu"},
        {"activation": "LeakyRelu", "activation_alpha": 0.2},
        {"activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.3},
        {"activation": "Selu", "activation_alpha": 1.1, "activation_gamma": 1.3},
    )
    samples = [{"x": random.floats(batch, 4)} for batch, _, _ in lengths(random)]
    weights = {"w": random.floats(4, 4), **some(random, bias=random.floats(4))}
    unfused("FusedGemm", "x w bias", samples, weights, **attributes, **some(random, transB=1, alpha=0.5, beta=2.0))


@seeds(10)
def test_fused_matmul(unfused, random):
    shape = [3] * random.pick(3, 4)
    attributes = some(random, alpha=0.5, transA=1, transB=1, transBatchA=1, transBatchB=1)
    unfused("FusedMatMul", "a b", [{"a": random.floats(*shape), "b": random.floats(*shape)}], {}, **attributes)


def octets(random, *shape):
    return random.integers(0, 256, shape, np.uint8)


@seeds(12)
def test_matmul_n_bits(unfused, random):
    bits, block, rows = random.pick(2, 4, 8), random.pick(16, 32), random.pick(32, 40, 96)
    blocks = -(-rows // block)
    weights = {"w": octets(random, 6, blocks, block * bits // 8), "scales": random.floats(6, blocks) / 2**bits}
    zeros = random.pick(octets(random, 6, -(-blocks * bits // 8)), random.floats(6, blocks)) if bits == 4 else None
    weights |= some(random, bias=random.floats(6), **({} if zeros is None else {"zeros": zeros}))
    samples = [{"x": random.floats(batch, new, rows)} for batch, new, _ in lengths(random)]
    slots = "x w scales zeros groups bias"
    unfused("MatMulNBits", slots, samples, weights, 1e-4, K=rows, N=6, bits=bits, block_size=block)


@seeds(6)
def test_gather_block_quantized(unfused, random):
    bits = random.pick(4, 8)
    weights = {"table": octets(random, 9, 8 * bits), "scales": random.floats(9, 4)}
    weights |= some(random, zeros=octets(random, 9, bits // 2))
    samples = [{"ids": random.integers(0, 9, (batch, new))} for batch, new, _ in lengths(random)]
    unfused("GatherBlockQuantized", "table ids scales zeros", samples, weights, bits=bits, block_size=16)


@seeds(4)
@pytest.mark.parametrize("op_type", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
def test_integer_products(unfused, random, op_type):
    columns = random.pick((), (3,))
    weights = {"w": octets(random, 5, 3), "scale": np.abs(random.floats(*columns)) / 99}
    weights |= some(random, zero=octets(random, *columns), bias=random.floats(3))
    if op_type == "DynamicQuantizeMatMul":
        slots, x = "x w scale zero bias", random.floats(2, 5)
    else:
        slots, x = "x w x_scale scale x_zero zero bias", octets(random, 2, 5)
        weights |= {"x_scale": np.float32(0.01), "x_zero": np.uint8(100)}
    unfused(op_type, slots, [{"x": x}], weights, builds=False)


def test_a_cache_of_fixed_length_needs_no_shape_input(equal, random):
    text = """g (float[1, 1, 64] qkv, float[1, 1, 6, 16] k, float[1, 1, 6, 16] v, int32[1] last, int32 total)
        => (float[1, 1, 32] y, float[1, 1, 6, 16] present_k, float[1, 1, 6, 16] present_v) {
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>
            (qkv, , , k, v, last, total) }"""
    feeds = {"qkv": random.floats(1, 1, 64), "k": random.floats(1, 1, 6, 16), "v": random.floats(1, 1, 6, 16)}
    samples = [feeds | {"last": np.int32([total - 1]), "total": np.array(total, np.int32)} for total in (3, 1, 6)]
    equal(unfuse, parse(text, domains=["com.microsoft"]), *samples, atol=1e-5)


def test_a_form_that_the_reference_lacks_is_no_invalid_input(tensors_of, random):
    text = "g (float[1, 2, 4] x) => (float[1, 2, 4] y) { y = com.microsoft.Attention<num_heads = 1>(x, w, b, mask) }"
    weights = {"w": random.floats(4, 12), "b": random.floats(12), "mask": np.ones((1, 1, 2, 2), np.int32)}
    tensors = tensors_of(parse(text, domains=["com.microsoft"], **weights), {"x": random.floats(1, 2, 4)})
    assert tensors.recording.unsupported_nodes == tensors.graph.nodes


def test_both_branches_of_a_merged_decoder(equal, random):
    layer = """{0} () => (float[B, S, 16] {0}_y) {{
        {0}_q = com.microsoft.MatMulNBits<K = 16, N = 16, bits = 4, block_size = 16>(x, w, scales)
        {0}_a = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = {1}>({0}_q, {0}_q, {0}_q)
        {0}_n = com.microsoft.SkipLayerNormalization({0}_a, x, gamma)  {0}_r = Relu({0}_n)
        {0}_y = SimplifiedLayerNormalization({0}_r, gamma) }}"""
    text = f"""g (float[B, S, 16] x, bool cached) => (float[B, S, 16] y) {{
        y = If<then_branch = {layer.format("one", 0)}, else_branch = {layer.format("two", 1)}>(cached) }}"""
    weights = {"w": octets(random, 16, 1, 8), "scales": random.floats(16, 1) / 16, "gamma": random.floats(16)}
    samples = [{"x": random.floats(2, new, 16), "cached": np.array(new == 3)} for new in (3, 5)]
    new = equal(unfuse, parse(text, domains=["com.microsoft"], **weights), *samples, atol=1e-4)
    assert [item.domain for item in new.opset_import] == [""]


def test_a_form_that_is_not_known_is_left_alone(tensors_of, random):
    feeds = {"x": random.floats(2, 3)}
    tensors = tensors_of(model := fused("Gelu", "x", [feeds], {}), feeds)
    model.graph.node[0].attribute.append(helper.make_attribute("approximate", "tanh"))
    graph = Graph.of_model(model)
    assert unfuse.apply(graph, graph.nodes, tensors) is None
