"""How a plan is proved and corrected on a builder that picks types itself, played by a stand-in."""

import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnx
import pytest
from graphs import normal, parse
from onnx.reference import ReferenceEvaluator
from test_precision import norm, sentences

from bisect_trt import Report
from bisect_trt.backends.result import Result
from bisect_trt.backends.tensorrt import TensorRT
from bisect_trt.compare.accuracy import Budget
from bisect_trt.config.build import BuildConfig
from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.graph import Graph
from bisect_trt.model.precision import MixedPrecision, to_half
from bisect_trt.model.save import to_model
from bisect_trt.model.values import FLOAT16
from bisect_trt.probe.bench import Bench, precision_of
from bisect_trt.probe.comparison import Judge
from bisect_trt.probe.sides import ReferenceSide
from bisect_trt.reference.walk import Reference
from bisect_trt.run.ledger import Ledger
from bisect_trt.studies.precision.engines import Engines
from bisect_trt.studies.precision.setup import simulate
from bisect_trt.studies.precision.study import PrecisionStudy

STRONG_TYPING = "NetworkDefinitionCreationFlag.STRONGLY_TYPED"


class WeaklyTyped:
    """A builder whose plans are `loss` times further off than in true fp16, with engines of a given size.

    `pinned_size` is that of an engine whose flags hold layers in fp16, and None if such a build fails.
    If it `forgets`, a plan gives zeros from its second inference on.
    """

    runtime, kind = TensorRT("8.6.0", members=["BuilderFlag.FP16"]), TensorRT

    def __init__(self, loss=1, half_size=2**22, pinned_size=None, half_latency=1e-3, forgets=False):
        self.loss, self.half_size, self.pinned_size, self.half_latency = loss, half_size, pinned_size, half_latency
        self.builds, self._kept, self.forgets = [], {}, forgets

    def layers_of(self, graph, config, nodes):
        return [*nodes, "root1_0"]

    def start(self, request):
        return SimpleNamespace(done=lambda: True, result=self.run(request))

    def run(self, request):
        (feeds,) = request.samples
        graph, config = request.graph, request.config
        types = config.layer_precisions or {}
        if self._kept.get(request.slot) != (graph, config):
            self._kept[request.slot] = graph, config
            self.builds.append("pinned" if "fp16" in types.values() else "plan" if types else "plain")
        size = self.pinned_size if "fp16" in types.values() else self.half_size if config.fp16 else 2**23
        if size is None:
            return Result("build_error", "No implementation obeys the constraints.")
        exact = MixedPrecision(graph, FLOAT16)
        graphs = exact.convert(exact.nodes), to_half(graph, keep=[name for name in types if types[name] == "fp32"])
        with np.errstate(all="ignore"):
            right, rounded = (ReferenceEvaluator(to_model(item)).run(None, feeds)[0] for item in graphs)
        loss = self.loss if config.layer_precisions else 1
        outputs = {"y": right + loss * (rounded - right) if config.fp16 else right}
        later = [({"y": 0 * right}, 3)] if self.forgets and types else []
        return Result(
            "ran",
            variants=[(outputs, 1), *later],
            engine_bytes=size,
            latency=self.half_latency if config.fp16 else 2e-3,
        )


def on_weakly_typed(builder, budget, tmp_path, model=None):
    nodes = f"a = MatMul(unit0, up)  m = MatMul(a, down) {norm(1, 'm')} y = Tanh(unit1)"
    text = f"g (float[4, 32] unit0) => (float[4, 32] y) {{ {nodes} }}"
    weights = {"up": normal(32, 2**15, scale=0.2), "down": normal(2**15, 32, seed=1, scale=10)}
    cases = [Case(Graph.of_model(model or parse(text, two=np.float32(2), **weights)), sentences(1)[0])]
    config = BuildConfig(fp16=True, tf32=False)
    judge = Judge(Reference("cpu", Clock()), precision_of(config, TensorRT))
    bench = Bench(ReferenceSide(judge.rounding), builder, judge, config, tmp_path, 2**30)
    report, repairs = Report("inconclusive", "", tmp_path), simulate(bench, cases, Budget.parse([budget]), None)
    ledger = Ledger(report, lambda: None)
    for event in PrecisionStudy(bench, repairs, Engines(bench, repairs.simulation, False), tmp_path).run(["0"]):
        ledger.take(event)
    return report


