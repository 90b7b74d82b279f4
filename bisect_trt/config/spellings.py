"""A BuildConfig as each tool takes it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .build import FLAGS, BuildConfig, changed
from .flag import Converted, Flag, Spelling

VARIABLES = {row.variable: name for name, row in FLAGS.items() if row.variable}


def our_flags(config: BuildConfig) -> list[str]:
    return [f"{row.ours}={row.text(value)}" if row.parse else row.ours for _, row, value in changed(config)]


def trtexec_flags(config: BuildConfig) -> list[str]:
    written = _written((row, row.trtexec, value) for _, row, value in changed(config))
    return [f"{flag}={','.join(items)}" if items else flag for flag, items in written.items()]


def polygraphy_flags(config: BuildConfig) -> list[str]:
    written = _written((row, row.polygraphy, value) for row, value in _switched_on(config))
    return [word for flag, items in written.items() for word in (flag, *items)]


def read_flags(tool: str, given: Mapping[str, list[str]]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The fields that a tool's flags and their items stand for, and the flags and items that no row takes."""
    fields: dict[str, Any] = {}
    left = dict(given)
    for name, row in FLAGS.items():
        spelling = getattr(row, tool)
        flag, prefix = flag_and_prefix(spelling)
        items = [item for item in given.get(flag, ()) if item.startswith(prefix)]
        if not flag or flag not in given or (prefix and not items):
            continue
        rest = [item for item in left.pop(flag, ()) if item not in items]
        left |= {flag: rest} if rest else {}
        text = ",".join(item.removeprefix(prefix) for item in items)
        if row.parse:
            fields[name] = row.parse(spelling.read(text) if isinstance(spelling, Converted) else text, flag)
        else:
            fields[name] = tool == "polygraphy" or not getattr(BuildConfig, name)
    return fields, left


def flag_and_prefix(spelling: Spelling) -> tuple[str, str]:
    """For "--memPoolSize=workspace:{}", they are "--memPoolSize" and "workspace:"."""
    template = spelling.template if isinstance(spelling, Converted) else spelling
    flag, *rest = re.split("[= ]", template.removesuffix("{}"))
    return flag, "".join(rest)


def variables(config: BuildConfig) -> dict[str, str]:
    return {row.variable: row.text(value) for _, row, value in changed(config) if row.variable}


def read_variables(given: Mapping[str, str]) -> dict[str, Any]:
    return {name: given[variable] for variable, name in VARIABLES.items() if variable in given}


def session_keywords(config: BuildConfig) -> dict[str, Any]:
    return {row.session: list(value) for _, row, value in changed(config) if row.session}


def builder_settings(config: BuildConfig) -> dict[str, Any]:
    """The value for each member of TensorRT's API, such as "BuilderFlag.FP16"."""
    rows = [(row, value) for _, row, value in changed(config) if row.builder]
    return {builder_member(row, value): "{}" in row.builder or value for row, value in rows}


def builder_member(row: Flag, value: object) -> str:
    return row.builder.format(str(value).upper())


def provider_options(config: BuildConfig, provider: str) -> dict[str, Any]:
    rows = [(row, value) for _, row, value in changed(config) if provider in row.providers]
    return {row.providers[provider]: value if isinstance(value, int) else row.text(value) for row, value in rows}


def _switched_on(config: BuildConfig) -> Iterator[tuple[Flag, Any]]:
    """Polygraphy leaves off whatever it is not told, even TF32."""
    for name, row in FLAGS.items():
        value = getattr(config, name)
        if value is not None and value is not False:
            yield row, value


def _written(rows: Iterable[tuple[Flag, Spelling, Any]]) -> dict[str, list[str]]:
    """The items of each flag. Rows can share a flag, which the tools take only once."""
    written: dict[str, list[str]] = {}
    for row, spelling, value in rows:
        flag, prefix = flag_and_prefix(spelling)
        write = spelling.write if isinstance(spelling, Converted) else row.text
        text = write(value) if row.parse else ""
        if flag:
            written.setdefault(flag, []).extend(filter(None, (prefix + text).split(",")))
    return written
