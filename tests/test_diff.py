"""`bisect-trt diff`: where two versions of a model part."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import bisect
from graphs import normal, parse, random_graph
from onnx import helper, numpy_helper

import bisect_trt
from bisect_trt import InputError, Options

X = {"x": normal(4, 8)}
WEIGHTS = {"w": normal(8, 8, seed=1, scale=0.4), "v": normal(8, 8, seed=2, scale=0.4), "b": normal(8, seed=3)}
LAYERS = "h = MatMul(x, w)  s = Add(h, b)  a = Relu(s)  k = MatMul(a, v)  y = Tanh(k)"


def net(nodes, **weights):
    return parse(f"g (float[4, 8] x) => (float[?, ?] y) {{ {nodes} }}", **WEIGHTS | weights)


def renamed(model):
    """A copy in which only the inputs and outputs keep their names. Each node's name is its old one in capitals."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    kept = {"", *(info.name for info in (*copy.graph.input, *copy.graph.output))}
    for node in copy.graph.node:
        node.name = node.name.upper()
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"new {name}" for name in names]
    for tensor in copy.graph.initializer:
        tensor.name = f"new {tensor.name}"
    return copy


@pytest.fixture
def diff(saved, tmp_path):
    numbers = itertools.count()

    def call(good, other, inputs=X, **options):
        folder = tmp_path / f"diff-{next(numbers)}"
        return bisect(saved(other), inputs, folder, Options(**options), None, "diff", saved(good))

    return call


def causes(report):
    return [finding.cause.name for finding in report.findings]


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        (LAYERS, {}),
        ("s = Gemm(x, w, b)  a = Relu(s)  k = MatMul(a, v)  y = Tanh(k)", {}),
        (
            "h = MatMul(x, u)  s = Add(h, c)  a = Relu(s)  k = MatMul(a, t)  y = Tanh(k)",
            {"u": WEIGHTS["w"] * 3, "c": WEIGHTS["b"] * 3, "t": WEIGHTS["v"] / 3},
        ),
    ],
    ids=["renamed", "fused", "rescaled"],
)
def test_another_way_to_the_same_result_agrees(diff, nodes, weights):
    report = diff(net(LAYERS), renamed(net(nodes, **weights)))
    assert (report.verdict, {row.status for row in report.rows}) == ("agree", {"ok"})
    assert report.rows[-2].local < 1e-6


@pytest.mark.parametrize(
    ("old", "new", "cause", "counterpart", "note"),
    [
        ("MatMul(x, w)", "MatMul(x, v)", "H", "h", "Its input 2, 'new v', is"),
        ("Add(h, b)", "Sub(h, b)", "S", "s", "this file runs Sub, and the good one Add"),
        ("Relu(s)", "Identity(s)", "A", "a", "this file runs Identity, and the good one Relu"),
        ("Relu(s)", "LeakyRelu(s)", "A", "a", "LeakyRelu"),
        ("a = Relu(s)  k = MatMul(a, v)", "k = MatMul(s, v)", "K", "k", "the good one Relu, MatMul"),
        ("a = Relu(s)", "t = Sin(s)  a = Relu(t)", "T", "s", "runs Sin where the good one runs nothing"),
        ("h = MatMul(x, w)", "t = Neg(x)  h = MatMul(t, w)", "T", "x", "runs Neg where"),
        ("Add(h, b)", "Add(x, b)", "S", "s", ""),
        ("Tanh(k)", "Softsign(k)", "Y", "y", "Softsign"),
    ],
)
def test_an_edit_is_placed_when_all_names_changed(diff, old, new, cause, counterpart, note):
    report = diff(net(LAYERS), renamed(net(LAYERS.replace(old, new))))
    (finding,) = report.findings
    assert (report.exit_status, finding.cause.name, finding.counterpart) == (1, cause, counterpart)
    assert finding.verified and note in " ".join(finding.notes)
    statuses = [row.status for row in report.rows]
    assert statuses.count("cause") == 1 and set(statuses[statuses.index("cause") + 1 :]) <= {"inherited"}


