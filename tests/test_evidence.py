"""Outputs that show nothing, shapes that no sample has, and faults that need an earlier sample."""

import zipfile

import numpy as np
import pytest
from conftest import run_script
from graphs import normal, parse
from test_agreement import DETECTOR, DETECTOR_WEIGHTS, detections

from bisect_trt.compare.rows import reordered
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph

LINE = "g (float[N, 8] x) => (float[N, 8] y) { a = Neg(x)  b = Softsign(a)  y = Add(b, x) }"
PROFILE = {"min_shapes": "x:1x8", "opt_shapes": "x:8x8", "max_shapes": "x:32x8"}
BLANK = {
    "empty": "g (float[4, 8] x) => (float[?, 8] y) { a = Exp(x)  y = Compress<axis = 0>(a, none) }",
    "all infinite": "g (float[4, 8] x) => (float[4, 8] y) { a = Exp(x)  y = Add(a, endless) }",
    "all NaN": "g (float[4, 8] x) => (float[4, 8] y) { a = Exp(x)  y = Add(a, nan) }",
    "no tensor": "g (float[4, 8] x) => (seq(float[1, 8]) y) { a = Exp(x)  y = SplitToSequence(a) }",
}
CONSTANTS = {"none": np.zeros(4, bool), "endless": np.float32(np.inf), "nan": np.float32(np.nan)}
NOISY = "g (float[8, 8] x) => (float[8, 8] y) { r = RandomNormalLike(x)  y = Add(x, r) }"


def causes(report):
    return [(finding.cause.name, finding.verified) for finding in report.findings]


def verdicts(report):
    return [sample.verdict for sample in report.samples]


@pytest.mark.parametrize("state", BLANK)
def test_a_blank_output_is_no_agreement_and_excuses_no_node(run, state):
    model = parse(BLANK[state], **CONSTANTS)
    report = run(model)
    assert (report.verdict, f"'y' is {state}" in report.summary) == ("inconclusive", True)
    assert causes(run(model, None, [{"effect": "shift", "nodes": ["a"]}])) == [("a", True)]


def test_an_output_that_other_samples_fill_may_be_empty_in_some(run):
    model, feeds = parse(DETECTOR, **DETECTOR_WEIGHTS), detections()
    nothing = feeds | {"logits": feeds["logits"] - 9}
    report = run(model, [nothing, feeds, nothing])
    assert (report.verdict, verdicts(report), report.sample) == ("agree", ["agree"] * 3, "1")
    report = run(model, [nothing, nothing])
    assert (verdicts(report), "starting at 'kept'" in report.summary) == (["inconclusive"] * 2, True)


def test_an_empty_output_that_hides_no_work_is_no_doubt(run):
    text = "g (float[8] x, float[N] past) => (float[8] y, float[N] present) { y = Neg(x)  present = Identity(past) }"
    assert run(parse(text), {"x": normal(8), "past": normal(0)}).verdict == "agree"


def test_a_cure_with_nothing_to_show_is_not_verified(run):
    model = parse(BLANK["empty"].replace("Exp", "Softsign"), **CONSTANTS)
    found = run(model, None, [{"effect": "build_error", "ops": ["Softsign"], "message": "no"}], workaround=True)
    assert (found.workaround.model, found.workaround.verified) == ("workaround.onnx", False)


@pytest.mark.parametrize(("effect", "kind"), [("nan", "nonfinite"), ("shape", "shape")])
def test_a_random_node_is_blamed_for_what_no_draw_gives(run, effect, kind):
    model = parse(NOISY.replace("Add(x, r)", "Neg(r)").replace("[8, 8] y", "[?, 8] y"))
    report = run(model, None, [{"effect": effect, "nodes": ["r"]}])
    assert (causes(report), report.findings[0].kind) == ([("r", True)], kind)
    assert run_script(report.directory / "finding-1/repro.py")[0] == 0


def test_a_random_output_has_to_look_like_one(run):
    report = run(parse(NOISY), None, [{"effect": "zero", "nodes": ["r", "y"]}])
    assert (report.verdict, "one value throughout" in report.summary) == ("inconclusive", True)


def test_a_random_length_is_no_wrong_shape(run):
    text = """g (float[4096] x) => (float[?] y) {
        r = RandomUniformLike(x)  keep = Less(r, half)  a = Neg(x)  y = Compress(a, keep) }"""
    assert run(parse(text, half=np.float32(0.5))).verdict == "agree"


@pytest.mark.parametrize(("sizes", "flag"), [((9, 99), "max"), ((1, 1), "min"), ((8, 8), "opt")])
def test_a_given_profile_is_tried_at_its_ends(run, sizes, flag):
    report = run(
        parse(LINE), {"x": normal(2, 8)}, [{"effect": "zero", "nodes": ["b"], "sizes": [0, *sizes]}], **PROFILE
    )
    assert (causes(report), report.sample) == ([("b", True)], f"the data at --{flag}-shapes")
    assert not (report.directory / "finding-1/before-1.npz").exists()


def test_the_ends_cost_no_build_and_are_no_samples(run):
    report = run(parse(LINE), {"x": normal(2, 8)}, **PROFILE)
    assert (report.verdict, report.caveats, report.probes, len(report.samples)) == ("agree", [], 2, 1)
    assert "--max-shapes ('x' 32x8)" in report.notices[0]


def test_an_end_that_the_reference_rejects_is_a_caveat(run):
    model = parse("g (float[N, 8] x) => (float[8] y) { y = Gather(x, one) }", one=np.int64(1))
    report = run(model, {"x": normal(2, 8)}, **PROFILE)
    assert (report.verdict, ["not run at --min-shapes" in caveat for caveat in report.caveats]) == ("agree", [True])


