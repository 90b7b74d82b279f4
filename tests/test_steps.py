"""--carry and --steps: a model that runs on its own state."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, parse
from loops import CACHE, VOCABULARY, WIDTH, language_model, prompt, summing_model

from bisect_trt import InputError
from bisect_trt.compare.accuracy import Budget
from bisect_trt.config.build import BuildConfig
from bisect_trt.core.clock import Clock
from bisect_trt.core.formats import FP16
from bisect_trt.core.results import Steps
from bisect_trt.data import Sample
from bisect_trt.data.dataset import Dataset
from bisect_trt.data.load import StoredSample
from bisect_trt.model.load import load_model
from bisect_trt.probe.bench import Bench
from bisect_trt.probe.comparison import Judge
from bisect_trt.probe.outcome import Outcome
from bisect_trt.probe.sides import ReferenceSide
from bisect_trt.probe.variant import Variant
from bisect_trt.reference.precision import Precision
from bisect_trt.reference.walk import Hook, Reference
from bisect_trt.studies.steps.carry import Carry, suggestion
from bisect_trt.studies.steps.follow import follow
from bisect_trt.studies.steps.loop import Loop


class Change(Hook):
    def __init__(self, name, change):
        self._name, self._change = name, change

    def after(self, node, inputs, outputs):
        if node.name != self._name:
            return outputs
        return [outputs[0]._replace(data=self._change(outputs[0].data).astype(np.float32))]


@dataclasses.dataclass
class Looped:
    bench: Bench
    loop: Loop

    def follow(self, node="", change=None, accuracy=None, **others):
        """The subject is the reference, with this change to a node's result."""
        judge = dataclasses.replace(self.bench.judge, budget=accuracy and Budget.parse(accuracy))
        subject = ReferenceSide(judge.rounding, hook=lambda: Change(node, change))
        variant = Variant(self.loop.samples().graph, self.bench.config)
        return follow(dataclasses.replace(self.bench, judge=judge), self.loop, variant, subject, **others)

    def feeds(self, name):
        return [self.loop.case(step).feeds[name].tolist() for step in self.loop.steps]


@pytest.fixture
def looped(saved, tmp_path):
    def make(model, samples, carry=CACHE, steps=None, half=None):
        graph, reference = load_model(saved(model)), Reference("cpu", Clock())
        carried = Carry.parse([carry], graph)
        stored = [StoredSample(f"s{at}", lambda item=item: Sample("", item)) for at, item in enumerate(samples)]
        cases = Dataset(graph, Path("model.onnx"), carried.with_state(stored), [{}] * 3)
        judge = Judge(reference, Precision(False, half))
        # With no room in memory, the steps go to disk.
        bench = Bench(ReferenceSide(reference), None, judge, BuildConfig(), tmp_path, 0)
        return Looped(bench, Loop(bench, cases, carried, steps))

    return make


def test_the_best_token_is_fed_back_and_the_mask_and_positions_move_on(looped):
    run = looped(language_model(), [prompt([3, 1, 4], [1, 5, 9])], steps=3)
    best = [run.loop.expected(step)["logits"][:, -1:].argmax(-1).tolist() for step in run.loop.steps]
    assert run.feeds("input_ids")[1:] == best[:2]
    assert run.feeds("position_ids")[1:] == [[[3], [3]], [[4], [4]]]
    assert run.feeds("attention_mask")[2] == [[1] * 5] * 2
    assert [len(cache[1]) for cache in run.feeds("past_key_values.0.key")] == [0, 3, 4]
    assert run.follow().steps == Steps(3)


def test_one_profile_covers_every_step_and_its_corners_add_up(looped):
    samples = looped(language_model(), [prompt([3, 1, 4]), prompt([2, 7], [1, 8])], steps=30).loop.samples()
    assert (len(samples), samples.names[0], samples.names[-1]) == (16, "step 1 of s0", "step 30 of s1")
    ids, mask, cache = (
        np.array(samples[3].profile[name]) for name in ("input_ids", "attention_mask", "past_key_values.0.key")
    )
    assert cache[::2].tolist() == [[1, 0, WIDTH], [2, 31, WIDTH]]
    assert (mask[:, 1] == ids[:, 1] + cache[:, 1]).all()


@pytest.mark.parametrize(("first", "third"), [([1, 0, 0, 0], [1, 1, 1, 0]), ([0, 0, 0, 1], [0, 1, 1, 1])])
def test_a_mask_of_a_fixed_length_is_filled(looped, first, third):
    model = parse(
        "g (int64[1, 1] token, int64[1, 4] mask, float[1, 1, 5] h) => (float[1, 1, 5] out, float[1, 1, 5] g) "
        "{ x = Gather(table, token)  g = Add(h, x)  out = Neg(g) }",
        table=normal(5, 5),
    )
    run = looped(model, [{"token": np.array([[2]]), "mask": np.array([first])}], "g=h", steps=3)
    assert run.feeds("mask")[2] == [third]


def test_a_token_that_the_model_picks_itself_is_carried(looped):
    model = parse(
        "g (int64[1, 1] input_ids) => (int64[1, 1] next) "
        "{ x = Gather(table, input_ids)  next = ArgMax<axis = 2, keepdims = 0>(x) }",
        table=np.roll(np.eye(5, dtype=np.float32), 1, 1) + normal(5, 5, scale=0.01),
    )
    run = looped(model, [{"input_ids": np.array([[2]])}], "next=input_ids", steps=4)
    assert np.ravel(run.feeds("input_ids")).tolist() == [2, 3, 4, 0]
    course = run.follow("x", lambda x: x if x[0, 0, 0] < 0.5 else -x)
    assert (course.outcome, course.steps) == (Outcome.WRONG, Steps(4, 3))


