"""How HLO's element types are held in the kernel IR, and the conversions between them."""

from __future__ import annotations

import numpy as np

from ...hlo.dtypes import BF16, F16, F32, PRED, S8, S32, U8, U16, U32, DType, signed, unsigned
from ...platforms.platform import Feature
from ..kernel.builder import Builder
from ..kernel.ir import Value
from .formats import EXPONENT_BIAS, MANTISSA_BITS, at_most, bits_of, is_nan, smallest_normal

SUPPORTED: frozenset[DType] = frozenset(
    {PRED, *MANTISSA_BITS, *(kind(bits) for kind in (signed, unsigned) for bits in (2, 4, 8, 16, 32, 64))}
)

#: How far an f16's fields move to become an f32's, and what its exponent field gains there.
_F16_SHIFT = MANTISSA_BITS[F32] - MANTISSA_BITS[F16]
_F16_REBIAS = EXPONENT_BIAS[F32] - EXPONENT_BIAS[F16] << MANTISSA_BITS[F32]
_F16_INFINITY, _F16_NAN, _F32_INFINITY = 0x7C00, 0x7E00, 0x7F800000
#: The f32 whose last place is the spacing of f16's denormals, 2 ** -24.
_F16_DENORMAL_ROUNDER = 0.5


def carrier(dtype: DType) -> DType:
    """The type of the buffers and values that hold `dtype`."""
    if dtype.is_integer and dtype.bits < 8:
        return S8 if dtype.is_signed else U8
    return dtype


def wrap(value: Value, dtype: DType) -> Value:
    """Extends the low bits of a sub-byte integer over its carrier."""
    spare = value.dtype.bits - dtype.bits
    if not spare:
        return value
    if dtype.is_signed:
        # Vectors have no byte shifts.
        return ((value & (1 << dtype.bits) - 1) ^ -dtype.min) + dtype.min
    return value & dtype.max


def from_memory(value: Value, dtype: DType) -> Value:
    return wrap(value, dtype)


def to_memory(value: Value, dtype: DType) -> Value:
    """ml_dtypes keeps the spare bits of a sub-byte integer clear."""
    return value & (1 << dtype.bits) - 1 if dtype.is_signed and dtype.bits < 8 else value


def literal(builder: Builder, dtype: DType, array: np.ndarray) -> Value:
    if dtype.is_float:
        return builder.const_bits(dtype, int(np.asarray(array).view(unsigned(dtype.bits).numpy)))
    return builder.const(carrier(dtype), int(array))


def widen(value: Value) -> Value:
    """f16 and bf16 as the f32 that they are computed in; any other value as it is."""
    if value.dtype is F16 and not value.builder.platform.has(Feature.F16_CONVERT):
        number = value.constant
        return _f16_to_f32(value) if number is None else value.builder.const(F32, number)
    return value.cast(F32) if value.dtype in (F16, BF16) else value


def narrow(value: Value, dtype: DType) -> Value:
    """Rounds a float to `dtype`. As in XLA:CPU, the way to f16 and bf16 leads through f32."""
    if dtype not in (F16, BF16):
        return value.cast(dtype)
    if dtype is F16 and not value.builder.platform.has(Feature.F16_CONVERT):
        return _f32_to_f16(value.cast(F32))
    return value.cast(F32).cast(dtype)


def narrow_exact(value: Value, dtype: DType) -> Value:
    """`narrow`, of a widened value that `dtype` can hold."""
    return (bits_of(value) >> 16).cast(U16).bitcast(BF16) if dtype is BF16 else narrow(value, dtype)


def convert(value: Value, source: DType, target: DType) -> Value:
    if source is target:
        return value
    if source is PRED:
        return value.select(value.builder.const(target, 1), 0) if target.is_float else _cast(value, target)
    value = widen(value)
    if target is PRED:
        return value.ne(0)
    if target.is_float:
        return narrow(value, target)
    if source.is_float:
        return _saturate(value, target)
    fits = target.min <= source.min and source.max <= target.max
    return _cast(value, target) if fits else wrap(_cast(value, target), target)


def bitcast(value: Value, target: DType) -> Value:
    """To a type of the same width."""
    return wrap(value.bitcast(carrier(target)), target)


def _cast(value: Value, target: DType) -> Value:
    return value.cast(carrier(target))


def _saturate(x: Value, target: DType) -> Value:
    """Truncates. A NaN gives 0, and a value out of range the nearer end."""
    if target.is_signed:
        x = is_nan(x).select(0, x)
    # The greatest float in range: the maximum, without the bits that the significand cannot hold.
    lost = max(0, target.max.bit_length() - MANTISSA_BITS[x.dtype] - 1)
    inside = x.apply("max", target.min).apply("min", target.max >> lost << lost)
    whole = _cast(inside.cast(S32) if target.bits < 32 else inside, target)
    return (x >= target.max + 1).select(target.max, whole) if lost else whole


def _f16_to_f32(half: Value) -> Value:
    """No step meets an f32 denormal, so flushing those changes nothing."""
    bits = bits_of(half).cast(S32)
    magnitude = bits & 0x7FFF
    moved = magnitude << _F16_SHIFT
    normal = (magnitude >= _F16_INFINITY).select(moved | _F32_INFINITY, moved + _F16_REBIAS)
    denormal = magnitude.cast(F32) * (smallest_normal(F16) / 2 ** MANTISSA_BITS[F16])
    chosen = (magnitude < 1 << MANTISSA_BITS[F16]).select(denormal.bitcast(S32), normal)
    return (chosen | (bits ^ magnitude) << 16).bitcast(F32)


def _f32_to_f16(x: Value) -> Value:
    # The first power of two beyond f16's range lands on its infinity.
    magnitude = at_most(abs(x), 2.0 ** (EXPONENT_BIAS[F16] + 1))
    normal = round_off_bits(bits_of(magnitude) - _F16_REBIAS, _F16_SHIFT) >> _F16_SHIFT
    denormal = bits_of(magnitude + _F16_DENORMAL_ROUNDER) - bits_of(x.like(_F16_DENORMAL_ROUNDER))
    chosen = is_nan(x).select(_F16_NAN, (magnitude < smallest_normal(F16)).select(denormal, normal))
    return (chosen | x.bitcast(U32) >> 16 & 0x8000).cast(U16).bitcast(F16)


def round_off_bits(bits: Value, count: int) -> Value:
    """Adds what makes dropping the low `count` bits round to nearest even."""
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1)
