"""The transcendental bodies, against NumPy in a wider type."""

import functools
import math

import numpy as np
import pytest

from hlofuse.emitters.bodies.accuracy import CONSTANT_POWER_ULP_BOUND, ULP_BOUNDS
from hlofuse.hlo.dtypes import BF16, F16, F32, F64, unsigned
from hlofuse.hlo.ops import OPS
from support.body_kernels import AS_ON_GPU, Case, run_bodies
from support.edge_values import all_combinations, edge_values

TARGETS = ["cpu", "cpu:generic", AS_ON_GPU]
SAMPLES = 10_000


def erf(x):
    """By the series 2 / sqrt(pi) exp(-x**2) sum(2**k x**(2k + 1) / (2k + 1)!!), which never cancels."""
    x = np.clip(x, -7, 7)
    total = np.ones_like(x)
    for k in range(160, 0, -1):
        total = 1 + total * 2 * x * x / (2 * k + 1)
    return x * total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


def power(x, y):
    """Some C libraries get an infinite base wrong in long double. An array of exponents keeps NumPy from
    taking x ** 0.5 for sqrt(x), which differs at -0 and -inf."""
    return np.where(np.isinf(x), np.power(x.astype(np.float64), y.astype(np.float64)), np.power(x, y))


TRUE = {
    "exponential": np.exp,
    "exp2": np.exp2,
    "exponential-minus-one": np.expm1,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "erf": erf,
    "log": np.log,
    "log2": np.log2,
    "log-plus-one": np.log1p,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "power": power,
    "cbrt": np.cbrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def neighbours(points, dtype):
    """The floats within a few steps of each point, and their negatives."""
    bits = np.array(points).astype(dtype.numpy).view(f"i{dtype.bytes}")
    near = np.add.outer(bits, np.arange(-4, 5, dtype=bits.dtype)).ravel().view(dtype.numpy)
    return np.concatenate([near, -near])


@functools.cache
def unary_inputs(dtype, count=SAMPLES):
    rng, info = np.random.default_rng(0), np.finfo(dtype.numpy)
    ends = np.array([info.max, info.tiny, info.smallest_subnormal], np.float64)
    thresholds = [*np.log(ends), *np.log2(ends), math.log(info.max) + math.log(2), 0.5, 1, 2.0**18, 2.0**20]
    # The f32 and the f64 that are nearest to a multiple of pi/2.
    hardest = 16367173 * 2.0**72 if dtype is F32 else 6381956970095103 * 2.0**797
    quarter_turns = np.concatenate([np.arange(1, 100), rng.integers(100, 2**20, count // 50)]) * (np.pi / 2)
    parts = [
        edge_values(dtype),
        neighbours([*thresholds, hardest, *quarter_turns], dtype),
        rng.integers(0, 2**dtype.bits, count, unsigned(dtype.bits).numpy).view(dtype.numpy),
        rng.choice([-1, 1], count) * 2 ** rng.uniform(-30, 30, count),
        rng.choice([-1, 1], count) + rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant, 0, count),
        *(rng.uniform(-reach, reach, count) for reach in (1, 7, 1.2 * math.log(info.max))),
    ]
    return [np.concatenate([part.astype(dtype.numpy) for part in parts])]


@functools.cache
def binary_inputs(dtype, count=SAMPLES):
    rng, (x,) = np.random.default_rng(1), unary_inputs(dtype, count)
    with np.errstate(all="ignore"):
        # Exponents that spread the power over the whole range, where the logarithm's error counts most.
        spread = rng.uniform(-1.1, 1.1, x.size) * np.finfo(dtype.numpy).maxexp / np.log2(np.abs(x))
        pairs = [
            all_combinations(edge_values(dtype), edge_values(dtype)),
            (x, rng.permutation(x)),
            (np.abs(x), spread),
            (x, np.rint(spread)),
            rng.uniform(-4, 4, (2, count)),
        ]
        return [np.concatenate(column).astype(dtype.numpy) for column in zip(*pairs, strict=True)]


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def true_result(opcode, arrays, keeps_denormals):
    wide = np.longdouble if arrays[0].dtype == np.float64 else np.float64
    with np.errstate(all="ignore"):
        arrays = [x if keeps_denormals else flushed(x) for x in np.broadcast_arrays(*arrays)]
        return TRUE[opcode](*(x.astype(wide) for x in arrays))


def ulp_errors(got, true, keeps_denormals):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    info, got = np.finfo(got.dtype), got if keeps_denormals else flushed(got)
    with np.errstate(all="ignore"):
        exponent = np.frexp(np.maximum(np.abs(true), info.tiny))[1]
        rounded = true.astype(got.dtype)
        errors = np.abs(got - true) / np.ldexp(true.dtype.type(1), exponent - 1 - info.nmant)
        if not keeps_denormals:
            beyond_denormals = np.maximum(np.abs(true) - info.tiny, 0) / float(info.smallest_subnormal)
            errors = np.where(got == 0, beyond_denormals, errors)
    errors = np.where(np.isinf(rounded) | (true == 0), np.where(got == rounded, 0, np.inf), errors)
    errors = np.where(np.isnan(errors) | (np.signbit(got) != np.signbit(true)), np.inf, errors)
    return np.where(np.isnan(true), np.where(np.isnan(got), 0, np.inf), errors)


def assert_within(bound, case, got, true, keeps_denormals):
    errors = ulp_errors(got, true, keeps_denormals)
    worst = errors.argmax()
    operands = [x[worst] for x in np.broadcast_arrays(*case.arrays)]
    assert errors[worst] <= bound, f"{case} at {operands}: {got[worst]}, not {true[worst]}"


def case_of(opcode, dtype):
    return Case(opcode, *(unary_inputs if OPS[opcode].arity == 1 else binary_inputs)(dtype))


@functools.cache
def results(target, dtype):
    return dict(zip(ULP_BOUNDS, run_bodies([case_of(op, dtype) for op in ULP_BOUNDS], target), strict=True))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("opcode", ULP_BOUNDS)
def test_error_is_within_its_bound(opcode, dtype):
    case = case_of(opcode, dtype)
    flushing, keeping = (true_result(opcode, case.arrays, keeps) for keeps in (False, True))
    for target in TARGETS:
        true = keeping if target == AS_ON_GPU else flushing
        keeps_results = target == AS_ON_GPU and opcode != "logistic"
        assert_within(ULP_BOUNDS[opcode][dtype], case, results(target, dtype)[opcode], true, keeps_results)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_powers_with_constant_exponents(target, dtype):
    exponents = np.array([0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5, -1.5, 0.3], dtype.numpy)
    cases = [Case("power", *unary_inputs(dtype, 2000), exponent) for exponent in exponents]
    keeps = target == AS_ON_GPU
    for case, got in zip(cases, run_bodies(cases, target, lanes=4), strict=True):
        assert_within(CONSTANT_POWER_ULP_BOUND, case, got, true_result("power", case.arrays, keeps), keeps)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_results_that_people_know_are_exact(target, dtype):
    n, small = np.arange(-120, 121), np.arange(1, 11)
    base, exponent = all_combinations(np.arange(-10, 11), np.arange(8))
    known = [
        ("exponential", [[0, -0.0]], 1),
        ("exp2", [n], 2.0**n),
        ("log", [[1]], 0),
        ("log2", [2.0**n], n),
        ("logistic", [[0, 40, np.inf, -np.inf]], [0.5, 1, 1, 0]),
        ("tanh", [[20, np.inf, -np.inf]], [1, 1, -1]),
        ("erf", [[7, np.inf, -np.inf]], [1, 1, -1]),
        ("cosh", [[0]], 1),
        ("cosine", [[0, np.pi]], [1, -1]),
        ("sine", [[np.pi / 2]], 1),
        ("cbrt", [n**3], n),
        ("power", [base, exponent], base**exponent),
        ("power", [small**2, 0 * small + 0.5], small),
        ("power", [0 * n + 2, n], 2.0**n),
    ]
    cases = [Case(opcode, *(np.array(x, dtype.numpy) for x in arrays)) for opcode, arrays, _ in known]
    for case, got, (_, _, want) in zip(cases, run_bodies(cases, target, lanes=4), known, strict=True):
        np.testing.assert_array_equal(got, want, err_msg=str(case))


@pytest.mark.parametrize("target", TARGETS)
def test_bounded_functions_stay_in_range(target):
    for dtype in (F32, F64):
        for opcode in ("sine", "cosine", "tanh", "erf", "logistic"):
            assert np.nanmax(np.abs(results(target, dtype)[opcode])) == 1, opcode
    every_float_near_the_peak = np.float32(np.pi / 2) + np.arange(-(2**17), 2**17, dtype=np.float32) / 2**23
    (sines,) = run_bodies([Case("sine", every_float_near_the_peak)], target)
    assert sines.max() == 1


@pytest.mark.parametrize("lanes", [1, 3, 19])
def test_lane_count_changes_no_bit(lanes):
    for dtype in (F32, F64):
        got = run_bodies([case_of(opcode, dtype) for opcode in ULP_BOUNDS], lanes=lanes)
        for (opcode, want), x in zip(results("cpu", dtype).items(), got, strict=True):
            np.testing.assert_array_equal(x, want, err_msg=opcode)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_narrow_float_rounds_to_a_neighbour_of_the_true_result(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    cases = [Case(opcode, x) for opcode in ULP_BOUNDS if OPS[opcode].arity == 1]
    for case, got in zip(cases, run_bodies(cases), strict=True):
        with np.errstate(all="ignore"):
            true = true_result(case.node.opcode, [x.astype(np.float32)], keeps_denormals=False)
            want = flushed(true.astype(np.float32)).astype(dtype.numpy)
            np.testing.assert_array_equal(np.isnan(got), np.isnan(true), err_msg=str(case))
            got = flushed(got.astype(np.float32)).astype(dtype.numpy)
        steps = np.abs(got.view(np.int16).astype(int) - want.view(np.int16))[~np.isnan(true)]
        assert steps.max() <= 1 and steps.mean() < 1e-3, case
