"""The main command's use of the precision study: lost range, --accuracy and the table's gaps."""

import numpy as np
import pytest
from conftest import bisect, force_overlap
from graphs import normal, parse
from test_precision import STRICT, norm, sentences, transformer, true_error

from bisect_trt import Options
from bisect_trt.probe.prober import PendingResult
from bisect_trt.studies.locate.scan import Scan


def test_one_row_that_overflows_is_traced_to_its_own_norm(run):
    text = f"g (float[16, 32] x) => (float[16, 32] y) {{ {norm(1, 'x')} y = MatMul(unit1, w) }}"
    x = normal(16, 32) * np.array([[1000]] + [[1]] * 14 + [[1e-2]], np.float32)
    report = run(parse(text, two=np.float32(2), w=normal(32, 32)), {"x": x}, STRICT, fp16=True)
    (finding,) = report.findings
    assert (finding.cause.name, finding.symptom.name, finding.blame) == ("square1", "unit1", "overflow")


def test_the_main_command_goes_from_many_overflows_straight_to_the_plan(run):
    model = transformer()
    report = run(model, sentences(2), STRICT, fp16=True, workaround=True)
    (finding,) = report.findings
    assert (finding.blame, finding.cause.name, finding.symptom.name) == ("overflow", "square1", "unit1")
    assert ([node.name for node in finding.also], finding.verified) == (["square2", "square3"], True)
    assert report.whole_model_builds <= 4
    assert (report.workaround.verified, len(report.precision.kept)) == (True, 9)
    assert true_error(model, report, sentences(1, 5)[0]) < 1e-2
    assert all(row.simulated for row in report.rows)


def slow_untouched_build(monkeypatch):
    """All the work that can be done while the untouched model builds is done then."""
    force_overlap(monkeypatch)
    monkeypatch.setattr(PendingResult, "done", lambda self: False)


def test_an_overflow_is_named_before_the_plan_is_built_at_no_cost(run, saved, planted, tmp_path, monkeypatch):
    model, phases = transformer(blocks=1), []
    harmless = {name: array * 1e-3 for name, array in sentences(1)[0].items()}
    samples = [harmless, *sentences(2)]
    in_turn = run(model, samples, STRICT, fp16=True, workaround=True)
    slow_untouched_build(monkeypatch)
    options = Options(backend="ort:cpu", python=planted(*STRICT), fp16=True, workaround=True)
    report = bisect(saved(model), samples, tmp_path / "overlapped", options, lambda phase, _: phases.append(phase))
    assert [sample.verdict for sample in report.samples] == ["agree", "fault", "fault"]
    assert (report.summary, report.probes, report.workaround.verified) == (in_turn.summary, in_turn.probes, True)
    plan = next(at for at, phase in enumerate(phases) if phase.startswith("Building the plan"))
    assert "Likely at fault, not yet confirmed: 'square1' (Pow)" in phases[:plan]


def test_an_early_repro_is_no_finding_if_the_untouched_model_is_right(run, monkeypatch):
    slow_untouched_build(monkeypatch)
    report = run(transformer(), sentences(1), [STRICT[0] | {"unless_outputs": ["y"]}], fp16=True)
    assert (report.verdict, report.findings) == ("agree", [])


def test_a_wrong_node_under_an_overflow_is_reported_too(run):
    faults = [*STRICT, {"effect": "shift", "nodes": ["y"]}]
    report = run(transformer(), sentences(1), faults, fp16=True)
    found = [(finding.cause.name, finding.blame, finding.verified) for finding in report.findings]
    assert found == [("square1", "overflow", True), ("y", "backend", True)]


@pytest.mark.parametrize("node", ["square1", "root2", "unit1", "m1"])
def test_a_wrong_node_is_never_called_an_overflow(run, node):
    """ONNX Runtime computes these norms in fp32, so on this backend they do not overflow."""
    report = run(transformer(), sentences(1), [{"effect": "zero", "nodes": [node]}], fp16=True)
    assert (node, "backend") in [(finding.cause.name, finding.blame) for finding in report.findings]


def test_a_budget_makes_rounding_a_fault(run):
    model, feeds = transformer(gain=1), sentences(1)
    assert run(model, feeds, STRICT, fp16=True, accuracy=["l2=1e-2"]).verdict == "agree"
    report = run(model, feeds, STRICT, fp16=True, accuracy=["l2=3e-4"], workaround=True)
    assert (report.verdict, report.findings, report.samples[0].verdict) == ("fault", [], "fault")
    assert "That is fp16 rounding" in report.summary
    assert report.workaround.verified
    assert true_error(model, report, feeds[0]) < 3e-4


def test_a_harmless_mask_leaves_no_overflow_in_the_table(run):
    text = """g (float[4, 8] x, float[4, 8] hide) => (float[4, 8] y) {
        mask = Mul(hide, lowest)  twice = Add(mask, mask)  scores = Add(x, twice)  y = Softmax(scores) }"""
    feeds = {"x": normal(4, 8), "hide": np.tile(np.arange(8) > 4, (4, 1)).astype(np.float32)}
    report = run(parse(text, lowest=np.float32(-1e9)), feeds, STRICT, fp16=True)
    assert (report.verdict, {row.status for row in report.rows}) == ("agree", {"ok"})


def test_rows_that_the_backend_cannot_give_are_simulated(run, monkeypatch):
    monkeypatch.setattr(Scan, "_scan", lambda scan, nodes, marked: False)
    monkeypatch.setattr(Scan, "_scan_apart", lambda scan, nodes: None)
    report = run(transformer(gain=1), sentences(1), fp16=True)
    simulated = [row for row in report.rows if row.simulated]
    assert len(simulated) == len(report.rows)
    assert all(row.status == "unchecked" and 0 < row.accumulated < 1e-2 for row in simulated)
