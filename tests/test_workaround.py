"""Remedies: each gives an equivalent graph, and none is offered unless it works on the whole model."""

import numpy as np
import onnx
import onnxruntime
import pytest
from faults import files
from graphs import chain, normal, parse

from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.model.load import load_model
from bisect_trt.model.save import to_model
from bisect_trt.reference.recording import Recording
from bisect_trt.reference.walk import Reference
from bisect_trt.remedies.spellings.fold_constants import fold_constants
from bisect_trt.remedies.spellings.pad_explicitly import pad_explicitly
from bisect_trt.remedies.spellings.respell import expand_bodies, older_opset
from bisect_trt.remedies.spellings.spell_defaults import spell_defaults
from bisect_trt.remedies.tensors import RecordedTensors
from bisect_trt.studies.locate import reducer
from bisect_trt.studies.workaround.local_errors import equal_locally

WARP = parse(
    'g (float[1, 2, 4, 4] x) => (float[1, 2, 3, 3] y) { a = Neg(x) y = GridSample<mode = "linear">(a, grid) }',
    opset=20,
    grid=normal(1, 3, 3, 2, scale=0.5),
)
SHAPED = parse(
    "g (float[2, 4] x) => (float[2, 4] y) { size = Shape(x) flat = Flatten<axis = 0>(x) y = Reshape(flat, size) }"
)


