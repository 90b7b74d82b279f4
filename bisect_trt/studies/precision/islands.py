"""Islands are connected nodes in fp32. This shapes them, by rules that need no run of the model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from ...model import operators
from ...model.precision import MixedPrecision
from ...model.values import FLOAT32

# A weight of this many elements adds to the engine's size when it is held in fp32.
_LARGE_WEIGHT = 2**16
_LONGEST_GAP = 3


class Islands:
    """`heavy` nodes multiply matrices or hold a large weight. `moves` only copy or pick elements.

    The `large` tensors do not fit in 16 bits.
    """

    def __init__(self, mixed: MixedPrecision, large: Collection[str] = ()) -> None:
        self._large = large
        self._mixed = mixed
        self._nodes = nodes = mixed.nodes
        self.writer = {tensor: name for name, typed in nodes.items() for tensor in typed.writes}
        self.readers: dict[str, list[str]] = defaultdict(list)
        for name, typed in nodes.items():
            for tensor in typed.reads:
                self.readers[tensor].append(name)
        weights = mixed.graph.weights
        self.heavy = {
            name
            for name, typed in nodes.items()
            if typed.node.op_type in operators.PRODUCTS
            or any(weights[tensor].size >= _LARGE_WEIGHT for tensor in typed.reads if tensor in weights)
        }
        self.moves = [
            name
            for name, typed in nodes.items()
            if typed.node.op_type in (*operators.MOVES, "Cast") and name not in self.heavy
        ]
        self._exact_weights = {
            tensor
            for name in self.moves
            for tensor in nodes[name].reads
            if tensor in weights and np.array_equal(weights[tensor], mixed.weight(tensor, mixed.half).astype(FLOAT32))
        }
        # Besides the model's outputs, nodes that cannot change type read tensors in fp32.
        fixed = {
            tensor for node in mixed.types.fixed if node.op_type not in operators.READS_SHAPE for tensor in node.slots
        }
        self._wanted = {tensor for tensor in (*fixed, *mixed.graph.output_names) if mixed.types.of(tensor) == FLOAT32}

    def with_moves(self, keep: Iterable[str]) -> frozenset[str]:
        """Add the moves that carry an fp32 value to a node that needs it. Rounding before or after others is alike.

        A large value cannot be rounded before, since a Clip or a Slice may yet bring it into range.
        """
        wide, carriers = set(keep), set[str]()
        sources = wide | {None}
        for name in self.moves:
            reads = self._nodes[name].reads
            if not reads or any(self._is_wide(tensor, wide) for tensor in reads):
                wide.add(name)
            large = (tensor for tensor in reads if tensor in self._large and tensor not in self._mixed.graph.weights)
            if name in wide and any(self.writer.get(tensor) in sources for tensor in large):
                carriers.add(name)
                sources.add(name)
        for name in (name for name in reversed(self.moves) if name not in carriers):
            writes = self._nodes[name].writes
            if not any(tensor in self._wanted or not wide.isdisjoint(self.readers[tensor]) for tensor in writes):
                wide.discard(name)
        return frozenset(wide)

    def split(self, keep: Collection[str]) -> list[list[str]]:
        """The islands, in the graph's order."""
        found: dict[str, list[str]] = {}
        for first in (name for name in self._nodes if name in keep and name not in found):
            island = found[first] = [first]
            for name in island:
                for other in (*self.before(name), *self.after(name)):
                    if other in keep and other not in found:
                        found[other] = island
                        island.append(other)
        return [island for first, island in found.items() if island[0] == first]

    def joined(self, keep: Collection[str]) -> frozenset[str]:
        """Fill the short gaps between nodes in fp32, wherever that saves Casts."""
        wide = set(keep)
        costly = self.heavy | {name for name, found in self._nodes.items() if found.node.bodies}
        for first in self._nodes:
            gap: list[str] = []
            options = [first] if not wide.isdisjoint(self.before(first)) else []
            while len(options) == 1 and len(gap) < _LONGEST_GAP and options[0] not in wide and options[0] not in costly:
                gap += options
                options = self.after(gap[-1])
                if not wide.isdisjoint(options) and self._casts(gap, wide | {*gap}) < self._casts(gap, wide):
                    wide.update(gap)
        return frozenset(wide)

    def before(self, name: str) -> list[str]:
        return [self.writer[tensor] for tensor in self._nodes[name].reads if tensor in self.writer]

    def after(self, name: str) -> list[str]:
        return list(dict.fromkeys(reader for tensor in self._nodes[name].writes for reader in self.readers[tensor]))

    def _is_wide(self, tensor: str, wide: Collection[str]) -> bool:
        if tensor in self.writer:
            return self.writer[tensor] in wide
        return self._mixed.types.of(tensor) == FLOAT32 and tensor not in self._exact_weights

    def _casts(self, names: list[str], wide: Collection[str]) -> int:
        """How many of these nodes' tensors are needed in another type than they are made in."""
        tensors = {tensor for name in names for tensor in (*self._nodes[name].reads, *self._nodes[name].writes)}
        return sum(
            any((reader in wide) != self._is_wide(tensor, wide) for reader in self.readers[tensor])
            for tensor in tensors
            if tensor not in self._mixed.graph.weights
        )
