"""Remedies that leave the graph alone, and change how it is built."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..backends.runtime import Runtime
from ..config.build import FLAGS, BuildConfig, holding_in_fp32
from ..core.text import listing
from ..probe.fault import Fault


class Setting(NamedTuple):
    """One for the `whole_model` cannot be tried on a repro."""

    description: str
    adjust: Callable[[BuildConfig], BuildConfig]
    whole_model: bool = False


def disabling(config: BuildConfig, row: str, names: Iterable[str]) -> BuildConfig:
    changes: dict[str, Any] = {row: (*(getattr(config, row) or ()), *names)}
    return dataclasses.replace(config, **changes)


def has_tactic(layer: dict[str, Any]) -> bool:
    return bool(layer["tactic"].strip("0x"))


def without_mechanism(fault: Fault, runtime: Runtime) -> Iterator[Setting]:
    """Turn off the optimiser's pass or the kernel that the fault sits in."""
    if fault.optimizers:
        what = f"Disabled the optimiser's {listing(fault.optimizers)}."
        yield Setting(what, lambda old: disabling(old, "disabled_optimizers", fault.optimizers))
    tactics = list(dict.fromkeys(layer["tactic"] for layer in fault.engine_layers if has_tactic(layer)))
    off = {name: False for name, on in runtime.tactic_sources.items() if on}
    if tactics and off:
        yield _flag(f"Turned off the tactic sources {', '.join(off)}.", tactic_sources=off)
    # The inspector told of the whole model's engine, and a repro may get other tactics.
    if tactics and runtime.has(FLAGS["disabled_tactics"]):
        what = f"Excluded the tactic {', '.join(tactics)}. No flag does that: your build needs an IAlgorithmSelector."
        yield Setting(what, lambda old: disabling(old, "disabled_tactics", tactics), whole_model=True)


def other_type(fault: Fault, config: BuildConfig) -> Iterator[Setting]:
    if fault.builds_in_other_type and not config.fp16:
        yield _flag("Built with fp16, the type in which there is a kernel for this.", fp16=True)


def in_fp32(names: list[str], config: BuildConfig, runtime: Runtime) -> Setting:
    """A weakly typed builder may ignore casts, and then has to be told about each layer as well."""
    picks = runtime.picks_types(config)
    how = "casts and precision constraints" if picks else "explicit casts"
    told = picks or config.fp16 or config.bf16
    return Setting(f"Kept {{}} in fp32 with {how}.", lambda old: holding_in_fp32(old, names) if told else old)


def flags(fault: Fault, config: BuildConfig, runtime: Runtime) -> Iterator[Setting]:
    if config.tf32 and runtime.uses_tf32 and not fault.failure.gave_no_output:
        yield _flag("Turned TF32 off.", tf32=False)
    for level in reversed(range(min(3, 3 if config.opt_level is None else config.opt_level))):
        yield _flag(f"Lowered the optimisation level to {level}.", opt_level=level)
    if config.fp16 or config.bf16:
        yield _flag("Built without fp16 and bf16.", fp16=False, bf16=False)


def _flag(description: str, **changes: Any) -> Setting:
    return Setting(description, lambda old: dataclasses.replace(old, **changes))
