"""Matrix products on the host.

    for each task (a block of the results, and a split of k):
        for each block of k:
            pack the block of columns into panels            the rhs's prologue runs here
            for each group of rows:
                pack the group                               the lhs's prologue runs here
                for each strip and panel: the register tile
                after the last block of k, finish the group  the epilogue runs here

An operand that is read only once or twice is not packed: the register tile then reads through its prologue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from ...hlo.decisions import Match, Refusal
from ...hlo.errors import InputError
from ...hlo.index import Index, digits
from ...hlo.ir import Instruction
from ...hlo.reads import dot_axes, dot_sizes
from ...platforms.platform import Platform
from ..bodies.types import convert
from ..fold import dot_accumulator, multiply_add
from ..fusion import Fusion
from ..kernel.builder import Carry
from ..kernel.indexed import KernelBuilder, Part, ceil_div, round_up
from ..kernel.ir import Buffer, Value
from ..template import Config, Declined, Launch, Template
from .gemm_tiles import Problem, Side, gemm_configs, task_ns
from .nest import build_map, task_size
from .packing import SQUARE, Load, Place, each_subpart, pack, pack_transposed

#: Products of up to this depth, or this many multiplies in all, are cheaper as a loop that fuses freely.
_SHALLOW, _TINY = 4, 2048
#: The usual side of a task's block, by which fusion prices a prologue whatever the thread count.
_USUAL_BLOCK = 256
#: Accumulators beyond which a register tile is only spills.
_MAX_TILE = 1024
#: Elements added to a packed row, so that rows do not all fall into one set of the cache.
_SKEW = 16


class Gemm(Template):
    name = "gemm"
    keys = ("tile_m", "tile_n", "block_m", "block_n", "block_k", "split_k")

    def match(self, node: Instruction, platform: Platform) -> Match | Refusal | None:
        if node.opcode != "dot" or platform.is_gpu:
            return None
        batch, m, n, k = dot_sizes(node)
        if k <= _SHALLOW or batch * m * n * k <= _TINY:
            return Declined(self.name, f"a product of {m}x{k} and {k}x{n} is too small to tile")
        large = dot_axes(node)[m == 1]
        minor = max((axis for axis, size in enumerate(large.operand.dims) if size > 1), default=0)
        if m * n == 1 or (min(m, n) == 1 and minor not in large.free):
            return Declined(self.name, "a matrix-vector product reads each row once, as a reduction does")
        rereads = ceil_div(n, _USUAL_BLOCK), ceil_div(m, _USUAL_BLOCK)
        return Match(self.name, self.emitter, rereads, needs_minor_axis=True)

    def configs(self, fusion: Fusion) -> Iterator[Config]:
        return gemm_configs(Problem.of(fusion))

    def build(self, launch: Launch, config: Config) -> None:
        if config["tile_m"] * config["tile_n"] > _MAX_TILE:
            raise InputError(f"tile_m x tile_n must be at most {_MAX_TILE}, as the tile lives in registers")
        _Product(launch, config).build()


class _Product:
    def __init__(self, launch: Launch, config: Config) -> None:
        self.launch, self.dot, self.dtype = launch, launch.fusion.hero, dot_accumulator(launch.fusion.hero)
        self.p = p = Problem.of(launch.fusion)
        self.tile_m, self.tile_n = min(config["tile_m"], p.rows.size), config["tile_n"]
        # Blocks are whole tiles and whole transposed squares, and no larger than the problem.
        self.block_m = round_up(min(config["block_m"], p.rows.size), math.lcm(self.tile_m, SQUARE))
        self.block_n = round_up(min(config["block_n"], p.columns.size), math.lcm(self.tile_n, SQUARE))
        split = ceil_div(p.depth, config["split_k"])
        self.block_k = round_up(ceil_div(split, ceil_div(split, config["block_k"])), SQUARE)
        self.splits = Part(p.depth, round_up(split, self.block_k))
        self.group = math.gcd(self.block_m, p.strip_group(self.tile_m))
        self.packs_rows, self.packs_columns = p.packs_rows(self.tile_n), p.packs_columns(self.tile_m)

    def build(self) -> None:
        launch, p, writer = self.launch, self.p, self.launch.writer()
        count, splits = self.dot.array.size, self.splits.count

        def finish(b: KernelBuilder, offset: Index, total: Value) -> None:
            writer.store(b, offset, [[convert(total, self.dtype, self.dot.dtype)]])

        if splits == 1:
            self._multiply(lambda b, _, offset, total: finish(b, offset, total))
            return
        partials = launch.workspace(self.dtype, splits * count)
        self._multiply(lambda b, split, offset, total: b.store(partials, split * count + offset, total))

        def add_up(b: KernelBuilder, offset: Index) -> None:
            carry = Carry([b.load(partials, offset)])
            with b.loop(1, splits, carry) as split:
                carry.values = [carry.values[0] + b.load(partials, split * count + offset)]
            finish(b, offset, carry.values[0])

        build_map(launch, dot_sizes(self.dot)[:3], splits / p.lanes, add_up)

    def _multiply(self, store: Callable[[KernelBuilder, Index, Index, Value], None]) -> None:
        p = self.p
        m, n = p.rows.size, p.columns.size
        blocks = ceil_div(n, self.block_n), ceil_div(m, self.block_m)
        batches = 1
        if blocks == (1, 1):
            batches = task_size(p.platform, p.batch, p.batch * task_ns(p, m, n, self.splits.length))
        counts = self.splits.count, ceil_div(p.batch, batches), *blocks
        with self.launch.kernel(math.prod(counts)) as b:
            split, batch_part, across, down = digits(b.task, counts)
            rows, columns = Part(m, self.block_m, down), Part(n, self.block_n, across)
            for batch, _ in b.sweep(Part(p.batch, batches, batch_part), 1):

                def store_at(i: Index, j: Index, total: Value, batch: Index = batch) -> None:
                    offset = (batch * n + j) * m + i if p.swapped else (batch * m + i) * n + j
                    store(b, split, offset, total)

                self._block(b, batch, rows, columns, Part(p.depth, self.splits.length, split), store_at)

    def _loader(self, b: KernelBuilder, side: Side, batch: Index) -> Load:
        """Gives an operand's element at (free index, k), in the accumulator's type."""
        operand, reader = side.axes.operand, self.launch.reader(side.axes.operand)
        return lambda free, k: convert(
            reader.load(b, side.axes.offset(batch, free, k)), operand.dtype, self.dtype
        )

    def _block(
        self,
        b: KernelBuilder,
        batch: Index,
        rows: Part,
        columns: Part,
        split: Part,
        store: Callable[[Index, Index, Value], None],
    ) -> None:
        p, one_pass = self.p, self.block_k >= split.length
        load_row, load_column = self._loader(b, p.rows, batch), self._loader(b, p.columns, batch)
        pitch = self.block_n + _SKEW
        sums = b.scratch(self.dtype, (self.group if one_pass else self.block_m) * pitch)
        for number in each_subpart(b, split, self.block_k):
            depth = Part(p.depth, self.block_k, number)
            is_first = b.value(depth.start - split.start).eq(0)
            is_last = (b.value(depth.start - split.start) >= split.length - self.block_k) | (
                b.value(number).eq(depth.count - 1)
            )
            column = (
                self._packed_columns(b, load_column, columns, depth) if self.packs_columns else load_column
            )
            for group_number in each_subpart(b, rows, self.group):
                group = Part(rows.size, self.group, group_number)
                row = self._packed_rows(b, load_row, group, depth) if self.packs_rows else load_row
                origin = (group if one_pass else rows).start * pitch + columns.start

                def place(i: Index, j: Index, origin: Index = origin) -> Index:
                    return i * pitch + j - origin

                self._tiles(
                    b, row, column, group, columns, depth, sums, place, None if one_pass else is_first
                )
                with b.when(is_last.like(1) if one_pass else is_last):
                    for i, _ in b.sweep(group, 1):
                        for start, lanes in b.sweep(columns, math.gcd(self.block_n, 2 * p.lanes)):
                            j = start + b.lane(lanes)
                            store(i, j, b.load(sums, place(i, j)))

    def _packed_columns(self, b: KernelBuilder, load: Load, columns: Part, depth: Part) -> Load:
        width, panel = self.tile_n, self.tile_n * self.block_k
        packed = b.scratch(self.dtype, self.block_k * self.block_n)

        def place(k: Index, j: Index) -> Index:
            return j // width * panel + k * width + j % width

        if self.p.columns.along_k:
            pack_transposed(b, lambda k, j: load(j, k), depth, columns, packed, place)
        else:
            pack(b, lambda k, j: load(j, k), depth, columns, packed, place, width)
        return lambda j, k: b.load(packed, place(k - depth.start, j - columns.start))

    def _packed_rows(self, b: KernelBuilder, load: Load, group: Part, depth: Part) -> Load:
        pitch = self.block_k + _SKEW
        packed = b.scratch(self.dtype, self.group * pitch)

        def place(i: Index, k: Index) -> Index:
            return i * pitch + k

        if self.p.rows.along_free:
            pack_transposed(b, load, group, depth, packed, place)
        else:
            pack(b, load, group, depth, packed, place, math.gcd(self.block_k, 2 * self.p.lanes))
        return lambda i, k: b.load(packed, place(i - group.start, k - depth.start))

    def _tiles(
        self,
        b: KernelBuilder,
        row: Load,
        column: Load,
        rows: Part,
        columns: Part,
        depth: Part,
        sums: Buffer,
        place: Place,
        is_first: Value | None,
    ) -> None:
        """Adds one block of k to the sums, a register tile at a time."""
        if self.packs_columns:
            # Lanes past the edge multiply whatever the panel held, and are never stored.
            step = self.tile_n if columns.size >= 8 * self.tile_n else math.gcd(self.tile_n, self.p.lanes)
            columns = Part(round_up(columns.size, step), columns.length, columns.number)
        unroll = math.gcd(4 if self.packs_columns else 2, depth.size)
        for i, height in b.sweep(rows, self.tile_m):
            for start, width in b.sweep(columns, self.tile_n):
                j, zero = (
                    start + b.lane(width),
                    b.splat(b.const(self.dtype, 0), (width,) if width > 1 else ()),
                )
                carry = Carry([zero] * height)
                if is_first is not None:
                    carry.values = [
                        is_first.select(zero, b.load(sums, place(i + r, j))) for r in range(height)
                    ]
                for first, _ in b.sweep(depth, unroll, carry):
                    for k in range(unroll):
                        vector = column(j, first + k)
                        carry.values = [
                            multiply_add(row(i + r, first + k), vector, total)
                            for r, total in enumerate(carry.values)
                        ]
                for r, total in enumerate(carry.values):
                    b.store(sums, place(i + r, j), total)
