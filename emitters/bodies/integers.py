"""The bodies of integer ops. Each takes the HLO type, which may be narrower than its operands' carrier;
the caller wraps the result. No input traps or is undefined."""

from __future__ import annotations

import numpy as np

from ...hlo.dtypes import F32, F64, S32, DType, signed, unsigned
from ..kernel.builder import Carry
from ..kernel.ir import Value
from .types import carrier, wrap


def _own_bits(dtype: DType, x: Value) -> Value:
    """Unsigned, and without the sign's extension over the carrier."""
    return wrap(x.bitcast(unsigned(x.dtype.bits)), unsigned(dtype.bits))


def absolute(dtype: DType, x: Value) -> Value:
    return x.apply("max", -x) if dtype.is_signed else x


def sign(dtype: DType, x: Value) -> Value:
    return (x.apply("max", -1) if dtype.is_signed else x).apply("min", 1)


def popcnt(dtype: DType, x: Value) -> Value:
    return _own_bits(dtype, x).apply("popcnt").bitcast(x.dtype)


def count_leading_zeros(dtype: DType, x: Value) -> Value:
    return _own_bits(dtype, x).apply("clz").bitcast(x.dtype) - (x.dtype.bits - dtype.bits)


def _shift_or_zero(op: str, dtype: DType, x: Value, amount: Value) -> Value:
    """A negative amount counts as an oversized one, which shifts every bit out."""
    bits, count = _own_bits(dtype, x), amount.bitcast(unsigned(amount.dtype.bits))
    return (count < dtype.bits).select(bits.apply(op, count & dtype.bits - 1), 0).bitcast(x.dtype)


def shift_left(dtype: DType, x: Value, amount: Value) -> Value:
    return _shift_or_zero("shl", dtype, x, amount)


def shift_right_logical(dtype: DType, x: Value, amount: Value) -> Value:
    return _shift_or_zero("shr", dtype, x, amount)


def shift_right_arithmetic(dtype: DType, x: Value, amount: Value) -> Value:
    """The top bit is copied even in an unsigned type, and fills all of an oversized shift."""
    holder = signed(x.dtype.bits)
    count = amount.bitcast(unsigned(holder.bits)).apply("min", dtype.bits - 1)
    return (wrap(x.bitcast(holder), signed(dtype.bits)) >> count.bitcast(holder)).bitcast(x.dtype)


def _safe_divisor(dtype: DType, x: Value, y: Value) -> Value:
    """1 in place of a divisor that would trap. For MIN / -1 that gives the right answers, MIN and 0."""
    traps = y.eq(0) | (x.eq(dtype.min) & y.eq(-1)) if dtype.is_signed else y.eq(0)
    return traps.select(1, y)


def _divides_as_float(x: Value, y: Value) -> bool:
    """Host vectors divide only floats, and a constant divisor becomes a multiplication."""
    is_vector = bool(x.shape or y.shape) and not x.builder.platform.is_gpu
    return is_vector and y.constant is None and x.dtype.bits <= 32


def _quotient(x: Value, y: Value) -> Value:
    if not _divides_as_float(x, y):
        return x / y
    # The significand is wider than the operands, so no quotient rounds up to the next integer.
    if x.dtype.bits == 32:
        return (x.cast(F64) / y.cast(F64)).cast(x.dtype)
    return (x.cast(F32) / y.cast(F32)).cast(S32).cast(x.dtype)


def divide(dtype: DType, x: Value, y: Value) -> Value:
    """Truncates; x / 0 has every bit set."""
    return y.eq(0).select(-1, _quotient(x, _safe_divisor(dtype, x, y)))


def remainder(dtype: DType, x: Value, y: Value) -> Value:
    """Has the sign of x; x % 0 is x."""
    divisor = _safe_divisor(dtype, x, y)
    if _divides_as_float(x, divisor):
        return x - _quotient(x, divisor) * y
    return y.eq(0).select(x, x.apply("rem", divisor))


def multiply_high(dtype: DType, x: Value, y: Value) -> Value:
    """The upper half of the full product."""
    if dtype.bits < 64:
        wide = carrier((signed if dtype.is_signed else unsigned)(2 * dtype.bits))
        return (x.cast(wide) * y.cast(wide) >> dtype.bits).cast(x.dtype)
    a, b, low_half = _own_bits(dtype, x), _own_bits(dtype, y), (1 << 32) - 1
    a_high, a_low, b_high, b_low = a >> 32, a & low_half, b >> 32, b & low_half
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & low_half)
    high = (a_high * b_high + (first >> 32) + (second >> 32)).bitcast(dtype)
    # Read as unsigned, a negative operand is too large by 2 ** 64.
    return high - (x < 0).select(y, 0) - (y < 0).select(x, 0) if dtype.is_signed else high


def power(dtype: DType, base: Value, exponent: Value) -> Value:
    """Wraps on overflow. A negative exponent gives 0, unless the base is 1 or -1."""
    count = _own_bits(dtype, exponent)
    if (known := count.constant) is None:
        result = _repeated_squaring(base, count, dtype.bits)
    else:
        result = base.like(1)
        for digit in f"{known:b}":
            result = base * (result * result) if digit == "1" else result * result
    if not dtype.is_signed:
        return result
    return (base.ne(1) & base.ne(-1) & (exponent < 0)).select(0, result)


def _repeated_squaring(base: Value, count: Value, steps: int) -> Value:
    builder, shape = base.builder, np.broadcast_shapes(base.shape, count.shape)
    carry = Carry([builder.splat(x, shape) for x in (base.like(1), base, count)])
    with builder.count(builder.const(S32, 0), builder.const(S32, steps), carry):
        result, square, rest = carry.values
        carry.values = [(rest & 1).ne(0).select(result * square, result), square * square, rest >> 1]
    return carry.values[0]
