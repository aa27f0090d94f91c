"""The Triton GEMM template: which dots it takes, what it prints, and the numbers that this gives."""

import json

import numpy as np
import pytest

import hlofuse
from hlofuse.emitters.triton.printer import print_triton
from hlofuse.hlo.reference.tolerance import mismatch
from hlofuse.service.explain import explain
from hlofuse.service.front import plan
from support.dots import DOTS, MANY_BATCHES, PLAIN, arguments, dense_gelu, matmul, module
from support.gpu_on_host import run_triton

SM90 = "cuda:sm_90"


def only_fusion(planned):
    (built,) = planned.built.values()
    return built


def source(text, target=SM90, **options):
    ((symbol, kernel),) = only_fusion(plan(text, target, **options)).kernels.items()
    return print_triton(kernel, symbol)


def main_loop(printed):
    return [line for line in printed.splitlines() if line.startswith(" " * 8)]


def emitters(planned):
    fusions = [x for x in planned.printable_module().entry.instructions if x.opcode == "fusion"]
    return [json.loads(x.attrs["backend_config"].text)["emitter"] for x in fusions]


@pytest.mark.parametrize("pins", [{}, {"block_m": 16, "block_n": 32, "block_k": 32, "split_k": 2}], ids=len)
@pytest.mark.parametrize("name", DOTS)
def test_gives_the_evaluators_numbers(name, pins):
    text, given = DOTS[name], arguments(DOTS[name])
    planned = plan(text, SM90, configs={"*": pins})
    assert emitters(planned) == ["triton"]
    assert mismatch(run_triton(planned, *given), hlofuse.evaluate(text, *given)) is None


@pytest.mark.parametrize("split_k", [2, 3, 4, 5, 100])
@pytest.mark.parametrize("name", ["ragged", "prologues_with_a_tail"])
def test_split_k_is_two_kernels_and_a_workspace(name, split_k):
    text, given = DOTS[name], arguments(DOTS[name])
    planned = plan(text, SM90, configs={"*": {"split_k": split_k, "block_k": 16}})
    assert len(only_fusion(planned).kernels) == 2
    assert planned.program.arena_bytes > 0
    assert mismatch(run_triton(planned, *given), hlofuse.evaluate(text, *given)) is None


def test_a_deep_product_with_few_results_is_split_by_default():
    assert only_fusion(plan(matmul(64, 65536, 64), SM90)).config["split_k"] > 1
    assert only_fusion(plan(matmul(4096, 4096, 4096), SM90)).config["split_k"] == 1


def test_a_tail_is_zero_even_where_the_prologue_makes_an_infinity_of_zero():
    text = module("f32[20,37] f32[37,24]", "r = f32[20,37] rsqrt(p0)", f"d = f32[20,24] dot(r, p1), {PLAIN}")
    (got,) = run_triton(plan(text, SM90), np.full((20, 37), 4, "f"), np.ones((37, 24), "f"))
    np.testing.assert_allclose(got, 37 / 2, rtol=1e-6)


@pytest.mark.parametrize(("name", "dots"), [("ragged", 1), ("dequantised", 2), ("broadcast_along_k", 2)])
def test_the_main_loop_has_no_select(name, dots):
    printed = source(DOTS[name], configs={"*": {"block_k": 16}})
    assert printed.count("tl.dot(") == dots
    assert any("tl.dot(" in line for line in main_loop(printed))
    assert not any("tl.where" in line for line in main_loop(printed))


def test_whole_blocks_need_no_mask():
    assert "mask" not in source(DOTS["whole_blocks"])


def test_batches_share_one_grid_axis():
    (kernel,) = only_fusion(plan(MANY_BATCHES, SM90)).kernels.values()
    assert kernel.tasks == 70_001
    assert source(MANY_BATCHES).count("tl.program_id") == 1


def test_offsets_are_64_bits_only_where_they_must_be():
    assert "int64" not in source(matmul(1 << 15, 1 << 15, 128, "bf16"))
    assert "int64" in source(matmul(1 << 17, 1 << 15, 128, "bf16"))


@pytest.mark.parametrize(
    ("attrs", "target", "options", "precision"),
    [
        ("", SM90, {}, "tf32"),
        ("", SM90, {"matmul_precision": "highest"}, "ieee"),
        ("", "cuda:sm_75", {}, "ieee"),
        ("", "rocm:gfx942", {}, "ieee"),
        (", operand_precision={default,highest}", SM90, {}, "ieee"),
        (", algorithm=dot_f32_f32_f32", SM90, {}, "ieee"),
        (", algorithm=dot_tf32_tf32_f32_x3", SM90, {}, "ieee"),
        (", algorithm=dot_tf32_tf32_f32", SM90, {}, "tf32"),
    ],
)
def test_input_precision(attrs, target, options, precision):
    assert f'input_precision="{precision}"' in source(matmul(64, 64, 64, attrs=attrs), target, **options)


def test_the_feature_flag_chooses_the_emitter():
    text = dense_gelu(256, 256, 256)
    assert emitters(plan(text, SM90)) == ["triton"]
    without = plan(text, SM90, features={"triton_gemm": False})
    assert emitters(without) == ["elemental"]
    assert "the feature triton_gemm is off" in explain(without)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (matmul(4, 8, 4), "too small to tile"),
        (matmul(512, 3, 512), "too small to tile"),
        (matmul(512, 512, 1), "matrix-vector"),
        (matmul(64, 64, 64, "f64"), "no fast product of f64 and f64"),
        (matmul(64, 64, 64, "s32"), "no fast product of s32 and s32"),
        (matmul(64, 64, 64, "u8", "s32"), "no fast product of u8 and u8"),
        (matmul(64, 64, 64, "pred"), "no fast product of pred and pred"),
    ],
    ids=["tiny", "shallow", "vector", "f64", "s32", "u8", "pred"],
)
def test_explain_says_why_a_dot_is_declined(text, reason):
    planned = plan(text, SM90)
    assert emitters(planned) == ["elemental"]
    assert reason in explain(planned)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"block_m": 48}, "block_m must be a power of two from 16 to 256, not 48"),
        ({"block_n": 8}, "block_n must be a power of two"),
        ({"block_k": 16}, "block_k must be a power of two from 32"),
        ({"num_warps": 3}, "num_warps must be a power of two"),
        ({"num_warps": 64}, "num_warps must be a power of two from 1 to 32"),
        ({"num_stages": 99}, "num_stages must be at most"),
        ({"block_m": 256, "block_n": 256, "num_warps": 1}, "each thread would hold 2048 sums"),
    ],
)
def test_an_impossible_config_is_refused(pins, message):
    with pytest.raises(hlofuse.InputError, match=message):
        plan(matmul(256, 256, 256, "s8", "s32"), SM90, configs={"*": pins})


def test_no_name_from_the_module_reaches_the_source():
    text = DOTS["ragged"].replace("p0", "marked_a").replace("d = ", "marked_b = ").replace("main", "marked_c")
    assert "marked" not in source(text.replace("HloModule m", "HloModule marked_d"))
