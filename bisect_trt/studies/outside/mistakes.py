"""Name the mistake in the user's own program that reproduces its outputs.

A wrong diagnosis costs more than none. So every mistake is tried, not just those up to the first that fits, and the
answer says when several fit or when the outputs hold too little to tell.
"""

from __future__ import annotations

import math

import numpy as np

from ...core.results import Diagnosis
from ...core.text import counted, error_text, listing, quoted, shape_text
from .arrays import (
    FEWEST_VALUES,
    Arrays,
    Matches,
    Mistake,
    OutputMatcher,
    Run,
    distance,
    is_constant,
    is_numeric,
    kind_of,
)
from .output_mistakes import is_blank, output_mistakes
from .reruns import Reruns

# When more kinds than this fit, it is the model that tells nothing apart.
_MOST_RIVAL_KINDS = 3
_COMPARE_INPUTS = (
    "Dump the input buffers just before your program copies them to the device, and compare them with --input."
)


def explain_observed(inputs: Arrays, expected: Arrays, observed: Arrays, run: Run, matches: Matches) -> list[Diagnosis]:
    """Why `observed` differs from `expected`, the reference's outputs on `inputs`. Empty when it does not.

    `run` reruns the reference, or returns None when it cannot. `matches(name, wanted, got)` allows for rounding.
    """
    matcher = OutputMatcher(expected, matches)
    observed = {name: observed[name] for name in expected if name in observed}
    # Bytes of the wrong type overflow and turn into NaN by design.
    with np.errstate(all="ignore"):
        wrong = [name for name, got in observed.items() if not matcher.agree(name, expected[name], got)]
        if not wrong:
            return []
        reruns = Reruns(inputs, observed, wrong, matcher, run)
        reruns.try_mistakes()
        candidates = _candidates(
            {name: output_mistakes(name, observed[name], inputs, matcher) for name in wrong}, reruns
        )

        groups: dict[frozenset[str], dict[str, list[Mistake]]] = {}
        for name, mistakes in candidates.items():
            groups.setdefault(frozenset(item.kind for item in mistakes), {})[name] = mistakes
        diagnoses: list[Diagnosis] = []
        unexplained: dict[str, list[Mistake]] = {}
        for group in groups.values():
            if named := _name_mistakes(group, reruns):
                diagnoses += named
            else:
                unexplained |= group
        return [*diagnoses, _unexplained(unexplained, reruns)] if unexplained else diagnoses


def _candidates(afterwards: dict[str, list[Mistake]], reruns: Reruns) -> dict[str, list[Mistake]]:
    """For each wrong output, the mistakes that fit it and that no other output contradicts."""
    everything = set(reruns.observed)
    whole = [mistake for mistake, reproduced in reruns.found.items() if reproduced == everything]
    if all(afterwards.values()):
        return {name: mistakes + whole for name, mistakes in afterwards.items()}
    if whole:
        return dict.fromkeys(afterwards, whole)
    # Two mistakes at once: wrong inputs reach every output, except those that were spoilt afterwards.
    required = {name for name in everything if not afterwards.get(name)}
    partial = [mistake for mistake, reproduced in reruns.found.items() if reproduced >= required]
    return {name: mistakes or partial for name, mistakes in afterwards.items()}


def _name_mistakes(group: dict[str, list[Mistake]], reruns: Reruns) -> list[Diagnosis]:
    """One diagnosis for each kind that fits the outputs in `group`, or none when that would be a guess."""
    mistakes = _distinct(group)
    arrays = [reruns.observed[name] for name in group]
    if not mistakes or _too_little(arrays):
        return []
    kinds = list(dict.fromkeys(item.kind for item in mistakes))
    weak = reruns.weak.issuperset(mistakes)
    # Saturated outputs prove little, but saturating them is just what a wrong scale does.
    if len(kinds) > _MOST_RIVAL_KINDS or (weak and "input_scale" not in kinds):
        return []

    diagnoses = []
    for kind in kinds:
        chosen = _distinct({name: [item for item in items if item.kind == kind][:1] for name, items in group.items()})
        rivals = [item for item in mistakes if item not in chosen]
        evidence = f"{_what_is_wrong(list(group), reruns)} Your numbers come out if {_clauses(chosen, ', and ')}."
        if rivals:
            evidence += (
                f" That is not the only mistake that fits: they come out equally if {_clauses(rivals, '; or if ')}."
            )
        if weak:
            evidence += " This is weak evidence: the outputs are saturated or few, so other causes could give them too."
        diagnoses.append(Diagnosis(kind, evidence, " ".join(dict.fromkeys(item.fix for item in chosen))))
    return diagnoses


