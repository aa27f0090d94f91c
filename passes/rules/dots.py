"""Dots that need not be dots, or need no transpose.

y = f32[3,2] transpose(f32[2,3] dot(a, b)), dimensions={1,0}   ->   y = f32[3,2] dot(b, a)
"""

from __future__ import annotations

from functools import partial

from ...hlo.ir import Instruction
from ..builder import Builder, Rewrite, RuleSet
from ..uses import Uses
from .precision import common_float

RULES = RuleSet()


def _is_dense_dot(node: Instruction) -> bool:
    return node.opcode == "dot" and len(node.operands) == 2


def _free_axes(dot: Instruction, side: str) -> list[int]:
    taken = dot.ints(f"{side}_batch_dims") + dot.ints(f"{side}_contracting_dims")
    return [axis for axis in range(len(dot.operands[side == "rhs"].dims)) if axis not in taken]


@RULES.on("dot")
def dot_of_one_term(node: Instruction, b: Builder) -> Instruction | None:
    """-> a multiply in a type that holds both operands and the result.

    The sum's +0.0 counts as its identity, as in XLA, so a product of -0.0 keeps its sign.
    """
    if not _is_dense_dot(node) or "algorithm" in node.attrs:
        return None
    if any(node.operands[0].dims[axis] != 1 for axis in node.ints("lhs_contracting_dims")):
        return None
    dtypes = [node.dtype, *[x.dtype for x in node.operands]]
    if all(dtype.is_float for dtype in dtypes):
        wide = common_float(dtypes)
    elif all(dtype.is_integer for dtype in dtypes):
        wide = node.dtype  # Truncation commutes with multiplication.
    else:
        return None
    factors: list[Instruction] = []
    next_free = len(node.ints("lhs_batch_dims"))
    for x, side in zip(node.operands, ("lhs", "rhs"), strict=True):
        batch, free = node.ints(f"{side}_batch_dims"), _free_axes(node, side)
        place = {axis: k for k, axis in enumerate(batch)} | {
            axis: next_free + k for k, axis in enumerate(free)
        }
        next_free += len(free)
        axes = sorted(place)
        x = b.reshape(b.convert(x, wide), [x.dims[axis] for axis in axes])
        factors.append(b.broadcast(x, node.dims, [place[axis] for axis in axes]))
    return b.convert(b.elementwise("multiply", *factors), node.dtype)


def plan_swapped_dot(transpose: Instruction, uses: Uses) -> Rewrite | None:
    """transpose(dot(a, b)) -> dot(b, a). Exact: products commute, and the sums run as before."""
    (dot,) = transpose.operands
    return partial(_swap, transpose) if _swaps_sides(transpose, dot) and uses.is_used_once(dot) else None


def _swaps_sides(transpose: Instruction, dot: Instruction) -> bool:
    if not _is_dense_dot(dot):
        return False
    order, batch = transpose.ints("dimensions"), len(dot.ints("lhs_batch_dims"))
    first_rhs = batch + len(_free_axes(dot, "lhs"))
    return order[batch:] == (*range(first_rhs, len(order)), *range(batch, first_rhs))


def _swap(transpose: Instruction, b: Builder, operands: tuple[Instruction, ...]) -> Instruction | None:
    (dot,) = operands
    if not _swaps_sides(transpose, dot):
        return None
    batch_order = transpose.ints("dimensions")[: len(dot.ints("lhs_batch_dims"))]
    attrs = {key: value for key, value in dot.attrs.items() if not key.startswith(("lhs_", "rhs_"))}
    for side, other in (("lhs", "rhs"), ("rhs", "lhs")):
        if batch_order:
            attrs[f"{side}_batch_dims"] = tuple(dot.ints(f"{other}_batch_dims")[k] for k in batch_order)
        attrs[f"{side}_contracting_dims"] = dot.ints(f"{other}_contracting_dims")
    if "operand_precision" in attrs:
        attrs["operand_precision"] = attrs["operand_precision"][::-1]
    b.origin = dot  # Users know the work by the dot's name.
    return b.add("dot", transpose.shape, dot.operands[::-1], attrs)
