"""Real refusals and optimiser faults, from the finding and its advice to a model that works."""

import numpy as np
import onnx
import onnxruntime
import pytest
from faults import files, repro_nodes
from graphs import normal, parse

from bisect_trt import load_report

BATCHES = {"min_shapes": "image:1x3x16x16", "opt_shapes": "image:2x3x16x16", "max_shapes": "image:4x3x16x16"}


def outputs(path, feeds, **keywords):
    return onnxruntime.InferenceSession(path, **keywords).run(None, feeds)


@pytest.fixture
def repair(run, rtx):
    def call(model, inputs=None, **options):
        return run(model, inputs, **{"backend": "tensorrt-rtx", "workaround": True, "build_only": True, **options})

    return call


@pytest.mark.parametrize(
    ("case", "category", "change"),
    [
        ("qdq_int32_bias", "unsupported", "Folded the constants and static shapes that lead to 'bias0', 'bias1'."),
        ("resize_tf_floor", "unsupported", "Replaced 'nearest_tf' with a Gather"),
        ("resize_antialias", "unsupported", "Replaced 'downsample' with a Gather"),
        ("topk_sort", "limit", "Split 'argsort' into rounds"),
        ("concat_shape", "bug", "Replaced ceil_mode and auto_pad in 'pool'"),
    ],
)
def test_a_refusal_is_explained_and_repaired(repair, case, category, change):
    model, inputs = files(case)
    report = repair(model, inputs)
    assert [finding.category for finding in report.findings] == [category]
    assert (report.workaround.verified, report.workaround.checked) == (True, "build")
    (only,) = report.workaround.changes
    assert only.startswith(change)
    assert not any("fusion" in line or "optimisation level" in line for line in report.workaround.tried)
    repaired, feeds = report.directory / "workaround.onnx", dict(np.load(inputs))
    np.testing.assert_allclose(outputs(repaired, feeds), outputs(model, feeds), atol=0.02 if "qdq" in case else 1e-5)
    assert repair(repaired, inputs).verdict == "agree"
    assert load_report(report.directory).workaround == report.workaround


def test_a_rewrite_that_spreads_names_the_other_nodes_that_it_replaces(repair):
    text = """g (float[4, 4] x) => (float[4, 4] y) { q = QuantizeLinear(x, step, zero)
        p = QLinearMatMul(q, step, zero, q, step, zero, step, zero)  y = DequantizeLinear(p, step, zero) }"""
    report = repair(parse(text, step=np.float32(0.03), zero=np.uint8(100)), {"x": normal(4, 4)})
    (change,) = report.workaround.changes
    assert all(f"'{name}'" in change for name in "qpy"), change


def test_an_if_that_takes_both_branches_says_where_it_differs(repair):
    report = repair(*files("if_squeeze_batch"), **BATCHES)
    (finding,) = report.findings
    assert finding.category == "export"
    assert "Squeeze" in {node.op_type for node in repro_nodes(report.directory / finding.repro)}
    assert report.workaround.changes == [
        "The model's outputs change: 'Sigmoid_19_out' now keeps an axis of size 1 that the original drops, since an "
        "engine's output has one rank. Replaced 'maybe_squeeze' with the branch that does not squeeze. "
        "It also replaces or removes 'Shape_9', 'Gather_10', 'Equal_12'.",
        "For 'image' of 1x3x16x16, the output 'Sigmoid_19_out' now has the shape 1x1x16x16 instead of 1x16x16. "
        "Its values are the same.",
    ]
    feeds = {"image": normal(3, 3, 16, 16)}
    got, wanted = (
        outputs(path, feeds) for path in (report.directory / "workaround.onnx", files("if_squeeze_batch")[0])
    )
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_what_has_no_static_form_is_left_to_onnx_runtime(repair):
    report = repair(parse("g (float[4, 3] x) => (int64[2, ?] y) { y = NonZero(x) }"))
    assert "shape depends on the data" in report.findings[0].notes[-1]
    assert (report.workaround.model, [part.runs_on for part in report.workaround.parts]) == (None, ["onnxruntime"])
    assert not (report.directory / "workaround.onnx").exists()


