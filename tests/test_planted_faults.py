"""Seeded faults in random branching graphs, through a real worker process with a faulty runtime."""

import contextlib

import numpy as np
import onnx
import onnx.utils
import pytest
from conftest import force_overlap
from faults import repro_nodes
from graphs import chain, normal, parse, random_graph
from onnx import helper

from bisect_trt.backends.onnxruntime import OrtCpu
from bisect_trt.backends.pool import Pool
from bisect_trt.config.build import BuildConfig
from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.probe import prober
from bisect_trt.probe.request import Request

SEEDS = range(3)
INPUTS = {"x": normal(4, 8)}


def pick(model, seed, count=1):
    order = np.random.default_rng(seed).permutation(len(model.graph.node))[:count]
    return [model.graph.node[int(index)].name for index in sorted(order)]


def joined_pair(model, seed):
    producers = {node.output[0]: node.name for node in model.graph.node}
    pairs = [(producers[node.input[0]], node.name) for node in model.graph.node if node.input[0] in producers]
    return list(pairs[np.random.default_rng(seed).integers(len(pairs))])


def assert_exact(report, finding, nodes, kind):
    """The planted fault needs every one of its nodes, so a repro of just those has none to drop."""
    assert (finding.kind, finding.verified, finding.minimal) == (kind, True, True)
    assert finding.cause.name in nodes
    assert sorted(node.name for node in repro_nodes(report.directory / finding.repro)) == sorted(nodes)


@pytest.mark.parametrize("seed", range(6))
def test_a_healthy_graph_is_never_blamed(run, seed):
    report = run(random_graph(seed, 60), INPUTS, fp16=seed % 2 == 1)
    # The screen, the untouched model and the scan.
    assert (report.verdict, report.findings, report.probes) == ("agree", [], 3)
    assert {row.status for row in report.rows} == {"ok"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("effect", "kind"), [("shift", "mismatch"), ("zero", "zero"), ("nan", "nonfinite")])
def test_one_node(run, seed, effect, kind):
    model = random_graph(seed)
    nodes = pick(model, seed + len(effect))
    report = run(model, INPUTS, [{"effect": effect, "nodes": nodes}])
    (finding,) = report.findings
    assert_exact(report, finding, nodes, kind)
    # Any nodes after a NaN take one more build to check.
    blinded = any(row.status == "inherited" and row.local is None for row in report.rows)
    assert effect == "nan" or not blinded
    # Four builds find and verify the node. On ONNX Runtime, two more of the repro clear the optimiser's passes.
    # If a remedy gets that node out of the way, trying it takes another, and the last build is of the whole model.
    assert 6 + blinded <= report.probes <= 6 + 2 * blinded
    assert report.whole_model_builds <= 2 + blinded
    assert [row.name for row in report.rows if row.status == "cause"] == nodes
    assert not finding.hidden_by_marking


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ({"effect": "shift", "fused": True}, "mismatch"),
        ({"effect": "build_error", "message": "Assertion engine failed."}, "build_error"),
        ({"effect": "build_error", "message": "No implementation for node product + act."}, "build_error"),
    ],
)
def test_a_fused_activation_is_not_the_cause(run, fault, kind):
    model = parse(
        "g (float[4, 8] x) => (float[4, 8] y) { product = MatMul(x, w)  act = Relu(product)  y = Cos(act) }",
        w=normal(8, 8),
    )
    report = run(model, INPUTS, [{"nodes": ["product", "act"], **fault}])
    (finding,) = report.findings
    assert_exact(report, finding, ["product", "act"], kind)
    assert finding.cause.name == "product"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pair_that_marking_hides(run, seed):
    model = random_graph(seed)
    nodes = joined_pair(model, seed)
    report = run(model, INPUTS, [{"effect": "shift", "nodes": nodes, "fused": True}])
    (finding,) = report.findings
    assert_exact(report, finding, nodes, "mismatch")
    assert finding.hidden_by_marking


