import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hlofuse
from hlofuse.hlo.program import Copy, Loop, walk
from hlofuse.passes.arena import pack
from hlofuse.service.front import plan
from support.modules import assert_exact, module, small_integers


def from_jax(function, *shapes):
    return hlofuse.parse(jax.jit(function).lower(*(np.zeros(s, np.float32) for s in shapes)).as_text("hlo"))


def bytes_copied_in_loops(source):
    loops = [step for step in walk(plan(source, "cpu").program.steps) if isinstance(step, Loop)]
    assert loops
    return sum(step.source.size for loop in loops for step in walk(loop.body) if isinstance(step, Copy))


def test_a_scan_copies_nothing_per_step():
    source = from_jax(lambda xs: jax.lax.scan(lambda c, x: (c + x, c * x), jnp.ones(64), xs), (50, 64))
    assert bytes_copied_in_loops(source) == 0
    assert assert_exact(source).workspace_bytes < 1024


def test_a_recurrence_reads_and_updates_one_buffer_without_copying_it():
    source = from_jax(
        lambda x: jax.lax.fori_loop(1, 40, lambda i, x: x.at[i].add(x[i - 1, ::-1]), x), (40, 16)
    )
    assert bytes_copied_in_loops(source) == 0
    assert_exact(source)


@pytest.mark.parametrize("other", [lambda x, i: x, lambda x, i: x.at[i - 1].set(7)], ids=["keeps", "updates"])
def test_a_branch_updates_loop_state_without_copying_it(other):
    def step(i, x):
        return jax.lax.cond(i % 3 == 0, lambda x, i: x.at[i].add(x[i - 1]), other, x, i)

    source = from_jax(lambda x: jax.lax.fori_loop(1, 40, step, x), (40, 16))
    assert bytes_copied_in_loops(source) <= 4  # The counter may be.
    assert_exact(source)


def test_a_branch_leaves_alone_an_operand_that_is_read_afterwards():
    def function(x):
        y = x * x
        return jax.lax.cond(x[0] > -9, lambda y: y.at[3].set(-1), lambda y: y, y) + y[::-1]

    assert_exact(from_jax(function, (16,)))


def test_a_stencil_is_computed_in_full_before_it_is_written():
    def step(_, u):
        return u.at[1:-1].set(jnp.clip(u[:-2] - u[2:] + u[1:-1], -9, 9))

    source = from_jax(lambda u: jax.lax.fori_loop(0, 15, step, u), (300,))
    assert bytes_copied_in_loops(source) == 0
    assert assert_exact(source).workspace_bytes < 2 * 300 * 4


@pytest.mark.parametrize("order", list(itertools.product("abc", repeat=3)), ids="".join)
def test_loop_state_may_be_swapped_and_repeated(order):
    state = "(s32[], s32[5], s32[5], s32[5])"
    callees = f"""
    more {{ s = {state} parameter(0)  ROOT go = pred[] compare(s#0, s32[] constant(13)), direction=LT }}
    step {{
      s = {state} parameter(0)
      a = s32[5] add(s#1, s#3)  b = s32[5] get-tuple-element(s), index=2
      c = s32[5] get-tuple-element(s), index=3
      ROOT next = {state} tuple(s32[] add(s#0, s32[] constant(1)), {", ".join(order)})
    }}"""
    entry = f"""x = s32[5] parameter(0)  y = s32[5] parameter(1)  n = s32[5] negate(y)
    w = {state} while({state} tuple(s32[] constant(0), x, n, n)), condition=more, body=step
    ROOT r = ({state}, s32[5]) tuple(w, n)"""
    assert_exact(module(entry, callees))


def test_a_scatter_of_a_buffer_into_itself_reads_the_old_values():
    source = module("""x = s32[64] parameter(0)  i = s32[64,1] parameter(1)  y = s32[64] multiply(x, x)
    ROOT s = s32[64] scatter(y, i, y), update_window_dims={}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add_s32""")
    x, indices = np.arange(64, dtype=np.int32), np.arange(1, 65, dtype=np.int32)[:, None]
    (got,) = hlofuse.compile(source)(x, indices)
    np.testing.assert_array_equal(got[1:], x[1:] ** 2 + x[:-1] ** 2)


def test_results_share_memory_with_nothing():
    source = module("""x = f32[4] parameter(0)  c = f32[4] constant({1, 2, 3, 4})  y = f32[4] negate(x)
    ROOT r = (f32[4], f32[4], f32[4], f32[2,2]) tuple(x, c, y, f32[2,2] reshape(y))""")
    (x,) = small_integers(source)
    executable = assert_exact(source)
    arrays = [x, *executable(x), *executable(x)]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_an_unfused_chain_runs_in_its_result():
    lines = [f"v{k + 1} = s32[1000] {('not', 'abs')[k % 2]}(v{k})" for k in range(8)]
    source = module("\n".join(["v0 = s32[1000] parameter(0)", *lines]))
    assert assert_exact(source, opt_level=0).workspace_bytes == 0


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 64, 100, 5000, 65536]), st.integers(0, 9), st.integers(0, 5)))
)
def test_live_buffers_never_overlap(requests):
    buffers = [(size, first, first + length) for size, first, length in requests]
    offsets, total = pack(buffers)
    placed = [(offset, *buffer) for offset, buffer in zip(offsets, buffers, strict=True) if buffer[0]]
    assert all(offset % 64 == 0 and offset + size <= total for offset, size, _, _ in placed)
    for a, b in itertools.combinations(placed, 2):
        assert a[3] < b[2] or b[3] < a[2] or a[0] + a[1] <= b[0] or b[0] + b[1] <= a[0]


def test_the_arena_is_reused():
    assert pack([(640, k, k + 1) for k in range(20)])[1] == 2 * 640
