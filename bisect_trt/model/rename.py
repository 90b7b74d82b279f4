"""Rename tensors, inside bodies too."""

from __future__ import annotations

from collections.abc import Callable

import onnx

from .case import Case
from .graph import Graph, subgraphs


class Names(set[str]):
    def fresh(self, name: str) -> str:
        """Take this name or, if it is taken, a numbered one."""
        chosen, number = name, len(self)
        while chosen in self:
            chosen, number = f"{name}_{number}", number + 1
        self.add(chosen)
        return chosen


def rename_in_node(proto: onnx.NodeProto, rename: Callable[[str], str]) -> None:
    for names in (proto.input, proto.output):
        names[:] = [name and rename(name) for name in names]
    for body in subgraphs(proto):
        for item in (*body.input, *body.output, *body.value_info, *body.initializer):
            item.name = rename(item.name)
        for inner in body.node:
            rename_in_node(inner, rename)


def renamed(case: Case, rename: Callable[[str], str]) -> Case:
    def info(original: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        return onnx.ValueInfoProto(name=rename(original.name), type=original.type)

    graph = case.graph
    inputs = [info(item) for item in graph.inputs]
    return Case(
        Graph(
            [node.edited(lambda proto: rename_in_node(proto, rename)) for node in graph.nodes],
            inputs,
            [info(item) for item in graph.outputs],
            {rename(name): array for name, array in graph.weights.items()},
            graph.header,
            {rename(name): info(item) for name, item in graph.declared.items()},
        ),
        {rename(name): array for name, array in case.feeds.items()},
        {rename(name): bounds for name, bounds in case.profile.items()},
    )
