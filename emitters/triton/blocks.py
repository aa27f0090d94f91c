"""Builds kernels whose values are Triton blocks, and whose tasks are Triton programs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...hlo.dtypes import S32, S64, DType, unsigned
from ...hlo.index import Index
from ..bodies.formats import MANTISSA_BITS, bits_of, sign_bit, with_sign_of
from ..kernel.indexed import KernelBuilder
from ..kernel.ir import Buffer, Value


def _negate(x: Value) -> Value:
    """Triton 3.6 subtracts from zero, which loses the sign of a zero."""
    return (bits_of(x) ^ sign_bit(x.dtype)).bitcast(x.dtype)


def _round_to_even(x: Value) -> Value:
    whole = 2.0 ** MANTISSA_BITS[x.dtype]  # From here on, floats have no fraction.
    return with_sign_of(x, (abs(x) < whole).select(abs(x) + whole - whole, abs(x)))


def _count_ones(x: Value) -> Value:
    """Adds neighbouring fields of 1, 2, 4, ... bits."""
    counts, width = x.bitcast(unsigned(x.dtype.bits)), 1
    while width < x.dtype.bits:
        alternate = counts.dtype.max // ((1 << width) + 1)
        counts, width = (counts & alternate) + (counts >> width & alternate), 2 * width
    return counts.bitcast(x.dtype)


def _count_leading_zeros(x: Value) -> Value:
    smeared = x.bitcast(unsigned(x.dtype.bits))
    for k in range(x.dtype.bits.bit_length() - 1):
        smeared = smeared | smeared >> (1 << k)
    return _count_ones(~smeared).bitcast(x.dtype)


#: The primitives that Triton lacks, or defines otherwise, in terms of the others.
_FLOAT_EXPANSIONS: dict[str, Callable[..., Value]] = {
    "neg": _negate,
    "min": lambda x, y: (x < y).select(x, y),
    "max": lambda x, y: (x > y).select(x, y),
    "trunc": lambda x: (x < 0).select(x.apply("ceil"), x.apply("floor")),
    "roundeven": _round_to_even,
    "muladd": lambda x, y, z: x.apply("fma", y, z),
}
_INTEGER_EXPANSIONS: dict[str, Callable[..., Value]] = {"popcnt": _count_ones, "clz": _count_leading_zeros}


class Range(NamedTuple):
    """The coordinates along one axis of a block."""

    at: Index
    #: Where they are inside the array; None if they all are.
    inside: Value | None


def all_of(conditions: Sequence[Value | None]) -> Value | None:
    present = [x for x in conditions if x is not None]
    return functools.reduce(operator.and_, present) if present else None


def _conditions(mask: Value) -> list[Value]:
    return [x for arg in mask.args for x in _conditions(arg)] if mask.op == "and" else [mask]


class BlockBuilder(KernelBuilder):
    def primitive(self, op: str, dtype: DType, *args: Value) -> Value:
        expansion = (_FLOAT_EXPANSIONS if dtype.is_float else _INTEGER_EXPANSIONS).get(op)
        return expansion(*args) if expansion else super().primitive(op, dtype, *args)

    def span(self, start: Index, shape: tuple[int, ...], size: int) -> Range:
        """From `start` along the one long axis of `shape`, in an array's axis of `size`."""
        steps, length = self.pure("arange", S32, shape), max(shape)
        if start.high + length <= size:
            return Range(start + self.variable("step", length, steps), None)
        dtype = S32 if start.high + length <= S32.max else S64
        position = steps.cast(dtype) + self.value(start, dtype)
        # The index claims to be in bounds, so that no access pays to wrap or clamp it: the mask sees to that.
        return Range(self.variable("position", size, position), position < size)

    def load(self, buffer: Buffer, offset: Index, mask: Value | None = None) -> Value:
        """Drops a mask along any axis that the offset ignores, so that a bias is loaded as one row."""
        if mask is not None and (shape := self.value(offset).shape):
            mask = all_of([x for x in _conditions(mask) if all(map(operator.le, x.shape, shape))])
        return super().load(buffer, offset, mask)

    def dot(self, lhs: Value, rhs: Value, total: Value, precision: str) -> Value:
        return self.here("dot", total.dtype, total.shape, (lhs, rhs, total), precision)