@pytest.mark.parametrize("seed", range(12))
def test_a_random_edit_of_a_random_graph_is_placed(diff, seed):
    good, other = random_graph(seed), renamed(random_graph(seed))
    node = other.graph.node[np.random.default_rng(seed).integers(len(other.graph.node))]
    node.op_type = "Sin" if len(node.input) == 1 else "Max" if node.op_type != "MatMul" else "Gemm"
    del node.attribute[:]
    node.attribute.extend([helper.make_attribute("alpha", 1.01)] * (node.op_type == "Gemm"))
    assert causes(diff(good, other)) == [node.name]


def test_each_of_two_edits_is_a_finding_and_inherited_error_is_none(diff):
    other = net(LAYERS.replace("Add", "Sub"), v=WEIGHTS["v"] * np.float32(1.01))
    assert causes(diff(net(LAYERS), renamed(other))) == ["S", "K"]


def test_a_difference_that_dies_out_is_not_blamed_beside_a_real_one(diff):
    nodes = "m = Mul(hide, low)  h = MatMul(x, w)  a = Tanh(h)  s = Add(a, m)  p = Softmax(s)  y = MatMul(p, v)"
    hide = (np.arange(8) > 5).astype(np.float32)
    good = net(nodes, hide=hide, low=np.float32(-1e9))
    assert diff(good, net(nodes, hide=hide, low=np.float32(-1e4))).verdict == "agree"
    assert causes(diff(good, net(nodes.replace("Tanh", "Sin"), hide=hide, low=np.float32(-1e4)))) == ["a"]


def test_a_mask_that_feeds_a_wrong_node_is_not_blamed_if_other_layers_bear_it(diff):
    layer = "h{0} = MatMul({1}, w)  s{0} = Add(h{0}, m)  p{0} = Softmax(s{0})"
    nodes = f"m = Mul(hide, low)  {layer.format(1, 'x')}  {layer.format(2, 'p1')}  y = MatMul(p2, v)"
    hide = (np.arange(8) > 5).astype(np.float32)
    other = net(nodes.replace("Add(h2", "Sub(h2"), hide=hide, low=np.float32(-1e4))
    assert causes(diff(net(nodes, hide=hide, low=np.float32(-1e9)), other)) == ["s2"]


def test_a_node_that_has_become_a_constant_is_blamed_and_not_its_reader(diff):
    nodes, ones = "a = Tanh(x)  g = Mul(ones, a)  s = Add(a, g)  y = MatMul(s, v)", np.ones(8, np.float32)
    other = net(nodes.replace("Mul(ones, a)", "Mul(ones, ones)"), ones=ones)
    assert causes(diff(net(nodes, ones=ones), renamed(other))) == ["G"]


def test_a_long_stretch_with_no_counterpart_inside_names_no_node(diff):
    steps = "  ".join(f"t{at + 1} = Mul(t{at}, up)" for at in range(30))
    other = net(f"t0 = Tanh(x)  {steps}  y = Sin(t30)", up=np.float32(1.01))
    report = diff(net("a = Tanh(x)  y = Cos(a)"), other)
    assert [finding.cause for finding in report.findings] == [None] and "one of the 31 nodes" in report.summary


@pytest.mark.parametrize(("factor", "verdict"), [(-1, "agree"), (1, "fault")])
def test_an_output_that_was_folded_into_a_weight_is_compared(diff, factor, verdict):
    text = "g (float[4, 8] x) => (float[4, 8] y, float[8] z) {{ y = Tanh(x)  {} }}"
    good, other = parse(text.format("z = Neg(b)"), **WEIGHTS), parse(text.format(""), z=factor * WEIGHTS["b"])
    assert (diff(good, other).verdict, diff(other, good).verdict) == (verdict, verdict)


def test_a_node_that_rejects_its_inputs_is_a_finding(diff):
    nodes = "a = Tanh(x)  g = Gather(a, rows)  y = Sin(g)"
    (finding,) = diff(net(nodes, rows=[0, 3]), renamed(net(nodes, rows=[0, 4]))).findings
    assert (finding.kind, finding.cause.name, finding.verified) == ("run_error", "G", True)