def test_a_wrong_step_is_found_although_no_token_changes(looped):
    run = looped(language_model(), [prompt([3])], steps=20, half=FP16)
    course = run.follow("present.0.value", lambda cache: cache * (1.2 if cache.shape[1] == 14 else 1))
    assert (course.outcome, course.steps) == (Outcome.WRONG, Steps(20, 14))
    samples = run.loop.samples(course.suspects)
    assert samples[samples.names.index("step 14")].feeds["past_key_values.0.key"].shape[1] == 13


def twins():
    """Each odd token's logit is a little below that of the token before it."""
    head = np.repeat(normal(WIDTH, VOCABULARY // 2, seed=5), 2, 1)
    return language_model(head * np.tile(np.float32([1, 0.9999]), VOCABULARY // 2))


def favour_odd(logits):
    return logits * np.tile([1, 1.0002], VOCABULARY // 2)


@pytest.mark.parametrize("accuracy", [None, "top1=1"])
def test_a_near_tie_that_rounding_explains_is_no_fault(looped, accuracy):
    course = looped(twins(), [prompt([3])], steps=3, half=FP16).follow("logits", favour_odd, accuracy)
    assert (course.outcome, course.steps.first_difference) == (Outcome.RIGHT, 1)
    assert 0 < course.steps.margin < 0.01
    assert "only at 3 near ties, first at step 1, from token" in course.summary


def test_the_same_tie_is_a_fault_in_fp32(looped):
    course = looped(twins(), [prompt([3])], steps=3).follow("logits", favour_odd)
    assert (course.outcome, course.steps.first_difference) == (Outcome.WRONG, 1)


def test_a_plan_has_to_keep_the_text_unless_the_budget_counts_tokens(looped):
    run, calls = looped(language_model(), [prompt([3])], steps=10, half=FP16), []

    def lose_the_fourth(logits):
        calls.append(None)
        return np.where((logits == logits.max()) & (len(calls) % 10 == 4), logits.min(), logits)

    course = run.follow("logits", lose_the_fourth, "l2=10", blame=False)
    second, best = np.sort(run.loop.expected(run.loop.steps[3])["logits"].ravel())[-2:]
    assert (course.outcome, course.steps) == (Outcome.WRONG, Steps(10, 4, pytest.approx(best - second)))
    assert "That is no near tie" in course.summary
    assert run.follow("logits", lose_the_fourth, "top1=0.9", blame=False).outcome is Outcome.RIGHT
    assert run.follow("logits", lose_the_fourth, "top1=0.95", blame=False).steps.first_difference == 4


def test_frames_share_one_state_which_starts_at_zero_unless_it_is_given(looped):
    frames = [{"x": np.full((2, 4), number, np.float32)} for number in (1, 2, 3)]
    assert [state[1][0] for state in looped(summing_model(), frames, "g=h").feeds("h")] == [0, 1, 3]
    frames[-1]["h"] = np.full((2, 4), 10, np.float32)
    run = looped(summing_model(), frames, "g=h", steps=5)
    assert [state[1][0] for state in run.feeds("h")] == [10, 11, 13, 16, 17]
    assert "With --steps 5, the frames were repeated." in run.loop.notices()


def test_rounding_that_adds_up_misses_the_budget(looped):
    run = looped(summing_model(), [{"x": np.abs(normal(2, 4))}], "g=h", steps=40, half=FP16)
    assert run.follow("g", lambda state: state * 1.0005).outcome is Outcome.RIGHT
    course = run.follow("g", lambda state: state * 1.0005, "l2=5.1e-3")
    assert (course.outcome, course.steps, course.suspects) == (Outcome.WRONG, Steps(40, 20), {})
    assert "in 'g'. That step is right on its own inputs, so the cause is rounding." in course.summary


def test_a_state_of_the_wrong_shape_ends_the_loop(looped):
    course = looped(summing_model(), [{"x": normal(2, 4)}], "g=h").follow("g", lambda state: state[:1])
    assert (course.steps, course.summary) == (Steps(16, 1), "At step 1, 'g' has the wrong shape.")


@pytest.mark.parametrize(
    ("carry", "steps", "words"),
    [
        ("present.*", 2, "Write OUTPUT=INPUT"),
        ("present.*=past_key_values.0.key", 2, r"as many \* on each side"),
        ("cache.*=past.*", 2, r"'cache.\*', which is no output. The outputs are 'logits'"),
        ("present.*=past.*", 2, "'past.0.key', which is no input"),
        (CACHE, 65, "cannot run step 65, at .*Gather"),
    ],
)
def test_a_loop_that_cannot_be_is_refused(looped, carry, steps, words):
    with pytest.raises(InputError, match=words):
        looped(language_model(), [prompt([3])], carry, steps)


def test_an_output_that_does_not_fit_its_input_is_refused(looped):
    model = parse("g (float[2, 4] h) => (float[4, 2] g) { g = Transpose(h) }")
    with pytest.raises(InputError, match="At step 2, 'h' would get the shape 4x2, but the model has 2x4"):
        looped(model, [{}], "g=h")


def test_the_flag_is_suggested_for_a_model_with_a_cache(saved):
    assert f"--carry '{CACHE}' --steps" in suggestion(load_model(saved(language_model())))
    assert suggestion(load_model(saved(summing_model()))) is None
