"""Shape rules of the ops that move data to places known at compile time."""

from __future__ import annotations

from ..attrs import PadDim, SliceDim
from ..dtypes import PRED, S32, Kind
from ..shape import ArrayShape, Shape
from .requirements import Rule, Use, scalar, show


def _broadcast(use: Use) -> Shape:
    operand, result = use.array(0), use.result_array()
    use.per_axis("dimensions", int, operand)
    axes = use.axes("dimensions", result.rank)
    if tuple(result.dims[axis] for axis in axes) != operand.dims:
        use.fail(f"its result to have the operand's sizes at dimensions={show(axes)}", operand, result)
    return result.with_dtype(operand.dtype)


def _reshape(use: Use) -> Shape:
    operand, result = use.array(0), use.result_array()
    if operand.size != result.size:
        use.fail("as many elements in its result as in its operand", result, operand)
    return result.with_dtype(operand.dtype)


def _dynamic_reshape(use: Use) -> Shape:
    use.require_count(1 + use.result_array().rank)
    for size in use.arrays()[1:]:
        use.require(size == scalar(S32), "sizes of s32[]", size)
    return _reshape(use)


def _bitcast(use: Use) -> Shape:
    operand, result = use.array(0), use.result_array()
    if operand.size * operand.dtype.bits != result.size * result.dtype.bits:
        use.fail("as many bits in its result as in its operand", result, operand)
    return result


def _bitcast_convert(use: Use) -> Shape:
    operand, dtype = use.array(0), use.result_array().dtype
    source, target = operand.dtype.bits, dtype.bits
    if (operand.dtype.kind is Kind.COMPLEX) != (dtype.kind is Kind.COMPLEX):
        use.fail("two real types or two complex ones", operand.dtype, dtype)
    if source == target:
        return operand.with_dtype(dtype)
    ratio, remainder = divmod(max(source, target), min(source, target))
    use.require(not remainder, "one type's width to divide the other's", operand.dtype, dtype)
    if source > target:
        return ArrayShape(dtype, (*operand.dims, ratio))
    use.require(operand.dims[-1:] == (ratio,), f"a last dimension of {ratio} to make {dtype}", operand)
    return ArrayShape(dtype, operand.dims[:-1])


def _transpose(use: Use) -> Shape:
    operand = use.array(0)
    use.per_axis("dimensions", int, operand)
    return operand.with_dims(operand.dims[axis] for axis in use.axes("dimensions", operand.rank))


def _reverse(use: Use) -> Shape:
    use.axes("dimensions", use.array(0).rank)
    return use.array(0)


def _slice(use: Use) -> Shape:
    operand, dims = use.array(0), []
    for axis, (size, s) in enumerate(
        zip(operand.dims, use.per_axis("slice", SliceDim, operand), strict=True)
    ):
        if not (0 <= s.start <= s.limit <= size and s.stride > 0):
            requirement = f"0 <= start <= limit <= {size} and a positive stride in dimension {axis}"
            use.fail(requirement, f"[{s.start}:{s.limit}:{s.stride}]")
        dims.append(-((s.start - s.limit) // s.stride))
    return operand.with_dims(dims)


def _pad(use: Use) -> Shape:
    (operand, value), dims = use.arrays(), []
    if value != scalar(operand.dtype):
        use.fail(f"a padding value of {operand.dtype}[]", value)
    for size, pad in zip(operand.dims, use.per_axis("padding", PadDim, operand), strict=True):
        dims.append(pad.low + size + max(size - 1, 0) * pad.interior + pad.high)
        use.require(pad.interior >= 0, "interior padding that is not negative", pad.interior)
        if dims[-1] < 0:
            use.fail(f"to crop no more than a dimension of {size} holds", f"{pad.low}_{pad.high}")
    return operand.with_dims(dims)


def _concatenate(use: Use) -> Shape:
    arrays = use.arrays()
    first = arrays[0]
    axis = use.axis(first.rank)
    before, after = first.dims[:axis], first.dims[axis + 1 :]
    for other in arrays:
        use.require(other.dtype is first.dtype, "operands of the same element type", first, other)
        if other.rank != first.rank or (other.dims[:axis], other.dims[axis + 1 :]) != (before, after):
            use.fail(f"operands that differ only in dimension {axis}", first, other)
    return first.with_dims((*before, sum(array.dims[axis] for array in arrays), *after))


def _iota(use: Use) -> Shape:
    result, axis = use.result_array(), use.attribute("iota_dimension", int)
    use.require(0 <= axis < result.rank, f"'iota_dimension' in [0, {result.rank})", axis)
    use.require(result.dtype is not PRED, "a numeric result", result)
    return result


def _get_dimension_size(use: Use) -> Shape:
    use.axis(use.array(0).rank)
    return scalar(S32)


def _set_dimension_size(use: Use) -> Shape:
    operand, size = use.arrays()
    use.require(size == scalar(S32), "a size of s32[]", size)
    dynamic = sorted({*operand.dynamic, use.axis(operand.rank)})
    return ArrayShape(operand.dtype, operand.dims, dynamic=tuple(dynamic))


RULES: dict[str, Rule] = {
    "broadcast": _broadcast,
    "reshape": _reshape,
    "dynamic-reshape": _dynamic_reshape,
    "bitcast": _bitcast,
    "bitcast-convert": _bitcast_convert,
    "transpose": _transpose,
    "reverse": _reverse,
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "iota": _iota,
    "get-dimension-size": _get_dimension_size,
    "set-dimension-size": _set_dimension_size,
}
