"""A saved model keeps what the user's has beside its nodes: its metadata, and its inputs with defaults."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import normal, parse

from bisect_trt import InputError
from bisect_trt.config.build import BuildConfig
from bisect_trt.data.dataset import Dataset
from bisect_trt.data.load import find_inputs
from bisect_trt.model.build_config import fit_config, for_graph
from bisect_trt.model.graph import Graph
from bisect_trt.model.save import lost_defaults, save_model, to_model
from bisect_trt.model.spec import TensorSpec

X = normal(2, 4)


def scaled():
    model = parse("detector (float k, float[2, 4] x) => (float[2, 4] y) { y = Mul(x, k) }", k=np.float32(2))
    model.doc_string, model.domain, model.model_version, model.producer_name = "text", "org.zoo", 7, "pytorch"
    model.graph.doc_string = model.graph.input[0].doc_string = "more text"
    model.graph.metadata_props.add(key="layout", value="NCHW")
    onnx.helper.set_model_props(model, {"stride": "32"})
    return model


def dataset(samples, **keywords):
    graph = Graph.of_model(scaled())
    specs, defaults = (list(map(TensorSpec.of, infos)) for infos in (graph.inputs, graph.defaults.values()))
    return Dataset(graph, "m.onnx", find_inputs(samples, specs, defaults=defaults), [{}] * 3, **keywords)


def test_a_model_is_saved_as_it_was_read():
    graph = Graph.of_model(scaled())
    assert to_model(graph) == scaled()
    bare = to_model(graph.without_metadata())
    assert (bare.doc_string, list(bare.metadata_props), bare.graph.name) == ("", [], "graph")
    assert [info.name for info in bare.graph.input] == ["k", "x"]


def test_the_weights_of_ir_version_3_are_no_inputs():
    model = scaled()
    model.ir_version = 3
    assert [info.name for info in to_model(Graph.of_model(model)).graph.input] == ["x"]


def test_a_default_that_a_repair_changed_is_named_and_not_listed():
    graph = Graph.of_model(scaled())
    narrowed = dataclasses.replace(graph, weights={"k": np.array(2, np.float16)})
    assert lost_defaults(graph, graph) == []
    assert "'k'" in lost_defaults(graph, narrowed)[0]
    assert [info.name for info in to_model(narrowed).graph.input] == ["x"]


def test_a_value_for_a_default_is_fed_and_the_default_is_still_saved(tmp_path):
    cases = dataset([{"x": X, "k": np.float32(3)}, {"x": X}])
    assert ([case.feeds["k"] for case in cases], cases.notices) == ([3, 2], [[], []])
    save_model(cases.graph, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert (session.run(None, {"x": X})[0] == 2 * X).all()
    assert (session.run(None, cases[0].feeds)[0] == 3 * X).all()


def test_tensorrt_cannot_be_fed_another_value_than_the_default():
    assert list(dataset([{"x": X, "k": np.float32(2)}], fixes_defaults=True)[0].feeds) == ["x"]
    with pytest.raises(InputError, match="into a constant"):
        dataset([{"x": X}, {"x": X, "k": np.float32(3)}], fixes_defaults=True)


def test_only_a_graph_with_quantisers_is_built_with_int8():
    plain, int8 = Graph.of_model(scaled()), BuildConfig(int8=True)
    text = "g (float[4] x) => (float[4] y) { q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s) }"
    quantized = Graph.of_model(parse(text, s=np.float32(1)))
    assert [for_graph(int8, graph).int8 for graph in (plain, quantized)] == [False, True]
    assert fit_config(int8, plain, True, calibrates=True)[0].int8
    with pytest.raises(InputError, match="precision MODEL --int8"):
        fit_config(int8, plain, True)


@pytest.mark.parametrize("given", [{}, {"k": np.int64(5)}], ids=["default", "fed"])
def test_a_workaround_keeps_the_metadata_and_the_default(run, given):
    model = parse("g (int64[4, 8] x, int64 k) => (int64[4, 8] y) { y = Mod(x, k) }", k=np.int64(7))
    onnx.helper.set_model_props(model, {"stride": "32"})
    x = np.arange(32).reshape(4, 8)
    report = run(model, {"x": x, **given}, [{"effect": "zero", "ops": ["Mod"]}], workaround=True)
    assert (report.findings[0].verified, report.workaround.verified) == (True, True)
    session = onnxruntime.InferenceSession(report.directory / report.workaround.model)
    assert session.get_modelmeta().custom_metadata_map == {"stride": "32"}
    assert (session.run(None, {"x": x})[0] == x % 7).all()
    assert (session.run(None, {"x": x, "k": np.array(3)})[0] == x % 3).all()
