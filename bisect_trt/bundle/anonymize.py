"""Make a repro that can be shared: no names, no metadata, and at most a few real numbers that the fault needs."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.result import Result
from ..config.build import BuildConfig
from ..core.text import listing
from ..model.build_config import spelt_out, with_tensors
from ..model.case import Case
from ..probe.bench import Bench
from ..probe.fault import Fault
from ..probe.outcome import Probe
from ..reference.kernels import CannotRun
from ..studies.explain import why
from ..studies.locate.reducer import Reducer, delta_debug
from .scrub import Scrubbed

MOST_REAL_NUMBERS = 16
_SEEDS = 3
# All that an anonymous fault takes from the real one. None of these holds text.
_FACTS = ("symptom_kind", "blame", "minimal", "hidden", "rate", "tries", "shapes")
_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^\s/\\:'\"]+)+[/\\]")

# Neighbouring numbers of one array, by its new name and their flat indices.
Stretch = tuple[str, range]


@dataclass
class Anonymous:
    """Made from the scrubbed case alone, so whatever is written from it is safe to share. Only `names` is not.

    `names` maps each new name to the user's own. `real` describes all that is left of the model's own values.
    `withheld` tells the user why there can be no zip.
    """

    fault: Fault
    names: dict[str, str]
    real: list[str]
    config: BuildConfig
    clause: str | None = None
    withheld: str | None = None


def anonymize(fault: Fault, bench: Bench, search: bool) -> Anonymous:
    """If the fault does not survive, or there is no `search`, the result is as private as ever, and not verified."""
    trials = _Trials(fault, bench)
    withheld = trials.search() if search else None
    if trials.best is None or withheld:
        result = Result(fault.probe.result.status, shape_inputs=fault.probe.result.shape_inputs)
        scrubbed, probe = trials.plain, Probe(trials.plain.case, result, dataclasses.replace(trials.target, message=""))
    else:
        scrubbed, probe = trials.best
    renamed = dict(zip((node.position for node in fault.probe.case.graph.nodes), probe.case.graph.nodes, strict=True))
    cause, symptom = (node and renamed.get(node.position) for node in (fault.cause, fault.symptom))
    companions = frozenset(renamed[position].position for position in fault.companions if position in renamed)
    facts = {name: getattr(fault, name) for name in _FACTS}
    private = Fault(probe, probe.case, cause, symptom=symptom, companions=companions, **facts)
    originals = {new: old for (_, old), new in scrubbed.names.items()}
    return Anonymous(private, originals, scrubbed.kept, trials.config, why(private, bench.judge), withheld)


def without_paths(text: str, known: Iterable[str]) -> str:
    """`known` paths go first, since a path with spaces cannot be told from the words around it."""
    for path in sorted(filter(lambda path: len(path) > 1, known), key=len, reverse=True):
        text = text.replace(path, "/local")
    return _PATH.sub("", text)


class _Trials:
    """Builds scrubbed copies of a fault's case. `best` is the last that still failed."""

    def __init__(self, fault: Fault, bench: Bench) -> None:
        self._source = source = fault.probe.case
        self.plain = plain = Scrubbed(source, {})
        self.best: tuple[Scrubbed, Probe] | None = None
        names = frozenset(name for pair in plain.operators.items() for name in pair)
        self.target = dataclasses.replace(fault.failure, rejected=None, names=fault.failure.names | names)
        config = spelt_out(bench.config, source.graph, lambda name: plain.names["n", name])
        config = with_tensors(config, source.graph, lambda name: plain.names["t", name])
        # The cache tells of the whole model's layers, and a compiler's flag with a path only says where to log.
        flags = " ".join(flag for flag in (config.compiler_flags or "").split() if not re.search(r"[/\\]", flag))
        self.config = dataclasses.replace(config, timing_cache=None, compiler_flags=flags or None)
        self._reducer = Reducer(bench.with_config(self.config), dataclasses.replace(fault.probe, failure=self.target))
        self._reducer.tries = fault.tries

    def search(self) -> str | None:
        """Find the fewest real numbers that keep the fault, or say why it cannot be shared."""
        if any(self._survives([], seed) for seed in range(_SEEDS)):
            return None
        everything = [(name, range(size)) for name, size in self.plain.sizes.items() if size]
        if everything and self._survives(everything):
            if _few_suffice(everything, self._survives):
                return None
            return f"The fault needs more than {MOST_REAL_NUMBERS} real numbers of the weights or inputs"
        if self.plain.custom and self._survives(everything, keep_custom=True):
            return f"The fault needs the name of the custom operator {listing(dict.fromkeys(self.plain.custom))}"
        return None

    def _survives(self, real: Sequence[Stretch], seed: int = 0, keep_custom: bool = False) -> bool:
        indices = {
            name: np.concatenate([np.arange(part.start, part.stop) for own, part in real if own == name])
            for name in dict(real)
        }
        scrubbed = Scrubbed(self._source, indices, seed, keep_custom)
        probe = self._reducer.failing(scrubbed.case) if _runs(self._reducer.bench, scrubbed.case) else None
        if probe is None or probe.failure is None or probe.failure.kind != self.target.kind:
            return False
        self.best = scrubbed, probe
        return True


def _few_suffice(stretches: list[Stretch], survives: Callable[[Sequence[Stretch]], bool]) -> bool:
    """Drop whole arrays, then halve what is left of each. The last call that `survives` has the fewest numbers.

    Each stretch that stays holds a number that is needed, so the search can end as soon as there are too many.
    """
    kept = stretches

    def keep_only(fewer: list[Stretch]) -> list[Stretch] | None:
        nonlocal kept
        if not survives(fewer):
            return None
        kept = fewer
        return fewer

    delta_debug(kept, keep_only)
    while len(kept) <= MOST_REAL_NUMBERS:
        name, longest = stretch = max(kept, key=lambda stretch: len(stretch[1]))
        if len(longest) == 1:
            delta_debug(kept, keep_only)
            return True
        rest = [other for other in kept if other != stretch]
        halves = [(name, longest[: len(longest) // 2]), (name, longest[len(longest) // 2 :])]
        if not any(keep_only([*rest, half]) for half in halves):
            kept = [*rest, *halves]
    return False


def _runs(bench: Bench, case: Case) -> bool:
    try:
        bench.record(case)
    except CannotRun:
        return False
    return True