@pytest.mark.parametrize("seed", SEEDS)
def test_siblings_that_need_not_be_connected(run, seed):
    model = random_graph(seed)
    nodes = pick(model, seed, 3)
    report = run(model, INPUTS, [{"effect": "zero", "nodes": nodes}])
    (finding,) = report.findings
    assert_exact(report, finding, nodes, "zero")
    assert finding.cause.name == nodes[-1]


@pytest.mark.parametrize("seed", SEEDS[:2])
@pytest.mark.parametrize("effect", ["crash", "build_error", "run_error"])
def test_a_breakdown(run, seed, effect):
    model = random_graph(seed, 12)
    nodes = pick(model, seed, seed + 1)
    report = run(model, INPUTS, [{"effect": effect, "nodes": nodes, "message": "no tactic was found"}])
    (finding,) = report.findings
    assert_exact(report, finding, nodes, effect)
    if effect == "crash":
        assert (finding.signal, finding.log_tail) == ("SIGSEGV", "planted last words")
    else:
        assert finding.message == "no tactic was found"


def test_a_hang(run):
    model = random_graph(0, 4)
    report = run(model, INPUTS, [{"effect": "hang", "nodes": ["n2"]}], timeout=2)
    assert_exact(report, report.findings[0], ["n2"], "timeout")


def test_a_cut_that_hangs_does_not_hold_up_the_search_for_another_fault(run, monkeypatch):
    monkeypatch.setattr(prober, "_OPTIONAL_TIMEOUT", 1)
    faults = [{"effect": "hang", "nodes": ["n1"], "most_nodes": 4}, {"effect": "crash", "nodes": ["n5"]}]
    report = run(chain(8), None, faults, time_limit=120)
    assert_exact(report, report.findings[0], ["n5"], "crash")


def test_each_crash_finds_a_worker_that_was_started_before_it(planted, tmp_path):
    python, case = planted({"effect": "crash", "nodes": ["n1"]}), Case(Graph.of_model(random_graph(0, 4)), INPUTS)
    pool = Pool(OrtCpu, BuildConfig(), tmp_path, Clock(), str(python), [])
    pool.overlap_builds()
    with contextlib.closing(prober.Prober(pool)) as backend:
        assert backend.start(Request.of(case, BuildConfig(), keep=True)).result.status == "crash"
        for crashes in (2, 3, 4):
            assert backend.run(Request.of(case, BuildConfig())).status == "crash"
            assert len(list(tmp_path.glob("worker-*.log"))) == crashes + 1


