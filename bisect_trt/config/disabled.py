"""Parts of a backend that a workaround can turn off. They are no flags of the command."""

from __future__ import annotations

from dataclasses import dataclass

from .build import BuildConfig


@dataclass(frozen=True, kw_only=True)
class Restricted(BuildConfig):
    """The optimisers are ONNX Runtime's passes. The tactics are TensorRT's, in hex."""

    disabled_optimizers: tuple[str, ...] = ()
    disabled_tactics: tuple[str, ...] = ()


def disabled(config: BuildConfig) -> dict[str, list[str]]:
    return {kind: list(getattr(config, kind, ())) for kind in ("disabled_optimizers", "disabled_tactics")}


def disabling(config: BuildConfig, kind: str, names: list[str]) -> Restricted:
    return Restricted(**{**vars(config), kind: tuple(sorted({*disabled(config)[kind], *names}))})
