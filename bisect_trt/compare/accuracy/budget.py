"""A budget: limits in the user's measures, each for some or all of the outputs."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from ...core.errors import InputError
from ...core.text import Missed, budget_text, first_few, listing, quoted, shape_text
from ...core.user_code import UserFunction
from ..metrics import difference
from .boxes import Boxes
from .classes import Divergence, Top
from .custom import Custom
from .distances import L2, Cosine, Psnr
from .measure import Group, Measure, Outputs, Reading

Scores = dict[str, float]
Pairs = Iterable[tuple[Outputs, Outputs]]

_MEASURES: Mapping[str, Measure] = {
    "l2": L2(),
    "cosine": Cosine(),
    "psnr": Psnr(),
    "top1": Top(1),
    "top5": Top(5),
    "kl": Divergence(),
    "boxes": Boxes(),
}
# A comma ends a limit only after its value, since an output's name may hold one.
_LIMIT = re.compile(r"(.*?=[^,=]*|.+)(?:,|$)")


@dataclass(frozen=True)
class Budget:
    """The keys of `limits` are spelt as the user does: METRIC, or OUTPUT:METRIC with a name or a glob.

    Where several limits in one metric match an output, the most specific holds. An output that no limit holds for
    still has to be there, with no new NaN or infinity.
    """

    limits: Mapping[str, float]
    measures: Mapping[str, Measure] = field(default_factory=lambda: _MEASURES, compare=False, repr=False)

    @classmethod
    def parse(cls, texts: Iterable[str], functions: Iterable[str] = ()) -> Budget:
        """From the values of --accuracy and of --metric."""
        own = _load(_flags(functions))
        measures = {**_MEASURES, **own}
        limits: dict[str, float] = {}
        for text in (part for flag in _flags(texts) for part in _LIMIT.findall(flag) or [flag]):
            key, limit = _parse_limit(text, measures)
            if limits.setdefault(key, limit) != limit:
                raise InputError(f"--accuracy has two limits for {quoted(key)}. Give one.")
        for name in own.keys() - {_metric(key) for key in limits}:
            raise InputError(f"The --metric {name}() has no limit. Give its least mean, as in --accuracy {name}=0.99.")
        return cls(limits or {"l2": 1e-2}, measures)

    def __str__(self) -> str:
        return budget_text(self.limits)

    @property
    def pooled(self) -> bool:
        """Whether a limit holds over all samples together, so that a few of them cannot tell if it is met."""
        return any(self._measure(key).pooled for key in self.limits)

    def check(self, samples: Iterable[Outputs]) -> list[str]:
        """Refuse a budget that would prove nothing of these outputs of the reference. Returns notices for the user.

        Only as many samples are read as it takes to give every limit something to measure.
        """
        waiting, unread = list(self.limits), []
        for expected in samples:
            groups = list(self._groups(expected, self.limits))
            unread = [name for name in expected if not any(name in group for _, group in groups)]
            empty = {key for key, _ in groups} - {
                key for key, group in groups if self._read(key, group, expected, expected).weight
            }
            waiting = [key for key in waiting if key in empty]
            if not waiting:
                break
        else:
            raise InputError(
                f"--accuracy {quoted(waiting[0])} has nothing to measure, since the reference finds no confident box "
                "or no row in any sample. Give real data with --input."
            )
        notice = f"The budget of {self} does not measure {listing(unread, 3)}. To add a limit, write OUTPUT:l2=1e-2."
        return [notice] if unread else []

    def score(self, samples: Pairs, give_up: float = math.inf) -> Scores:
        """The value of each limit in its worst output, and then l2, over pairs of expected and actual outputs.

        No more samples are read once one of them alone spends more than `give_up`. A value that misses its limit is
        `Missed`, so `scores_text` names its output. Raises InputError for a limit that suits no output.
        """
        keys = list(dict.fromkeys([*self.limits, "l2"]))
        readings: dict[str, dict[Group, list[Reading]]] = {key: defaultdict(list) for key in keys}
        for expected, actual in samples:
            if broken := _broken(expected, actual):
                return {key: self._marked(key, self._measure(key).worst, broken) for key in keys}
            for key, group in self._groups(expected, keys):
                readings[key][group].append(self._read(key, group, expected, actual))
            final = [key for key in self.limits if not self._measure(key).pooled]
            if give_up < math.inf and any(self._spent(key, self._total(key, readings[key])) > give_up for key in final):
                break
        return {key: self._total(key, readings[key]) for key in keys}

    def spent(self, scores: Scores) -> float:
        """The share of the budget that is used up, on a scale that grows with the error. Over 1 misses it."""
        return max(self._spent(key, scores[key]) for key in self.limits)

    def error(self, samples: Pairs) -> float:
        """A relative error in what the limits look at. It has no steps, so it can guide a search."""
        worst = 0.0
        for expected, actual in samples:
            if _broken(expected, actual):
                return math.inf
            errors = [self._error(key, group, expected, actual) for key, group in self._groups(expected, self.limits)]
            # Labels, or a picture with no box, give no slope.
            worst = max(worst, max(errors, default=0.0) or Budget({"l2": 1.0}).score([(expected, actual)])["l2"])
        return float(worst)

    def _measure(self, key: str) -> Measure:
        return self.measures[_metric(key)]

    def _spent(self, key: str, value: float) -> float:
        return self._measure(key).spent(value, self.limits[key])

    def _groups(self, expected: Outputs, keys: Iterable[str]) -> Iterator[tuple[str, Group]]:
        """What each limit measures."""
        for key in keys:
            pattern, measure = _pattern(key), self._measure(key)
            matched = [name for name in expected if _matches(pattern, name)]
            if pattern and not matched:
                raise InputError(
                    f"--accuracy names {quoted(pattern)}, which is no output. The outputs are {listing(expected)}."
                )
            names = [name for name in matched if key not in self.limits or self._limit_for(name, _metric(key)) == key]
            groups = measure.groups(expected, names, bool(pattern)) if names else []
            if names and not groups:
                raise InputError(_unsuited(key, measure, _only(expected, names)))
            yield from ((key, group) for group in groups)

    def _limit_for(self, name: str, metric: str) -> str:
        keys = [key for key in self.limits if _metric(key) == metric and _matches(_pattern(key), name)]
        return max(keys, key=lambda key: (_pattern(key) == name, len(key)))

    def _read(self, key: str, group: Group, expected: Outputs, actual: Outputs) -> Reading:
        measure, pair = self._measure(key), (_only(expected, group), _only(actual, group))
        return measure.read(*pair) if measure.can_read(*pair) else Reading(measure.worst, math.inf)

    def _error(self, key: str, group: Group, expected: Outputs, actual: Outputs) -> float:
        measure, pair = self._measure(key), (_only(expected, group), _only(actual, group))
        return measure.error(*pair) if measure.can_read(*pair) else math.inf

    def _total(self, key: str, readings: Mapping[Group, Sequence[Reading]]) -> float:
        measure = self._measure(key)
        worse = min if measure.best > measure.worst else max
        values = {
            group: _mean(found, measure) if measure.pooled else worse(reading.value for reading in found)
            for group, found in readings.items()
        }
        group = worse(values, key=values.__getitem__, default=())
        return self._marked(key, values.get(group, measure.best), group)

    def _marked(self, key: str, value: float, group: Group) -> float:
        return Missed(value, group) if key in self.limits and self._spent(key, value) > 1 else value


def magnified(expected: Outputs, actual: Outputs, gain: float) -> Outputs:
    """The actual outputs, with the error of each float one multiplied by `gain`."""
    result = dict(actual)
    for name, wanted in expected.items():
        if gain != 1 and wanted.dtype.kind == "f" and name in actual and actual[name].shape == wanted.shape:
            with np.errstate(all="ignore"):
                result[name] = np.where(np.isfinite(wanted), wanted + gain * (actual[name] - wanted), actual[name])
    return result


def _flags(given: Iterable[str]) -> Iterable[str]:
    return [given] if isinstance(given, str) else given


def _load(texts: Iterable[str]) -> dict[str, Measure]:
    """A function takes the place of a measure of the same name, except for l2, which every report has."""
    measures: dict[str, Measure] = {}
    for text in dict.fromkeys(texts):
        function = UserFunction(text, "--metric")
        if function.name in (*measures, "l2"):
            raise InputError(f"There is a metric called {function.name} already. Rename the one in {quoted(text)}.")
        measures[function.name] = Custom(function)
    return measures


def _parse_limit(text: str, measures: Mapping[str, Measure]) -> tuple[str, float]:
    key, number = text.rsplit("=", 1) if "=" in text else (text, "")
    pattern, metric = _pattern(key).strip(), _metric(key).strip()
    metric = metric if metric in measures else metric.lower()
    if metric not in measures:
        examples = ", ".join(f"{name}={measure.example}" for name, measure in measures.items())
        raise InputError(
            f"--accuracy has no metric {quoted(metric)}. Give one of these: {examples}. Or add your own with --metric."
        )
    measure = measures[metric]
    try:
        limit = float(number)
    except ValueError:
        limit = math.nan
    if not measure.allows(limit):
        raise InputError(
            f"--accuracy cannot be {quoted(text)}. Give a number {measure.range}, such as {metric}={measure.example}."
        )
    return f"{pattern}:{metric}" if pattern else metric, limit


def _pattern(key: str) -> str:
    return key.rpartition(":")[0]


def _metric(key: str) -> str:
    return key.rpartition(":")[2]


def _matches(pattern: str, name: str) -> bool:
    return pattern in ("", name) or fnmatchcase(name, pattern)


def _only(outputs: Outputs, names: Iterable[str]) -> Outputs:
    return {name: outputs[name] for name in names}


def _broken(expected: Outputs, actual: Outputs) -> Group:
    """The first output that is missing, or that has NaN or an infinity where the reference has not."""
    for name, wanted in expected.items():
        got = actual.get(name)
        if got is None or got.ndim != wanted.ndim:
            return (name,)
        if got.dtype.kind != "f" or wanted.dtype.kind != "f" or (np.isfinite(got).all() and np.isfinite(wanted).all()):
            continue
        if np.isinf(difference(wanted, got)).any() if got.shape == wanted.shape else np.isfinite(wanted).all():
            return (name,)
    return ()


def _mean(readings: Sequence[Reading], measure: Measure) -> float:
    """An infinite weight marks a sample that could not be read, which no others make up for."""
    total = sum(reading.weight for reading in readings)
    if math.isinf(total) or any(math.isinf(reading.value) and reading.value == measure.worst for reading in readings):
        return measure.worst
    # Rounded, so that 99 of 100 meets a limit of 0.99 however the samples divide them.
    mean = math.fsum(value * weight for value, weight in readings) / total if total else measure.best
    return float(f"{mean:.14g}")


def _unsuited(key: str, measure: Measure, outputs: Outputs) -> str:
    shapes = first_few([f"{quoted(name)} ({shape_text(array.shape)})" for name, array in outputs.items()], 6)
    names = list(outputs)
    advice = "Choose another metric, such as l2, or give your own with --metric."
    if measure.groups(outputs, names, True):
        advice = f"If one of them does hold that, name it, as in OUTPUT:{_metric(key)}={measure.example}."
    return f"--accuracy {quoted(key)} would prove nothing of {shapes}. It needs {measure.needs}. {advice}"
