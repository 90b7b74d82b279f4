"""--carry: which outputs are fed back to which inputs, and the state that a loop starts from."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...compare.accuracy import Outputs
from ...core.errors import InputError
from ...core.text import listing, quoted
from ...data import Sample
from ...data.load import StoredSample
from ...model.graph import Graph
from ...model.spec import TensorSpec
from .language import Language

_LAYER_PART = re.compile(r"(\d|(?<=[._])(key|value)(?![a-z]|_values)).*")
_EXAMPLE = "--carry 'present.*=past_key_values.*'"


@dataclass(frozen=True)
class Carry:
    """`sources` has the output that feeds each input of the state.

    With a `language`, each sample is a prompt that starts a loop of its own. Otherwise they are the frames of one.
    """

    sources: Mapping[str, str]
    specs: Mapping[str, TensorSpec]
    language: Language | None

    @classmethod
    def parse(cls, texts: Iterable[str], graph: Graph) -> Carry:
        specs = {spec.name: spec for spec in map(TensorSpec.of, graph.inputs)}
        sources: dict[str, str] = {}
        for text in [texts] if isinstance(texts, str) else texts:
            for output, name in _pairs(text, graph.output_names):
                if name not in specs:
                    raise InputError(
                        f"--carry feeds {quoted(output)} to {quoted(name)}, which is no input. "
                        f"The inputs are {listing(specs)}."
                    )
                if sources.setdefault(name, output) != output:
                    raise InputError(f"--carry feeds {listing([sources[name], output])} to {quoted(name)}. Choose one.")
        language = Language.find(specs, [TensorSpec.of(info) for info in graph.outputs], sources)
        state = {name: output for name, output in sources.items() if not language or name != language.tokens}
        return cls(state, specs, language)

    def state(self, outputs: Outputs) -> dict[str, np.ndarray]:
        """The feeds that the next step gets from these outputs."""
        with np.errstate(all="ignore"):
            return {name: outputs[output].astype(self.specs[name].dtype) for name, output in self.sources.items()}

    def with_state(self, samples: Sequence[StoredSample]) -> list[StoredSample]:
        """The samples, with zeros or an empty cache for a state that they leave out.

        Frames all get the first state that any of them has, since only one of them starts the loop.
        """
        first: dict[str, np.ndarray] = {}
        for stored in () if self.language else samples:
            first = {name: array for name, array in stored.read().arrays.items() if name in self.sources} | first
            if len(first) == len(self.sources):
                break
        return [StoredSample(stored.name, partial(self._read, stored, first)) for stored in samples]

    def _read(self, stored: StoredSample, first: Mapping[str, np.ndarray]) -> Sample:
        sample = stored.read()
        arrays = sample.arrays | dict(first)
        zeros = {name: self._zeros(self.specs[name], arrays) for name in self.sources if name not in arrays}
        return dataclasses.replace(sample, arrays=arrays | zeros)

    def _zeros(self, spec: TensorSpec, given: Mapping[str, np.ndarray]) -> np.ndarray:
        """A dynamic size is the data's of that name. A cache takes only its batch from there, and starts empty."""
        if spec.shape is None:
            raise InputError(f"The model does not say how many axes {quoted(spec.name)} has. Give its first value.")
        known: dict[int | str | None, int] = {}
        for name in [self.language.tokens] if self.language else given.keys() & self.specs.keys():
            sizes = list(zip(self.specs[name].shape or (), given[name].shape, strict=False))
            known.update(pair for pair in (sizes[:1] if self.language else sizes) if isinstance(pair[0], str))
        batch, other = (len(given[self.language.tokens]), 0) if self.language else (1, 1)
        shape = [
            size if isinstance(size, int) else known.get(size, other if axis else batch)
            for axis, size in enumerate(spec.shape)
        ]
        return np.zeros(shape, spec.dtype)


def suggestion(graph: Graph) -> str | None:
    """A notice for a run without --carry, if the model has a cache."""
    present = [name for name in graph.output_names if name.startswith("present")]
    past = [info.name for info in graph.inputs if info.name.startswith("past")]
    if not (present and past):
        return None
    text = "=".join(_LAYER_PART.sub("*", names[0]) for names in (present, past))
    try:
        Carry.parse([text], graph)
    except InputError:
        text = "OUTPUT=INPUT"
    return (
        "The model has a cache, but each sample ran for one step. To run it on its own cache, so that errors add up, "
        f"add --carry {shlex.quote(text)} --steps 64."
    )


def _pairs(text: str, outputs: Sequence[str]) -> list[tuple[str, str]]:
    """What each * matches in an output's name takes the place of that * in the input's."""
    source, _, target = text.partition("=")
    if source in outputs and target:
        return [(source, target)]
    if not (source and target) or source.count("*") != target.count("*"):
        raise InputError(
            f"--carry cannot be {quoted(text)}. Write OUTPUT=INPUT, with as many * on each side, as in {_EXAMPLE}."
        )
    pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))), re.DOTALL)
    pairs = [
        (name, "".join(piece + found for piece, found in zip(target.split("*"), (*match.groups(), ""), strict=True)))
        for name in outputs
        if (match := pattern.fullmatch(name))
    ]
    if not pairs:
        raise InputError(f"--carry names {quoted(source)}, which is no output. The outputs are {listing(outputs)}.")
    return pairs
