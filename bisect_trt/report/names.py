"""Name nodes, and shorten their names so that no two look alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from rich.cells import cell_len

from ..core.results import NodeRef
from ..core.text import printable, quoted


def node_path(node: NodeRef) -> str:
    return " > ".join([*node.path, node.name])


def row_name(node: NodeRef) -> str:
    """A node inside a body has no row of its own, and takes that of the outermost node."""
    return node.path[0] if node.path else node.name


def module_text(node: NodeRef) -> str:
    """Words to follow the node's name, unless that is a path, which has the module in it."""
    return f" in `{printable(node.module)}`" if node.module and not node.name.startswith("/") else ""


def place_text(node: NodeRef) -> str:
    return quoted(node_path(node)) + module_text(node)


def short_names(names: Iterable[str], width: int, dots: str = "…") -> dict[str, str]:
    """Each name's label, of at most `width` cells.

    Names are paths, so the end is kept. Where that is the same, as in the layers of a transformer, the words that
    differ go in front of it, as in "11…/attention/MatMul". Where those do not fit either, a number follows it.
    """
    texts = {name: printable(name) for name in names}
    groups: dict[str, list[str]] = {}
    for name, text in texts.items():
        groups.setdefault(_end(text, width, dots), []).append(name)
    labels = {}
    for end, group in groups.items():
        words = {name: re.findall(r"\d+|[^\W\d_]+", texts[name]) for name in group} if len(group) > 1 else {}
        places = Counter(place for found in words.values() for place in enumerate(found))
        for name in group:
            own = ".".join(word for at, word in enumerate(words.get(name, ())) if places[at, word] < len(group))
            start = _end(own, width // 2, "")
            cut = own and end != texts[name]
            labels[name] = start + _end(texts[name], width - cell_len(start), dots) if cut else end
    counts = Counter(labels.values())
    for number, (name, label) in enumerate(labels.items(), 1):
        if counts[label] > 1 and label != texts[name]:
            labels[name] = _end(texts[name], width - len(f"~{number}"), dots) + f"~{number}"
    return labels


def _end(text: str, width: int, dots: str) -> str:
    if cell_len(text) <= width:
        return text
    text = text[len(text) - max(0, width - len(dots)) :] if len(text) > width else text
    while text and cell_len(dots + text) > width:
        text = text[1:]
    return dots + text
