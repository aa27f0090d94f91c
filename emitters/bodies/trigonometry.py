"""The circular functions and their inverses, for f32 and f64."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...hlo.dtypes import F32, F64
from ..kernel.ir import Value
from . import coefficients
from .angles import MODERATE_ANGLE, reduce_huge, reduce_moderate
from .coefficients import PI
from .formats import bits_of, has_fma, is_nan, muladd, nan_where, polynomial, sign_bit, with_sign_of


def _odd_series(x: Value, square: Value, terms: Sequence[float]) -> Value:
    return muladd(x * square, polynomial(square, terms), x)


def _small_sine(r: Value, terms: Sequence[float]) -> Value:
    """`_odd_series` for a negative first term. Adding the constant 0 keeps the sign of sin(-0)."""
    return muladd(r, polynomial(r * r, (0, *terms)), r)


def _negated_if_odd(count: Value, x: Value) -> Value:
    return (bits_of(x) ^ count << x.dtype.bits - 1).bitcast(x.dtype)


def _is_odd(count: Value) -> Value:
    return (count & 1).ne(0)


def _quarter_turns(x: Value) -> list[Value]:
    """(k, r), where x = k * pi/2 + r."""

    def huge(angle: Value) -> list[Value]:
        quarters, rest = reduce_huge(angle)
        return [quarters, rest.cast(x.dtype)]

    return x.builder.rarely(abs(x) > MODERATE_ANGLE[x.dtype], huge, [x], reduce_moderate(x, PI / 2))


def _sine_f32(x: Value, quarters_ahead: int) -> Value:
    """Reduces by half turns, so that one polynomial serves every quadrant."""

    def huge(angle: Value) -> list[Value]:
        quarters, rest = reduce_huge(angle)
        quarters += quarters_ahead
        rest = _is_odd(quarters).select(math.pi / 2 - abs(rest), rest)
        return [_negated_if_odd(quarters >> 1, rest.cast(F32))]

    usual = _negated_if_odd(*reduce_moderate(x, PI, centred=bool(quarters_ahead)))
    (r,) = x.builder.rarely(abs(x) > MODERATE_ANGLE[F32], huge, [x], [usual])
    # Without FMA, f32's extra roundings would take the peak off 1.
    return _small_sine(r if has_fma(x) else r.cast(F64), coefficients.SINE_F32).cast(F32)


def _sine_f64(x: Value, quarters_ahead: int) -> Value:
    quarters, r = _quarter_turns(x)
    quarters, z = quarters + quarters_ahead, r * r
    sine = _small_sine(r, coefficients.SINE_F64)
    cosine = polynomial(z, (1, *coefficients.COSINE_F64))
    return _negated_if_odd(quarters >> 1, _is_odd(quarters).select(cosine, sine))


def sin(x: Value) -> Value:
    return (_sine_f32 if x.dtype is F32 else _sine_f64)(x, 0)


def cos(x: Value) -> Value:
    return (_sine_f32 if x.dtype is F32 else _sine_f64)(abs(x), 1)


def tan(x: Value) -> Value:
    quarters, r = _quarter_turns(x)
    tangent = _odd_series(r, r * r, coefficients.TANGENT[x.dtype])
    return _is_odd(quarters).select(-1 / tangent, tangent)


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether |x| > 1/2; and if so acos(|x|) / 2, else asin(|x|)."""
    a = abs(x)
    is_steep = a > 0.5
    z = is_steep.select(muladd(a, -0.5, 0.5), a * a)
    return is_steep, _odd_series(is_steep.select(z.apply("sqrt"), a), z, coefficients.ASIN[x.dtype])


def asin(x: Value) -> Value:
    is_steep, angle = _small_arcsine(x)
    return with_sign_of(x, is_steep.select(muladd(angle, -2, math.pi / 2), angle))


def acos(x: Value) -> Value:
    is_steep, angle = _small_arcsine(x)
    angle = with_sign_of(x, angle)
    return is_steep.select(muladd(angle, 2, (x < 0).select(math.pi, x.like(0))), math.pi / 2 - angle)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = is_steep.select(run, rise) / is_steep.select(rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    slope = rise.eq(0).select(0, rise.eq(run).select(1, slope))
    angle = _odd_series(slope, slope * slope, coefficients.ATAN[x.dtype])
    angle = is_steep.select(math.pi / 2 - angle, angle)
    angle = (bits_of(x) >= sign_bit(x.dtype)).select(math.pi - angle, angle)
    return nan_where(is_nan(x), with_sign_of(y, angle))
