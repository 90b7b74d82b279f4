"""`bisect-trt precision --carry`: a plan has to hold on its own state."""

import onnx
import pytest
from loops import CACHE, language_model, prompt, rounded_away
from onnx.reference import ReferenceEvaluator

from bisect_trt import Options
from bisect_trt.api import bisect_with
from bisect_trt.compare.metrics import relative_error
from bisect_trt.run.commands import execute

STEPS = 20


@pytest.fixture
def study(tmp_path, saved, planted):
    def call(model, inputs, strict=False, **options):
        options = Options(backend="ort:cpu", python=planted({"strict": True}) if strict else None, **options)
        return bisect_with(execute, saved(model), inputs, tmp_path / "study", options, None, "precision")

    return call


def last_state(model, feeds):
    session, state = ReferenceEvaluator(model), feeds["h"]
    for _ in range(STEPS):
        (state,) = session.run(["g"], feeds | {"h": state})
    return state


@pytest.mark.parametrize("strict", [True, False])
def test_a_state_whose_small_updates_are_rounded_away_is_kept_in_fp32(study, strict):
    model, feeds = rounded_away()
    report = study(model, feeds, strict, carry=["g=h"], steps=STEPS, accuracy=["l2=5e-3"])
    assert (report.verdict, report.steps.count) == ("fault", STEPS)
    assert 10 < report.steps.first_difference < 20
    assert [node.name for node in report.precision.kept] == ["g"]
    assert report.workaround.verified or not strict, report.workaround.tried
    plan = onnx.load(report.directory / report.workaround.model)
    assert relative_error(last_state(model, feeds), last_state(plan, feeds)) < 5e-3


def test_a_language_model_is_also_held_to_its_distribution(study):
    report = study(language_model(), prompt([3, 1]), carry=[CACHE], steps=4)
    assert (report.verdict, report.steps.first_difference) == ("agree", None)
    assert report.precision.budget == {"l2": 1e-2, "logits:kl": 1e-3}
    assert report.whole_model_builds == 1
