"""--expected with inner tensors and in real fp16, and the part of `check_export` that needs no PyTorch."""

import numpy as np
import pytest
from conftest import bisect
from graphs import normal, parse

from bisect_trt import InputError
from bisect_trt.data.eager import Call, Eager
from bisect_trt.model.load import load_model

X, W = normal(4, 8), normal(8, 8, seed=1, scale=0.4)
TEXT = "g (float[4, 8] x) => (float[4, 8] y) { h = MatMul(x, w)  s = Mul(h, gain)  a = Tanh(s)  y = MatMul(a, w) }"
MODULES = {"h": "block.linear", "s": "block.scale", "a": "block.act", "y": "head"}


def export(gain):
    model = parse(TEXT, w=W, gain=np.float32(gain))
    for node in model.graph.node:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", MODULES[node.name], node.name]))
    return model


def framework(gain=2):
    h = X @ W
    return {"h": h, "s": h * gain, "a": np.tanh(h * gain), "y": np.tanh(h * gain) @ W}


@pytest.mark.parametrize(
    "names", [{}, MODULES | {"y": "y"}, {"h": "t0", "s": "t1", "a": "t2", "y": "t3"}], ids=["onnx", "modules", "other"]
)
def test_the_first_node_that_leaves_the_inner_tensors_is_named(run, tmp_path, names):
    np.savez(tmp_path / "e.npz", **{names.get(name, name): array for name, array in framework().items()})
    report = run(export(2), {"x": X}, expected=tmp_path / "e.npz")
    assert report.verdict == "agree" and "Matched 4 of the 4 given tensors" in " ".join(report.notices)
    report = run(export(2.1), {"x": X}, expected=tmp_path / "e.npz")
    assert (report.verdict, [found.kind for found in report.diagnoses]) == ("fault", ["export"])
    assert f"at 's' (Mul) in `block.scale`: its result is 5.0e-02 off '{names.get('s', 's')}'" in report.summary


def test_a_modules_result_is_its_counterpart_though_the_next_relu_leaves_it_as_it_is(run):
    text = "g (float[4, 8] x) => (float[4, 8] y) { c = Cos(x)  r = Relu(c)  h = MatMul(r, w)  y = Relu(h) }"
    model, x = parse(text, w=W), np.abs(X) / 4
    for node, module in zip(model.graph.node, ("wave", "act", "linear", "last"), strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, node.name]))
    tensors = {"wave": np.sin(x), "linear": np.sin(x) @ W, "y": np.maximum(np.sin(x) @ W, 0)}
    summary = run(model, {"x": x}, expected=tensors).summary
    assert "at 'c' (Cos) in `wave`" in summary and "off 'wave'" in summary


def test_a_tensor_that_the_export_folded_away_is_no_fault(run):
    tensors = {"before": normal(4, 8, seed=5), **framework()}
    assert run(export(2), {"x": X}, expected=tensors).verdict == "agree"


def test_tensors_that_prove_nothing_give_no_agreement(run):
    assert run(export(2), {"x": X}, expected={"result": normal(4, 8, seed=5)}).verdict == "inconclusive"
    with pytest.raises(InputError, match="'result'"):
        run(export(2), {"x": X}, expected={"result": normal(3)})


@pytest.mark.parametrize(("size", "verdict"), [(1, "agree"), (1000, "fault")])
def test_an_export_that_overflows_in_real_fp16_is_not_sound(run, size, verdict):
    model = parse(
        """g (float[4, 8] x) => (float[4, 8] y) {
            h = Cast<to = 10>(x)  p = Mul(h, h)  m = ReduceMean<axes = [-1]>(p)  s = Sqrt(m)  d = Div(h, s)
            y = Cast<to = 1>(d)
        }"""
    )
    report = run(model, {"x": X * size}, expected={"y": X / np.sqrt((X * X).mean(-1, keepdims=True))})
    assert report.verdict == verdict and ("overflows fp16 at 'p'" in report.summary) == (verdict == "fault")


def recorded(labels):
    tensors = framework()
    call = Call([("unused", normal(3)), ("image", X)], [tensors["y"]])
    for name, (module, label) in labels.items():
        call.add(module, label, tensors[name])
    return call


@pytest.mark.parametrize(
    ("made_in", "culprit"), [("block.scale", "block.scale"), ("block.other_branch", "block"), ("block", "block")]
)
def test_the_module_that_an_export_does_not_reproduce_is_named(saved, tmp_path, made_in, culprit):
    call = recorded({name: (module, module) for name, module in (MODULES | {"s": made_in}).items()})
    reports = []
    for gain in (2, 3):
        model = saved(export(gain))
        feeds = call.feeds(load_model(model))
        reports.append(bisect(model, feeds, tmp_path / str(gain), None, None, "diff", Eager([call])))
    assert reports[0].verdict == "agree" and "Matched 5 of the 5" in reports[0].notices[-1]
    (finding,) = reports[1].findings
    assert (finding.cause.name, finding.cause.module, finding.counterpart) == ("s", culprit, made_in)
    assert finding.verified and f"does not reproduce `{culprit}`" in reports[1].summary


def test_a_module_that_does_not_fit_the_export_is_refused(saved):
    graph = load_model(saved(export(2)))
    with pytest.raises(InputError, match=r"takes 'x'.* 3, 5"):
        Call([("a", normal(3)), ("b", normal(5))]).feeds(graph)
    with pytest.raises(InputError, match=r"gives 'y'.* none"):
        Call([("x", X)]).tensors(graph)


def test_a_tensor_is_not_taken_for_the_result_of_the_relu_after_it(run):
    text = "g (float[4, 8] x) => (float[4, 8] y) { h = MatMul(x, w)  a = Relu(h)  y = MatMul(a, v) }"
    tensors = {"linear": X @ W, "act": np.maximum(X @ W, 0), "y": np.maximum(X @ W, 0) @ W}
    model = parse(text, w=np.linalg.lstsq(X, tensors["act"] * 0.9, rcond=None)[0], v=W)
    assert "off 'linear'" in run(model, {"x": X}, expected=tensors).summary