@pytest.mark.parametrize(
    ("fault", "rows", "options"),
    [
        ({"stale": True}, (2, 2), {}),
        ({"reshaped": True}, (2, 5), {}),
        ({"reshaped": True}, (2,), PROFILE),
        ({"shrunk": True}, (2, 5), {}),
        ({"reshaped": True, "ops": ["Neg", "Softsign"], "fused": True}, (2, 5), {"anonymize": True}),
    ],
    ids=str,
)
def test_a_fault_that_needs_an_earlier_sample_has_it_in_its_repro(run, fault, rows, options):
    samples = [{"x": normal(count, 8, seed=seed)} for seed, count in enumerate(rows)]
    report = run(parse(LINE), samples, [{"effect": "zero", "ops": ["Softsign"], **fault}], **options)
    (finding,) = report.findings
    assert (finding.cause.name, finding.verified, finding.hidden_by_marking) == ("b", True, False)
    assert "after an earlier sample" in report.summary
    assert "before-1.npz" in zipfile.ZipFile(report.directory / finding.zip).namelist()
    assert run_script(report.directory / "finding-1/repro.py")[0] == 0


def test_a_cure_is_proved_after_a_change_of_shape_too(run):
    """What Softsign is rewritten to is right on every sample, until the shapes change."""
    faults = [
        {"effect": "build_error", "ops": ["Softsign"], "message": "no"},
        {"effect": "zero", "ops": ["Div"], "reshaped": True},
    ]
    report = run(parse(LINE), {"x": normal(2, 8)}, faults, workaround=True, **PROFILE)
    assert not (report.workaround.verified and b"Div" in (report.directory / "workaround.onnx").read_bytes())


def test_an_earlier_sample_has_to_fit_the_engine():
    case = Case(Graph.of_model(parse(LINE)), {"x": normal(2, 8)}, {"x": ((2, 8), (2, 8), (4, 8))})
    earlier = [{"x": normal(rows, 8)} for rows in (1, 4, 5)]
    assert [len(feeds["x"]) for feeds in case.after(*earlier).before] == [4]


SEQUENCES = {
    "split": "s = SplitToSequence(x)  y = ConcatFromSequence<axis = 0>(s)",
    "construct": "a = Neg(x)  s = SequenceConstruct(x, a)  y = SequenceAt(s, zero)",
    "insert": "a = Neg(x)  t = SequenceConstruct(x)  s = SequenceInsert(t, a)  y = ConcatFromSequence<axis = 0>(s)",
}


@pytest.mark.parametrize("body", SEQUENCES)
def test_a_sequences_reader_and_writer_are_told_apart(run, body):
    model = parse(f"g (float[4, 8] x) => (float[?, 8] y) {{ {SEQUENCES[body]} }}", zero=np.int64(0))
    for effect, node in (("rotate", "s"), ("shift", "y")):
        assert causes(run(model, None, [{"effect": effect, "nodes": [node]}])) == [(node, True)]


MASKED = """g (float[16, 16] x, float[16] hide) => (float[16, 16] y) {
    m = Mul(hide, low)  a = Add(x, m)  y = Softmax(a) }"""


@pytest.mark.parametrize("kind", ["zeros", "shifted"])
@pytest.mark.parametrize("nodes", [["m"], ["m", "a"]], ids=str)
def test_a_wrong_mask_is_blamed_on_its_own_node(run, nodes, kind):
    inputs = {"x": normal(16, 16), "hide": (np.arange(16) > 11).astype(np.float32)}
    faults = [{"effect": "corrupt", "corruption": {"kind": kind, "slot": 0}, "nodes": [node]} for node in nodes]
    report = run(parse(MASKED, low=np.float32(-1e9)), inputs, faults, fp16=True)
    assert (report.findings[0].cause.name, {finding.blame for finding in report.findings}) == ("m", {"backend"})


@pytest.mark.parametrize("node", ["seen", "size"])
def test_a_clamped_mask_is_not_blamed_for_what_a_wrong_node_does(run, node):
    """One fault hides every token, where the clamp shows. The other gives the NaN that an infinite mask would."""
    text = """g (float[16, 16] x, float[16] keep) => (float[16, 16] y) {
        seen = Abs(keep)  hide = Sub(one, seen)  m = Mul(hide, low)  large = Mul(x, gain)  a = Add(large, m)
        p = Softmax(a)  size = ReduceMax(p)  zero = Sub(p, p)  scale = Div(zero, size)  y = Add(p, scale) }"""
    model = parse(text, one=np.float32(1), gain=np.float32(8), low=np.finfo(np.float32).min)
    inputs = {"x": normal(16, 16), "keep": (np.arange(16) < 12).astype(np.float32)}
    fault = {"effect": "corrupt", "corruption": {"kind": "zeros", "slot": 0}, "nodes": [node]}
    report = run(model, inputs, [fault], fp16=True)
    assert [(finding.cause.name, finding.blame) for finding in report.findings] == [(node, "backend")]


def test_only_the_very_same_rows_are_called_reordered():
    large = 2**61 + 2**20 * np.arange(8)
    assert (reordered(large, large[::-1]), reordered(large, large + 1)) == (True, False)
    assert not reordered(np.float32([np.inf, 1]), np.float32([1, 0]))


def test_the_verdict_names_the_module_and_says_whose_shapes_it_gives(run):
    model = parse("g (float[96, 80] x) => (float[?, 80] y) { y = Neg(x) }")
    model.graph.node[0].name = "/head/act/Neg"
    summary = run(model, None, [{"effect": "shape", "ops": ["Neg"]}]).summary
    assert summary.endswith("'/head/act/Neg' (Neg) in `head.act`: 8x4 instead of 4x4 in the shrunk repro.")
