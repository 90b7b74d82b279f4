"""A BuildConfig as each tool takes it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .build import FLAGS, BuildConfig, changed
from .flag import Flag, Spelling


def our_flags(config: BuildConfig) -> list[str]:
    return [f"{row.ours}={row.text(value)}" if row.parse else row.ours for _, row, value in changed(config)]


def trtexec_flags(config: BuildConfig) -> list[str]:
    return [word for _, row, value in changed(config) for word in _words(row, row.trtexec, value)]


def polygraphy_flags(config: BuildConfig) -> list[str]:
    return [word for row, value in _switched_on(config) for word in _words(row, row.polygraphy, value)]


def create_config_keywords(config: BuildConfig) -> dict[str, Any]:
    """For Polygraphy's CreateConfig. A string that starts with "trt." names a member of the TensorRT module."""
    keywords: dict[str, Any] = {}
    for row, value in _switched_on(config):
        if row.create_config is not None:
            keywords |= row.create_config(value) if callable(row.create_config) else {row.create_config: value}
    return keywords


def builder_settings(config: BuildConfig) -> dict[str, Any]:
    """The value for each member of TensorRT's API, such as "BuilderFlag.FP16"."""
    return {builder_member(row, value): "{}" in row.builder or value for _, row, value in changed(config)}


def builder_member(row: Flag, value: object) -> str:
    return row.builder.format(str(value).upper())


def provider_options(config: BuildConfig, provider: str) -> dict[str, Any]:
    return {row.providers[provider]: value for _, row, value in changed(config) if provider in row.providers}


def _switched_on(config: BuildConfig) -> Iterator[tuple[Flag, Any]]:
    """Polygraphy leaves off whatever it is not told, even TF32."""
    for name, row in FLAGS.items():
        value = getattr(config, name)
        if value is not None and value is not False:
            yield row, value


def _words(row: Flag, spelling: Spelling, value: object) -> list[str]:
    return spelling(value) if callable(spelling) else [word.format(row.text(value)) for word in spelling.split()]