@pytest.mark.parametrize("pinned_size", [None, 2**23])
@pytest.mark.parametrize(("size", "verified"), [(2**22, True), (2**23, False)])
def test_an_engine_as_large_as_fp32s_proves_nothing(tmp_path, size, verified, pinned_size):
    report = on_weakly_typed(WeaklyTyped(half_size=size, pinned_size=pinned_size), "l2=1e-2", tmp_path)
    assert report.workaround.verified == verified
    assert ("does use 16 bits" if verified else "chose fp32 for most layers") in " ".join(report.precision.explanation)
    assert "--layerPrecisions=square1:fp32,mean1:fp32,root1:fp32,root1_0:fp32" in report.workaround.flags


def test_a_builder_that_chooses_fp32_is_told_to_keep_the_products_in_fp16(tmp_path, monkeypatch):
    report = on_weakly_typed(WeaklyTyped(half_size=2**23, pinned_size=2**22), "l2=1e-2", tmp_path)
    assert report.workaround.verified
    assert "first chose fp32" in " ".join(report.precision.explanation)
    for line in (" ".join(report.workaround.flags), (tmp_path / "weakly_typed.sh").read_text()):
        assert all(words in line for words in ("--layerPrecisions=a:fp16,", "square1:fp32", "Constraints=obey"))
    monkeypatch.setitem(sys.modules, "tensorrt", trt := MagicMock())
    names = "a", "square1", "root1_0", "other"
    layers = [SimpleNamespace(name=name, num_outputs=0, precision=None) for name in names]
    runpy.run_path(tmp_path / "weakly_typed.py")["hold_in_fp32"](layers, MagicMock())
    assert [layer.precision for layer in layers] == [trt.float16, trt.float32, trt.float32, None]


@pytest.mark.parametrize("pinned_size", [None, 2**23])
@pytest.mark.parametrize(("loss", "plans"), [(1, 1), (2, 2)])
def test_holding_the_products_costs_one_build_if_it_does_not_help(tmp_path, loss, plans, pinned_size):
    builder = WeaklyTyped(loss, half_size=2**23, pinned_size=pinned_size)
    on_weakly_typed(builder, "l2=8e-4", tmp_path)
    assert (builder.builds.count("plan"), builder.builds.count("pinned")) == (plans, 1)


@pytest.mark.parametrize(("latency", "said"), [(1e-3, False), (3e-3, True)])
def test_a_plan_that_is_slower_than_fp32_is_called_that(tmp_path, latency, said):
    report = on_weakly_typed(WeaklyTyped(half_latency=latency), "l2=1e-2", tmp_path)
    assert ("no faster than fp32" in " ".join(report.precision.explanation)) == said


@pytest.mark.parametrize(("members", "scales"), [([], np.float32), ([STRONG_TYPING], np.float16)], ids=["8", "10"])
def test_a_quantised_plan_has_scales_that_its_builder_can_read(tmp_path, members, scales):
    text = """g (float[4, 32] unit0) => (float[4, 32] y) {
        q = QuantizeLinear(unit0, fine, zero)  d = DequantizeLinear(q, fine, zero)  a = Neg(d)
        r = QuantizeLinear(a, coarse, zero)  e = DequantizeLinear(r, coarse, zero)  y = Neg(e) }"""
    model = parse(text, 19, fine=np.float32(0.03), coarse=np.float32(2), zero=np.int8(0))
    builder = WeaklyTyped()
    builder.runtime = TensorRT("any", members=["BuilderFlag.FP16", *members])
    workaround = on_weakly_typed(builder, "l2=5e-2", tmp_path, model).workaround
    written = Graph.of_model(onnx.load(tmp_path / workaround.model))
    assert [written.weights[node.slots[1]].dtype for node in written.nodes if "Linear" in node.op_type] == [scales] * 2
    assert (workaround.verified, {"--fp16", "--int8"} <= set(workaround.flags)) == (True, True)


def test_a_plan_has_to_hold_on_repeated_inferences(tmp_path):
    workaround = on_weakly_typed(WeaklyTyped(forgets=True), "l2=1e-2", tmp_path).workaround
    assert (workaround.verified, workaround.model) == (False, None)


def test_a_plan_is_corrected_for_an_engine_that_loses_more_than_the_simulation(tmp_path):
    reports = [on_weakly_typed(WeaklyTyped(loss), "l2=8e-4", tmp_path) for loss in (1, 2)]
    assert [len(report.workaround.tried) > 0 for report in reports] == [False, True]
    assert all(report.workaround.verified and report.precision.error_after <= 8e-4 for report in reports)
    assert len(reports[0].precision.kept) < len(reports[1].precision.kept)
