import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hlofuse.hlo.index import Index, Var, digits, fit, flatten, within
from hlofuse.hlo.sites import Permutation, offset_in, split_loop

seeded = settings(derandomize=True, deadline=None, max_examples=300)
VARIABLES = Var("a", 6), Var("b", 4), Var("c", 5)
GRID = np.meshgrid(*(np.arange(var.size) for var in VARIABLES), indexing="ij")
DIVISORS = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 20])


def values(index):
    """Evaluates the canonical form at every point, without its simplifier."""
    total = np.full(GRID[0].shape, index.constant)
    for atom, coefficient in index.terms:
        if isinstance(atom, Var):
            part = GRID[VARIABLES.index(atom)]
        else:
            inner, kind = values(atom.inner), type(atom).__name__
            assert kind == "Clamp" or inner.min() >= 0
            part = {"Div": inner // atom.by, "Mod": inner % atom.by, "Clamp": inner.clip(0, atom.by - 1)}[
                kind
            ]
        total += coefficient * part
    return total


def _grow(children):
    """Each expression is a pair: the Index, and the same arithmetic in NumPy."""
    return st.one_of(
        st.builds(lambda x, y: (x[0] + y[0], x[1] + y[1]), children, children),
        st.builds(lambda x, k: (x[0] + k, x[1] + k), children, st.integers(-20, 20)),
        st.builds(
            lambda x, k, s: (x[0] * (k * s), x[1] * k * s), children, DIVISORS, st.sampled_from([1, -1])
        ),
        st.builds(lambda x, k: (x[0] // k, x[1] // k), children, DIVISORS),
        st.builds(lambda x, k: (x[0] % k, x[1] % k), children, DIVISORS),
    )


_flat = offset_in(VARIABLES), GRID[0] * 20 + GRID[1] * 5 + GRID[2]
EXPRESSIONS = st.recursive(
    st.sampled_from([_flat, *((var.index, grid) for var, grid in zip(VARIABLES, GRID, strict=True))]), _grow
)


@seeded
@given(EXPRESSIONS)
def test_simplifying_keeps_values_and_bounds(expression):
    index, want = expression
    np.testing.assert_array_equal(values(index), want)
    assert index.low <= want.min() and want.max() <= index.high


@seeded
@given(EXPRESSIONS, DIVISORS)
def test_fit_is_in_bounds_and_exact_where_its_guard_holds(expression, size):
    index, want = expression
    inside, fitted, guard = (want >= 0) & (want < size), values(fit(index, size)), within(index, size)
    assert fitted.min() >= 0 and fitted.max() < size
    np.testing.assert_array_equal(fitted[inside], want[inside])
    if not isinstance(guard, bool):
        guard = (values(guard.position) >= 0) & (values(guard.position) < guard.size)
    np.testing.assert_array_equal(guard, inside)


@seeded
@given(EXPRESSIONS, st.lists(DIVISORS, min_size=1, max_size=4), st.randoms())
def test_digits_flatten_as_numpy_does(expression, dims, random):
    index, want = (x % math.prod(dims) for x in expression)
    order = random.sample(range(len(dims)), len(dims))
    coordinates, moved = digits(index, dims), [dims[axis] for axis in order]
    wanted = np.ravel_multi_index([np.unravel_index(want, dims)[axis] for axis in order], moved)
    np.testing.assert_array_equal(values(flatten([coordinates[axis] for axis in order], moved)), wanted)


@seeded
@given(EXPRESSIONS, st.integers(0, 5))
def test_substitution(expression, a):
    index, want = expression
    np.testing.assert_array_equal(values(index.substitute({VARIABLES[0]: Index(a)}))[0], want[a])


def test_a_reshape_and_its_inverse_cancel():
    flat = Var("flat", 2 * 3 * 35).index
    for dims in (2, 3, 35), (14, 15), (5, 1, 7, 6):
        assert flatten(digits(flat, dims), dims) == flat


def test_a_lane_stays_outside_quotients_and_clamps():
    vector, lane = Var("vector", 48), Var("lane", 8)
    offset = vector.index * 8 + lane.index
    assert (offset % 64).stride(lane) == 1
    assert (offset // 64).stride(lane) == 0
    assert fit(offset - 64, 128).stride(lane) == 1
    assert (offset % 12).stride(lane) is None


def test_splitting_a_loop_removes_its_divisions():
    loop = Var("i", 60)
    loops, (index,) = split_loop(loop, [loop.index % 5 * 12 + loop.index // 5])
    assert [x.size for x in loops] == [12, 5]
    assert index == loops[0].index + loops[1].index * 12


def test_a_permutation_inverts_a_transpose_and_refuses_anything_else():
    a, b, c = (var.index for var in VARIABLES)
    permutation = Permutation.of(b * 30 + a * 5 + c, VARIABLES, 120)
    assert permutation.keeps_minor_axis
    for i, j, k in itertools.product(range(6), range(4), range(5)):
        assert permutation(Index(j * 30 + i * 5 + k)) == Index(i * 20 + j * 5 + k)
    assert not Permutation.of(c * 24 + a * 4 + b, VARIABLES, 120).keeps_minor_axis
    assert Permutation.of(a * 5 + c, VARIABLES, 30) is None
    assert Permutation.of(a * 20 + b * 5 + c, VARIABLES, 240) is None
