"""A seeded slice of benchmarks/planted_faults.py, and the rules by which it counts."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest
from conftest import bisect

from bisect_trt import NodeRef

sys.path.append(str(Path(__file__).resolve().parents[1] / "benchmarks"))

from planted_faults import MAKERS, Subject, draw, examine, measured, outcome_of, passes, table, visible_faults

# isort: split
from corruptions import corrupt_output, exposing
from visibility import Limits, run


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr("planted_faults.bisect", bisect)


def subjects(name, folder):
    return Subject.in_each_precision(folder / name, *MAKERS[name]())


def test_visible_faults_are_found(tmp_path):
    cases = [case for name in MAKERS for each in subjects(name, tmp_path) for case in visible_faults(each, 0, 2)]
    results = [examine(case) for case in cases]
    assert len(results) == 20
    assert passes(results), "\n".join([*(str(result) for result in results if not result.is_right), table(results)])


@pytest.mark.parametrize(
    ("name", "precision", "number"),
    [
        pytest.param("transformer", 1, 4, id="a masked score that turns infinite is no overflow of the mask"),
        pytest.param("quantized", 0, 1, id="an operator is not blamed for the repair of its quantised weight"),
    ],
)
def test_no_neighbour_shares_the_blame(name, precision, number, tmp_path):
    result = examine(draw(subjects(name, tmp_path)[precision], 311, number))
    assert result.outcome == "found", str(result)


@pytest.mark.parametrize("name", MAKERS)
def test_a_model_with_no_fault_agrees(name, tmp_path):
    for subject in subjects(name, tmp_path):
        result = examine(subject.healthy())
        assert result.outcome == "agree", str(result)


@pytest.mark.parametrize("name", MAKERS)
def test_rounding_is_not_visible_and_zeros_are(name, tmp_path):
    for subject in subjects(name, tmp_path):
        model, visibility = measured(subject)
        unoptimised = exposing(model, [info.name for info in model.graph.output]).run(None, visibility.feeds)
        assert not visibility.shows_in(unoptimised)
        assert visibility.shows_in([np.zeros_like(output) for output in unoptimised])


def test_an_id_names_one_fault(tmp_path):
    subject = subjects("detector", tmp_path)[1]
    for case in visible_faults(subject, 7, 3):
        assert draw(subject, *case.id.split("-")[2:]) == case


def test_an_index_that_noise_flips_is_not_visible():
    limits = Limits(np.array([0, 3]), [np.array([1, 3]), np.array([0, 3])], quantized=False)
    assert not limits.exceeded_by(np.array([1, 3]))
    assert limits.exceeded_by(np.array([0, 2]))
    assert limits.exceeded_by(np.array([0, 3, 3]))


@pytest.mark.parametrize("element_type", ["float", "float16", "int64", "int8"])
@pytest.mark.parametrize(
    ("corruption", "expected"),
    [
        ({"kind": "zeros"}, [[0, 0, 0], [0, 0, 0]]),
        ({"kind": "element", "at": 0.7, "by": 10}, [[1, 2, 3], [4, 15, 6]]),
        ({"kind": "plus_one"}, [[2, 3, 4], [5, 6, 7]]),
        ({"kind": "shifted"}, [[6, 1, 2], [3, 4, 5]]),
        ({"kind": "swapped", "perm": [1, 0]}, [[1, 4, 2], [5, 3, 6]]),
        ({"kind": "scale", "by": 2}, [[2, 4, 6], [8, 10, 12]]),
    ],
)
def test_each_kind_of_fault(element_type, corruption, expected):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g({element_type}[N,3] x) => ({element_type}[N,3] y) {{y=Identity(x)}}'
    )
    x = np.arange(1, 7, dtype="float32" if element_type == "float" else element_type).reshape(2, 3)
    corrupt_output(model, model.graph.node[0], {"slot": 0, **corruption})
    np.testing.assert_array_equal(run(model, {"x": x})[0], np.array(expected, x.dtype), strict=True)
    assert run(model, {"x": x[:0]})[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("planted", "cause", "listed", "outcome"),
    [
        ("q", "q", "", "found"),
        ("q", "d", "qd", "found"),
        ("q", "a", "aq", "found"),
        ("d", "b", "db", "found"),
        ("d", "b", "b", "other node"),
        ("d", "c", "dbc", "other node"),
        ("a", "q", "aq", "other node"),
        ("a", None, "a", "inconclusive"),
    ],
)
def test_which_blame_is_right(planted, cause, listed, outcome):
    graph = onnx.parser.parse_graph(
        "g() => () {a=Relu(x) q=QuantizeLinear(a,s) d=DequantizeLinear(q,s) b=Conv(d,w) c=Relu(b)}"
    )
    for node in graph.node:
        node.name = node.output[0]
    finding = SimpleNamespace(cause=cause and NodeRef(cause, ""), nodes=[NodeRef(name, "") for name in listed])
    report = SimpleNamespace(verdict="fault", findings=[finding])
    assert outcome_of(report, onnx.ModelProto(graph=graph), planted) == outcome
