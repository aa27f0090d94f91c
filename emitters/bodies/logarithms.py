"""Logarithms, and the inverse hyperbolic functions that are built on them. For f32 and f64."""

from __future__ import annotations

import math
from fractions import Fraction

from ...hlo.dtypes import F32, F64, S32, DType
from ..kernel.ir import Value
from . import coefficients
from .coefficients import LN2
from .formats import (
    EXPONENT_BIAS,
    MANTISSA_BITS,
    bits_of,
    exact_product,
    exact_sum,
    keeps_denormals,
    largest,
    muladd,
    nan_where,
    pieces,
    polynomial,
    rounder,
    smallest_normal,
    with_sign_of,
)


def _decompose(x: Value) -> tuple[Value, Value]:
    """(m, e), where x = m * 2 ** e and m is within a factor of sqrt(2) of 1. For positive, finite x."""
    if not keeps_denormals(x):
        return _decompose_normal(x)
    is_denormal, boost = x < smallest_normal(x.dtype), MANTISSA_BITS[x.dtype]
    m, e = _decompose_normal(is_denormal.select(x * 2.0**boost, x))
    return m, is_denormal.select(e - boost, e)


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    dtype, stored = x.dtype, MANTISSA_BITS[x.dtype]
    least = bits_of(x.like(math.sqrt(0.5)))
    above = bits_of(x) - least
    m = ((above & (1 << stored) - 1) + least).bitcast(dtype)
    if dtype is F32:
        return m, (above.bitcast(S32) >> stored).cast(F32)
    # Before AVX-512, vectors have no conversion from 64-bit integers.
    biased = above + bits_of(x.like(1)) >> stored
    e = (biased | bits_of(x.like(rounder(dtype)))).bitcast(dtype) - (rounder(dtype) + EXPONENT_BIAS[dtype])
    return m, e


def _log_near_one(m: Value, precision: DType) -> Value:
    """log(m) = 2 atanh(s), for s = f / (m + 1). As 2s = f - sf, the leading term is the exact f."""
    f = m - 1
    s = f / (m + 1)
    z = s * s
    return muladd(s, muladd(z, polynomial(z, coefficients.LOG[precision]), -f), f)


def _with_edges(x: Value, logarithm: Value) -> Value:
    """Corrects a logarithm of x where x is not positive and finite."""
    # The difference is below any logarithm, unless x is infinite or a NaN.
    logarithm = logarithm.apply("max", x - largest(x.dtype))
    return nan_where(x < 0, x.eq(0).select(-math.inf, logarithm))


def log(x: Value) -> Value:
    m, e = _decompose(x)
    return _with_edges(x, muladd(e, float(LN2), _log_near_one(m, x.dtype)))


def log2(x: Value) -> Value:
    m, e = _decompose(x)
    return _with_edges(x, muladd(_log_near_one(m, x.dtype), float(1 / LN2), e))


def log1p(x: Value) -> Value:
    total = x + 1
    m, e = _decompose_normal(total)
    lost = (x - (total - 1)) / total
    return x.eq(0).select(x, _with_edges(total, muladd(e, float(LN2), _log_near_one(m, x.dtype) + lost)))


def widened_log2(x: Value) -> Value:
    """The logarithm of an f32 as an f64, of which 30 bits are right."""
    m, e = _decompose(x)
    return muladd(_log_near_one(m.cast(F64), F32), float(1 / LN2), _with_edges(x, e).cast(F64))


def extended_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of an f64 as a sum of two, with enough extra bits to be raised to any power."""
    m, e = _decompose(x)
    f = m - 1
    divisor, divisor_low = exact_sum(x.like(2), f)
    s = f / divisor
    back, back_low = exact_product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor

    # log(m) = 2s + s**3 (2/3 + ...), and only the last part may be rounded.
    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    two_thirds, two_thirds_low = pieces(Fraction(2, 3), (53, 53))
    factor, factor_low = exact_sum(x.like(two_thirds), z * polynomial(z, coefficients.LOG_TAIL))
    tail, low = exact_product(cube, factor)
    low = muladd(muladd(z_low, s, cube_low), factor, muladd(cube, factor_low + two_thirds_low, low))
    low = muladd(s_low, polynomial(z, (2, 2, 2)), low)

    # An exponent has 11 bits, so its product with the first piece is exact.
    ln2, ln2_low = pieces(LN2, (42, 53))
    total, first_lost = exact_sum(e * ln2, s + s)
    total, second_lost = exact_sum(total, tail)
    total, low = exact_sum(total, muladd(e, ln2_low, low + first_lost + second_lost))
    return _with_edges(x, total), low


def _log_of_twice_if_huge(x: Value, excess: Value) -> Value:
    """log1p(excess), which tends to log(2x); that takes over before the square in `excess` overflows."""
    is_huge = x > 2.0 ** MANTISSA_BITS[x.dtype]
    return log1p(is_huge.select(x, excess)) + is_huge.select(float(LN2), x.like(0))


def asinh(x: Value) -> Value:
    a = abs(x)
    excess = muladd(a, a / (muladd(a, a, 1).apply("sqrt") + 1), a)
    return with_sign_of(x, _log_of_twice_if_huge(a, excess))


def acosh(x: Value) -> Value:
    t = x - 1
    return nan_where(x < 1, _log_of_twice_if_huge(x, t + muladd(t, t, t + t).apply("sqrt")))


def atanh(x: Value) -> Value:
    a = abs(x)
    return with_sign_of(x, log1p((a + a) / (1 - a)) * 0.5)
