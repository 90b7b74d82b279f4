"""The main command with --carry, on a backend."""

import json

import numpy as np
from graphs import normal, parse
from loops import CACHE, language_model, prompt, rounded_away, summing_model

from bisect_trt.core.results import Steps

# The fault of a graph whose first input, the cache, has 13 entries.
AT_13 = {"effect": "shift", "nodes": ["present.0.value"], "sizes": [1, 13, 13]}


def test_a_sound_loop_takes_one_build_and_is_suggested(run):
    model, prompts = language_model(), [prompt([3, 1, 4]), prompt([2, 7])]
    report = run(model, prompts, carry=[CACHE], steps=6)
    assert (report.verdict, report.steps) == ("agree", Steps(6))
    cache = dict.fromkeys(["past_key_values.0.key", "past_key_values.0.value"], np.zeros((1, 0, 8), np.float32))
    single = run(model, prompts[0] | cache)
    assert report.whole_model_builds <= single.whole_model_builds
    assert any(f"--carry '{CACHE}'" in notice for notice in single.notices)


def test_a_build_that_fails_is_not_repeated_for_the_search(run):
    faults, feeds = (
        [{"effect": "build_error", "ops": ["Tanh"], "message": "no Tanh"}],
        {"x": normal(1, 4), "h": normal(1, 4)},
    )
    report = run(summing_model(), feeds, faults, carry=["g=h"], steps=3)
    assert (report.findings[0].cause.name, report.steps) == ("y", None)
    assert not any("more faults" in notice for notice in report.notices)
    assert report.whole_model_builds == run(summing_model(), feeds, faults).whole_model_builds


def test_a_fault_that_needs_a_cache_of_13_entries_is_found_at_that_step(run):
    report = run(language_model(), prompt([3]), [AT_13], carry=[CACHE], steps=30)
    (finding,) = report.findings
    assert (report.sample, finding.cause.name, finding.verified) == ("step 14", "present.0.value", True)
    assert json.loads((report.directory / "report.json").read_text())["steps"]["first_difference"] == 14


def test_a_repaired_model_is_searched_at_its_own_wrong_step(run):
    model = parse(
        "g (float[P, 4] past, int64[1, 4] x, float[1, 4] y) => (float[?, 4] present) "
        "{ m = Mod(x, seven)  f = Cast<to = 1>(m)  s = Add(f, y)  present = Concat<axis = 0>(past, s) }",
        seven=np.int64(7),
    )
    feeds = {"x": np.array([[9, 20, 3, 11]]), "y": normal(1, 4)}
    faults = [{"effect": "build_error", "ops": ["Mod"], "message": "no Mod"}]
    options = {"carry": ["present=past"], "steps": 30, "workaround": True}
    workaround = run(model, feeds, faults, **options).workaround
    assert workaround.verified
    assert "Over 30 steps on its own state" in workaround.changes[-1]
    report = run(model, feeds, [*faults, AT_13 | {"nodes": ["present"], "sizes": [0, 13, 13]}], **options)
    assert not report.workaround.verified
    assert [finding.cause.name for finding in report.findings] == ["m", "present"]


def test_a_folder_of_frames_needs_no_state(run, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(1, 12):
        np.save(tmp_path / "frames" / f"frame-{number}.npy", normal(1, 4, seed=number))
    report = run(summing_model(), tmp_path / "frames", carry=["g=h"])
    assert (report.verdict, report.steps) == ("agree", Steps(11))
    assert report.samples[-1].name.endswith("frame-11.npy)")


def test_drift_is_a_fault_with_no_node_and_gets_a_plan(run):
    options = {"carry": ["g=h"], "steps": 20, "accuracy": ["l2=5e-3"], "fp16": True, "workaround": True}
    report = run(*rounded_away(), [{"strict": True}], **options)
    assert (report.verdict, report.findings, report.steps) == ("fault", [], Steps(20, 13))
    assert report.workaround.verified, report.workaround.tried
