"""How far the approximated ops may be from the true result."""

from __future__ import annotations

from ...hlo.dtypes import F32, F64, DType

#: The greatest error in units of the last place, with or without FMA. The tests hold every op to it.
#: f16 and bf16 round the f32 result. Even where denormals are kept, `logistic` may give 0 for one.
ULP_BOUNDS: dict[str, dict[DType, float]] = {
    opcode: {F32: f32, F64: f64}
    for opcode, f32, f64 in (
        ("exponential", 3, 1.5),
        ("exp2", 1.5, 1.5),
        ("exponential-minus-one", 2, 2.5),
        ("logistic", 3, 3),
        ("tanh", 3.5, 3.5),
        ("sinh", 2, 2),
        ("cosh", 2, 2),
        ("erf", 6, 3.5),
        ("log", 1.5, 2),
        ("log2", 2, 2),
        ("log-plus-one", 2, 2),
        ("asinh", 2.5, 2.5),
        ("acosh", 3, 3),
        ("atanh", 2.5, 2.5),
        ("sine", 2.5, 3),
        ("cosine", 2.5, 3),
        ("tan", 4, 4),
        ("asin", 2.5, 2.5),
        ("acos", 1.5, 1.5),
        ("atan2", 2.5, 2.5),
        ("power", 2, 1.5),
        ("cbrt", 1, 1),
        ("rsqrt", 1.5, 1.5),
    )
}
#: Powers with one of a few constant exponents are multiplications, divisions and square roots instead.
CONSTANT_POWER_ULP_BOUND = 3.5
