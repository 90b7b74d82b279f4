"""What real exports do to an old parser: the run screens, repairs and goes on, and reports as soon as it knows."""

import numpy as np
import pytest
from conftest import run_script
from graphs import normal, parse
from rewriting import results

from bisect_trt import load_report
from bisect_trt.probe.prober import Prober
from bisect_trt.studies.locate import apart, scan

READS_EACH_SIZE = parse(
    """g (float[B, T, 8] x) => (float[B, T, 2, 4] y) {
        b = Shape<start = 0, end = 1>(x)  t = Shape<start = 1, end = 2>(x)  u = Shape<start = 1, end = 2>(x)
        n = Squeeze(t)  r = Range(zero, n, one)  f = Cast<to = 1>(r)  p = Unsqueeze(f, last)  a = Add(x, p)
        h = Tanh(a)  s = Concat<axis = 0>(b, u, heads)  y = Reshape(h, s) }""",
    zero=np.int64(0),
    one=np.int64(1),
    last=[1],
    heads=[2, 4],
)


def long_after(first, opset=17):
    """So many like nodes that the screen comes before the untouched model."""
    rest = " ".join(f"t{at + 1} = Neg(t{at})" for at in range(40))
    return parse(f"g (float[4, 8] x) => (float[4, 8] t40) {{ t0 = {first}(x)  {rest} }}", opset)


def assert_cured(report, model, python, tmp_path, **feeds):
    """The handed-back model is right on the faulty backend, in a program of its own."""
    assert report.workaround.verified, report.workaround.tried
    np.savez(tmp_path / "in.npz", **feeds)
    (tmp_path / "alone.py").write_text(
        "import numpy, onnxruntime\n"
        f"session = onnxruntime.InferenceSession({str(report.directory / report.workaround.model)!r})\n"
        f"outputs = session.run(None, dict(numpy.load({str(tmp_path / 'in.npz')!r})))\n"
        f"numpy.save({str(tmp_path / 'out.npy')!r}, outputs[0])\n"
    )
    assert run_script(tmp_path / "alone.py", python)[0] == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), results(model, feeds)[0], 1e-4, 1e-5, strict=True)


def test_one_misread_attribute_is_one_finding_with_a_cure_for_every_shape(run, planted, tmp_path):
    python = planted({"effect": "misread", "ops": ["Shape"], "ignored": ["start", "end"]})
    report = run(READS_EACH_SIZE, {"x": normal(2, 5, 8)}, python=python, workaround=True)
    (finding,) = report.findings
    assert sorted(node.name for node in (finding.cause, *finding.also)) == ["b", "t", "u"]
    assert_cured(report, READS_EACH_SIZE, python, tmp_path, x=normal(3, 7, 8))


def test_a_repair_reaches_the_like_nodes_that_an_empty_cache_keeps_from_the_screen(run, planted, tmp_path):
    model = parse(
        """g (float[B, T] x, float[B, P] past) => (float[B, T] y) {
            t = Shape<start = 1, end = 2>(x)  p = Shape<start = 1, end = 2>(past)  all = Add(t, p)
            from = Squeeze(p)  to = Squeeze(all)  r = Range(from, to, one)  f = Cast<to = 1>(r)  y = Add(x, f) }""",
        one=np.int64(1),
    )
    python = planted({"effect": "misread", "ops": ["Shape"], "ignored": ["start", "end"]})
    report = run(model, {"x": normal(2, 5), "past": normal(2, 0)}, python=python, workaround=True)
    assert ([finding.cause.name for finding in report.findings], report.workaround.tried) == (["t"], [])
    assert_cured(report, model, python, tmp_path, x=normal(3, 4), past=normal(3, 6))


def test_remedies_compose(run, planted, tmp_path):
    """Both function bodies hold something else that the parser lacks."""
    text = (
        "g (float[2, 6, 16] x) => (float[2, 6, 16] y) { n = RMSNormalization(x, gain)  m = MatMul(n, w)  y = Gelu(m) }"
    )
    model = parse(text, 23, gain=normal(16, seed=1), w=normal(16, 16, seed=2))
    refusals = [{"effect": "refuse", "ops": [op_type]} for op_type in ("RMSNormalization", "Gelu", "CastLike")]
    python = planted(*refusals, {"effect": "misread", "ops": ["ReduceMean"], "ignored": [1]})
    report = run(model, python=python, workaround=True)
    assert sorted(finding.cause.name for finding in report.findings) == ["n", "y"]
    assert_cured(report, model, python, tmp_path, x=normal(2, 6, 16))


