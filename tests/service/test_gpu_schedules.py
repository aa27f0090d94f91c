"""The elemental schedules of GPUs give the evaluator's numbers, when their kernel IR is run on the host."""

import numpy as np
import pytest

import hlofuse
from hlofuse.hlo.reference.tolerance import mismatch
from hlofuse.service.front import plan
from support.dots import DOTS, arguments
from support.gpu_on_host import run_elemental
from support.random_modules import assert_same, random_case

NO_TRITON = {"triton_gemm": False}


@pytest.mark.parametrize("seed", range(60))
def test_random_modules(seed):
    text, given = random_case(seed)
    planned = plan(text, "rocm:gfx942" if seed % 2 else "cuda:sm_90", features=NO_TRITON)
    assert_same(run_elemental(planned, *given), hlofuse.evaluate(text, *given))


@pytest.mark.parametrize("name", DOTS)
def test_dots_without_triton(name):
    text, given = DOTS[name], arguments(DOTS[name])
    got = run_elemental(plan(text, "cuda:sm_90", features=NO_TRITON), *given)
    assert mismatch(got, hlofuse.evaluate(text, *given)) is None


def test_a_long_reduction_is_split_between_threads():
    planned = plan(
        """HloModule m
        sum { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT s = s32[] add(a, b) }
        ENTRY main {
          x = s32[300007] parameter(0)
          seven = s32[] constant(7)
          ROOT total = s32[] reduce(x, seven), dimensions={0}, to_apply=sum
        }""",
        "cuda:sm_90",
    )
    (built,) = planned.built.values()
    assert max(kernel.tasks for kernel in built.kernels.values()) > 100
    assert run_elemental(planned, np.full(300_007, 3, np.int32)) == (3 * 300_007 + 7,)
