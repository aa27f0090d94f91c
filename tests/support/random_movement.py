"""Recipes for random modules: ops that move data. Each takes a `Graph`."""

import math

from hlofuse.hlo.dtypes import PRED, S8, S16, S32, S64, U8, U32

from .random_arithmetic import combine, combiner, summable
from .random_graph import Value, braced, require, tuple_type

_INDEX_TYPES = [S32] * 6 + [S64, U32, S16, S8, U8]


def _factorised(g, size):
    """Random dimensions with this product."""
    if size == 0:
        return g.rng.sample([0, g.rng.randint(1, 4)], 2)
    dims = []
    for _ in range(g.rng.randint(0, 3)):
        dims.append(g.rng.choice([d for d in range(1, min(size, 130) + 1) if size % d == 0]))
        size //= dims[-1]
    dims += [size] if size > 1 or g.chance(0.5) else []
    return g.rng.sample(dims, len(dims))


def reshape(g, x):
    first = g.rng.randint(0, x.rank) if g.chance(0.6) else 0
    last = g.rng.randint(first, x.rank) if first else x.rank
    dims = (*x.dims[:first], *_factorised(g, math.prod(x.dims[first:last])), *x.dims[last:])
    return g.emit("reshape", [x], dims=dims)


def transpose(g, x):
    require(x.rank >= 2)
    return g.transpose(x, g.some_axes(x.rank, x.rank))


def broadcast(g, x):
    rank = x.rank + g.rng.choice([1, 1, 2])
    axes = sorted(g.rng.sample(range(rank), x.rank))
    return g.broadcast(
        x, [x.dims[axes.index(a)] if a in axes else g.some_length() for a in range(rank)], axes
    )


def reverse(g, x):
    return g.emit("reverse", [x], f"dimensions={braced(g.some_axes(x.rank, 1))}")


def _slice(g, x, ranges):
    text = braced(f"[{r.start}:{r.stop}:{r.step}]" for r in ranges)
    return g.emit("slice", [x], f"slice={text}", dims=map(len, ranges))


