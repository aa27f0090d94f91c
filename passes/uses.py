"""Rewrites that depend on who uses a value: chosen on a finished graph, and made in the next walk."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

from ..hlo.ir import Computation, Instruction, Module
from ..hlo.shape import TupleShape
from .builder import Rewrite


class Uses:
    """The users of each instruction of a computation, counted when first asked for."""

    def __init__(self, computation: Computation) -> None:
        self._computation = computation

    @cached_property
    def _users(self) -> dict[Instruction, list[Instruction]]:
        return self._computation.users()

    def is_used_once(self, node: Instruction) -> bool:
        return len(self._users[node]) == 1 and node is not self._computation.root

    def is_only_unpacked(self, node: Instruction) -> bool:
        """Whether a tuple is never used as a whole."""
        return node is not self._computation.root and all(
            user.opcode == "get-tuple-element" for user in self._users[node]
        )

    def used_elements(self, node: Instruction) -> list[int]:
        assert isinstance(node.shape, TupleShape)
        if not self.is_only_unpacked(node):
            return list(range(len(node.shape.elements)))
        return sorted({user.attrs["index"] for user in self._users[node]})


Planner = Callable[[Instruction, Uses], Rewrite | None]


def plan_rewrites(module: Module, planners: Mapping[str, Planner]) -> dict[Instruction, Rewrite]:
    """Asks the planner for each instruction's opcode what to do with it."""
    rewrites: dict[Instruction, Rewrite] = {}
    for computation in module.computations:
        uses = Uses(computation)
        for node in computation.instructions:
            if node.opcode in planners and (rewrite := planners[node.opcode](node, uses)):
                rewrites[node] = rewrite
    return rewrites
