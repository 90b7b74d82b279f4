"""A language model's part in a loop: its best token is fed back, and the mask and the positions move on.

The inputs are known by the names that exporters give them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...compare.accuracy import Outputs
from ...core.text import listing, quoted
from ...model.case import Profile, Shape
from ...model.spec import TensorSpec

Feeds = Mapping[str, np.ndarray]

_TOKENS = re.compile(r"input_ids|tokens?$|token_ids?$|^ids?$", re.IGNORECASE)
_ROLES = {
    "mask": re.compile(r"^(?!encoder|cross).*mask", re.IGNORECASE),
    "position": re.compile(r"position|(^|_)pos($|_)", re.IGNORECASE),
    "type": re.compile(r"token_type", re.IGNORECASE),
    "switch": re.compile(r"^use_cache"),
}


@dataclass(frozen=True)
class Language:
    """`tokens` is an input, and `logits` an output. A model that picks by itself has the token in the output `picked`.

    `roles` has the other inputs that change from step to step.
    """

    tokens: str
    logits: str | None
    picked: str | None
    roles: Mapping[TensorSpec, str]

    @classmethod
    def find(
        cls, inputs: Mapping[str, TensorSpec], outputs: Sequence[TensorSpec], carried: Mapping[str, str]
    ) -> Language | None:
        free = [spec for name, spec in inputs.items() if name not in carried]
        roles = {spec: role for spec in free for role, pattern in _ROLES.items() if pattern.search(spec.name)}
        others = [spec.name for spec in free if spec not in roles]
        integers = [name for name, spec in inputs.items() if spec.dtype in (np.int32, np.int64) and spec not in roles]
        tokens = [name for name in integers if _TOKENS.search(name)] or [name for name in integers if others == [name]]
        if not tokens:
            return None
        name = max(tokens, key=lambda name: "decoder" in name)
        scores = [spec.name for spec in outputs if spec.name not in carried.values() and _is_float(spec)]
        scores = [other for other in scores if re.search("logit|prob", other, re.IGNORECASE)] or scores
        logits = scores[0] if len(scores) == 1 else None
        return cls(name, logits, carried.get(name), roles) if logits or name in carried else None

    def __str__(self) -> str:
        token = quoted(self.picked) if self.picked else f"the best token of {quoted(self.logits or '')}"
        moved = f", and moves {listing(spec.name for spec in self.roles)} on" if self.roles else ""
        return f"Each step feeds {token} to {quoted(self.tokens)}{moved}."

    @property
    def outputs(self) -> list[str]:
        return [name for name in (self.logits, self.picked) if name is not None]

    def last_logits(self, outputs: Outputs) -> np.ndarray:
        """A row for each text of the batch."""
        assert self.logits is not None
        logits = np.atleast_2d(outputs[self.logits])
        return logits.reshape(len(logits), -1, logits.shape[-1])[:, -1]

    def picks(self, outputs: Outputs) -> np.ndarray:
        """The next token of each text of the batch."""
        if self.picked is None:
            return self.last_logits(outputs).argmax(1)
        picked = np.atleast_1d(outputs[self.picked])
        return picked.reshape(len(picked), -1)[:, -1]

    def advance(self, feeds: Feeds, outputs: Outputs) -> dict[str, np.ndarray]:
        """The feeds that change for the next step, but for the state."""
        changed = {self.tokens: self.picks(outputs).reshape((-1, 1, 1)[: feeds[self.tokens].ndim])}
        changed |= {spec.name: _moved_on(role, spec, feeds[spec.name]) for spec, role in self.roles.items()}
        return {name: np.asarray(array, feeds[name].dtype) for name, array in changed.items()}

    def consistent(self, profile: Profile, steps: Sequence[Mapping[str, Shape]]) -> Profile:
        """The ranges of the masks, widened to the cache plus the tokens at each end. TensorRT checks those corners."""
        ranges = {}
        for spec, role in self.roles.items():
            if role == "mask" and spec.name in profile and _grows(spec) and len(steps[0][self.tokens]) == 2:
                low, best, high = profile[spec.name]
                new = [shapes[self.tokens][-1] for shapes in steps]
                past = [shapes[spec.name][-1] - shapes[self.tokens][-1] for shapes in steps]
                ranges[spec.name] = (*low[:-1], min(past) + min(new)), best, (*high[:-1], max(past) + max(new))
        return ranges


def _moved_on(role: str, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    last = array[..., -1:] if array.ndim else array
    if role == "mask":
        return _longer_mask(spec, array)
    if role == "position":
        return last + 1
    return np.ones_like(array) if role == "switch" else last


def _longer_mask(spec: TensorSpec, mask: np.ndarray) -> np.ndarray:
    """A mask of a fixed length is filled from the left or, once its end is in use, slides like its cache."""
    longer = np.concatenate([mask, np.ones_like(mask[..., -1:])], -1)
    if _grows(spec):
        return longer
    if mask[..., -1].any():
        return longer[..., 1:]
    filled = mask.copy()
    filled[..., np.nonzero(mask)[-1].max(initial=-1) + 1] = 1
    return filled


def _grows(spec: TensorSpec) -> bool:
    return not spec.shape or not isinstance(spec.shape[-1], int)


def _is_float(spec: TensorSpec) -> bool:
    return spec.dtype is not None and "float" in spec.dtype.name
