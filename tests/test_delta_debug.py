"""Properties of delta_debug, on seeded random failures."""

import math
import random

import pytest

from bisect_trt.studies.locate.reducer import delta_debug


def reduced(count, fails):
    """What is left of so many items, whether that is said to be minimal, and the number of tries."""
    kept, tried = [list(range(count))], []

    def keep_only(items):
        tried.append(items)
        assert set(items) < set(kept[-1])
        assert items == sorted(items)
        if not fails(frozenset(items)):
            return None
        kept.append(items)
        return items

    minimal = delta_debug(kept[0], keep_only)
    return frozenset(kept[-1]), minimal, len(tried)


@pytest.mark.parametrize("seed", range(10))
def test_just_the_needed_items_are_left_after_a_logarithmic_number_of_tries(seed):
    draw = random.Random(seed)
    for _ in range(20):
        count = draw.randint(4, 500)
        needed = frozenset(draw.sample(range(count), draw.randint(1, 4)))
        left, minimal, tries = reduced(count, needed.issubset)
        assert (left, minimal) == (needed, True)
        assert tries <= len(needed) * (2 * math.ceil(math.log2(count)) + 1)


@pytest.mark.parametrize("seed", range(10))
def test_no_single_item_can_go_even_where_items_depend_on_each_other(seed):
    """An item can be needed only for as long as another one is there, as a node is for its reader."""
    draw = random.Random(seed)
    for _ in range(30):
        count = draw.randint(3, 24)
        needed, needs = draw.randrange(count), [draw.sample(range(count), 2) for _ in range(3)]

        def fails(items, needed=needed, needs=needs):
            return needed in items and all(other in items for item, other in needs if item in items)

        left, minimal, _ = reduced(count, fails)
        assert minimal
        assert fails(left)
        assert not any(fails(left - {item}) for item in left)


def test_a_failure_that_needs_very_many_items_is_given_up_and_not_called_minimal():
    left, minimal, tries = reduced(4096, frozenset(range(0, 4096, 2)).issubset)
    assert (len(left), minimal, tries < 1024) == (4096, False, True)