def test_an_edit_inside_a_body_names_the_node_that_holds_it(diff):
    nodes = "a = Tanh(x)  i = If<then_branch = t () => (float[4, 8] p) { p = Sin(a) }, else_branch = e () => "
    nodes += "(float[4, 8] q) { q = Neg(a) }>(flag)  y = MatMul(i, v)"
    (finding,) = diff(net(nodes, flag=True), net(nodes.replace("Sin", "Cos"), flag=True)).findings
    assert (finding.cause.name, finding.verified) == ("i", True)


def test_a_wrong_shape_is_blamed_and_not_the_node_that_fails_on_it(diff):
    nodes = "a = Tanh(x)  r = Reshape(a, shape)  k = MatMul(r, v)  y = Sin(k)"
    report = diff(net(nodes, shape=[4, 8]), renamed(net(nodes, shape=[8, 4])))
    assert [(finding.cause.name, finding.kind) for finding in report.findings] == [("R", "shape")]


def test_the_repro_is_a_pair_that_parts_in_the_same_way(diff):
    report = diff(net(LAYERS), renamed(net(LAYERS.replace("Relu(s)", "Elu<alpha = 0.5>(s)"))))
    folder = report.directory / "finding-1"
    feeds = dict(np.load(folder / "inputs.npz"))
    for model, data in (("good", "expected"), ("other", "actual")):
        (result,) = onnxruntime.InferenceSession(folder / f"{model}.onnx").run(None, feeds)
        np.testing.assert_allclose(result, np.load(folder / f"{data}.npz")["new a"], 1e-6)
        assert len(onnx.load(folder / f"{model}.onnx").graph.node) == 1
        onnx.checker.check_model(folder / f"{model}.onnx")
    assert causes(diff(folder / "good.onnx", folder / "other.onnx", folder / "inputs.npz")) == ["A"]


NORM = "p{0} = Mul({1}, {1})  m{0} = ReduceMean<axes = [-1]>(p{0})  e{0} = Add(m{0}, eps)"
NORM += "  r{0} = Sqrt(e{0})  n{0} = Div({1}, r{0})"
NORMS = f"{NORM.format(1, 'h')}  g = Mul(n1, gain)  {NORM.format(2, 'g')}"


def norms(half, gain):
    model = net(
        f"h = Cast<to = {10 if half else 1}>(x)  {NORMS}  y = Cast<to = 1>(n2)", gain=gain, eps=gain.dtype.type(1e-6)
    )
    for node in model.graph.node:
        scopes = ["", f"block.{node.name[-1]}.norm", node.name]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    return model


def test_fp16_rounding_is_no_fault_until_it_misses_a_budget(diff):
    good, half = norms(False, np.float32(3)), norms(True, np.float16(3))
    assert "fp16 rounding explains" in diff(good, half).summary
    assert diff(good, half, accuracy=["l2=1e-2"]).verdict == "agree"
    report = diff(good, half, accuracy=["l2=1e-5"])
    assert (report.verdict, report.findings[0].category) == ("fault", "precision")


def test_an_overflow_in_real_fp16_is_one_finding_for_all_its_modules(diff):
    report = diff(norms(False, np.float32(400)), norms(True, np.float16(400)), {"x": X["x"] * 400})
    (finding,) = report.findings
    assert (finding.blame, finding.cause.name, finding.cause.module) == ("overflow", "p1", "block.1.norm")
    assert "the 2 `norm` modules" in report.summary and finding.verified


def quantized(first=0.02, second=0.02, nodes="k = MatMul(e, v)"):
    step = np.abs(WEIGHTS["w"]).max() / 127
    return net(
        "q = QuantizeLinear(x, first, zero)  d = DequantizeLinear(q, first, zero)  u = DequantizeLinear(w8, step)"
        "  h = MatMul(d, u)  s = Add(h, b)  a = Relu(s)"
        f"  p = QuantizeLinear(a, second, zero)  e = DequantizeLinear(p, second, zero)  {nodes}  y = Tanh(k)",
        first=np.float32(first),
        second=np.float32(second),
        zero=np.int8(0),
        step=step,
        w8=np.rint(WEIGHTS["w"] / step).astype(np.int8),
    )


