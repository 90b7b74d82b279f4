"""Small pieces of HTML. Every text from a report goes through `escaped` on its way into the page."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from ...core.text import printable

# A browser would break the line at the minus of an exponent, or within a flag.
_UNBROKEN = re.compile(r"\d(?:\.\d+)?e-\d+|(?<!\S)--[a-z][\w-]{1,24}")


def escaped(text: str, keep_lines: bool = False) -> str:
    return html.escape(printable(text, keep_lines))


def prose(text: str) -> str:
    """Sentences, whose line breaks are no part of a name."""
    return _UNBROKEN.sub(r'<span class="whole">\g<0></span>', escaped(text, keep_lines=True))


def section(title: str, *parts: str, anchor: str = "") -> str:
    """Nothing at all when there is nothing to put under the title."""
    body, name = "".join(parts), anchor and f' id="{anchor}"'
    return body and f"<section{name}><h2>{escaped(title)}</h2>{body}</section>"


def paragraph(text: str) -> str:
    return text and f"<p>{prose(text)}</p>"


def bullets(texts: Iterable[str]) -> str:
    items = "".join(f"<li>{prose(text)}</li>" for text in texts)
    return items and f"<ul>{items}</ul>"


def folded(title: str, marked_up: str) -> str:
    return marked_up and f"<details><summary>{escaped(title)}</summary>{marked_up}</details>"


def link(anchor: str, marked_up: str) -> str:
    return f'<a href="#{escaped(anchor)}">{marked_up}</a>' if anchor else marked_up


def filter_link(query: str, text: str) -> str:
    """To the table, with only the rows that match."""
    return link(f"filter={query}", escaped(text))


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