@pytest.fixture
def on_disk_at_each_large_build(monkeypatch, tmp_path):
    """The stored report, or None, and whether the first zip is there, as each build of over 30 nodes is asked for."""
    real, seen, folder = Prober._submit, [], tmp_path / "report-0"

    def submit(self, request, feeds):
        if len(request.graph.nodes) > 30:
            stored = load_report(folder) if (folder / "report.json").exists() else None
            seen.append((stored, (folder / "finding-1.zip").exists()))
        return real(self, request, feeds)

    monkeypatch.setattr(Prober, "_submit", submit)
    return seen


def test_a_refused_node_is_on_disk_before_the_repaired_model_is_built(run, on_disk_at_each_large_build):
    report = run(long_after("Gelu", 20), None, [{"effect": "refuse", "ops": ["Gelu"]}])
    stored, zipped = on_disk_at_each_large_build[1]
    assert (stored.complete, stored.verdict, stored.findings[0].cause.name, zipped) == (False, "fault", "t0", True)
    assert report.complete


@pytest.mark.parametrize(("limit", "verdict"), [({}, "fault"), ({"most_nodes": 30}, "agree")])
def test_a_screened_fault_waits_on_disk_for_the_untouched_model(run, on_disk_at_each_large_build, limit, verdict):
    report = run(long_after("Softsign"), None, [{"effect": "shift", "ops": ["Softsign"], **limit}])
    stored, zipped = on_disk_at_each_large_build[0]
    assert (stored.complete, stored.verdict, zipped) == (False, "inconclusive", True)
    assert [(finding.cause.op_type, finding.confirmed) for finding in stored.findings] == [("Softsign", False)]
    found = verdict == "fault"
    assert (report.verdict, [finding.confirmed for finding in report.findings]) == (verdict, [True] * found)
    assert bool(list(report.directory.glob("finding-1*"))) == found


def test_the_scan_checks_nodes_apart_when_marked_builds_fail_and_counts_folded_ones_apart(run):
    model = parse(
        """g (float[4, 8] x) => (float[4, 8] y) {
            a = Neg(x)  b = Softsign(a)  size = Shape(b)  flat = Flatten<axis = 0>(b)  y = Reshape(flat, size) }"""
    )
    marking = {"effect": "build_error", "nodes": ["a", "b"], "marked": "a", "message": "no"}
    report = run(model, None, [marking])
    assert (report.verdict, report.caveats) == ("agree", [])
    assert {row.name: row.status for row in report.rows if row.status != "ok"} == {"size": "folded"}
    assert {row.accumulated for row in report.rows} == {None}
    report = run(model, None, [marking, {"effect": "shift", "ops": ["Softsign"]}])
    assert [finding.cause.name for finding in report.findings] == ["b"]


def test_the_scan_leaves_the_ends_of_a_normalisation_unmarked_where_they_break_the_build(run, monkeypatch):
    """As in TensorRT 8.6 with fp16 allowed."""
    for module in (scan, apart):
        monkeypatch.setattr(module, "is_fragile", lambda node, bench: node.op_type == "LayerNormalization")
    model = parse(
        """g (float[4, 8] x) => (float[4, 8] y) {
            a = Neg(x)  b = Add(a, x)  c = Cos(a)  d = Mul(c, c)  n = LayerNormalization(d, gain)  y = Add(n, b) }""",
        gain=normal(8),
    )
    report = run(model, None, [{"effect": "build_error", "nodes": ["d", "n"], "marked": "n", "message": "no"}])
    assert (report.verdict, report.caveats, {row.status for row in report.rows}) == ("agree", [], {"ok"})
    assert {row.name for row in report.rows if row.accumulated is not None} == {"a", "b", "c", "y"}
