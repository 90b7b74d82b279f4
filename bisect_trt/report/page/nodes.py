"""A node's name on the page, as a link to its row of the table."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.results import NodeRef, Report
from ..names import node_path, row_name
from .markup import code, escaped, folded, link
from .table import has_table

_MOST_IN_SIGHT = 3


class NodeLinks:
    def __init__(self, report: Report) -> None:
        rows = list(enumerate(report.rows, 1)) if has_table(report) else []
        self._numbers = {row.name: number for number, row in reversed(rows)}

    def one(self, node: NodeRef) -> str:
        number, name = self._numbers.get(row_name(node)), code(node_path(node))
        module = node.module and f" in {code(node.module)}"
        return f"{link(f'row-{number}', name) if number else name} ({escaped(node.op_type)}){module}"

    def several(self, nodes: Sequence[NodeRef]) -> str:
        first, rest = nodes[:_MOST_IN_SIGHT], nodes[_MOST_IN_SIGHT:]
        return ", ".join(map(self.one, first)) + folded(f"{len(rest):,} more", ", ".join(map(self.one, rest)))
