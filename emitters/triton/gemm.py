"""Matrix products on GPUs.

    for each program (a split of k, a batch, and a block of the results):
        for each block of k:
            total += lhs block @ rhs block      the prologues run here
        store the total                         the epilogue runs here

With split-K the totals go to workspace, and a second kernel adds them in order and runs the epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from ...hlo.decisions import Match, Refusal
from ...hlo.dtypes import DType
from ...hlo.index import Index, Var, digits
from ...hlo.ir import Instruction
from ...hlo.reads import DotAxes, dot_axes, dot_sizes
from ...platforms.platform import Feature, Platform
from ..bodies.types import convert
from ..fold import dot_accumulator
from ..fusion import Fusion
from ..kernel.builder import Carry
from ..kernel.indexed import Part, ceil_div
from ..kernel.ir import Value
from ..template import Config, Declined, Launch, Template
from .blocks import BlockBuilder, Range, all_of
from .gemm_tiles import USUAL_BLOCK, check_config, gemm_configs, input_precision, operand_type

#: Up to this depth, or this many multiplies in each batch, even the smallest block is mostly padding.
_SHALLOW, _TINY = 4, 512
#: Results in a program of the kernel that adds up the splits: a 16-byte load or two for each thread.
_FINISHED_AT_ONCE = 1024

#: Takes (builder, offset in the results, totals, mask).
_Store = Callable[[BlockBuilder, Index, Value, Value | None], None]


def _operand_type(fusion: Fusion) -> DType:
    dtype = operand_type(fusion.hero, fusion.platform)
    assert dtype is not None, "`match` declines such a dot"
    return dtype


class TritonGemm(Template):
    name = "gemm"
    emitter = "triton"
    keys = ("block_m", "block_n", "block_k", "num_warps", "num_stages", "split_k")

    def match(self, node: Instruction, platform: Platform) -> Match | Refusal | None:
        if node.opcode != "dot" or not platform.is_gpu:
            return None
        _, m, n, k = dot_sizes(node)
        if not platform.has(Feature.TRITON_GEMM):
            return Declined(self.name, f"the feature {Feature.TRITON_GEMM.label} is off")
        if operand_type(node, platform) is None:
            lhs, rhs = (x.dtype for x in node.operands)
            return Declined(self.name, f"Triton has no fast product of {lhs} and {rhs} into {node.dtype}")
        if k <= _SHALLOW or m * n * k <= _TINY:
            return Declined(self.name, f"a product of {m}x{k} and {k}x{n} is too small to tile")
        if min(m, n) == 1:
            return Declined(self.name, "a matrix-vector product reads each element once, as a reduction does")
        return Match(self.name, self.emitter, (ceil_div(n, USUAL_BLOCK), ceil_div(m, USUAL_BLOCK)))

    def configs(self, fusion: Fusion) -> Iterator[Config]:
        return gemm_configs(fusion, _operand_type(fusion))

    def build(self, launch: Launch, config: Config) -> None:
        check_config(config, _operand_type(launch.fusion), launch.platform)
        _Product(launch, config).build()


class _Product:
    def __init__(self, launch: Launch, config: Config) -> None:
        self.launch, self.dot = launch, launch.fusion.hero
        self.dtype, self.accumulator = _operand_type(launch.fusion), dot_accumulator(self.dot)
        self.batch, self.m, self.n, self.k = dot_sizes(self.dot)
        self.block_m, self.block_n, self.block_k = config["block_m"], config["block_n"], config["block_k"]
        # A select in the main loop would send the operands through registers, so a last, shorter block
        # stays in the loop only if masked loads alone fill it with zeros.
        self.peels = self.k % self.block_k > 0 and not all(map(self._load_fills, dot_axes(self.dot)))
        steps = self.k // self.block_k if self.peels else ceil_div(self.k, self.block_k)
        self.steps = Part(steps, max(1, ceil_div(steps, config["split_k"])))
        self.splits = max(1, self.steps.count)

    def _load_fills(self, axes: DotAxes) -> bool:
        batch, free, k = Var("batch", self.batch), Var("free", axes.size(axes.free)), Var("k", self.k)
        found = self.launch.reader(axes.operand).view(axes.offset(batch.index, free.index, k.index))
        return found is not None and k in found[1].variables

    def build(self) -> None:
        launch, writer, count = self.launch, self.launch.writer(), self.dot.array.size

        def finish(b: BlockBuilder, offset: Index, total: Value, mask: Value | None) -> None:
            writer.store(b, offset, [[convert(total, self.accumulator, self.dot.dtype)]], mask)

        if self.splits == 1:
            self._multiply(finish)
            return
        partials = launch.workspace(self.accumulator, self.splits * count)
        self._multiply(lambda b, offset, total, mask: b.store(partials, offset, total, mask))
        with launch.kernel(ceil_div(count, _FINISHED_AT_ONCE), BlockBuilder) as b:
            offset, mask = b.span(b.task * _FINISHED_AT_ONCE, (_FINISHED_AT_ONCE,), count)
            carry = Carry([b.load(partials, offset, mask)])
            with b.loop(1, self.splits, carry) as split:
                carry.values = [carry.values[0] + b.load(partials, split * count + offset, mask)]
            finish(b, offset, carry.values[0], mask)

    def _multiply(self, store: _Store) -> None:
        """Each split's results are stored after those of the split before it."""
        counts = self.splits, self.batch, ceil_div(self.m, self.block_m), ceil_div(self.n, self.block_n)
        with self.launch.kernel(math.prod(counts), BlockBuilder) as b:
            split, batch, down, across = digits(b.task, counts)
            rows = b.span(down * self.block_m, (self.block_m, 1), self.m)
            columns = b.span(across * self.block_n, (1, self.block_n), self.n)
            carry = Carry([b.splat(b.const(self.accumulator, 0), (self.block_m, self.block_n))])
            for step, _ in b.sweep(Part(self.steps.size, self.steps.length, split), 1, carry):
                carry.values = [self._step(b, batch, rows, columns, step, carry.values[0])]
            (total,) = carry.values
            if self.peels:
                is_last = b.value(split).eq(self.splits - 1)
                total = self._step(b, batch, rows, columns, Index(self.steps.size), total, is_last)
            offset = ((split * self.batch + batch) * self.m + rows.at) * self.n + columns.at
            store(b, offset, total, all_of([rows.inside, columns.inside]))

    def _step(
        self,
        b: BlockBuilder,
        batch: Index,
        rows: Range,
        columns: Range,
        step: Index,
        total: Value,
        takes_tail: Value | None = None,
    ) -> Value:
        """Adds one block of k. In a peeled tail, zeros are filled in after the prologue."""
        lhs, rhs = dot_axes(self.dot)
        blocks = []
        for axes, free, along, shape in (
            (lhs, rows, (1, self.block_k), (self.block_m, self.block_k)),
            (rhs, columns, (self.block_k, 1), (self.block_k, self.block_n)),
        ):
            depth = b.span(step * self.block_k, along, self.k)
            offset, mask = axes.offset(batch, free.at, depth.at), all_of([free.inside, depth.inside])
            loaded = self.launch.reader(axes.operand).load(b, offset, mask)
            block = convert(loaded, axes.operand.dtype, self.dtype)
            if takes_tail is not None:
                assert depth.inside is not None
                block = (depth.inside & takes_tail).select(block, 0)
            blocks.append(b.splat(block, shape))
        return b.dot(blocks[0], blocks[1], total, input_precision(self.dot, b.platform))