@pytest.mark.parametrize(
    ("model", "name", "rewrite", "shows"),
    [
        ("trilu_mask", "causal", spell_defaults, "Trilu <upper: int = 1>"),
        ("concat_shape", "pool", pad_explicitly, "pads: ints = [1, 1, 0, 0]"),
        ("concat_reduce", "mean", older_opset, "axes: ints = [2]"),
        (WARP, "y", older_opset, '"bilinear"'),
        ("healthy_transformer", "layernormalization_0", expand_bodies, "Sqrt"),
        (SHAPED, "y", fold_constants, "size =  {2,4}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rewrite_keeps_the_results(saved, tmp_path, model, name, rewrite, shows):
    path = files(model)[0] if isinstance(model, str) else saved(model)
    original = onnxruntime.InferenceSession(path)
    feeds = {item.name: normal(*item.shape) for item in original.get_inputs()}
    graph = load_model(path)
    reference = Reference("cpu", Clock())
    tensors = RecordedTensors(Recording(Case(graph, feeds), reference, tmp_path, 2**30), reference)
    rewritten = to_model(rewrite.apply(graph, [node for node in graph.nodes if node.name == name], tensors))
    onnx.checker.check_model(rewritten, full_check=True)
    assert shows in onnx.printer.to_text(rewritten)
    got = onnxruntime.InferenceSession(rewritten.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(got, original.run(None, feeds), atol=1e-5)


def test_the_remedies_of_several_findings_are_combined(run):
    model = parse(
        "g (float[4, 8] x) => (float[4, 8] y) { a = Softsign(x) b = Neg(a) c = Exp(b) d = Sqrt(c) y = Neg(d) }", 18
    )
    faults = [{"effect": "shift", "ops": ["Softsign"]}, {"effect": "zero", "nodes": ["c", "d"], "fused": True}]
    report = run(model, None, faults, workaround=True)
    assert [change.split()[0] for change in report.workaround.changes] == ["Expanded", "Made"]
    assert run(report.directory / "workaround.onnx", None, faults).verdict == "agree"


def test_every_layer_with_the_fault_is_repaired(run):
    faults = [{"effect": "shift", "ops": ["Add", "Neg"], "fused": True}]
    report = run(chain(9), None, faults, workaround=True)
    assert report.workaround.changes == [
        "Put a MaxPool that changes nothing after 'n0', 'n3', 'n6', which stops the fusion."
    ]
    assert [info.name for info in onnx.load(report.directory / "workaround.onnx").graph.output] == ["t8"]


def test_a_rewrite_reaches_the_places_that_fail_only_once_another_is_repaired(run):
    model = parse(
        """g (float[1, 2, 4] x) => (float[1, 2, 16] y) {
            t = Tanh(x)  a = Resize(t, , twice)  y = Resize<mode = "linear">(a, , twice)
        }""",
        opset=18,
        twice=np.float32([1, 1, 2]),
    )
    refusal = {"effect": "build_error", "message": "This is not supported."}
    report = run(model, None, [refusal | {"ops": [before, "Resize"]} for before in ("Tanh", "Gather")], workaround=True)
    (change,) = report.workaround.changes
    assert (report.workaround.verified, change.startswith("Replaced 'a', 'y' with")) == (True, True)


def test_with_no_node_to_blame_a_rewrite_applies_to_the_whole_model(run, monkeypatch):
    monkeypatch.setattr(reducer, "_MOST_STRETCHES", 2)
    layers = " ".join(f"a{at} = Tanh(c{at})  c{at + 1} = Conv(a{at}, w)" for at in range(12))
    model = parse(f"g (float[1, 2, 4] c0) => (float[1, 2, 4] c12) {{ {layers} }}", w=normal(2, 2, 1))
    fault = {"effect": "build_error", "message": "no", "ops": ["Tanh", "Conv"], "least_nodes": 10}
    report = run(model, None, [fault], workaround=True)
    assert (report.findings[0].cause, report.workaround.verified) == (None, True)
    assert "and 4 more as a 2-D one" in report.workaround.changes[0]


def test_extra_outputs_are_the_last_resort(run):
    faults = [{"effect": "shift", "nodes": [f"n{at}", f"n{at + 1}"], "fused": True} for at in (0, 3, 6)]
    report = run(chain(9), None, faults, workaround=True)
    outputs = [info.name for info in onnx.load(report.directory / "workaround.onnx").graph.output]
    assert outputs == ["t8", "t0", "t3", "t6"]


def test_when_nothing_works_what_was_tried_is_listed(run):
    report = run(chain(3), None, [{"effect": "shift", "nodes": ["n1"]}], workaround=True)
    assert (report.workaround.verified, report.workaround.model) == (False, None)
    assert "Lowered the optimisation level to 0. On the repro: it still fails (mismatch)." in report.workaround.tried
    assert not (report.directory / "workaround.onnx").exists()


def test_a_remedy_that_only_builds_is_written_but_not_called_verified(run, rtx):
    report = run(*files("concat_shape"), backend="tensorrt-rtx", workaround=True)
    if "gpu" in report.environment:
        pytest.skip("needs a machine with no GPU")
    assert not report.workaround.verified
    assert report.workaround.changes[-1].endswith("explicit padding.")
    assert report.workaround.checked == "build"
    assert (report.directory / "workaround.onnx").exists()


def test_an_output_outside_the_repro_is_found_on_the_whole_model(run):
    faults = [{"effect": "shift", "nodes": ["n4", "n6"], "unless": "t2"}]
    report = run(chain(12), None, faults, workaround=True)
    assert report.workaround.changes == ["Made the result of 'n2' an extra output, which stops the fusion."]
    assert run(report.directory / "workaround.onnx", None, faults).verdict == "agree"


@pytest.mark.parametrize(("third", "equal"), [(1 / 3, True), (0.3334, False)])
def test_a_rewrite_is_checked_locally_where_the_outputs_are_chaotic(tmp_path, third, equal):
    def case(first):
        text = f"g (float[256] x) => (float[256] y) {{ a = {first}  phase = Mul(a, fast)  y = Sin(phase) }}"
        model = parse(text, three=np.float32(3), third=np.float32(third), fast=np.float32(1e8))
        return Case(Graph.of_model(model), {"x": normal(256)})

    reference, original, rewritten = Reference("cpu", Clock()), case("Div(x, three)"), case("Mul(x, third)")
    assert np.abs(reference.outputs(original)["y"].data - reference.outputs(rewritten)["y"].data).max() > 1
    assert equal_locally(rewritten, Recording(original, reference, tmp_path, 2**30), reference) == equal


def test_a_node_that_is_refused_for_what_feeds_it_is_cured_there(run):
    """PyTorch's `repeat_interleave`, with the message of TensorRT 8.6."""
    model = parse(
        """g (float[1, 1, 4] x, float[N] prompts) => (float[1, N, 4] y) {
            n = Shape(prompts)  values = Concat<axis = 0>(one, n)  hot = OneHot(one, three, values)
            repeats = Reshape(hot, flat)  y = Tile(x, repeats) }""",
        one=[1],
        three=np.int64(3),
        flat=[-1],
    )
    message = "Assertion !isPartialWork(p.second.symbolicRep) failed."
    fault = {"effect": "build_error", "ops": ["OneHot", "Reshape", "Tile"], "message": message}
    report = run(model, {"x": normal(1, 1, 4), "prompts": normal(2)}, [fault], workaround=True)
    assert report.workaround.verified, report.workaround.tried
    assert report.workaround.changes == ["Replaced 'hot' with a Gather of its two values."]
