"""Turns a plan's kernels into GPU binaries."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..autotune.selection import pinned_keys
from ..emitters.llvm.function import print_kernel, print_module
from ..emitters.triton.printer import print_triton, signature
from ..hlo.errors import InputError, LimitError
from ..hlo.ir import Instruction
from ..platforms.platform import Backend, Platform
from ..runtime.gpu.jobs import Binary, Job, LlvmJob, TritonJob
from ..runtime.gpu.tools import disassemble_cubin
from ..runtime.gpu.workers import run_jobs
from .plan import Built, Plan

#: Every driver passes 4 KiB of parameters to a kernel, and Triton adds two pointers of its own.
MAX_POINTERS = 4096 // 8 - 2
#: CUDA counts a launch's blocks in 31 bits, and HIP its threads in 32.
_MAX_PROGRAMS, _MAX_HIP_THREADS = (1 << 31) - 1, (1 << 32) - 1

Makers = Mapping[str, Callable[[], str | bytes]]


def kernel_job(symbol: str, built: Built, platform: Platform) -> Job:
    """A kernel's text, with all else that building it takes."""
    kernel = built.kernels[symbol]
    if built.template.emitter == "triton":
        warps, stages = built.config["num_warps"], built.config["num_stages"]
        return TritonJob(symbol, platform, print_triton(kernel, symbol), signature(kernel), warps, stages)
    declarations: dict[str, str] = {}
    function = print_kernel(kernel, symbol, platform, declarations)
    return LlvmJob(symbol, platform, print_module(platform, [function], declarations))


def _check_launch(fusion: Instruction, built: Built, platform: Platform) -> None:
    for kernel in built.kernels.values():
        if (count := len(kernel.parameters)) > MAX_POINTERS:
            limit = f"{count:,} arrays, and a launch on {platform.name} can pass {MAX_POINTERS}"
            raise LimitError(f"{fusion.name} takes {limit}", fusion.span)
        if built.template.emitter == "triton":
            threads = built.config["num_warps"] * platform.subgroup_size
            most = _MAX_HIP_THREADS // threads if platform.backend is Backend.AMDGPU else _MAX_PROGRAMS
            if kernel.tasks > most:
                limit = f"{kernel.tasks:,} programs, and a launch on {platform.name} can have {most:,}"
                raise LimitError(f"{fusion.name} needs {limit}", fusion.span)


def _check_shared_memory(plan: Plan, fusion: Instruction, needed: int) -> None:
    """Triton compiles kernels that cannot launch."""
    platform, config = plan.platform, plan.built[fusion.name].config
    if needed > platform.shared_memory_bytes:
        pinned = config.keys() & pinned_keys(fusion.name, plan.options.configs).keys()
        listed = ", ".join(f"{key}={value}" for key, value in config.items())
        raise (InputError if pinned else LimitError)(
            f"the config of {fusion.name} ({listed}) needs {needed:,} bytes of shared memory, "
            f"and {platform.name} has {platform.shared_memory_bytes:,}",
            fusion.span,
            "pin smaller blocks or fewer stages",
        )


def _makers(job: Job, binary: Binary) -> Makers:
    made = {"triton" if isinstance(job, TritonJob) else "llvm": job.text, **binary.stages}
    makers: dict[str, Callable[[], str | bytes]] = {stage: lambda x=x: x for stage, x in made.items()}
    if isinstance(cubin := made.get("cubin"), bytes):
        makers["sass"] = lambda: disassemble_cubin(cubin)
    elif isinstance(job, LlvmJob):
        # The binary is not made from this text, so printing it would run the code generator twice.
        makers = {"llvm": makers["llvm"], "amdgcn": job.assembly, "hsaco": makers["hsaco"]}
    return makers


def gpu_stages(plan: Plan) -> Mapping[str, Makers]:
    """Builds every distinct kernel, and gives its stages by symbol."""
    jobs: list[Job] = []
    fusions: dict[str, Instruction] = {}
    for run in plan.runs():
        built = plan.built[run.fusion.name]
        _check_launch(run.fusion, built, plan.platform)
        for symbol in built.kernels:
            if symbol not in fusions:
                fusions[symbol] = run.fusion
                jobs.append(kernel_job(symbol, built, plan.platform))
    jobs.sort(key=lambda job: isinstance(job, LlvmJob))
    stages = {}
    for job, binary in zip(jobs, run_jobs(jobs, plan.options.threads), strict=True):
        _check_shared_memory(plan, fusions[job.symbol], binary.shared_bytes)
        stages[job.symbol] = _makers(job, binary)
    return stages
