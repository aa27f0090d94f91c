"""GPU kernels become real binaries that hold the instructions they should, and failures are typed errors."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hlofuse
from hlofuse.platforms.platform import Backend, Feature
from hlofuse.platforms.targets import TARGETS
from hlofuse.runtime.gpu import tools
from hlofuse.runtime.gpu.jobs import LlvmJob
from hlofuse.runtime.gpu.workers import run_jobs
from hlofuse.service.front import plan
from hlofuse.service.gpu_build import MAX_POINTERS, kernel_job
from support.dots import DOTS, MANY_BATCHES, PLAIN, dense_gelu, matmul, module

SM90, GFX942 = "cuda:sm_90", "rocm:gfx942"
GPUS = [name for name, platform in TARGETS.items() if platform.is_gpu]
SCATTER = (Path(__file__).parent.parent / "golden" / "scatter_add.hlo").read_text()


def arithmetic(x):
    """The product has two users, so the compiler itself does not make an FMA of it."""
    return (
        f"product = f32[64,64] multiply({x}, p1)",
        "sum = f32[64,64] add(product, p2)",
        "t = (f32[64,64], f32[64,64]) tuple(product, sum)",
    )


def rounding(x):
    return f"root = f32[64,64] sqrt({x})", "quotient = f32[64,64] divide(root, p1)"


def elementwise(lines):
    return module("f32[64,64] f32[64,64] f32[64,64]", *lines("p0"))


def epilogue(lines):
    return module("f16[64,64] f32[64,64] f32[64,64]", f"d = f32[64,64] dot(p0, p0), {PLAIN}", *lines("d"))


#: Takes the primitives that Triton lacks, its `if`, and a loop inside that, through the real compiler.
RARE_PATHS = module(
    "f32[16,16] f32[16,16]",
    f"d = f32[16,16] dot(p0, p0), {PLAIN}",
    "rest = f32[16,16] remainder(d, p1)",
    "even = f32[16,16] round-nearest-even(rest)",
    "whole = s16[16,16] convert(even)",
    "zeros = s16[16,16] count-leading-zeros(whole)",
    "y = pred[16,16] compare(zeros, whole), direction=LT",
)
ON_EVERY_TARGET = {"dot": matmul(64, 256, 64, "f16"), "scatter": SCATTER}
ON_BOTH_VENDORS = {
    "arithmetic": elementwise(arithmetic),
    "triton_arithmetic": epilogue(arithmetic),
    "rounding": elementwise(rounding),
    "triton_rounding": epilogue(rounding),
    "many_batches": MANY_BATCHES,
    "rare_paths": RARE_PATHS,
    "s8": DOTS["s8"],
}


@pytest.fixture(scope="module")
def code():
    """Gives a case's stages. One worker builds them all, since loading Triton takes longer than a kernel."""
    wanted = [(name, target) for name in ON_EVERY_TARGET for target in GPUS]
    wanted += [(name, target) for name in ON_BOTH_VENDORS for target in (SM90, GFX942)]
    jobs = {}
    for name, target in wanted:
        planned = plan((ON_EVERY_TARGET | ON_BOTH_VENDORS)[name], target)
        (built,) = planned.built.values()
        jobs[name, target] = kernel_job(*built.kernels, built, planned.platform)
    binaries = dict(zip(jobs, run_jobs(list(jobs.values()), 1), strict=True))

    @functools.cache
    def stages(name, target):
        found, job = dict(binaries[name, target].stages), jobs[name, target]
        assert binaries[name, target].shared_bytes <= job.platform.shared_memory_bytes
        assert found.get("cubin", found.get("hsaco"))[:4] == b"\x7fELF"
        if "cubin" in found:
            return {**found, "machine": tools.disassemble_cubin(found["cubin"])}
        return {**found, "machine": found.get("amdgcn") or job.assembly()}

    return stages


@pytest.mark.parametrize("target", GPUS)
def test_a_dot_uses_the_matrix_units(target, code):
    special = {"cuda:sm_90": "HGMMA", "cuda:sm_100": "UTCHMMA", "cuda:sm_75": "FFMA"}
    usual = "HMMA" if TARGETS[target].backend is Backend.NVPTX else "v_mfma"
    assert special.get(target, usual) in code("dot", target)["machine"]
    assert TARGETS[target].has(Feature.MATRIX_UNITS) == (special.get(target) != "FFMA")


@pytest.mark.parametrize("target", GPUS)
def test_a_scatter_adds_with_one_atomic_instruction(target, code):
    machine = code("scatter", target)["machine"]
    assert re.search(r"(RED|ATOM)G?\.E\.ADD\.F32|global_atomic_add_f32", machine)
    assert not re.search(r"\.CAS|cmpswap", machine)


@pytest.mark.parametrize("target", [SM90, GFX942])
@pytest.mark.parametrize("name", ["arithmetic", "triton_arithmetic"])
def test_a_multiply_and_an_add_are_not_contracted(name, target, code):
    machine = code(name, target)["machine"]
    assert re.search(r"FMUL|v_(pk_)?mul_f32", machine) and re.search(r"FADD|v_(pk_)?add_f32", machine)
    assert not re.search(r"FFMA|v_(pk_)?(fma|fmac|mad|mac)_f32", machine)


@pytest.mark.parametrize("name", ["rounding", "triton_rounding"])
def test_division_and_sqrt_are_correctly_rounded(name, code):
    ptx, amdgcn = code(name, SM90)["ptx"], code(name, GFX942)["machine"]
    assert set(re.findall(r"\b(?:div|sqrt|rsqrt|rcp)\.\S*f32", ptx)) == {"div.rn.f32", "sqrt.rn.f32"}
    # The hardware's square root is off by up to one unit, so the exact one tests its neighbours.
    assert "v_div_fixup_f32" in amdgcn and "v_cmp_class_f32" in amdgcn
    assert ".amdhsa_float_denorm_mode_32 3" in amdgcn


