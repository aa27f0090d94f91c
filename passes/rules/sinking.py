"""Does elementwise work before a broadcast or a reshape. Exact: each element is computed as before.

y = f32[8,64] rsqrt(broadcast(f32[8] x))   ->   y = f32[8,64] broadcast(f32[8] rsqrt(x))
"""

from __future__ import annotations

from ...hlo.ir import Instruction
from ..builder import Builder, RuleSet
from ..patterns import ELEMENTWISE, is_literal, squeezed

RULES = RuleSet()


def _varying_axes(x: Instruction) -> tuple[int, ...]:
    return (x.attrs["iota_dimension"],) if x.opcode == "iota" else x.ints("dimensions")


@RULES.on(*ELEMENTWISE, "bitcast-convert")
def sink_broadcast(node: Instruction, b: Builder) -> Instruction | None:
    """When all operands are broadcasts or iotas, and one varies along all the axes that any does."""
    for x in node.operands:
        if x.opcode not in ("broadcast", "iota") or x.dims != node.dims:
            return None
    varying = [_varying_axes(x) for x in node.operands]
    axes = max(varying, key=len)
    if len(axes) == len(node.dims) or not all(set(own) <= set(axes) for own in varying):
        return None
    dims = [node.dims[axis] for axis in axes]
    operands = [
        b.iota(x.dtype, dims, axes.index(own[0]))
        if x.opcode == "iota"
        else b.broadcast(x.operands[0], dims, map(axes.index, own))
        for x, own in zip(node.operands, varying, strict=True)
    ]
    return b.broadcast(b.like(node, operands, dims), node.dims, axes)


@RULES.on(*ELEMENTWISE)
def sink_unit_axes(node: Instruction, b: Builder) -> Instruction | None:
    """Leaves out axes of size 1, as `keepdims` makes them, when no operand needs another op for that."""
    if 1 not in node.dims:
        return None
    if not all(x.opcode in ("reshape", "broadcast", "iota") or is_literal(x) for x in node.operands):
        return None
    dims = squeezed(node.dims)
    return b.reshape(b.like(node, [b.reshape(x, dims) for x in node.operands], dims), node.dims)
