"""Walks the computations that a program runs: the entry, and those of its loops and conditionals."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ..hlo.ir import Computation, Instruction, Module

CONTROL_FLOW = frozenset({"while", "conditional"})


def executed(module: Module) -> list[Computation]:
    """Callees first. Reducers and the bodies of fusions are not among them."""
    found = {module.entry}
    for computation in reversed(module.computations):
        if computation in found:
            found.update(c for x in computation.instructions if x.opcode in CONTROL_FLOW for c in x.callees())
    return [computation for computation in module.computations if computation in found]


def branches(conditional: Instruction) -> tuple[Computation, ...]:
    """In the order of their operands: for a pred, the true branch first."""
    attrs = conditional.attrs
    return attrs.get("branch_computations") or (attrs["true_computation"], attrs["false_computation"])


def with_attrs(computation: Computation, change: Callable[[Instruction], Mapping[str, Any]]) -> Computation:
    """The computation, with the attributes that `change` gives set on each instruction."""
    new: dict[Instruction, Instruction] = {}
    for node in computation.instructions:
        operands, attrs = tuple([new[x] for x in node.operands]), {**node.attrs, **change(node)}
        new[node] = Instruction(node.name, node.opcode, node.shape, operands, attrs, node.span)
    parameters = tuple(new[parameter] for parameter in computation.parameters)
    return dataclasses.replace(
        computation, instructions=tuple(new.values()), parameters=parameters, root=new[computation.root]
    )


def rebuild_executed(module: Module, rebuild: Callable[[Computation], Computation]) -> Module:
    new: dict[Computation, Computation] = {}

    def new_callees(node: Instruction) -> dict[str, Any]:
        if node.opcode not in CONTROL_FLOW:
            return {}
        changed: dict[str, Any] = {k: new[v] for k, v in node.attrs.items() if isinstance(v, Computation)}
        if "branch_computations" in node.attrs:
            changed["branch_computations"] = tuple(new[branch] for branch in branches(node))
        return changed

    for computation in executed(module):
        has_callees = any(node.opcode in CONTROL_FLOW for node in computation.instructions)
        new[computation] = rebuild(with_attrs(computation, new_callees) if has_callees else computation)
    return module.with_entry(new[module.entry])
