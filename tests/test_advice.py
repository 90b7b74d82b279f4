"""What a finding is called, and the next step that it gives."""

import pytest
from graphs import normal, parse

from bisect_trt.backends.result import Result
from bisect_trt.compare.judgement import Judgement
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.probe.failure import Failure
from bisect_trt.probe.fault import Fault
from bisect_trt.probe.outcome import Probe
from bisect_trt.studies.advice import advise


def fault(operator, kind, message="", narrowed=True):
    graph = Graph.of_model(parse(f"g (float[2] x) => (float[2] y) {{ a = {operator}(x)  y = Neg(a) }}"))
    judgements = {"y": Judgement(kind, 40.0, 0.25)} if kind == "mismatch" else {}
    probe = Probe(Case(graph, {"x": normal(2)}), Result(kind), Failure(kind, message), judgements=judgements)
    return Fault(probe, probe.case, graph.nodes[0] if narrowed else None)


@pytest.mark.parametrize("operator", ["com.microsoft.FastGelu", "SimplifiedLayerNormalization"])
def test_a_fused_operator_needs_no_plugin(operator):
    advice = advise(fault(operator, "parse_error", "Plugin not found"), "TensorRT")
    assert advice.category == "unsupported"
    assert "ONNX Runtime's own" in advice.text
    assert "--plugins" not in advice.text
    assert "--plugins" in advise(fault("mine.Warp", "parse_error", "Plugin not found"), "TensorRT").text


@pytest.mark.parametrize(("kind", "extent"), [("mismatch", "off the reference by 2.5e-01"), ("crash", "2 nodes fail")])
def test_a_group_that_was_not_narrowed_is_not_called_a_bug(kind, extent):
    advice = advise(fault("Relu", kind, narrowed=False), "TensorRT")
    assert advice.category is None
    assert extent in advice.text


@pytest.mark.parametrize("operator", ["Relu", "NonZero", "TopK", "com.microsoft.Gelu"])
@pytest.mark.parametrize("message", ["not supported", "shape tensor", "API Usage Error 3840", "Internal Error"])
def test_a_flag_that_was_given_is_not_advised(operator, message):
    found = fault(operator, "build_error", message)
    assert "--workaround" in advise(found, "TensorRT").text
    assert "--workaround" not in advise(found, "TensorRT", workaround=True).text
