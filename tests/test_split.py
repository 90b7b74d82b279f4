"""A split model runs as much as it can in engines, and its script gives the original's outputs on unseen data."""

import contextlib
import json
import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import normal, parse
from rewriting import results

from bisect_trt import Options
from bisect_trt.api import bisect_with
from bisect_trt.probe.variant import Variant
from bisect_trt.run.session import Session
from bisect_trt.studies.workaround.split import split_workaround

W = {"w": normal(4, 4, seed=1), "zero": np.float32(0)}


@pytest.fixture
def split(tmp_path, saved, planted):
    """Splits a model around the nodes of these names. Returns the workaround, and the operators of each part."""

    def call(model, names, inputs=None, faults=(), **options):
        options = Options(**{"backend": "ort:cpu", "python": planted(*faults) if faults else None, **options})

        def study(session, bench, samples):
            graph = samples[0].graph
            left_out = [node for node in graph.nodes if node.name in names]
            yield split_workaround(
                bench, Variant(graph, bench.config), left_out, samples, tmp_path / "out", options.build_only
            )

        def execute(task, progress):
            with contextlib.closing(Session(task, progress)) as session:
                return session.execute(study)

        found = bisect_with(execute, saved(model), inputs, tmp_path / "out", options).workaround
        parts = [(part.runs_on, onnx.load(tmp_path / "out" / part.model)) for part in found.parts]
        for _, part in parts:
            onnx.checker.check_model(part, full_check=True)
        return found, [(side[0], " ".join(node.op_type for node in part.graph.node)) for side, part in parts]

    return call


@pytest.fixture
def assert_same(tmp_path):
    def check(model, **feeds):
        chain = runpy.run_path(str(tmp_path / "out" / "run_parts.py"))["SplitModel"](engines=False)
        for got, expected in zip(chain(feeds).values(), results(model, feeds), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)

    return check


def test_branches_share_their_parts(split, assert_same):
    text = """g (float[2, 4] x) => (float[2, 4] y, float[2, 4] early) { a = MatMul(x, w)  b = Sin(a)  c = Neg(b)
        early = Relu(x)  d = Sin(early)  e = MatMul(d, w)  y = Add(c, e) }"""
    found, parts = split(model := parse(text, **W), ["b", "d"])
    assert parts == [("t", "MatMul Relu"), ("o", "Sin Sin"), ("t", "Neg MatMul Add")]
    assert (found.verified, found.checked, found.model) == (True, "run", None)
    assert "trt_op_types_to_exclude=Sin " in found.changes[-1]
    assert_same(model, x=normal(2, 4, seed=5))


def test_a_size_that_depends_on_the_data_stays_dynamic(split, assert_same):
    text = """g (float[6, 4] x) => (float[?, 4] y, int64[2] size) { a = MatMul(x, w)
        m = ReduceMin<axes = [1], keepdims = 0>(a)  big = Greater(m, limit)  at = NonZero(big)  rows = Transpose(at)
        picked = GatherND(a, rows)  size = Shape(picked)  h = MatMul(picked, w)  y = Relu(h) }"""
    _, parts = split(model := parse(text, limit=np.float32(-2), **W), ["at"], {"x": normal(6, 4)})
    assert parts == [
        ("t", "MatMul ReduceMin Greater"),
        ("o", "NonZero Transpose GatherND Shape"),
        ("t", "MatMul Relu"),
    ]
    for scale in (0, 1, 100):
        assert_same(model, x=normal(6, 4, seed=3, scale=scale))


def test_shape_arithmetic_is_copied_and_not_passed(split, assert_same):
    text = """g (float[N, 4] x) => (float[N, 4] y) { s = Shape(x)  a = Flatten<axis = 0>(x)  b = Sin(a)
        y = Reshape(b, s) }"""
    _, parts = split(model := parse(text), ["b"], {"x": normal(2, 4)}, min_shapes="x:1x4", max_shapes="x:5x4")
    assert parts == [("t", "Flatten"), ("o", "Sin"), ("t", "Shape Reshape")]
    assert_same(model, x=normal(9, 4))


def test_no_sequence_or_foreign_type_reaches_an_engine(split, assert_same):
    text = """g (float[2, 4] x) => (float[4] y) { a = Relu(x)  wide = Cast<to = 11>(a)  b = Sin(wide)
        items = SplitToSequence<keepdims = 0>(b)  item = SequenceAt(items, first)  c = Cast<to = 1>(item)
        y = Neg(c) }"""
    _, parts = split(model := parse(text, first=np.int64(0)), ["b"])
    assert parts == [("t", "Relu"), ("o", "Cast Sin SplitToSequence SequenceAt Cast"), ("t", "Neg")]
    assert_same(model, x=normal(2, 4, seed=5))


@pytest.mark.parametrize("effect", ["build_error", "zero"])
def test_a_node_that_still_fails_moves_out(split, effect):
    text = "g (float[2, 4] x) => (float[2, 4] y) { a = MatMul(x, w)  b = Tanh(a)  c = Neg(b)  d = Exp(c)  y = Sin(d) }"
    found, parts = split(parse(text, **W), ["y"], faults=[{"effect": effect, "nodes": ["c"], "message": "no"}])
    assert parts == [("t", "MatMul Tanh"), ("o", "Neg"), ("t", "Exp"), ("o", "Sin")]
    assert found.verified
    assert "'c'" in found.tried[0]


def test_it_says_when_nothing_is_left_for_tensorrt(split, assert_same):
    found, parts = split(model := parse("g (float[4, 4] x) => (float y) { y = Det(x) }"), ["y"])
    assert parts == [("o", "Det")]
    assert found.changes[0].startswith("No part is left for TensorRT")
    assert_same(model, x=normal(4, 4))


@pytest.mark.usefixtures("rtx")
def test_the_script_builds_the_engines_of_tensorrt_rtx(split, tmp_path):
    text = """g (float[N, 4, 4] x) => (float[N] y) { a = MatMul(x, w)  b = Det(a)  c = Neg(b)  y = Exp(c) }"""
    found, parts = split(
        parse(text, **W), [], {"x": normal(2, 4, 4)}, backend="tensorrt-rtx", build_only=True, max_shapes="x:5x4x4"
    )
    assert parts == [("t", "MatMul"), ("o", "Det"), ("t", "Neg Exp")]
    assert (found.verified, found.checked) == (True, "build")
    assert json.loads((tmp_path / "out" / "parts.json").read_text())["parts"][2]["profile"] == {"b": [[2], [2], [5]]}
    code = (
        "import json, numpy, run_parts; engine = run_parts.Engine(json.load(open('parts.json'))['parts'][2]); "
        "assert engine.widen({'b': numpy.zeros(7)}) and not engine.widen({'b': numpy.zeros(6)}); engine.build()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "out", check=True)
    assert (tmp_path / "out" / "part-3.engine").stat().st_size