def test_a_build_that_was_given_up_early_is_no_answer_to_a_request_that_waits(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(prober, "_OPTIONAL_TIMEOUT", 1)
    monkeypatch.setattr(prober, "BUILD_TIMEOUT", 2)
    python, case = planted({"effect": "hang", "nodes": ["n1"]}), Case(Graph.of_model(random_graph(0, 4)), INPUTS)
    with contextlib.closing(prober.Prober(Pool(OrtCpu, BuildConfig(), tmp_path, Clock(), str(python), []))) as backend:
        requests = [Request.of(case, BuildConfig(), cached=True, optional=flag) for flag in (True, True, False, False)]
        waited = [backend.run(request).message.split()[3] for request in requests]
    assert (waited, backend.builds) == (["1", "1", "2", "2"], 2)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("flaky", [{"rate": 0.6}, {"run_rate": 0.6}, {"rate": 0.6, "fused": True}], ids=str)
def test_a_fault_that_comes_and_goes(run, seed, flaky, tmp_path):
    model = random_graph(seed, 12)
    nodes = joined_pair(model, seed) if "fused" in flaky else pick(model, seed)
    # These draws start with a failure and soon pass: a fault that never shows, or always does, is no flaky one.
    (tmp_path / "python-0.count").write_bytes(b"." * (3, 5, 13)[seed])
    report = run(model, INPUTS, [{"effect": "shift", "nodes": nodes, **flaky}])
    (finding,) = report.findings
    assert_exact(report, finding, nodes, "mismatch")
    assert 0.2 < finding.failure_rate < 1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("second", [{"effect": "zero"}, {"effect": "build_error", "message": "no"}, None], ids=str)
def test_two_at_once(run, seed, second):
    model = random_graph(seed)
    pair = joined_pair(model, seed)
    first, other = [name for name in pick(model, seed + 7, 4) if name not in pair][:2]
    fault = {**second, "nodes": [other]} if second else {"effect": "nan", "nodes": pair, "fused": True}
    report = run(model, INPUTS, [{"effect": "shift", "nodes": [first]}, fault])
    wanted = sorted([[first], fault["nodes"]], key=lambda names: int(names[-1][1:]))
    if fault["effect"] == "build_error":
        wanted = [fault["nodes"], [first]]
    assert [[node.name for node in finding.nodes] for finding in report.findings] == wanted
    assert all(finding.verified for finding in report.findings)


def test_a_reduction_never_slips_to_another_error(run):
    faults = [
        {"effect": "build_error", "nodes": ["n8", "n9"], "message": "the kernel has an unsupported stride"},
        {"effect": "build_error", "nodes": ["n2"], "message": "the kernel has an unsupported layout"},
    ]
    report = run(chain(12), None, faults)
    found = [([node.name for node in finding.nodes], finding.message) for finding in report.findings]
    assert found == [(fault["nodes"], fault["message"]) for fault in faults]


def layers(count):
    body = "".join(f"m{i} = MatMul(a{i}, w) s{i} = Softsign(m{i}) a{i + 1} = Add(s{i}, a{i})\n" for i in range(count))
    return parse(f"g (float[4, 8] a0) => (float[4, 8] a{count}) {{ {body} }}", w=normal(8, 8, scale=0.2))


@pytest.mark.parametrize(
    "fault",
    [
        {"effect": "shift", "ops": ["Softsign"]},
        {"effect": "shift", "ops": ["MatMul", "Softsign"], "fused": True},
        {"effect": "build_error", "ops": ["Softsign"], "message": "no"},
    ],
    ids=str,
)
def test_the_same_fault_in_24_layers_is_one_finding(run, fault):
    report = run(layers(24), None, [fault])
    (finding,) = report.findings
    assert [node.name for node in (finding.cause, *finding.also)] == [f"s{index}" for index in range(24)]
    assert report.probes < 55


def test_a_nan_does_not_hide_the_faults_after_it(run):
    faults = [{"effect": "nan", "ops": ["Add"]}, {"effect": "shift", "nodes": ["n7"]}]
    found = [[node.name for node in (item.cause, *item.also)] for item in run(chain(10), None, faults).findings]
    assert found == [["n0", "n3", "n6", "n9"], ["n7"]]


@pytest.mark.parametrize("nodes", [["b"], ["a", "b"]])
def test_a_wrong_shape_that_fails_the_run_later_is_the_cause(run, nodes):
    model = parse("g (float[N, 8] x) => (float[?, 8] y) { a = Neg(x) b = Abs(a) y = Add(b, x) }")
    (finding,) = run(model, INPUTS, [{"effect": "shape", "nodes": nodes, "fused": True, "dynamic": True}]).findings
    assert (finding.kind, finding.cause.name, finding.symptom.name, finding.verified) == ("run_error", "b", "y", True)


def test_a_hidden_fault_takes_a_logarithmic_number_of_builds(run):
    report = run(chain(1000), None, [{"effect": "shift", "nodes": ["n499", "n500"], "fused": True}])
    assert_exact(report, report.findings[0], ["n499", "n500"], "mismatch")
    assert report.probes < 55


def test_a_wrong_shape(run):
    model = parse("g (float[4, 8] x) => (float[?, 8] y) { a = Neg(x) b = Abs(a) y = Sqrt(b) }")
    report = run(model, INPUTS, [{"effect": "shape", "nodes": ["b"]}])
    assert_exact(report, report.findings[0], ["b"], "shape")
    assert "8x8 instead of 4x8" in report.summary


def test_an_error_that_never_reaches_an_output_is_no_finding(run):
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { a = Exp(x) sign = Sign(a) y = Mul(sign, x) }")
    report = run(model, INPUTS, [{"effect": "shift", "nodes": ["a"]}])
    assert (report.verdict, report.rows[0].status) == ("agree", "suspect")
    assert "'a' (Exp) differs beyond rounding" in report.notices[0]


@pytest.mark.parametrize("effect", ["oom", "kill"])
def test_the_machine_is_never_a_nodes_fault(run, effect):
    report = run(chain(6), None, [{"effect": effect, "nodes": ["n3"]}])
    assert (report.verdict, report.findings, report.exit_status) == ("inconclusive", [], 3)
    assert "memory" in report.summary


def test_a_backend_that_fails_on_anything_blames_no_node(run):
    faults = [{"effect": "build_error", "ops": [op], "message": "bad install"} for op in ("Add", "Relu", "Identity")]
    report = run(chain(6), None, faults)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "bad install" in report.summary


def test_tolerances_override_the_envelope(run):
    fault = [{"effect": "shift", "nodes": ["n3"], "by": 0.01}]
    assert run(chain(6), None, fault).verdict == "fault"
    assert run(chain(6), None, fault, atol=0.02).verdict == "agree"
    assert run(chain(6), None, fault, atol=0.005, rtol=1e-6).findings[0].cause.name == "n3"


def test_static_shapes_unless_the_fault_needs_dynamic_ones(run):
    model = parse(
        """g (float[N, 8] x) => (float[N, 8] y) {
            a = Neg(x)  size = Shape(a)  flat = Flatten<axis = 0>(a)  b = Reshape(flat, size)  c = Tanh(b)  y = Abs(c)
        }"""
    )
    shapes = {"min_shapes": "x:1x8", "opt_shapes": "x:2x8", "max_shapes": "x:6x8"}
    for dynamic in (False, True):
        report = run(model, INPUTS, [{"effect": "shift", "nodes": ["c"], "dynamic": dynamic}], **shapes)
        assert_exact(report, report.findings[0], ["c"], "mismatch")
        (info,) = onnx.load(report.directory / report.findings[0].repro).graph.input
        assert [dim.dim_value for dim in info.type.tensor_type.shape.dim] == [0 if dynamic else 4, 8]
    config = (report.directory / "finding-1" / "repro.json").read_text()
    assert '"b":[[1,8],[2,8],[6,8]]' in "".join(config.split())


def test_the_repro_has_the_real_values_at_the_cut(run):
    report = run(chain(3), {"x": normal(2, 8)}, [{"effect": "shift", "nodes": ["n2"]}])
    folder, right = report.directory / "finding-1", -(normal(2, 8) + normal(8, seed=1))
    np.testing.assert_array_equal(np.load(folder / "inputs.npz")["t1"], right)
    np.testing.assert_array_equal(np.load(folder / "expected.npz")["t2"], right)
    np.testing.assert_array_equal(np.load(folder / "actual.npz")["t2"], right + 0.5)


def test_unnamed_and_unsorted_nodes(run):
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { y = Abs(b) b = Softsign(a) a = Neg(x) }")
    for node in model.graph.node:
        node.name = ""
    report = run(model, INPUTS, [{"effect": "zero", "ops": ["Softsign"]}])
    cause = report.findings[0].cause
    assert (cause.name, cause.outputs) == ("Softsign_1", ["b"])
    assert [row.op_type for row in report.rows] == ["Neg", "Softsign", "Abs"]


@pytest.mark.parametrize(
    ("node", "inputs", "weights"),
    [
        ("Conv<pads = [1, 1, 1, 1]>(x, w)", (8, 48, 56, 56), {"w": normal(96, 48, 3, 3)}),
        ("Conv<group = 64>(x, w)", (2, 64, 33, 33), {"w": normal(64, 1, 3, 3)}),
        ("LSTM<hidden_size = 64>(x, w, r)", (50, 6, 100), {"w": normal(1, 256, 100), "r": normal(1, 256, 64)}),
        ("Reshape(x, shape)", (32, 100, 48), {"shape": np.array([32, 100, 2, 24])}),
        ("Gather(x, at)", (5000, 64), {"at": np.arange(0, 5000, 50)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_are_shrunk(run, node, inputs, weights):
    model = parse(f"g (float{list(inputs)} x) => (float y) {{ y = {node} }}", **weights)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    report = run(model, None, [{"effect": "zero", "nodes": ["y"]}])
    assert_exact(report, report.findings[0], ["y"], "zero")
    assert sum((report.directory / "finding-1" / name).stat().st_size for name in ("repro.onnx", "inputs.npz")) < 10_000


def test_quantize_pairs_stay_with_their_operator(run):
    model = parse(
        """g (float[4, 8] x) => (float[4, 8] y) {
            a = Neg(x)  q1 = QuantizeLinear(a, step, zero)  d1 = DequantizeLinear(q1, step, zero)
            op = Softsign(d1)
            q2 = QuantizeLinear(op, step, zero)  d2 = DequantizeLinear(q2, step, zero)  y = Abs(d2)
        }""",
        step=np.float32(0.03),
        zero=np.int8(0),
    )
    assert run(model, INPUTS, int8=True).verdict == "agree"
    report = run(model, INPUTS, [{"effect": "shift", "nodes": ["op"]}], int8=True)
    assert_exact(report, report.findings[0], ["q1", "d1", "op", "q2", "d2"], "mismatch")
    assert report.findings[0].cause.name == "op"


def test_a_misreading_that_makes_a_node_invalid_is_passed_over(run):
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { whole = Cast<to = 6>(x)  y = Cast<to = 1>(whole) }")
    report = run(model, INPUTS, [{"effect": "shift", "nodes": ["y"]}])
    assert_exact(report, report.findings[0], ["y"], "mismatch")
    assert "as if" not in report.summary


def test_a_misreading_that_omits_a_last_input_does_not_crash_the_reference(run):
    model = parse("g (float[2, 8, 1] x) => (float[2, 8, 2] y) { y = DFT(x, , axis) }", 20, axis=np.int64(1))
    report = run(model, None, [{"effect": "shift", "nodes": ["y"]}])
    assert_exact(report, report.findings[0], ["y"], "mismatch")


def test_the_operator_of_the_control_model_can_be_the_cause(run):
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { a = Neg(x)  b = Relu(a)  y = Sin(b) }")
    report = run(model, INPUTS, [{"effect": "crash", "ops": ["Relu"]}])
    assert_exact(report, report.findings[0], ["b"], "crash")


def test_the_kind_is_the_models_own_where_a_cut_goes_wrong_in_another_way(run):
    pair = {"nodes": ["n3", "n4"], "fused": True}
    report = run(
        chain(9),
        None,
        [{"effect": "shift", "by": 0.01, "least_nodes": 9, **pair}, {"effect": "zero", "most_nodes": 8, **pair}],
    )
    assert (report.findings[0].kind, report.findings[0].verified) == ("mismatch", True)
    assert "gives zeros" in report.summary


@pytest.mark.parametrize(("effect", "kind"), [("shift", "mismatch"), ("crash", "crash")])
def test_overlapped_builds_give_the_same_answer(run, monkeypatch, effect, kind):
    force_overlap(monkeypatch)
    report = run(random_graph(1, 12), INPUTS, [{"effect": effect, "nodes": ["n7"]}])
    (finding,) = report.findings
    assert_exact(report, finding, ["n7"], kind)


def test_outputs_along_the_way_spare_most_of_a_bisection(run):
    fault = [{"effect": "shift", "nodes": ["n150", "n151"], "fused": True}]
    plain, tapped = chain(240), chain(240)
    tapped.graph.output.extend(helper.make_tensor_value_info(f"t{at}", 1, [2, 8]) for at in range(5, 239, 6))
    reports = [run(model, None, fault) for model in (plain, tapped)]
    assert [[node.name for node in report.findings[0].nodes] for report in reports] == [["n150", "n151"]] * 2
    assert reports[1].probes <= reports[0].probes - 6
