"""The types and the tiles of a Triton GEMM: which configs are legal, and which are worth trying."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ...hlo.dtypes import BF16, F16, F32, S8, S32, DType
from ...hlo.errors import InputError
from ...hlo.index import Var
from ...hlo.ir import Instruction
from ...hlo.reads import dot_axes, dot_sizes
from ...platforms.platform import Feature, Platform
from ..fold import dot_accumulator
from ..fusion import Fusion
from ..kernel.indexed import ceil_div
from ..template import Config, sources, view

#: The side of a block: the least that `tl.dot` takes, and the most that is worth compiling.
MIN_BLOCK, MAX_BLOCK = 16, 256
#: The side of the usual block, and of the smallest that still reuses its operands well.
USUAL_BLOCK, _SMALL_BLOCK = 128, 64
#: Bytes along k in a block: a whole cache line of each row.
_DEPTH_BYTES = 128
#: Accumulators in a thread: the usual number, and the registers that it has in all.
_USUAL_ACCUMULATORS, _MAX_ACCUMULATORS = 64, 256
#: Threads in a program, on every card; and pipeline stages, past which no latency is left to hide.
_MAX_THREADS, _MAX_STAGES = 1024, 8
#: Fewer splits of k than this, or shallower ones, do not repay a second launch and the workspace.
_MIN_SPLITS, _MIN_SPLIT_DEPTH = 4, 512
#: Triton pads blocks in shared memory against bank conflicts, by up to 4% on gfx950, and adds barriers.
_PADDING = 1 + 1 / 16
#: The algorithms that ask for no more of an f32 operand than TF32 keeps.
_TF32_ALGORITHMS = frozenset(
    {"dot_tf32_tf32_f32", "dot_bf16_bf16_bf16", "dot_bf16_bf16_f32", "dot_f16_f16_f16", "dot_f16_f16_f32"}
)


def operand_type(dot: Instruction, platform: Platform) -> DType | None:
    """The type in which `tl.dot` takes both operands, if it has one for them."""
    (lhs, rhs), accumulator = (x.dtype for x in dot.operands), dot_accumulator(dot)
    if accumulator is F32:
        return lhs if lhs is rhs and lhs in (F16, BF16) else F32
    fit = all(x.is_integer and S8.min <= x.min and x.max <= S8.max for x in (lhs, rhs))
    return S8 if fit and accumulator is S32 and platform.has(Feature.MATRIX_UNITS) else None


def input_precision(dot: Instruction, platform: Platform) -> str:
    if (algorithm := dot.attrs.get("algorithm", "unset")) != "unset":
        allowed = algorithm in _TF32_ALGORITHMS
    else:
        allowed = all(x == "default" for x in dot.attrs.get("operand_precision", ()))
    return "tf32" if allowed and platform.has(Feature.TF32) else "ieee"


def _min_depth(dtype: DType) -> int:
    return MIN_BLOCK * (2 if dtype is S8 else 1)


def check_config(config: Config, dtype: DType, platform: Platform) -> None:
    ranges = {
        "block_m": (MIN_BLOCK, MAX_BLOCK),
        "block_n": (MIN_BLOCK, MAX_BLOCK),
        "block_k": (_min_depth(dtype), MAX_BLOCK),
        "num_warps": (1, _MAX_THREADS // platform.subgroup_size),
    }
    for key, (low, high) in ranges.items():
        if config[key].bit_count() != 1 or not low <= config[key] <= high:
            raise InputError(f"{key} must be a power of two from {low} to {high}, not {config[key]}")
    if config["num_stages"] > _MAX_STAGES:
        raise InputError(f"num_stages must be at most {_MAX_STAGES}, not {config['num_stages']}")
    each = config["block_m"] * config["block_n"] // (config["num_warps"] * platform.subgroup_size)
    if each > _MAX_ACCUMULATORS:
        raise InputError(
            f"each thread would hold {each} sums, and it has {_MAX_ACCUMULATORS} registers",
            hint="pin smaller blocks or more warps",
        )


def shared_bytes(fusion: Fusion, dtype: DType, config: Config) -> int:
    """A generous estimate: Triton may keep every stage of each array that a prologue loads, and then the
    prologue's result. The true figure is known only once the kernel is compiled."""
    batch, m, n, k = dot_sizes(fusion.hero)
    loaded = computed = 0
    for axes, size, block in zip(dot_axes(fusion.hero), (m, n), ("block_m", "block_n"), strict=True):
        free, depth = Var("free", size), Var("depth", k)
        offset = axes.offset(Var("batch", batch).index, free.index, depth.index)
        for parameter, at in sources(fusion, axes.operand, offset):
            if depth in at.variables:
                loaded += parameter.dtype.bytes * (config[block] if free in at.variables else 1)
        found = view(axes.operand, offset)
        if not found or axes.operand.dtype is not dtype or not {free, depth} <= found[1].variables:
            computed += dtype.bytes * config[block]
    return int((loaded * config["num_stages"] + computed) * config["block_k"] * _PADDING)


def _covering(size: int, low: int, high: int) -> int:
    """The power of two that covers `size`, kept within limits."""
    return min(max(1 << (size - 1).bit_length(), low), high)


def gemm_configs(fusion: Fusion, dtype: DType) -> Iterator[Config]:
    """The largest blocks that still give the card enough programs come first."""
    platform, (batch, m, n, k) = fusion.platform, dot_sizes(fusion.hero)
    wanted = platform.parallel_tasks // 2
    # Without matrix units a block is unrolled into multiplies, and a large one takes long to compile.
    is_exact_f32 = dtype is F32 and input_precision(fusion.hero, platform) == "ieee"
    is_unrolled = is_exact_f32 or not platform.has(Feature.MATRIX_UNITS)
    side = _SMALL_BLOCK if is_unrolled else USUAL_BLOCK
    sides = [(side, side), (side // 2, side), (side // 2, side // 2), (32, 32), (MIN_BLOCK, MIN_BLOCK)]
    blocks = dict.fromkeys((_covering(m, MIN_BLOCK, x), _covering(n, MIN_BLOCK, y)) for x, y in sides)
    deepest = _covering(k, _min_depth(dtype), MIN_BLOCK if is_unrolled else _DEPTH_BYTES // dtype.bytes)
    depths = dict.fromkeys(max(deepest // x, _min_depth(dtype)) for x in (1, 2))

    def programs(block: tuple[int, int]) -> int:
        return batch * ceil_div(m, block[0]) * ceil_div(n, block[1])

    def config(block: tuple[int, int], depth: int, stages: int) -> Config:
        warps = block[0] * block[1] // _USUAL_ACCUMULATORS // platform.subgroup_size
        splits = min(wanted // programs(block), k // _MIN_SPLIT_DEPTH)
        return {
            "block_m": block[0],
            "block_n": block[1],
            "block_k": depth,
            "num_warps": max(warps, 4 if max(block) >= _SMALL_BLOCK else 2),
            "num_stages": stages,
            "split_k": splits if splits >= _MIN_SPLITS else 1,
        }

    ordered = sorted(blocks, key=lambda block: programs(block) < wanted and max(block) > _SMALL_BLOCK)
    for candidate in itertools.starmap(config, itertools.product(ordered, depths, (3, 2))):
        if shared_bytes(fusion, dtype, candidate) <= platform.shared_memory_bytes:
            yield candidate
    # A single stage keeps only the two blocks that are being multiplied, so it fits any card.
    yield config((MIN_BLOCK, MIN_BLOCK), _min_depth(dtype), 1)