@pytest.mark.parametrize("target", [SM90, GFX942])
@pytest.mark.parametrize("name", ["many_batches", "rare_paths", "s8"])
def test_other_dots_build(name, target, code):
    assert re.search(r"[HI]G?MMA|v_mfma", code(name, target)["machine"])


def test_dense_bias_gelu_is_one_pipelined_triton_kernel():
    exe = hlofuse.compile(dense_gelu(512, 1024, 512), target=SM90, threads=1)
    (kernel,) = exe.kernels
    assert (kernel.emitter, kernel.template) == ("triton", "gemm")
    assert list(kernel.code) == ["triton", "ptx", "cubin", "sass"]
    assert '"emitter": "triton"' in str(exe.module)
    assert exe.workspace_bytes == 0
    assert "HGMMA" in kernel.code["sass"] and "LDGSTS.E.BYPASS.128" in kernel.code["sass"]
    assert re.search(r"wgmma.wait_group.sync.aligned\s+1", kernel.code["ptx"])


def test_without_the_flag_the_same_module_is_elemental():
    exe = hlofuse.compile(dense_gelu(512, 1024, 512), target=GFX942, features={"triton_gemm": False})
    (kernel,) = exe.kernels
    assert (kernel.emitter, kernel.template) == ("elemental", "rows")
    assert '"emitter": "elemental"' in str(exe.module)
    assert list(kernel.code) == ["llvm", "amdgcn", "hsaco"]
    assert kernel.code["hsaco"][:4] == b"\x7fELF" and kernel.symbol in kernel.code["amdgcn"]
    with pytest.raises(hlofuse.DeviceError, match="simulate"):
        exe(np.zeros(1))


def test_a_pinned_config_must_fit_shared_memory():
    pins = {"block_m": 64, "block_n": 64, "block_k": 256, "num_stages": 4}
    with pytest.raises(hlofuse.InputError, match=r"bytes of shared memory, and cuda:sm_86 has 101,376"):
        hlofuse.compile(
            matmul(64, 2048, 64, "f16"), target="cuda:sm_86", configs={"*": pins | {"split_k": 1}}
        )


def test_too_many_parameters():
    count = MAX_POINTERS + 1
    operands = ", ".join(f"p{k}" for k in range(count))
    text = module("f32[2] " * count, f"c = f32[{2 * count}] concatenate({operands}), dimensions={{0}}")
    with pytest.raises(hlofuse.LimitError, match=f"can pass {MAX_POINTERS}"):
        hlofuse.compile(text, target=SM90)


@pytest.mark.parametrize(
    "text",
    [matmul(1 << 24, 16, 1 << 24), module(f"f32[{1 << 40}]", f"y = f32[{1 << 40}] negate(p0)")],
    ids=["triton", "elemental"],
)
@pytest.mark.parametrize("target", [SM90, GFX942])
def test_too_large_a_grid(text, target):
    with pytest.raises(hlofuse.LimitError, match="launch"):
        hlofuse.compile(text, target=target)


def llvm_job(target, body, declaration):
    platform = TARGETS[target]
    kind = "ptx_kernel" if platform.backend is Backend.NVPTX else "amdgpu_kernel"
    function = f"define {kind} void @k(ptr addrspace(1) %p, float %x) {{\n%y = {body}\n"
    function += "store float %y, ptr addrspace(1) %p\nret void\n}"
    return LlvmJob("k", platform, f'target triple = "{platform.backend.value}"\n{function}\n{declaration}\n')


def test_a_compiler_that_aborts_is_an_error():
    job = llvm_job(SM90, "call float @llvm.sin.f32(float %x)", "declare float @llvm.sin.f32(float)")
    with pytest.raises(
        hlofuse.DeviceError, match=r"cannot build k for cuda:sm_90: the compiler's process ended"
    ):
        run_jobs([job], 1)


def test_an_undefined_symbol_is_an_error():
    job = llvm_job(
        GFX942, "load float, ptr addrspace(1) @absent", "@absent = external addrspace(1) global float"
    )
    with pytest.raises(hlofuse.DeviceError, match="does not define absent"):
        run_jobs([job], 1)


def test_a_failed_or_missing_tool_is_an_error(monkeypatch, tmp_path):
    with pytest.raises(hlofuse.DeviceError, match="ptxas failed with status"):
        tools.assemble_ptx("not PTX", "sm_90")
    monkeypatch.setattr(tools, "triton_folder", lambda: tmp_path)
    with pytest.raises(hlofuse.DeviceError, match=r"cannot run .*ptxas"):
        tools.assemble_ptx("", "sm_90")


def test_a_script_without_a_main_guard_leaves_no_trace(tmp_path):
    """Nor does Triton or JAX enter its process, and it needs no program on the PATH."""
    home, script = tmp_path / "home", tmp_path / "script.py"
    home.mkdir()
    script.write_text(
        f"import sys, hlofuse\nprint('once')\nhlofuse.compile({matmul(16, 16, 16)!r}, target='h100')\n"
        "print(sorted({'triton', 'jax'} & set(sys.modules)))\n"
    )
    environment = {"HOME": str(home), "TMPDIR": str(home), "PATH": "", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert (done.stdout, done.stderr) == ("once\n[]\n", "")
    assert not list(home.iterdir())
