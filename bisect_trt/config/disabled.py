"""Turn off more of a backend's optimiser passes or tactics."""

from __future__ import annotations

import dataclasses

from .build import BuildConfig


def disabled(config: BuildConfig) -> dict[str, list[str]]:
    return {kind: list(getattr(config, kind) or ()) for kind in ("disabled_optimizers", "disabled_tactics")}


def disabling(config: BuildConfig, kind: str, names: list[str]) -> BuildConfig:
    return dataclasses.replace(config, **{kind: tuple(sorted({*disabled(config)[kind], *names}))})  # type: ignore[arg-type]
