"""Powers and roots, for f32 and f64."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...hlo.dtypes import F32, F64, U32
from ..kernel.ir import Value
from .exponentials import extended_exp, narrowed_exp2
from .formats import (
    EXPONENT_BIAS,
    MANTISSA_BITS,
    bits_of,
    exact_product,
    keeps_denormals,
    muladd,
    nan_where,
    smallest_normal,
    with_sign_of,
)
from .logarithms import extended_log, widened_log2

#: Each squares the error of a cube root, which starts at 3.2%.
_NEWTON_STEPS = {F32: 3, F64: 4}
#: In units of the exponent. Centres the error of reading a float's bits as its logarithm.
_CBRT_GUESS_OFFSET = -0.0331


def rsqrt(x: Value) -> Value:
    return 1 / x.apply("sqrt")


def cbrt(x: Value) -> Value:
    a = abs(x)
    if keeps_denormals(x):
        is_denormal, boost = a < smallest_normal(x.dtype), 2.0 ** MANTISSA_BITS[x.dtype]
        root = _cbrt_of_normal(is_denormal.select(a * boost**3, a))
        root = is_denormal.select(root * (1 / boost), root)
    else:
        root = _cbrt_of_normal(a)
    return (a.eq(0) | a.eq(math.inf)).select(x + x, with_sign_of(x, root))


def _cbrt_of_normal(a: Value) -> Value:
    dtype, low_bits = a.dtype, a.dtype.bits - 32
    rebias = round(
        (EXPONENT_BIAS[dtype] * 2 / 3 + _CBRT_GUESS_OFFSET) * 2 ** (MANTISSA_BITS[dtype] - low_bits)
    )
    third = (bits_of(a) >> low_bits).cast(U32) / 3 + rebias
    root = (third.cast(bits_of(a).dtype) << low_bits).bitcast(dtype)
    for _ in range(_NEWTON_STEPS[dtype]):
        root = muladd(a / (root * root) - root, 1 / 3, root)
    return root


def _square(x: Value) -> Value:
    return x * x


def _radicand(x: Value) -> Value:
    """Unlike sqrt, a power treats -0 as +0 and -inf as +inf."""
    return x.eq(-math.inf).select(math.inf, x + 0)


#: No step overflows or underflows unless the result does.
_BY_EXPONENT: dict[float | None, Callable[[Value], Value]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: _square,
    3: lambda x: _square(x) * x,
    4: lambda x: _square(_square(x)),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / x / x,
    0.5: lambda x: _radicand(x).apply("sqrt"),
    1.5: lambda x: _radicand(x).apply("sqrt") * _radicand(x),
    -0.5: lambda x: rsqrt(_radicand(x)),
    -1.5: lambda x: rsqrt(_radicand(x)) / _radicand(x),
}


def _is_integer(magnitude: Value) -> Value:
    all_integers = 2.0 ** MANTISSA_BITS[magnitude.dtype]
    return (magnitude >= all_integers) | (magnitude + all_integers - all_integers).eq(magnitude)


def _power_of_magnitude(a: Value, y: Value) -> Value:
    """The exponential magnifies the logarithm's error, so that needs more bits than the result has."""
    if a.dtype is F32:
        return narrowed_exp2(widened_log2(a) * y.cast(F64))
    logarithm, logarithm_low = extended_log(a)
    product, low = exact_product(logarithm, y)
    return extended_exp(product, muladd(logarithm_low, y, low))


def power(x: Value, y: Value) -> Value:
    """C's pow."""
    if shortcut := _BY_EXPONENT.get(y.constant):
        return shortcut(x)
    a = abs(x)
    result = (a.eq(1) | y.eq(0)).select(1, _power_of_magnitude(a, y))
    is_integer = _is_integer(abs(y))
    is_odd = is_integer & ~_is_integer(abs(y) * 0.5)
    result = is_odd.select(with_sign_of(x, result), result)
    return nan_where((x < 0) & (x > -math.inf) & ~is_integer, result)
