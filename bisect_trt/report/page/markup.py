"""Small pieces of HTML. Every text from a report goes through `escaped` on its way into the page."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from ...core.text import printable


def escaped(text: str, keep_lines: bool = False) -> str:
    return html.escape(printable(text, keep_lines))


def section(title: str, *parts: str) -> str:
    """Nothing at all when there is nothing to put under the title."""
    body = "".join(parts)
    return body and f"<section><h2>{escaped(title)}</h2>{body}</section>"


def paragraph(text: str) -> str:
    return text and f"<p>{escaped(text)}</p>"


def bullets(texts: Iterable[str]) -> str:
    items = "".join(f"<li>{escaped(text)}</li>" for text in texts)
    return items and f"<ul>{items}</ul>"


def facts(marked_up: Mapping[str, str]) -> str:
    """Plain labels, with values that are HTML already. Those with no value are left out."""
    items = "".join(f"<dt>{escaped(label)}</dt><dd>{value}</dd>" for label, value in marked_up.items() if value)
    return items and f"<dl>{items}</dl>"


def code(text: str) -> str:
    return text and f"<code>{escaped(text)}</code>"


def file_link(path: str | None) -> str:
    """A path that leaves the report folder is shown, but not linked."""
    if not path or ".." in path:
        return code(path or "")
    return f'<a href="./{quote(printable(path))}">{escaped(path)}</a>'
