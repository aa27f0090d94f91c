"""Large reductions that rows cannot share out: over a major axis, or of too few rows.

The reduced axis is split into chunks, by the shape alone. One kernel folds each chunk into workspace,
and a second merges the chunks in order and runs the epilogue. Siblings share the sweep.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...hlo.decisions import Match, Refusal
from ...hlo.index import Index, digits
from ...hlo.ir import Instruction
from ...hlo.reads import dot_sizes, result_dims, step_count
from ...hlo.sites import element_count
from ...platforms.platform import Platform
from ..elements import Elements, Stages
from ..fold import Fold, accumulators, can_split
from ..fusion import Fusion
from ..kernel.builder import Carry
from ..kernel.indexed import KernelBuilder, Part, ceil_div, round_up
from ..kernel.ir import Buffer, Value
from ..template import Config, Declined, Launch, Template
from .nest import TASK_NS, build_map
from .packing import each_subpart

#: Elements below which one thread's plain loop is as fast.
_MIN_ELEMENTS = 1 << 15
#: The fewest steps that repay a second kernel, and the fewest kept elements that fill a vector.
_MIN_STEPS, _MIN_WIDTH = 32, 4
#: Rows that are folded in registers between a load and a store of the partial results.
_ROWS_AT_ONCE = 8
#: Kept elements in a task: their partial results stay in the first-level cache.
_MAX_WIDTH = 2048
#: Tasks to aim at on the host. It is a constant, so that results do not depend on the thread count.
_TASKS = 64


def _kept_width(node: Instruction) -> int:
    """How many elements lie side by side after the last reduced axis."""
    if node.opcode == "dot":
        return 1
    dims = node.operands[0].dims
    last = max((axis for axis in node.ints("dimensions") if dims[axis] > 1), default=-1)
    return math.prod(dims[last + 1 :])


class Columns(Template):
    name = "columns"
    keys = ("chunks",)

    def match(self, node: Instruction, platform: Platform) -> Match | Refusal | None:
        if node.opcode != "reduce" and not (node.opcode == "dot" and dot_sizes(node)[1:3] == (1, 1)):
            return None
        count, steps, width = element_count(node), step_count(node), _kept_width(node)
        few_rows = count // width < platform.parallel_tasks
        if width >= _MIN_WIDTH:
            wanted = steps * width > _MIN_ELEMENTS or (few_rows and count * steps > _MIN_ELEMENTS)
        else:
            wanted = few_rows and steps > 2 * _MIN_ELEMENTS
        if not wanted or steps < _MIN_STEPS:
            return None
        if not can_split(node):
            return Declined(self.name, "the reducer may depend on the order of the elements")
        signature = node.opcode, node.operands[0].dims, node.ints("dimensions"), count, steps
        return Match(self.name, self.emitter, (1,) * len(node.operands), signature=signature)

    def configs(self, fusion: Fusion) -> Iterator[Config]:
        hero, platform = fusion.hero, fusion.platform
        count, steps, width = element_count(hero), step_count(hero), _kept_width(hero)
        if platform.is_gpu:
            best = min(ceil_div(64 * platform.parallel_tasks, count), math.isqrt(steps))
        else:
            blocks = count // width * ceil_div(width, _MAX_WIDTH) if width >= _MIN_WIDTH else count
            worth = int(count * steps * 4 / platform.roofline.cache_bytes_per_ns / TASK_NS)
            best = min(ceil_div(min(_TASKS, worth), blocks), steps // _MIN_STEPS)
        for chunks in dict.fromkeys(max(1, x) for x in (best, best // 4, best * 4)):
            yield {"chunks": chunks}

    def build(self, launch: Launch, config: Config) -> None:
        heroes, platform = list(launch.fusion.heroes), launch.platform
        count, steps, width = element_count(heroes[0]), step_count(heroes[0]), _kept_width(heroes[0])
        across = width >= _MIN_WIDTH and not platform.is_gpu
        multiple = _ROWS_AT_ONCE if across else platform.lanes() * 4
        length = round_up(ceil_div(steps, config["chunks"]), multiple)
        chunks = ceil_div(steps, length)
        partials = [[launch.workspace(t, chunks * count) for t in accumulators(hero)] for hero in heroes]
        if across:
            _fold_across(launch, partials, count, width, Part(steps, length))
        else:
            _fold_along(launch, partials, count, Part(steps, length))
        writer = launch.writer()

        def finish(b: KernelBuilder, offset: Index) -> None:
            results = []
            for fold, buffers in zip(_folds(launch.elements(b), heroes), partials, strict=True):
                carry = Carry([b.load(buffer, offset) for buffer in buffers])
                if chunks > 1:
                    with b.loop(1, chunks, carry) as chunk:
                        carry.values = fold.merge(
                            carry.values, [b.load(x, chunk * count + offset) for x in buffers]
                        )
                results.append(fold.finish(carry.values))
            writer.store(b, offset, results)

        build_map(launch, result_dims(heroes[0]), chunks / 8, finish)


def _folds(elements: Elements, heroes: Sequence[Instruction]) -> list[Fold]:
    return [elements.run(elements.fold(hero)) for hero in heroes]


def _store(b: KernelBuilder, buffers: Sequence[Buffer], offset: Index, values: Sequence[Value]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        b.store(buffer, offset, value)


def _fold_along(launch: Launch, partials: list[list[Buffer]], count: int, steps: Part) -> None:
    """A task folds one chunk of one result, with vectors along the reduced axis."""
    with launch.kernel(steps.count * count) as b:
        elements = launch.elements(b, Stages(1 if b.platform.is_gpu else b.platform.lanes() * 4))
        chunk, offset = digits(b.task, (steps.count, count))
        whole, rest = divmod(steps.size, steps.length)
        for first, chunks, length in (0, whole, steps.length), (whole, bool(rest), rest):
            if not chunks:
                continue
            with b.narrowed(chunk, first, chunks) as number:
                for fold, buffers in zip(_folds(elements, list(launch.fusion.heroes)), partials, strict=True):
                    start = (number + first) * steps.length
                    values = elements.run(elements.accumulate(fold, offset, (), Part(length, length), start))
                    _store(b, buffers, b.task, values)


def _fold_across(launch: Launch, partials: list[list[Buffer]], count: int, width: int, steps: Part) -> None:
    """A task folds one chunk of a block of results, with vectors across them, reading memory in order."""
    lanes = 2 * launch.platform.lanes()
    block = round_up(ceil_div(width, ceil_div(width, _MAX_WIDTH)), lanes)
    counts = count // width, steps.count, ceil_div(width, block)
    with launch.kernel(math.prod(counts)) as b:
        elements = launch.elements(b)
        folds = _folds(elements, list(launch.fusion.heroes))
        outer, chunk, number = digits(b.task, counts)
        columns, flat = Part(width, block, number), [buffer for buffers in partials for buffer in buffers]
        for start, length in b.sweep(columns, lanes):
            offset = chunk * count + outer * width + start + b.lane(length)
            _store(b, flat, offset, [value for fold in folds for value in fold.start()])
        for rows in each_subpart(b, Part(steps.size, steps.length, chunk), _ROWS_AT_ONCE):
            for start, length in b.sweep(columns, lanes):
                offset = outer * width + start + b.lane(length)
                carry = Carry([b.load(buffer, chunk * count + offset) for buffer in flat])
                for step, _ in b.sweep(Part(steps.size, _ROWS_AT_ONCE, rows), 1, carry):
                    values = iter(carry.values)
                    carry.values = [
                        value
                        for fold in folds
                        for value in elements.run(
                            elements.step(fold, [next(values) for _ in fold.dtypes], offset, step)
                        )
                    ]
                _store(b, flat, chunk * count + offset, carry.values)
