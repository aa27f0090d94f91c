"""Reduces an angle by multiples of pi/2, keeping every bit even where the two nearly cancel."""

from __future__ import annotations

from fractions import Fraction

from ...hlo.dtypes import F32, F64, S64, U32, U64, DType
from ..kernel.ir import Value
from .coefficients import PI
from .formats import EXPONENT_BIAS, MANTISSA_BITS, bits_of, has_fma, muladd, pieces, rounder, with_sign_of
from .integers import multiply_high

#: In radians. Beyond 2 ** 18, an f32 estimate of the multiple leaves a rest outside the polynomials' range;
#: beyond 2 ** 20, the multiple has too many bits for exact products without FMA.
MODERATE_ANGLE: dict[DType, float] = {F32: 2.0**18, F64: 2.0**20}

#: The exponents at which `_reduce_huge_f32` drops more of 2 / pi. Over 27 of them, the product of an f32
#: with the bits that are kept stays below 2 ** 52, where f64 can still round it to an integer.
_F32_WINDOWS = (18, 44, 70, 96, 122)


def reduce_moderate(x: Value, step: Fraction, centred: bool = False) -> tuple[Value, Value]:
    """(k, r), where x = k * step + r; or (k - 1/2) * step + r, if centred. Only k's low bits are right."""
    dtype = x.dtype
    if has_fma(x):
        widths = (MANTISSA_BITS[dtype] + 1,) * 3
    elif dtype is F32:
        x, widths = x.cast(F64), (33, 53)
    else:
        widths = (33, 33, 33, 53)
    inverse, offset = float(1 / step), rounder(x.dtype)
    rounded = muladd(x, inverse, 0.5) + offset if centred else muladd(x, inverse, offset)
    multiple = rounded - offset - 0.5 if centred else rounded - offset
    for piece in pieces(step, widths):
        x = muladd(multiple, -piece, x)
    rest = x.cast(dtype)
    return bits_of(rounded).cast(bits_of(rest).dtype), rest


def reduce_huge(x: Value) -> tuple[Value, Value]:
    """(k, r), where x = k * pi/2 + r, for x beyond MODERATE_ANGLE. Only k's low two bits are right, and r
    is an f64. The leading bits of 1 / pi add only whole turns, so they are skipped (Payne and Hanek)."""
    return _reduce_huge_f32(x) if x.dtype is F32 else _reduce_huge_f64(x)


def _reduce_huge_f32(x: Value) -> tuple[Value, Value]:
    wide, offset = x.cast(F64), rounder(F64)
    factors: list[Value] = []
    for exponent in _F32_WINDOWS:
        whole_turn = 4 / Fraction(2) ** (exponent - MANTISSA_BITS[F32])
        # 29 bits times the 24 of an f32 are exact in f64.
        window = [wide.like(piece) for piece in pieces(2 / PI % whole_turn, (29, 29, 53))]
        applies = abs(wide) >= 2.0**exponent
        factors = [applies.select(new, old) for new, old in zip(window, factors or window, strict=True)]
    rest = wide * factors[0]
    first = rest + offset
    rest = muladd(wide, factors[1], rest - (first - offset))
    second = rest + offset
    rest = muladd(wide, factors[2], rest - (second - offset))
    return (bits_of(first) + bits_of(second)).cast(U32), rest * float(PI / 2)


def _turns_per_unit(exponent: Value) -> list[Value]:
    """The fractional part of 2 ** (exponent - 64) / (2 pi), as three 64-bit words, largest first."""
    word_count = (EXPONENT_BIAS[F64] - MANTISSA_BITS[F64]) // 64 + 2
    table = [int(2 ** (64 * k) / (2 * PI)) % 2**64 for k in range(word_count + 3)]
    words = [exponent.like(word) for word in table[:4]]
    for k in range(1, word_count):
        applies = (exponent >> 6).eq(k)
        words = [applies.select(new, old) for new, old in zip(table[k : k + 4], words, strict=True)]
    shift = exponent & 63
    return [words[k] << shift | words[k + 1] >> 1 >> 63 - shift for k in range(3)]


def _reduce_huge_f64(x: Value) -> tuple[Value, Value]:
    bits, stored = bits_of(abs(x)), MANTISSA_BITS[F64]
    significand = bits & (1 << stored) - 1 | 1 << stored
    first, second, third = _turns_per_unit((bits >> stored) - (EXPONENT_BIAS[F64] + stored - 64))

    # The fraction of a turn, in 128 bits. `low` is read as signed, so `high` is rounded to nearest.
    middle = significand * second
    low = middle + multiply_high(U64, significand, third)
    high = significand * first + multiply_high(U64, significand, second) + (low < middle).cast(U64)
    high = high + (low >> 63)
    quarters = high + (1 << 61) >> 62
    high, low = (high - (quarters << 62)).bitcast(S64), low.bitcast(S64)

    leading = high.cast(F64)
    trailing = muladd(low.cast(F64), 2.0**-64, (high - leading.cast(S64)).cast(F64))
    unit, unit_low = pieces(2 * PI / 2**64, (53, 53))
    rest = muladd(leading, unit, muladd(trailing, unit, leading * unit_low))
    # The difference turns an infinity into a NaN.
    return (x < 0).select(-quarters, quarters), muladd(rest, with_sign_of(x, x.like(1)), x - x)