def strided_slice(g, x):
    ranges = [range(size) for size in x.dims]
    for axis in g.some_axes(x.rank, 1, 2):
        size = x.dims[axis]
        start = g.rng.randint(0, size // 2)
        stop = g.rng.choice([size, g.rng.randint(min(size, start + 1), size)])
        ranges[axis] = range(start, stop, g.rng.choice([1, 1, 1, 2, 2, 3, 5]))
    return _slice(g, x, ranges)


def pad(g, x):
    padding, dims = ["0_0_0"] * x.rank, list(x.dims)
    for axis in g.some_axes(x.rank, 1, 2):
        low, high = (g.rng.choice([-2, -1, 0, 0, 1, 1, 2, 3, 8, 17]) for _ in range(2))
        interior = g.rng.choice([0, 0, 0, 1, 2])
        spread = dims[axis] + max(dims[axis] - 1, 0) * interior
        require(spread + min(low, 0) + min(high, 0) >= 0)
        padding[axis], dims[axis] = f"{low}_{high}_{interior}", spread + low + high
    fill = g.constant(x.dtype, g.rng.randint(0, 1)) if g.chance(0.6) else g.operand(x.dtype, ())
    return g.emit("pad", [x, fill], f"padding={'x'.join(padding)}", dims=dims, bound=max(x.bound, fill.bound))


def _concatenate(g, parts, axis):
    dims = list(parts[0].dims)
    dims[axis] = sum(part.dims[axis] for part in parts)
    facts = {"bound": max(part.bound for part in parts), "error": max(part.error for part in parts)}
    return g.emit("concatenate", parts, f"dimensions={{{axis}}}", dims=dims, **facts)


def concatenate(g, x):
    (axis,), parts = g.some_axes(x.rank, 1, 1), [x]
    for _ in range(g.rng.choice([0, 1, 1, 1, 2, 4])):
        dims = list(x.dims)
        dims[axis] = g.rng.choice([dims[axis], g.some_length(), 1, 3])
        parts.append(g.operand(x.dtype, dims, exact=False))
    return _concatenate(g, g.rng.sample(parts, len(parts)), axis)


def _part(g, x, axis, start, stop):
    return _slice(g, x, [range(start, stop) if a == axis else range(size) for a, size in enumerate(x.dims)])


def roll(g, x):
    (axis,) = g.some_axes(x.rank, 1, 1)
    cut = g.rng.randint(0, x.dims[axis])
    return _concatenate(g, [_part(g, x, axis, cut, x.dims[axis]), _part(g, x, axis, 0, cut)], axis)


def stencil(g, x):
    (axis,) = g.some_axes(x.rank, 1, 1)
    size, shift = x.dims[axis], g.rng.randint(1, 2)
    require(size > shift and x.dtype is not PRED)
    return combine(g, "subtract", _part(g, x, axis, shift, size), _part(g, x, axis, 0, size - shift))


def bitcast(g, x):
    require(x.dtype.bits >= 8)
    x = g.emit("copy", [x], layout=g.some_axes(x.rank, x.rank))
    dims = g.rng.sample(x.dims, x.rank) if g.chance(0.5) else _factorised(g, x.size)
    return g.emit("bitcast", [x], dims=dims, layout=g.some_axes(len(dims), len(dims)))


def _indices(g, dtype, dims, largest):
    """Mostly from 0 to `largest`, but some beyond either end."""
    if g.chance(0.3):
        computed = g.operand(dtype, dims)
        return computed if g.chance(0.3) else g.tame(computed, min(largest + 2, 100))
    margin = g.rng.choice([0, 1, 2 + largest // 4])
    return g.parameter(dtype, tuple(dims), -margin, largest + margin)


def _starts(g, x, sizes):
    dtype = g.rng.choice(_INDEX_TYPES)
    return [
        g.constant(dtype, g.rng.randint(0, 3))
        if g.chance(0.7 if size == n else 0.2)
        else _indices(g, dtype, (), n - size)
        for n, size in zip(x.dims, sizes, strict=True)
    ]


def _window_sizes(g, x):
    return [size if g.chance(0.5) else g.rng.randint(min(size, 1), size) for size in x.dims]


def dynamic_slice(g, x, sizes=None, starts=None):
    require(x.rank)
    sizes = sizes or _window_sizes(g, x)
    starts = starts or _starts(g, x, sizes)
    return g.emit("dynamic-slice", [x, *starts], f"dynamic_slice_sizes={braced(sizes)}", dims=sizes)


def dynamic_update_slice(g, x, sizes=None, starts=None, bound=math.inf):
    """Often the update is read from the buffer that it is written to: there, elsewhere, or mirrored."""
    require(x.rank and x.dtype.bits >= 8)
    sizes = sizes or _window_sizes(g, x)
    starts = starts or _starts(g, x, sizes)
    if g.chance(0.5):
        update = g.operand(x.dtype, sizes, exact=False)
    else:
        update = dynamic_slice(g, x, sizes, starts if g.chance(0.5) else None)
        update = reverse(g, update) if g.chance(0.3) else update
        update = combine(g, "maximum" if x.dtype is PRED else "add", update, g.operand(x.dtype, sizes))
    update = g.tame(update, bound)
    facts = {"bound": max(x.bound, update.bound), "error": max(x.error, update.error)}
    return g.emit("dynamic-update-slice", [x, update, *starts], **facts)


class _Windows:
    """Random dimension numbers and indices, which mean the same to a gather and to a scatter."""

    def __init__(self, g, x):
        require(x.rank and x.size and x.dtype.bits >= 8)
        axes = g.some_axes(x.rank, x.rank)
        self.batching = sorted(axes[: g.rng.randint(0, x.rank - 1)] if g.chance(0.35) else [])
        others = [axis for axis in axes if axis not in self.batching]
        self.indexed = others[: g.rng.choice([1, 1, 1, 2, 3])]
        self.collapsed = sorted(axis for axis in others if g.chance(0.7 if axis in self.indexed else 0.05))
        self.sizes = _window_sizes(g, x)
        for axis in self.indexed:
            self.sizes[axis] = min(self.sizes[axis], g.rng.randint(1, 4))
        for axis in self.batching + self.collapsed:
            self.sizes[axis] = 1

        batch = [(axis, x.dims[axis]) for axis in self.batching]
        batch += [(None, g.some_length()) for _ in range(g.rng.choice([0, 1, 1, 1, 2]))]
        g.rng.shuffle(batch)
        self.count = math.prod(size for _, size in batch)
        index_axes, self.vector_axis = list(batch), len(batch)
        if len(self.indexed) > 1 or g.chance(0.7):
            self.vector_axis = g.rng.choice([len(batch), g.rng.randint(0, len(batch))])
            index_axes.insert(self.vector_axis, (None, len(self.indexed)))
        self.index_batching = [index_axes.index((axis, x.dims[axis])) for axis in self.batching]
        largest = min(x.dims[axis] - self.sizes[axis] for axis in self.indexed)
        self.indices = _indices(g, g.rng.choice(_INDEX_TYPES), [size for _, size in index_axes], largest)

        window = [size for axis, size in enumerate(self.sizes) if axis not in self.batching + self.collapsed]
        rank = len(batch) + len(window)
        self.window_axes = sorted(
            g.rng.sample(range(rank), len(window)) if g.chance(0.5) else range(len(batch), rank)
        )
        self.dims = [window.pop(0) if axis in self.window_axes else batch.pop(0)[1] for axis in range(rank)]

    def attrs(self, *names):
        lists = [self.window_axes, self.collapsed, self.indexed, self.batching, self.index_batching]
        shown = list(zip(names, lists, strict=True))[: 5 if self.batching else 3]
        return (
            "".join(f"{name}={braced(axes)}, " for name, axes in shown)
            + f"index_vector_dim={self.vector_axis}"
        )


def gather(g, x):
    windows = _Windows(g, x)
    attrs = windows.attrs(
        "offset_dims",
        "collapsed_slice_dims",
        "start_index_map",
        "operand_batching_dims",
        "start_indices_batching_dims",
    )
    return g.emit(
        "gather", [x, windows.indices], f"{attrs}, slice_sizes={braced(windows.sizes)}", dims=windows.dims
    )


def scatter(g):
    """Where windows may overlap, the combiner is one whose order does not matter."""
    x = g.pick_exact()
    windows = _Windows(g, x)
    inputs = [x, g.operand(g.some_dtype(), x.dims)] if g.chance(0.15) else [x]
    updates, ops, results = [], [], []
    for k, value in enumerate(inputs):
        require(value.dtype.bits >= 8)
        opcode = (
            "or"
            if value.dtype is PRED
            else g.rng.choice(["add", "add", "add", "maximum", "minimum", "replace"])
        )
        if opcode == "add":
            inputs[k] = value = summable(g, value, windows.count + 1)
        update = g.operand(value.dtype, windows.dims)
        if opcode == "add":
            update = summable(g, update, windows.count + 1)
        elif opcode == "replace" and windows.count > 1:
            update = g.broadcast(g.operand(value.dtype, ()), windows.dims, [])
        updates.append(update)
        ops.append((opcode, value.dtype))
        bound = value.bound + update.bound * (windows.count if opcode == "add" else 1)
        results.append(Value("", value.dtype, x.dims, bound))
    attrs = windows.attrs(
        "update_window_dims",
        "inserted_window_dims",
        "scatter_dims_to_operand_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
    )
    operands, attrs = [*inputs, windows.indices, *updates], f"{attrs}, to_apply={combiner(g, *ops)}"
    if len(inputs) == 1:
        return g.emit("scatter", operands, attrs, bound=results[0].bound)
    return g.unpack(g.line(tuple_type(results), "scatter", operands, attrs), results)


_MOVES = [
    *[reshape, transpose] * 4,
    *[broadcast, strided_slice, pad, concatenate, dynamic_slice, dynamic_update_slice, gather] * 2,
    *[reverse, roll, stencil, bitcast],
]


def move(g):
    """A chain of moves, since their index arithmetic is composed."""
    x = g.pick()
    for _ in range(g.rng.choice([1, 1, 2, 2, 3, 4])):
        x = g.rng.choice(_MOVES)(g, x)
    return x


def lookup(g):
    return gather(g, g.pick())


def update(g):
    return dynamic_update_slice(g, g.pick())
