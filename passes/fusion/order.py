"""The dependency graph of kernels, kept in order while its nodes merge, so that cycle tests stay local."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Order(Generic[T]):
    def __init__(self, dependencies: Mapping[T, Iterable[T]]) -> None:
        """`dependencies` lists every node after all that it needs."""
        self.position = {node: k for k, node in enumerate(dependencies)}
        self.before = {node: dict.fromkeys(needs) for node, needs in dependencies.items()}
        self.after: dict[T, dict[T, None]] = {node: {} for node in dependencies}
        for node, needs in self.before.items():
            for need in needs:
                self.after[need][node] = None

    def _between(self, start: T, end: T, edges: Mapping[T, Mapping[T, None]]) -> list[T]:
        """What `start` reaches along the edges, of the nodes that lie between it and `end`."""
        low, high = sorted((self.position[start], self.position[end]))
        found: dict[T, None] = {}
        waiting = [start]
        while waiting:
            for node in edges[waiting.pop()]:
                if low < self.position[node] < high and node not in found:
                    found[node] = None
                    waiting.append(node)
        return sorted(found, key=self.position.__getitem__)

    def can_merge(self, a: T, b: T) -> bool:
        first, second = sorted((a, b), key=self.position.__getitem__)
        return not any(second in self.after[node] for node in self._between(first, second, self.after))

    def merge(self, a: T, b: T, merged: T) -> None:
        first, second = sorted((a, b), key=self.position.__getitem__)
        earlier, later = self._between(second, first, self.before), self._between(first, second, self.after)
        places = sorted(self.position[node] for node in (first, second, *earlier, *later))
        del places[len(earlier)], self.position[a], self.position[b]
        self.position.update(zip((*earlier, merged, *later), places, strict=True))
        for edges, opposite in (self.before, self.after), (self.after, self.before):
            edges[merged] = {node: None for node in (*edges.pop(a), *edges.pop(b)) if node not in (a, b)}
            for node in edges[merged]:
                opposite[node].pop(a, None)
                opposite[node].pop(b, None)
                opposite[node][merged] = None

    def nodes(self) -> list[T]:
        return sorted(self.position, key=self.position.__getitem__)
