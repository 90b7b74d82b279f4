"""Faults inside If, Loop, Scan and local functions, and the reference's own walk through them."""

import numpy as np
import onnxruntime
import pytest
from faults import repro_nodes
from graphs import normal, parse

from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.reference.walk import Reference

BRANCH = """If(flag) <
    then_branch = t () => (float[4, 8] taken) { e = Add({0}, a) inner = Softsign(e) taken = Neg(inner) },
    else_branch = f () => (float[4, 8] other) { other = Abs(a) }>"""
CONTAINERS = {
    "if": (f"outer = {BRANCH.replace('{0}', 'x')}", ["outer"]),
    "loop": (
        """outer = Loop(trips, flag, a) <body = b (int64 i, bool go, float[4, 8] s) => (bool on, float[4, 8] next) {
            on = Identity(go) e = Add(s, a) inner = Softsign(e) next = Neg(inner) }>""",
        ["outer"],
    ),
    "scan": (
        """outer = Scan(a) <num_scan_inputs = 1, scan_input_directions = [1], body = b (float[8] row)
            => (float[8] out) {
            e = Exp(row) inner = Softsign(e) out = Neg(inner) }>""",
        ["outer"],
    ),
    "function": ("outer = local.Block<slope = 0.3>(a)", ["outer"]),
    "nested": (
        f"""outer = Loop(trips, flag, a) <body = b (int64 i, bool go, float[4, 8] s) => (bool on, float[4, 8] next) {{
            on = Identity(go) next = {BRANCH.replace("{0}", "s")} }}>""",
        ["outer", "next"],
    ),
}
FUNCTION = """<domain: "local", opset_import: ["" : 17]>
Block <slope> (p) => (r) { e = LeakyRelu<alpha: float = @slope>(p) inner = Softsign(e) r = Neg(inner) }"""
INPUTS = {"x": normal(4, 8), "flag": np.array(True)}


def model_with(node):
    text = f"g (float[4, 8] x, bool flag) => (float[4, 8] y) {{ a = Tanh(x) {node} y = Mul(outer, a) }}\n{FUNCTION}"
    model = parse(text, domains=["local"], trips=np.array(3))
    if "local." not in node:
        del model.functions[:]
    return model


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_reference_matches_onnx_runtime(name):
    model = model_with(CONTAINERS[name][0])
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, INPUTS)
    got = Reference("cpu", Clock()).outputs(Case(Graph.of_model(model), INPUTS))
    np.testing.assert_allclose(got["y"].data, wanted, rtol=1e-5)


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("effect", ["shift", "build_error"])
def test_the_inner_node_is_named_and_lifted_out(run, name, effect):
    node, path = CONTAINERS[name]
    report = run(model_with(node), INPUTS, [{"effect": effect, "ops": ["Softsign"], "message": "no"}])
    (finding,) = report.findings
    assert (finding.cause.name, finding.cause.path, finding.verified) == ("inner", path, True)
    assert [node.op_type for node in repro_nodes(report.directory / finding.repro)] == ["Softsign"]
    assert [row.name for row in report.rows if row.status == "cause"] == ["outer"]


def test_a_fault_that_needs_its_loop_keeps_a_trimmed_body(run):
    fault = {"effect": "shift", "ops": ["Softsign"], "inside": True}
    report = run(model_with(CONTAINERS["loop"][0]), INPUTS, [fault])
    (finding,) = report.findings
    assert (finding.cause.name, finding.cause.path, finding.verified) == ("inner", ["outer"], True)
    operators = {node.op_type for node in repro_nodes(report.directory / finding.repro)}
    assert operators == {"Loop", "Softsign", "Identity"}


@pytest.mark.parametrize("name", ["if", "loop", "function"])
def test_the_real_parser_rejects_an_inner_node(run, rtx, name):
    model = model_with(CONTAINERS[name][0].replace("Softsign", "Mystery"))
    for node in model.functions[0].node if model.functions else ():
        node.op_type = node.op_type.replace("Softsign", "Mystery")
    report = run(model, INPUTS, backend="tensorrt-rtx")
    (finding,) = report.findings
    assert (finding.kind, finding.cause.name, finding.cause.path) == ("parse_error", "inner", ["outer"])
    assert finding.verified