@pytest.mark.parametrize(("steps", "worst"), [((0.3, 0.04), "q"), ((0.02, 0.5), "p")])
def test_quantisers_are_ranked_by_what_they_cost(diff, steps, worst):
    assert diff(net(LAYERS), quantized(*steps)).verdict == "agree"
    report = diff(net(LAYERS), quantized(*steps), accuracy=["l2=1e-3"])
    assert causes(report)[0] == worst and set(causes(report)) == {"q", "p", "u"}
    assert "the step of the quantiser" in report.summary and all(finding.verified for finding in report.findings)


def test_quantisation_does_not_excuse_an_edit(diff):
    assert causes(diff(net(LAYERS), quantized(0.02, 0.04, "k = Gemm<alpha = 1.05>(e, v)"))) == ["k"]
    assert diff(quantized(0.02, 0.04), net(LAYERS)).verdict == "agree"


def test_channels_in_another_layout_are_matched(diff, tmp_path, saved):
    text = "g (float[1, 20, 6, 6] x) => (float[1, 20, 2, 2] y) { c = Conv(x, w)  a = Relu(c)  y = Conv(a, w) }"
    good = saved(parse(text, w=normal(20, 20, 3, 3)))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    onnxruntime.InferenceSession(good, options, ["CPUExecutionProvider"])
    report = diff(good, tmp_path / "optimised.onnx", None)
    assert report.verdict == "agree" and all(row.local < 1e-5 for row in report.rows if "Conv" in row.op_type)


def test_the_sample_that_shows_a_difference_is_found(diff):
    good, other = net("a = Abs(x)  y = Sin(a)"), net("a = Relu(x)  y = Sin(a)")
    report = diff(good, other, [{"x": np.abs(X["x"])}, X])
    assert ([sample.verdict for sample in report.samples], causes(report)) == (["agree", "fault"], ["a"])


def test_unrelated_models_get_no_blame(diff):
    for other in (
        net(LAYERS, w=normal(8, 8, seed=7), v=normal(8, 8, seed=8), b=normal(8, seed=9)),
        net("a = Sin(x)  k = Mul(a, x)  y = Erf(k)"),
    ):
        report = diff(net(LAYERS), other)
        assert (report.verdict, report.findings) == ("inconclusive", []) and "nothing matches" in report.summary


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("r = RandomUniformLike(x)  y = Add(x, r)", "could not be compared"),
        ("z = Sub(x, x)  y = Div(z, z)", "no finite"),
    ],
)
def test_what_cannot_be_compared_is_no_agreement(diff, nodes, words):
    report = diff(net(nodes), net(nodes))
    assert report.verdict == "inconclusive" and words in report.summary


def test_different_inputs_and_outputs_are_listed(diff):
    other = parse("g (float[4, 9] x, float z) => (float[4, 9] out) { out = Add(x, z) }")
    with pytest.raises(InputError) as refusal:
        diff(net(LAYERS), other)
    for words in ("'x' is float32 4x8 in", "input 'z' is only in 'model-0", "output 'y' is only in 'model-1", "'out'"):
        assert words in str(refusal.value)


def test_the_command_writes_the_usual_folder(command, saved, tmp_path):
    good, other = saved(net(LAYERS)), saved(net(LAYERS.replace("Relu", "Abs")))
    assert command("diff", good, good)[0] == 0
    status, out, _ = command("diff", good, other, "-o", "out", "--json")
    assert (status, json.loads(out)["findings"][0]["counterpart"]) == (1, "a")
    assert "<svg" in (tmp_path / "out/report.html").read_text() and "cause" in command("view", "out")[1]
    status, _, err = command("diff", good, other, "--fp16")
    assert status == 2 and "--fp16 belongs to `bisect-trt MODEL`" in err


def test_the_function_runs_in_a_process_of_its_own(saved, tmp_path):
    other = net(LAYERS)
    other.graph.initializer[2].CopyFrom(numpy_helper.from_array(-WEIGHTS["b"], "b"))
    assert causes(bisect_trt.diff(saved(net(LAYERS)), saved(other), X, tmp_path / "out")) == ["s"]