def test_a_float_input_that_decides_a_shape_is_frozen_unless_the_samples_differ(repair, tmp_path):
    model = parse(
        "g (float[2] x, float[1] size) => (float[?] y) { n = Cast<to = 7>(size) y = Tile(x, n) }",
    )
    first = {"x": normal(2), "size": np.float32([3])}
    report = repair(model, first)
    assert report.findings[0].category == "limit"
    assert report.workaround.changes[0].startswith("Froze the input 'size' at [3.]")
    np.testing.assert_array_equal(
        outputs(report.directory / "workaround.onnx", {"x": first["x"]})[0], np.tile(first["x"], 3)
    )
    report = repair(model, [first, {**first, "size": np.float32([4])}])
    assert (report.workaround.model, report.workaround.parts[-1].runs_on) == (None, "onnxruntime")
    assert any("it changes the model's results" in line for line in report.workaround.tried)


def test_a_model_with_random_nodes_is_repaired_and_stays_random(repair):
    model = parse(
        """g (float[1, 1, 8, 8] x) => (float[1, 1, 4, 4] y) {
            noise = RandomNormalLike(x)  noisy = Add(x, noise)  y = Resize<antialias = 1, mode = "linear">(noisy, , s)
        }""",
        opset=18,
        s=np.float32([1, 1, 0.5, 0.5]),
    )
    report = repair(model)
    kept = {node.op_type for node in onnx.load(report.directory / "workaround.onnx").graph.node}
    assert report.workaround.verified
    assert kept & {"RandomNormalLike", "Resize"} == {"RandomNormalLike"}


def test_an_antialiased_resize_is_repaired_for_every_size(repair):
    model = parse(
        'g (float[1, 1, H, W] x) => (float[?, ?, ?, ?] y) { y = Resize<antialias = 1, mode = "linear">(x, , s) }',
        opset=18,
        s=np.float32([1, 1, 0.5, 0.5]),
    )
    report, unseen = repair(model, {"x": normal(1, 1, 8, 8)}), {"x": normal(1, 1, 13, 30)}
    got, wanted = (outputs(path, unseen) for path in (report.directory / "workaround.onnx", model.SerializeToString()))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_rewrite_that_needs_a_size_fixes_that_one_alone(repair):
    model = parse("g (float[1, T, 1] x, float[N] a) => (float[1, T, 2] y, float[N] b) { y = DFT(x)  b = Neg(a) }")
    feeds = {"x": normal(1, 10, 1), "a": normal(3)}
    report = repair(model, feeds)
    assert "holds only for the shapes of your samples" in report.workaround.changes[0]
    inputs = onnx.load(report.directory / "workaround.onnx").graph.input
    assert [dim.dim_param or dim.dim_value for i in inputs for dim in i.type.tensor_type.shape.dim] == [1, 10, 1, "N"]
    assert repair(model, feeds, min_shapes="x:1x4x1").workaround.model is None


def test_a_model_that_magnifies_a_rewrites_rounding_says_how_far(repair):
    model = parse(
        """g (float[1, 1, 32, 32] x) => (float[1, 1, 16, 16] y) {
            small = Resize<antialias = 1, mode = "linear">(x, , s)  phase = Mul(small, fast)  y = Sin(phase)
        }""",
        opset=18,
        s=np.float32([1, 1, 0.5, 0.5]),
        fast=np.float32(1e8),
    )
    report = repair(model, {"x": normal(1, 1, 32, 32)})
    assert report.workaround.changes[-1].startswith("On the reference, the output 'y' is off the original's by ")