def _distinct(group: dict[str, list[Mistake]]) -> list[Mistake]:
    return list(dict.fromkeys(item for items in group.values() for item in items))


def _clauses(mistakes: list[Mistake], separator: str, most: int = 4) -> str:
    more = f" (and {len(mistakes) - most:,} more)" if len(mistakes) > most else ""
    return separator.join(item.clause for item in mistakes[:most]) + more


def _too_little(arrays: list[np.ndarray]) -> bool:
    """Whether almost any mistake could give these values: a class index, a few flags, NaN, or a saturated constant."""

    def weight(array: np.ndarray) -> float:
        kind = kind_of(array)
        if kind != "f":
            return array.size / (4 * FEWEST_VALUES if kind == "b" else FEWEST_VALUES)
        if is_blank(array):
            return 1
        finite = array[np.isfinite(array)].astype(np.float64)
        # One number with all its digits is no coincidence, unless it is where a function saturates.
        return float(
            bool((finite != np.rint(finite)).any()) or (not is_constant(finite) and finite.size >= FEWEST_VALUES)
        )

    return sum(map(weight, arrays)) < 1


def _what_is_wrong(names: list[str], reruns: Reruns) -> str:
    first, *others = names
    also = f", and {listing(others, 4)} {'is' if len(others) == 1 else 'are'} wrong too" if others else ""
    return f"Your {quoted(first)} {_difference(reruns.matcher.expected[first], reruns.observed[first])}{also}."


def _unexplained(group: dict[str, list[Mistake]], reruns: Reruns) -> Diagnosis:
    evidence = _what_is_wrong(list(group), reruns)
    if mistakes := _distinct(group):
        evidence += (
            " These values say too little to name the mistake, as the model is saturated or its output is coarse. "
            f"They come out if {_clauses(mistakes, '; or if ')}."
        )
        return Diagnosis(
            "unexplained", evidence, f"Try another input, or an output with more detail. {_COMPARE_INPUTS}"
        )
    tried = (
        "the usual mistakes" if reruns.complete else "the commonest mistakes (the model has too many inputs for all)"
    )
    evidence += f" None of {tried} reproduces that, in {counted(reruns.count, 'rerun')} of the reference."
    return Diagnosis("unexplained", evidence, _COMPARE_INPUTS)


def _difference(wanted: np.ndarray, got: np.ndarray) -> str:
    if wanted.shape != got.shape:
        if got.dtype == np.uint8 and got.ndim == 1:
            return f"has {got.size:,} bytes, which is not the size of the reference's {shape_text(wanted.shape)} values"
        return f"has shape {shape_text(got.shape)} where the reference has {shape_text(wanted.shape)}"
    if not (is_numeric(wanted) and is_numeric(got)):
        return "differs from the reference"
    if bad := np.count_nonzero(np.isfinite(wanted) & ~np.isfinite(got)):
        return f"has NaN or infinity in {bad:,} of its {counted(got.size, 'value')}"
    if got.size > 1 and is_constant(got):
        return f"is {got.flat[0]} throughout"
    if kind_of(wanted) != "f":
        return f"differs from the reference in {np.count_nonzero(wanted != got):,} of its {counted(got.size, 'value')}"
    length = distance(wanted, np.zeros_like(wanted))
    if not 0 < length < math.inf:
        return "differs from the reference"
    return f"differs from the reference by a relative error of {error_text(distance(wanted, got) / length)}"
