"""The scan and the judge, on the numbers that TensorRT 8.6 really gave."""

import numpy as np
import pytest
from faults import FIXTURES, files

from bisect_trt.backends.result import Result
from bisect_trt.backends.tensorrt import TensorRT
from bisect_trt.config.build import BuildConfig
from bisect_trt.core.clock import Clock
from bisect_trt.model.case import Case
from bisect_trt.model.load import load_model
from bisect_trt.probe.bench import Bench, precision_of
from bisect_trt.probe.comparison import Judge, worst
from bisect_trt.probe.sides import ReferenceSide
from bisect_trt.reference.walk import Reference
from bisect_trt.studies.locate.effects import Effects, suspect_hypotheses
from bisect_trt.studies.locate.scan import Scan
from bisect_trt.studies.locate.table import blank_rows

SETTINGS = {"fp32": BuildConfig(tf32=False), "tf32": BuildConfig(), "fp16": BuildConfig(tf32=False, fp16=True)}


class Replayed:
    runtime = TensorRT("8.6.0", members=["BuilderFlag.FP16"], narrows_int64=True)

    def __init__(self, path):
        self.path = path

    def run(self, request):
        marked = np.load(self.path)
        return Result("ran", variants=[({name: marked[name] for name in request.graph.output_names}, 1)])


class Recorded:
    """`judged_as` can differ from the precision that the numbers were recorded in."""

    def __init__(self, name, precision, scratch, judged_as=None):
        model, inputs = files(name)
        settings = SETTINGS[judged_as or precision]
        judge = Judge(Reference("cpu", Clock()), precision_of(settings, TensorRT))
        backend = Replayed(FIXTURES / name / f"trt86-{precision}-marked.npz")
        self.bench = Bench(ReferenceSide(judge.rounding), backend, judge, settings, scratch, 2**30)
        self.recording = self.bench.record(Case(load_model(model), dict(np.load(inputs))))
        self.outputs = dict(np.load(FIXTURES / name / f"trt86-{precision}-outputs.npz"))
        self.comparison = judge.compare(self.recording.case)
        self.ratio = worst(self.comparison.rate(self.outputs))
        self.effects = Effects(self.recording, self.comparison)
        self.rows = blank_rows(self.recording)

    def scan(self):
        scan = Scan(self.bench, self.bench.cutter(self.recording), self.rows)
        scan.run()
        return scan


@pytest.mark.parametrize("precision", SETTINGS)
@pytest.mark.parametrize("name", ["healthy_cnn", "healthy_transformer"])
def test_healthy_models_are_well_inside_the_envelope(name, precision, tmp_path):
    recorded = Recorded(name, precision, tmp_path)
    recorded.comparison.prepare()
    assert worst(recorded.comparison.rate(recorded.outputs)) < 0.3
    if (name, precision) != ("healthy_transformer", "fp16"):
        assert recorded.scan().suspects == []
        assert {row.status for row in recorded.rows.values()} == {"ok"}


def test_tf32_rounding_is_not_fp32_rounding(tmp_path):
    assert Recorded("healthy_transformer", "tf32", tmp_path, judged_as="fp32").ratio > 2


@pytest.mark.parametrize("judged_as", ["fp32", "tf32"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lstm_clip", "lstm_b"),
        ("resize_antialias", "downsample"),
        ("trilu_mask", "causal"),
        ("int64_hash", "spread"),
        ("loop_extra_trip", "while"),
    ],
)
def test_the_cause_is_the_first_suspect_and_accounts_for_the_outputs(name, cause, judged_as, tmp_path):
    recorded = Recorded(name, "fp32", tmp_path, judged_as)
    scan = recorded.scan()
    # The wrapped product is negative, and TensorRT's Mod of a negative number is wrong too.
    assert [suspect.node.name for suspect in scan.suspects] == [cause, *(["mod_2"] if name == "int64_hash" else [])]
    assert scan.suspects[0].ratio > 2
    hypotheses = suspect_hypotheses(scan, recorded.recording)
    assert recorded.effects.explains(hypotheses[0], recorded.outputs)
    assert recorded.effects.account_for(hypotheses, recorded.outputs)
    assert list(recorded.rows.values())[-1].status == "inherited"


def test_marking_hides_the_fusion_fault(tmp_path):
    recorded = Recorded("fusion_only", "fp32", tmp_path)
    assert recorded.ratio > 100
    assert recorded.scan().suspects == []


def test_overflow_is_traced_from_its_cause_to_the_zeros(tmp_path):
    recorded = Recorded("zero_rmsnorm_fp16", "fp16", tmp_path)
    assert recorded.comparison.rate(recorded.outputs)["tanh_8:0"].kind == "zero"
    hypothesis = next(recorded.effects.range_hypotheses())
    assert ([node.name for node in hypothesis.nodes], hypothesis.blame) == (["square"], "overflow")
    assert recorded.effects.account_for([hypothesis], recorded.outputs)
    symptom, kind = recorded.effects.symptom(hypothesis)
    assert (symptom.name, kind) == ("normalize", "zero")
    assert [(suspect.node.name, suspect.blame) for suspect in recorded.scan().suspects] == [("square", "overflow")]
