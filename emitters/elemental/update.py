"""In-place updates: dynamic-update-slice and scatter. The output buffer starts as the operand."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from ...hlo.decisions import Match, Refusal
from ...hlo.dtypes import F32, F64, PRED, S32, S64, U32, U64
from ...hlo.index import ZERO, Index, Var, digits, flatten, lookup
from ...hlo.ir import Instruction
from ...hlo.reads import index_vector_offsets, update_offset
from ...hlo.reducers import monoids
from ...hlo.sites import Site, offset_in
from ...platforms.platform import Platform
from ..bodies.types import from_memory
from ..elements import Elements
from ..fold import call_reducer
from ..fusion import Fusion
from ..kernel.indexed import KernelBuilder, Part, ceil_div, round_up
from ..kernel.ir import Value
from ..template import Config, Launch, Template
from .nest import TASK_NS
from .rows import build_rows, nest_configs
from .shaping import Shape, shape_loops

_ATOMIC_TYPES = (F32, F64, S32, U32, S64, U64)
#: Each task of a scatter reads all the indices again, so it must own at least this many elements a window.
_MIN_OWNED = 16
#: Nanoseconds to find where an update goes, and to apply one of its elements.
_INDEX_NS, _ELEMENT_NS = 2, 0.2


@functools.lru_cache(maxsize=1)
def _slice_shape(fusion: Fusion) -> Shape:
    update = fusion.hero.operands[1]

    def seeder(loops: tuple[Var, ...]) -> tuple[list[tuple[Instruction, Site]], list[Index]]:
        return [(update, Site(offset_in(loops), loops))], [update_offset(fusion.hero, offset_in(loops))]

    return shape_loops(fusion, update.dims, seeder)


class Update(Template):
    name = "update"
    keys = ("lanes", "task_size")

    def match(self, node: Instruction, platform: Platform) -> Match | Refusal | None:
        if node.opcode not in ("dynamic-update-slice", "scatter"):
            return None
        targets = len(node.operands) // 2 if node.opcode == "scatter" else 1
        return Match(self.name, self.emitter, (1,) * len(node.operands), in_place=targets)

    def configs(self, fusion: Fusion) -> Iterator[Config]:
        if fusion.hero.opcode != "scatter":
            return nest_configs(_slice_shape(fusion))
        lanes = fusion.platform.lanes()
        return iter([{"lanes": 1}] if fusion.platform.is_gpu else [{"lanes": lanes * k} for k in (2, 1, 4)])

    def build(self, launch: Launch, config: Config) -> None:
        hero = launch.fusion.hero
        if hero.opcode == "scatter":
            _Scatter(launch, 1 if launch.platform.is_gpu else config["lanes"]).build()
            return

        def store(elements: Elements, offset: Index, count: int) -> None:
            if count == hero.operands[1].array.size:
                target = update_offset(hero, offset)
                elements.run(elements.bind_lookups(target))
                launch.store(elements.b, 0, target, elements.value(hero.operands[1], offset))

        build_rows(launch, _slice_shape(launch.fusion), config, store)


class _Scatter:
    """Tasks own disjoint outputs, and each applies its updates in order, so duplicates have one answer.
    GPUs add with atomics where they can."""

    def __init__(self, launch: Launch, lanes: int) -> None:
        self.launch, self.lanes, self.node = launch, lanes, launch.fusion.hero
        node, count = self.node, len(launch.outputs)
        self.indices, self.updates = node.operands[count], node.operands[count + 1 :]
        self.dims, self.target_dims = self.updates[0].dims, node.operands[0].dims
        self.scattered, self.vector_axis = (
            node.ints("scatter_dims_to_operand_dims"),
            node.attrs["index_vector_dim"],
        )
        dropped = (*node.ints("inserted_window_dims"), *node.ints("input_batching_dims"))
        windowed = [axis for axis in range(len(self.target_dims)) if axis not in dropped]
        #: For each axis of the updates that runs within a window or along a batch, its axis in the target.
        self.window = dict(zip(node.ints("update_window_dims"), windowed, strict=True))
        self.positions = [axis for axis in range(len(self.dims)) if axis not in self.window]
        pairs = zip(node.ints("scatter_indices_batching_dims"), node.ints("input_batching_dims"), strict=True)
        self.batch = {self.positions[k - (k > self.vector_axis)]: axis for k, axis in pairs}
        self.extents = {axis: self.dims[k] for k, axis in self.window.items()}
        adds = monoids(node.attrs["to_apply"]) == ("add",) and self.updates[0].dtype in _ATOMIC_TYPES
        self.atomic = launch.platform.is_gpu and adds

    def _independent(self, axis: int) -> bool:
        """Whether updates that differ along this axis can never meet."""
        if axis in self.window:
            return self.atomic or self.window[axis] not in self.scattered
        points = all(self.extents.get(target, 1) == 1 for target in self.scattered)
        return self.atomic or axis in self.batch or (points and self.node.attrs.get("unique_indices", False))

    def _lengths(self, order: Sequence[int], vector_axis: int | None) -> list[int]:
        """How much of each axis a task takes."""
        platform = self.launch.platform
        if platform.is_gpu:
            return [1 if self._independent(axis) else self.dims[axis] for axis in order]
        window = math.prod(self.extents.values())
        total_ns = math.prod(self.dims) * (_INDEX_NS / window + _ELEMENT_NS)
        wanted, lengths = min(int(total_ns / TASK_NS), 4 * platform.threads), []
        for axis in order:
            size, parts = self.dims[axis], 1
            if self._independent(axis) and platform.threads > 1:
                most = min(platform.threads, window // _MIN_OWNED) if axis in self.window else size
                parts = max(1, min(wanted, most, size))
                window //= parts if axis in self.window else 1
            wanted //= parts
            lengths.append(round_up(ceil_div(size, parts), self.lanes if axis == vector_axis else 1))
        return lengths

    def build(self) -> None:
        order = [*self.positions, *self.window]
        vector_axis = next((axis for axis in reversed(self.window) if self.dims[axis] > 1), None)
        order.sort(key=lambda axis: axis == vector_axis)
        lengths = self._lengths(order, vector_axis)
        counts = [ceil_div(self.dims[axis], length) for axis, length in zip(order, lengths, strict=True)]
        with self.launch.kernel(math.prod(counts)) as b:
            numbers, elements = digits(b.task, counts), self.launch.elements(b)

            def enter(at: dict[int, Index]) -> None:
                with ExitStack() as scopes:
                    if len(at) == len(self.positions):
                        scopes.enter_context(b.when(self._in_bounds(elements, at)))
                    if (k := len(at)) == len(order):
                        self._apply(b, elements, at)
                        return
                    part = Part(self.dims[order[k]], lengths[k], numbers[k])
                    for start, lanes in b.sweep(part, self.lanes if order[k] == vector_axis else 1):
                        enter({**at, order[k]: start + b.lane(lanes)})

            enter({})

    def _starts(self, at: dict[int, Index]) -> Iterator[tuple[int, Index, int]]:
        """(the target's axis, the offset of its start in the indices, the greatest start that fits)."""
        offsets = index_vector_offsets(self.indices, self.vector_axis, [at[axis] for axis in self.positions])
        for axis, offset in zip(self.scattered, offsets, strict=True):
            yield axis, offset, self.target_dims[axis] - self.extents.get(axis, 1)

    def _in_bounds(self, elements: Elements, at: dict[int, Index]) -> Value:
        inside = elements.b.const(PRED, 1)
        for _, offset, last in self._starts(at):
            start = elements.value(self.indices, offset)
            inside = (start >= 0) & inside
            if last < start.dtype.max:
                inside = (start <= last) & inside
        return inside

    def _apply(self, b: KernelBuilder, elements: Elements, at: dict[int, Index]) -> None:
        launch, target = self.launch, [ZERO] * len(self.target_dims)
        for axis, target_axis in (*self.window.items(), *self.batch.items()):
            target[target_axis] = at[axis]
        for axis, offset, last in self._starts(at):
            target[axis] += lookup(self.indices, offset, last + 1)
        place = flatten(target, self.target_dims)
        elements.run(elements.bind_lookups(place))
        offset = flatten([at[axis] for axis in range(len(self.dims))], self.dims)
        new = [elements.value(update, offset) for update in self.updates]
        if self.atomic:
            b.atomic_add(launch.outputs[0], place, new[0])
            return
        old = [
            from_memory(b.load(out, place), x.dtype)
            for out, x in zip(launch.outputs, self.updates, strict=True)
        ]
        for k, value in enumerate(call_reducer(b, self.node.attrs["to_apply"], [*old, *new])):
            launch.store(b, k, place, value)
