"""Chains of reshapes, broadcasts, transposes and reverses. Every rule is exact: it only moves data.

y = f32[4,8] transpose(f32[8,4] broadcast(x), dimensions={0})   ->   y = broadcast(x), dimensions={1}
"""

from __future__ import annotations

from ...hlo.ir import Instruction
from ..builder import Builder, RuleSet
from ..patterns import is_literal, squeezed

RULES = RuleSet()


@RULES.on("reshape", "transpose", "reverse", "slice", "dynamic-slice", "gather")
def move_of_uniform(node: Instruction, b: Builder) -> Instruction | None:
    """Any part or arrangement of a broadcast scalar is a broadcast of that scalar."""
    x = node.operands[0]
    if x.opcode == "broadcast":
        x = x.operands[0]
    elif not is_literal(x):
        return None
    return None if x.dims else b.broadcast(x, node.dims)


@RULES.on("concatenate", "pad", "dynamic-update-slice")
def join_of_uniform(node: Instruction, b: Builder) -> Instruction | None:
    """So is anything that is put together from one scalar alone."""
    parts = node.operands if node.opcode == "concatenate" else node.operands[:2]
    first, *rest = (x.operands[0] if x.opcode == "broadcast" else x for x in parts)
    return b.broadcast(first, node.dims) if not first.dims and all(x is first for x in rest) else None


@RULES.on("reshape")
def merge_reshapes(node: Instruction, b: Builder) -> Instruction | None:
    (x,) = node.operands
    if x.opcode == "reshape":
        return b.reshape(x.operands[0], node.dims)
    return x if x.dims == node.dims else None


@RULES.on("reshape")
def reshape_of_broadcast(node: Instruction, b: Builder) -> Instruction | None:
    """-> one broadcast or iota, if the axes along which it varies are neither split nor merged."""
    (x,) = node.operands
    if x.opcode not in ("broadcast", "iota"):
        return None
    intact = _intact_axes(x.dims, node.dims)
    if x.opcode == "iota":
        axis = intact.get(x.attrs["iota_dimension"])
        return None if axis is None else b.iota(x.dtype, node.dims, axis)
    varying = [axis for axis in x.ints("dimensions") if x.dims[axis] != 1]
    if not all(axis in intact for axis in varying):
        return None
    source = b.reshape(x.operands[0], [x.dims[axis] for axis in varying])
    return b.broadcast(source, node.dims, [intact[axis] for axis in varying])


def _intact_axes(before: tuple[int, ...], after: tuple[int, ...]) -> dict[int, int]:
    """Where a reshape puts the axes that it leaves whole, those of size 1 aside."""

    def extents(dims: tuple[int, ...]) -> dict[tuple[int, int], int]:
        found, outer = {}, 1
        for axis, size in enumerate(dims):
            if size != 1:
                found[outer, size] = axis
            outer *= size
        return found

    new = extents(after)
    return {axis: new[extent] for extent, axis in extents(before).items() if extent in new}


@RULES.on("broadcast")
def merge_broadcasts(node: Instruction, b: Builder) -> Instruction | None:
    """A broadcast of a broadcast or of an iota is one such op."""
    (x,), axes = node.operands, node.ints("dimensions")
    if x.opcode == "broadcast":
        return b.broadcast(x.operands[0], node.dims, [axes[axis] for axis in x.ints("dimensions")])
    if x.opcode == "iota":
        return b.iota(x.dtype, node.dims, axes[x.attrs["iota_dimension"]])
    return None


@RULES.on("broadcast")
def broadcast_of_unit_axes(node: Instruction, b: Builder) -> Instruction | None:
    """One that repeats nothing is a reshape. One of a reshape does not need its axes of size 1."""
    (x,) = node.operands
    if x.array.size == node.array.size and (x.dims or not is_literal(x)):
        return b.reshape(x, node.dims)
    if x.opcode == "reshape" and 1 in x.dims:
        axes = [axis for axis in node.ints("dimensions") if node.dims[axis] != 1]
        return b.broadcast(b.reshape(x, squeezed(x.dims)), node.dims, axes)
    return None


@RULES.on("iota")
def iota_of_one(node: Instruction, b: Builder) -> Instruction | None:
    return b.full(node.array, 0) if node.dims[node.attrs["iota_dimension"]] == 1 else None


@RULES.on("transpose")
def transpose_of_unit_axes(node: Instruction, b: Builder) -> Instruction | None:
    """One that only moves axes of size 1 is a reshape."""
    (x,) = node.operands
    moved = [axis for axis in node.ints("dimensions") if x.dims[axis] != 1]
    return b.reshape(x, node.dims) if moved == sorted(moved) else None


@RULES.on("transpose")
def merge_into_transposed(node: Instruction, b: Builder) -> Instruction | None:
    """A transpose of a transpose, a broadcast or an iota is one such op."""
    (x,), order = node.operands, node.ints("dimensions")
    if x.opcode == "transpose":
        return b.transpose(x.operands[0], [x.ints("dimensions")[axis] for axis in order])
    if x.opcode == "broadcast":
        return b.broadcast(x.operands[0], node.dims, map(order.index, x.ints("dimensions")))
    if x.opcode == "iota":
        return b.iota(x.dtype, node.dims, order.index(x.attrs["iota_dimension"]))
    return None


@RULES.on("reverse")
def merge_reverses(node: Instruction, b: Builder) -> Instruction | None:
    """Reversing an axis twice, or one of size 1, does nothing."""
    (x,) = node.operands
    axes = {axis for axis in node.ints("dimensions") if x.dims[axis] != 1}
    if x.opcode == "reverse":
        axes, x = axes.symmetric_difference(x.ints("dimensions")), x.operands[0]
    elif axes and len(axes) == len(node.ints("dimensions")):
        return None
    return b.add("reverse", node.shape, (x,), {"dimensions": tuple(sorted(axes))}) if axes else x
