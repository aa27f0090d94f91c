"""Slices and pads. Every rule is exact: it only moves data.

y = f32[2] slice(f32[5] concatenate(f32[3] a, f32[2] b)), slice={[3:5]}   ->   y = b
"""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

from ...hlo.ir import Instruction
from ..builder import Builder, RuleSet

RULES = RuleSet()


def _positions(cut: Instruction) -> list[range]:
    return [range(dim.start, dim.limit, dim.stride) for dim in cut.attrs.get("slice", ())]


def _shifted(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by, positions.step)


@RULES.on("slice", "dynamic-slice")
def slice_of_everything(node: Instruction, b: Builder) -> Instruction | None:
    """Dynamic starts are clamped, here to zero."""
    return node.operands[0] if node.operands[0].dims == node.dims else None


@RULES.on("slice")
def merge_slices(node: Instruction, b: Builder) -> Instruction | None:
    (x,) = node.operands
    if x.opcode != "slice":
        return None
    pairs = zip(_positions(x), _positions(node), strict=True)
    return b.slice(x.operands[0], [inner[outer.start : outer.stop : outer.step] for inner, outer in pairs])


@RULES.on("slice")
def slice_of_broadcast(node: Instruction, b: Builder) -> Instruction | None:
    """-> a broadcast of a slice. The start of an iota is a shorter iota."""
    (x,) = node.operands
    if x.opcode == "broadcast":
        positions, axes = _positions(node), x.ints("dimensions")
        return b.broadcast(b.slice(x.operands[0], [positions[axis] for axis in axes]), node.dims, axes)
    if x.opcode == "iota":
        axis = x.attrs["iota_dimension"]
        if _positions(node)[axis] == range(node.dims[axis]):
            return b.iota(x.dtype, node.dims, axis)
    return None


@RULES.on("slice")
def slice_of_concatenate(node: Instruction, b: Builder) -> Instruction | None:
    """-> a slice of the one piece that it lies in."""
    (x,) = node.operands
    if x.opcode != "concatenate":
        return None
    (axis,), positions = x.ints("dimensions"), _positions(node)
    if x not in b.offsets:
        b.offsets[x] = list(accumulate((piece.dims[axis] for piece in x.operands), initial=0))
    offsets = b.offsets[x]
    piece = bisect_right(offsets, positions[axis][0]) - 1
    if positions[axis][-1] >= offsets[piece + 1]:
        return None
    positions[axis] = _shifted(positions[axis], -offsets[piece])
    return b.slice(x.operands[piece], positions)


@RULES.on("slice")
def slice_of_pad(node: Instruction, b: Builder) -> Instruction | None:
    """-> the padding value if it misses the padded array, or a slice of that if it misses the padding."""
    (x,) = node.operands
    if x.opcode != "pad" or any(pad.interior for pad in x.attrs["padding"]):
        return None
    source, filling = x.operands
    positions = [_shifted(r, -pad.low) for r, pad in zip(_positions(node), x.attrs["padding"], strict=True)]
    extents = list(zip(positions, source.dims, strict=True))
    if any(r[-1] < 0 or r[0] >= size for r, size in extents):
        return b.broadcast(filling, node.dims)
    if all(r[0] >= 0 and r[-1] < size for r, size in extents):
        return b.slice(source, positions)
    return None


@RULES.on("pad")
def pad_that_adds_nothing(node: Instruction, b: Builder) -> Instruction | None:
    """-> a slice."""
    padding = node.attrs.get("padding", ())
    if any(pad.low > 0 or pad.high > 0 or pad.interior for pad in padding):
        return None
    kept = [range(-pad.low, size - pad.low) for pad, size in zip(padding, node.dims, strict=True)]
    return b.slice(node.operands[0], kept)