def test_a_fault_inside_a_function_is_reached_in_a_second_round(repair):
    model = parse(
        """g (float[1, 1, 8, 8] x) => (float[1, 1, 4, 4] y) { y = local.Halve(x, s) }
        <domain: "local", opset_import: ["" : 18]>
        Halve (a, scales) => (c) { b = Neg(a)  c = Resize<antialias = 1, mode = "linear">(b, , scales) }""",
        opset=18,
        domains=["local"],
        s=np.float32([1, 1, 0.5, 0.5]),
    )
    report = repair(model)
    assert [change.split()[0] for change in report.workaround.changes] == ["Inlined", "Replaced"]
    assert repair(report.directory / "workaround.onnx").verdict == "agree"


def test_the_guilty_optimiser_pass_and_the_node_that_triggers_it_are_named(run, old_python):
    model, inputs = files("gemm_identity_transpose")
    report = run(model, inputs, python=old_python, workaround=True)
    (finding,) = report.findings
    assert (finding.cause.name, finding.optimizers, finding.category) == ("same", ["GemmTransposeFusion"], "bug")
    assert "disabled_optimizers=['GemmTransposeFusion']" in (
        report.directory / "finding-1" / "report.md"
    ).read_text().replace("\\", "")
    assert report.workaround.changes == ["Removed what does nothing among 'same'."]
    assert (report.workaround.verified, report.workaround.checked) == (True, "run")
    assert run(report.directory / "workaround.onnx", inputs, python=old_python).verdict == "agree"


def test_a_workaround_has_to_hold_on_every_sample(run):
    """The second fault needs a NaN, which the sample that shows the first does not give."""
    model = parse(
        "g (float[N] x) => (float[?] y) { a = Softsign(x)  y = Slice(a, three, end) }", 18, three=[2], end=[99]
    )
    samples = [{"x": normal(4)}, {"x": np.float32([1, 2, np.inf, 4])}]
    report = run(model, samples[:1], [{"effect": "shift", "ops": ["Softsign"]}], workaround=True)
    assert report.workaround.verified
    faults = [{"effect": "shift", "ops": ["Softsign"]}, {"effect": "drop_nan", "ops": ["Slice"]}]
    report = run(model, samples, faults, workaround=True)
    assert "After that, 'y' (Slice) fails (nonfinite)." in report.workaround.tried
    assert report.workaround.changes[-1].startswith("Replaced the slicing in 'y' with a Gather.")


def test_an_embedding_bag_is_repaired_for_any_offsets(repair):
    model = parse(
        """g (int64[7] ids, int64[4] offsets) => (float[3, 4] y) {
            y = Loop(three, yes) <body = b (int64 i, bool c) => (bool go, float[4] bag) {
                at = Unsqueeze(i, first)  next = Add(at, one)  start = Gather(offsets, at)  end = Gather(offsets, next)
                some = Slice(ids, start, end, first)  rows = Gather(table, some)
                bag = ReduceSum<keepdims = 0>(rows, first)  go = Identity(c)
            }>
        }""",
        table=normal(9, 4),
        three=np.int64(3),
        yes=np.array(True),
        first=[0],
        one=[1],
    )
    report = repair(model, {"ids": np.arange(7), "offsets": np.int64([0, 2, 3, 7])})
    (finding,) = report.findings
    assert (finding.cause.outputs, finding.cause.path, finding.symptom.name) == (["some"], ["y"], "y")
    unseen = {"ids": np.arange(7) + 2, "offsets": np.int64([1, 1, 5, 6])}
    got, wanted = (outputs(path, unseen) for path in (report.directory / "workaround.onnx", model.SerializeToString()))
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_an_output_that_is_a_sequence_comes_back_stacked(repair):
    model, x = parse("g (float[3, 4] x) => (seq(float) y) { y = SplitToSequence<keepdims = 0>(x) }"), normal(3, 4)
    report = repair(model, {"x": x})
    assert report.workaround.changes[0].startswith("The output 'y' is now one tensor")
    np.testing.assert_array_equal(outputs(report.directory / "workaround.onnx", {"x": x})[0], x)
