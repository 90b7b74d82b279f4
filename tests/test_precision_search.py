"""The search for a cheap set of exact items, on seeded problems whose errors add up as squares."""

import math
import pickle

import numpy as np
import pytest

from bisect_trt.core.count import Count
from bisect_trt.studies.precision.search import Search

SEEDS = range(40)


class Problem:
    """A few items do most of the harm, as in a real model."""

    def __init__(self, seed, most_trials=10_000):
        random = np.random.default_rng(seed)
        self.items = [f"n{index}" for index in range(random.integers(1, 120))]
        self.harms = dict(zip(self.items, random.lognormal(0, 2, len(self.items)), strict=True))
        self.limit = self.harm(self.items) * random.uniform(0.02, 0.9)
        self.phases, self.asked = [], []
        self.search = Search(self.passes, self.harm, lambda item: 1.0, most_trials, self.phases.append)

    def harm(self, items):
        return math.sqrt(math.fsum(self.harms[item] ** 2 for item in items))

    def holds(self, exact):
        return self.harm(set(self.items) - set(exact)) <= self.limit

    def passes(self, exact):
        self.asked.append(exact)
        return self.holds(exact)

    def solve(self):
        needed = self.search.extend([], self.search.rank(self.items))
        return self.search.prune(needed, ([item] for item in reversed(needed)))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_result_passes_and_needs_each_of_its_items(seed):
    problem = Problem(seed)
    kept = problem.solve()
    assert (problem.holds(kept), problem.search.minimal) == (True, True)
    assert not any(problem.holds(kept - {item}) for item in kept)
    assert len(problem.asked) == len(set(problem.asked))
    worst_first = sorted(problem.items, key=problem.harms.get, reverse=True)
    fewest = next(count for count in range(len(worst_first) + 1) if problem.holds(worst_first[:count]))
    assert len(kept) <= 1.5 * fewest


@pytest.mark.parametrize("seed", SEEDS)
def test_a_ranking_has_each_item_once_and_the_worst_first(seed):
    problem = Problem(seed)
    ranked = problem.search.rank(problem.items)
    assert (sorted(ranked), ranked[0]) == (sorted(problem.items), max(problem.items, key=problem.harms.get))


@pytest.mark.parametrize("seed", SEEDS)
def test_with_few_trials_the_result_still_passes(seed):
    problem = Problem(seed, most_trials=seed // 2)
    kept = problem.solve()
    assert problem.holds(kept)
    assert problem.search.trials <= seed // 2 + 4 + len(problem.items).bit_length()
    assert not problem.search.minimal or not any(problem.holds(kept - {item}) for item in kept)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_best_set_is_the_smallest_that_has_passed(seed):
    problem = Problem(seed)
    problem.search.guess(problem.items)
    problem.solve()
    best, passed = problem.search.best, list(filter(problem.holds, problem.asked))
    assert (best in passed and len(best) == min(map(len, passed))) if passed else best is None


def test_progress_counts_up_and_crosses_to_another_process():
    problem = Problem(0)
    problem.solve()
    counts = [phase for phase in pickle.loads(pickle.dumps(problem.phases)) if phase.startswith("Ranking")]
    assert 1 < len(counts) <= 20
    assert all(isinstance(count, Count) and count.endswith(f"{count.done} of {count.total}") for count in counts)
    assert [count.done for count in counts] == sorted({count.done for count in counts})
