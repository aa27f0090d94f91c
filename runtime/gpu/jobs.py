"""One kernel's way from LLVM IR or Triton source to a binary. Jobs run in worker processes."""

from __future__ import annotations

import linecache
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import llvmlite.binding as llvm

from ...platforms.platform import Backend, Platform
from ..jit import target_machine
from . import tools

#: What XLA gives every buffer, and what Triton must be promised to use wide and asynchronous loads.
POINTER_ALIGNMENT = 16
#: Version 5, as Triton's kernels are. LLVM's default loads only on recent ROCm.
_CODE_OBJECT_VERSION = '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}\n'


@dataclass(frozen=True, slots=True)
class Binary:
    stages: Mapping[str, str | bytes]
    #: The dynamic shared memory that a launch must ask for.
    shared_bytes: int = 0


@dataclass(frozen=True, slots=True)
class LlvmJob:
    symbol: str
    platform: Platform
    text: str

    def _optimised(self) -> tuple[Any, Any]:
        platform = self.platform
        machine = target_machine(platform.backend, platform.arch, platform.llvm_features)
        flags = _CODE_OBJECT_VERSION if platform.backend is Backend.AMDGPU else ""
        module = llvm.parse_assembly(self.text + flags, llvm.create_context())
        module.data_layout = str(machine.target_data)
        module.verify()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
        builder.getModulePassManager().run(module, builder)
        return machine, module

    def assembly(self) -> str:
        machine, module = self._optimised()
        return machine.emit_assembly(module)

    def run(self) -> Binary:
        if self.platform.backend is Backend.NVPTX:
            ptx = self.assembly()
            return Binary({"ptx": ptx, "cubin": tools.assemble_ptx(ptx, self.platform.arch)})
        machine, module = self._optimised()
        return Binary({"hsaco": tools.link_hsaco(machine.emit_object(module))})


def load_triton(source: str, symbol: str) -> Any:
    """The `triton.jit` function in generated source. Triton reads a function's text back by its file name."""
    name, scope = f"<{symbol}>", dict[str, Any](__name__=symbol)
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return scope[symbol]


@dataclass(frozen=True, slots=True)
class TritonJob:
    symbol: str
    platform: Platform
    text: str
    #: Triton's name for the type of each parameter.
    signature: Mapping[str, str]
    num_warps: int
    num_stages: int

    def run(self) -> Binary:
        import triton
        from triton import knobs
        from triton.backends.compiler import GPUTarget
        from triton.compiler.compiler import ASTSource

        knobs.cache.dir = tempfile.gettempdir()  # The worker's own, which goes when the build ends.
        knobs.runtime.interpret = False
        knobs.compilation.disable_line_info = True
        platform = self.platform
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages, "enable_fp_fusion": False}
        if platform.backend is Backend.NVPTX:
            target = GPUTarget("cuda", int(platform.arch.removeprefix("sm_")), platform.subgroup_size)
            stages, options["enable_reflect_ftz"] = ("ptx", "cubin"), False
        else:
            target, stages = GPUTarget("hip", platform.arch, platform.subgroup_size), ("amdgcn", "hsaco")
        aligned = {(k,): [["tt.divisibility", POINTER_ALIGNMENT]] for k in range(len(self.signature))}
        source = ASTSource(load_triton(self.text, self.symbol), dict(self.signature), {}, aligned)
        kernel: Any = triton.compile(source, target, options)
        if "hsaco" in stages:
            tools.require_defined(kernel.asm["hsaco"])
        return Binary({stage: kernel.asm[stage] for stage in stages}, kernel.metadata.shared)


Job: TypeAlias = "LlvmJob | TritonJob"
