"""Recipes for random modules: elementwise ops, reductions and dots. Each takes a `Graph`."""

import math

from hlofuse.hlo.dtypes import BF16, F16, F32, F64, PRED, S8, S32, signed, unsigned

from .random_graph import EPSILON, Value, braced, listed, require, tuple_type, whole_limit

_SHIFTS = ["shift-left", "shift-right-logical", "shift-right-arithmetic"]
_ROUNDINGS = ["floor", "ceil", "round-nearest-even", "round-nearest-afz"]
#: Approximations of transcendentals may be this many roundings off.
_ROUNDINGS_OFF = 16
#: opcode: (largest operand, largest result, steepest slope)
_SMOOTH = {
    "exponential": (2, 7.4, 7.4),
    "exponential-minus-one": (2, 6.4, 7.4),
    "tanh": (20, 1, 1),
    "logistic": (20, 1, 0.25),
    "erf": (20, 1, 1.2),
    "sine": (100, 1, 1),
    "cosine": (100, 1, 1),
    "tan": (1, 1.6, 3.5),
}
#: Applied to 1 + |x|, where none has a slope above 1, nor a result above 5 for |x| <= 20.
_SMOOTH_ABOVE_ONE = ["log", "log-plus-one", "sqrt", "rsqrt", "cbrt"]


def combine(g, opcode, x, y):
    """add, subtract, multiply, maximum or minimum, with the bounds that follow."""
    if opcode in ("maximum", "minimum"):
        return g.emit(opcode, [x, y], bound=max(x.bound, y.bound), error=max(x.error, y.error))
    if opcode == "multiply":
        bound, error = x.bound * y.bound, x.bound * y.error + y.bound * x.error
    else:
        bound, error = x.bound + y.bound, x.error + y.error
    if x.error or y.error:
        error += (bound + 1) * EPSILON[x.dtype]
    elif x.dtype.is_float and bound > whole_limit(x.dtype):
        bound *= 1.01  # It may round up.
    elif opcode == "subtract" and x.dtype.is_integer and not x.dtype.is_signed:
        bound = math.inf
    return g.emit(opcode, [x, y], bound=bound, error=error)


def binary(g, x=None):
    x = x or g.pick()
    y = g.operand(x.dtype, x.dims, exact=False)
    if g.chance(0.5):
        x, y = y, x
    if x.dtype is PRED or (x.dtype.is_integer and g.chance(0.2)):
        return g.emit(g.rng.choice(["and", "or", "xor"]), [x, y], bound=math.inf)
    return combine(
        g, g.rng.choice(["add", "add", "subtract", "multiply", "multiply", "maximum", "minimum"]), x, y
    )


def with_constant(g):
    """Includes the numbers that simplifiers have rules for."""
    x = g.pick(lambda x: x.dtype is not PRED)
    y = g.constant(x.dtype, g.rng.choice([0, 1, 1, -1, 2, 3, 4, 8]), x.dims)
    # XLA:CPU is wrong when a 4-bit integer is divided by a constant zero.
    if x.dtype.is_integer and x.dtype.bits >= 8 and g.chance(0.4):
        return g.emit(g.rng.choice(["divide", "remainder", *_SHIFTS]), [x, y], bound=math.inf)
    return combine(g, g.rng.choice(["add", "subtract", "multiply", "maximum"]), *g.rng.sample([x, y], 2))


def multiply_add(g):
    x = g.pick(lambda x: x.dtype is not PRED)
    y, z = (g.operand(x.dtype, x.dims, exact=False) for _ in range(2))
    return combine(g, g.rng.choice(["add", "subtract"]), *g.rng.sample([combine(g, "multiply", x, y), z], 2))


def integer_op(g):
    x = g.pick(lambda x: x.dtype.is_integer and x.dtype.bits >= 8)
    opcode = g.rng.choice(["divide", "remainder", *_SHIFTS, "not", "popcnt", "count-leading-zeros"])
    if opcode in ("not", "popcnt", "count-leading-zeros"):
        return g.emit(opcode, [x], bound=math.inf if opcode == "not" else 64)
    return g.emit(opcode, [x, g.tame(g.operand(x.dtype, x.dims), 70)], bound=math.inf)


def unary(g):
    x = g.pick()
    if not (x.dtype.is_float or x.dtype.is_signed):
        return g.emit("not", [x], bound=math.inf)
    return g.emit(g.rng.choice(["negate", "abs", "copy"] + ([] if x.error else ["sign"])), [x])


def round_fraction(g):
    """Quarters are exact, so the rounding is too, ties included."""
    x = g.pick_exact(lambda x: x.dtype.is_float)
    quarters = g.emit("divide", [x, g.constant(x.dtype, g.rng.choice([2, 4]), x.dims)])
    if g.chance(0.2):
        return g.emit("convert", [quarters], dtype=S32)
    if x.dtype is F32 and g.chance(0.2):
        return g.emit("reduce-precision", [x], "exponent_bits=8, mantissa_bits=2", bound=x.bound * 1.25)
    return g.emit(g.rng.choice(_ROUNDINGS), [quarters])


def convert(g):
    return g.convert(g.pick(), g.some_dtype())


def reinterpret(g):
    x = g.pick_exact(lambda x: x.dtype is not PRED and x.dtype.bits >= 8)
    if x.dtype.is_float:
        x = g.emit("abs", [x])  # The sign of a zero sum depends on its order.
    dtype = g.rng.choice([signed, unsigned])(g.rng.choice([x.dtype.bits, x.dtype.bits, 8, 16, 32, 64]))
    dims = x.dims
    if dtype.bits < x.dtype.bits:
        dims = (*dims, x.dtype.bits // dtype.bits)
    elif dtype.bits > x.dtype.bits:
        parts = dtype.bits // x.dtype.bits
        require(x.size % parts == 0)
        x, dims = g.emit("reshape", [x], dims=(x.size // parts, parts)), (x.size // parts,)
    return g.emit("bitcast-convert", [x], dtype=dtype, dims=dims, bound=math.inf)


def compare(g, x, y):
    direction = g.rng.choice(["EQ", "NE", "LT", "LE", "GT", "GE"])
    return g.emit("compare", [x, y], f"direction={direction}", dtype=PRED, bound=1)


def select(g):
    x = g.pick()
    if x.rank >= 2 and g.chance(0.3):
        mask = compare(g, *(g.iota(S32, x.dims, axis) for axis in g.some_axes(x.rank, 2, 2)))
    else:
        dtype = x.dtype if g.chance(0.6) else g.some_dtype()
        mask = compare(g, g.operand(dtype, x.dims), g.operand(dtype, x.dims))
    y = g.operand(x.dtype, x.dims, exact=False)
    facts = {"dtype": x.dtype, "bound": max(x.bound, y.bound), "error": max(x.error, y.error)}
    return [g.emit("select", [mask, x, y], **facts), *([mask] if g.chance(0.3) else [])]


def clamp(g):
    x = g.pick(lambda x: x.dtype is not PRED)
    low, high = (g.operand(x.dtype, x.dims if g.chance(0.5) else ()) for _ in range(2))
    return g.emit(
        "clamp", [low, x, high], dims=x.dims, bound=max(low.bound, x.bound, high.bound), error=x.error
    )


def _as_float(g, x, bound):
    return g.tame(x if x.dtype.is_float else g.convert(x, F32), bound)


def _approximate(g, opcode, operands, bound, carried_error):
    dtype = operands[0].dtype
    own_error = bound * EPSILON[dtype] * (2 if dtype.bits == 16 else _ROUNDINGS_OFF)
    return g.emit(opcode, operands, bound=bound, error=carried_error + own_error)


def _above_one(g, x):
    return combine(g, "add", g.emit("abs", [x]), g.constant(x.dtype, 1, x.dims))


def smooth(g, x=None):
    x = x or g.pick()
    if g.chance(0.35):
        x = _above_one(g, _as_float(g, x, 20))
        return _approximate(g, g.rng.choice(_SMOOTH_ABOVE_ONE), [x], 5, x.error)
    opcode = g.rng.choice(list(_SMOOTH))
    largest, bound, slope = _SMOOTH[opcode]
    x = _as_float(g, x, largest)
    return _approximate(g, opcode, [x], bound, slope * x.error)


def smooth_binary(g):
    x = _as_float(g, g.pick(), 2)
    y = _above_one(g, g.tame(g.operand(x.dtype, x.dims, exact=False), 2))
    opcode = g.rng.choice(["divide", "divide", "atan2", "power"])
    if opcode == "power":
        return _approximate(g, opcode, [y, x], 9, 10 * (x.error + y.error))
    return _approximate(g, opcode, [x, y], 2, x.error + 2 * y.error)


def combiner(g, *ops):
    """A scalar computation from one (opcode, dtype) for each operand; "replace" keeps the newer value."""
    require(len({dtype for _, dtype in ops if dtype.is_float}) <= 1)  # XLA:CPU refuses to mix precisions.
    count, lines = len(ops), []
    for k, (opcode, dtype) in enumerate(ops):
        lines += [f"a{k} = {dtype}[] parameter({k})", f"b{k} = {dtype}[] parameter({count + k})"]
        call = (
            f"copy(b{k})"
            if opcode == "replace"
            else f"{opcode}({listed(g.rng.sample([f'a{k}', f'b{k}'], 2))})"
        )
        lines.append(f"r{k} = {dtype}[] {call}")
    if count > 1:
        types = ", ".join(f"{dtype}[]" for _, dtype in ops)
        lines.append(f"all = ({types}) tuple({listed(f'r{k}' for k in range(count))})")
    elif ops[0][0] == "replace":
        lines.pop()
    return g.draft.define("combine", lines)


def summable(g, x, count):
    """`x`, adjusted so that a sum of `count` of its elements is exact in any order."""
    if not x.dtype.is_float:
        return x
    if x.dtype.bits == 16 and (x.error or 2 * count > whole_limit(x.dtype)):
        x = g.convert(x, F32)
    return x if x.error else g.tame(x, whole_limit(x.dtype) // max(count, 1))


def _folding(g, x, count, opcode=None):
    """(opcode, operand, initial value, bound, error) for reducing `count` elements of `x` at a time."""
    dtype = x.dtype
    if dtype is PRED:
        opcode = g.rng.choice(["and", "or", "xor"])
        return opcode, x, g.constant(PRED, opcode == "and"), 1, 0.0
    require(dtype.bits >= 8)
    integer_only = ["multiply", "and", "or", "xor"] if dtype.is_integer else []
    opcode = opcode or g.rng.choice(["add"] * 4 + ["maximum", "minimum"] * 2 + integer_only)
    if opcode == "add":
        x = summable(g, x, count)
        error = x.error and count * (x.error + x.bound * EPSILON[x.dtype] * (4 + 2 * math.sqrt(count)))
        return opcode, x, g.constant(x.dtype, 0), x.bound * count, error
    if opcode in ("maximum", "minimum"):
        low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
        start = low if opcode == "maximum" else high
        if count == 0 or g.chance(0.2):
            start = 1  # Applying it twice is harmless, but leaving it out is not.
        return opcode, x, g.constant(dtype, start), max(x.bound, 1), x.error
    start = {"multiply": 1, "and": -1 if dtype.is_signed else dtype.max}.get(opcode, 0)
    if opcode == "multiply":
        x = g.emit("or", [x, g.constant(dtype, 1, x.dims)], bound=math.inf)  # Even factors would leave 0.
    return opcode, x, g.constant(dtype, start), math.inf, 0.0


def _kept(x, axes):
    return [axis for axis in range(x.rank) if axis not in axes]


def _split_dims(x, axes):
    return tuple(x.dims[axis] for axis in _kept(x, axes)), math.prod(x.dims[axis] for axis in axes)


def _some_reduced_axes(g, x):
    return [x.rank - 1] if g.chance(0.35) else g.some_axes(x.rank, 1)


def reduce(g, x=None, axes=None, opcode=None):
    x = x or g.pick(lambda x: x.rank)
    axes = axes or _some_reduced_axes(g, x)
    dims, count = _split_dims(x, axes)
    opcode, x, start, bound, error = _folding(g, x, count, opcode)
    attrs = f"dimensions={braced(axes)}, to_apply={combiner(g, (opcode, x.dtype))}"
    return g.emit("reduce", [x, start], attrs, dims=dims, bound=bound, error=error)


def sibling_reductions(g):
    """Two reductions of one shape: side by side, or as one variadic op."""
    x = g.pick_exact(lambda x: x.rank)
    y, axes = g.operand(g.some_dtype(), x.dims), _some_reduced_axes(g, x)
    if g.chance(0.5):
        return [reduce(g, x, axes), reduce(g, binary(g, x), axes)]
    dims, count = _split_dims(x, axes)
    opcodes, inputs, starts, bounds, _ = zip(*(_folding(g, v, count) for v in (x, y)), strict=True)
    results = [Value("", v.dtype, dims, bound) for v, bound in zip(inputs, bounds, strict=True)]
    both = combiner(g, *((opcode, v.dtype) for opcode, v in zip(opcodes, inputs, strict=True)))
    attrs = f"dimensions={braced(axes)}, to_apply={both}"
    return g.unpack(g.line(tuple_type(results), "reduce", [*inputs, *starts], attrs), results)


def reduce_and_broadcast(g):
    x = g.pick(lambda x: x.rank)
    axes = _some_reduced_axes(g, x)
    for _ in range(g.rng.randint(1, 2)):
        total = reduce(g, x, axes)
        spread = g.broadcast(g.tame(total, 100), x.dims, _kept(x, axes))
        opcode = "maximum" if x.dtype is PRED else g.rng.choice(["subtract", "add", "multiply"])
        x = combine(g, opcode, g.convert(x, total.dtype), spread)
    return [x, total] if g.chance(0.4) else x


def _mean(g, x, axes):
    """Broadcast back over the axes. Only the mean, not the sum, needs to be within the tolerance."""
    dims, count = _split_dims(x, axes)
    require(count)
    attrs = f"dimensions={braced(axes)}, to_apply={combiner(g, ('add', x.dtype))}"
    total = g.emit("reduce", [x, g.constant(x.dtype, 0)], attrs, dims=dims)
    error = x.error + (x.bound + 1) * EPSILON[x.dtype] * (8 + 2 * math.sqrt(count))
    mean = g.emit("divide", [total, g.constant(x.dtype, count, dims)], error=error)
    return g.broadcast(mean, x.dims, _kept(x, axes))


def _wide_float(g, x, bound):
    return g.tame(x if x.dtype in (F32, F64) else g.convert(x, F32), bound)


def softmax(g, x=None, axes=None):
    """Divides by the mean, not the sum, so that errors in long rows are not lost in the tolerance."""
    x = _wide_float(g, x or g.pick(lambda x: x.rank), 4)
    axes = axes or _some_reduced_axes(g, x)
    peak = g.broadcast(reduce(g, x, axes, "maximum"), x.dims, _kept(x, axes))
    shifted = g.emit("divide", [combine(g, "subtract", x, peak), g.constant(x.dtype, 4, x.dims)])
    weights = _approximate(g, "exponential", [shifted], 1, shifted.error / 4)
    mean = _mean(g, weights, axes)
    return _approximate(g, "divide", [weights, mean], math.e**2, 8 * (weights.error + mean.error))


def layer_norm(g):
    x = _wide_float(g, g.pick(lambda x: x.rank), 3)
    axes = _some_reduced_axes(g, x)
    centred = combine(g, "subtract", x, _mean(g, x, axes)) if g.chance(0.6) else x
    variance = _mean(g, combine(g, "multiply", centred, centred), axes)
    padded = combine(g, "add", variance, g.constant(x.dtype, 4, x.dims))
    return combine(g, "multiply", centred, _approximate(g, "rsqrt", [padded], 0.5, padded.error / 16))


def argmax(g):
    """JAX's reducer: ties go to the lower index."""
    x = g.pick_exact(lambda x: x.rank and x.size and x.dtype.bits >= 8 and x.dtype is not PRED)
    axis, t, largest = g.rng.randrange(x.rank), x.dtype, g.chance(0.5)
    choose = g.draft.define(
        "argmax",
        [
            *(
                f"{name} = {d}[] parameter({k})"
                for k, (name, d) in enumerate(zip("aibj", [t, S32] * 2, strict=True))
            ),
            f"better = pred[] compare(a, b), direction={'GT' if largest else 'LT'}",
            "is_nan = pred[] compare(a, a), direction=NE",
            "keep_value = pred[] or(better, is_nan)",
            "same = pred[] compare(a, b), direction=EQ",
            "earlier = pred[] compare(i, j), direction=LT",
            "tie = pred[] and(same, earlier)",
            "keep_index = pred[] or(keep_value, tie)",
            f"value = {t}[] select(keep_value, a, b)",
            "position = s32[] select(keep_index, i, j)",
            f"both = ({t}[], s32[]) tuple(value, position)",
        ],
    )
    low, high = (-math.inf, math.inf) if t.is_float else (t.min, t.max)
    operands = [x, g.iota(S32, x.dims, axis), g.constant(t, low if largest else high), g.constant(S32, 0)]
    dims, count = _split_dims(x, [axis])
    results = [Value("", t, dims, x.bound), Value("", S32, dims, count)]
    name = g.line(tuple_type(results), "reduce", operands, f"dimensions={{{axis}}}, to_apply={choose}")
    return g.unpack(name, results)[g.rng.randrange(2) :]


def _windowed(g, x, window):
    """`window` holds (size, stride, low, high, base dilation, window dilation) for each axis."""
    dims = [
        max(0, (max(0, (n - 1) * base + 1) + low + high - (size - 1) * dilation - 1) // stride + 1)
        for n, (size, stride, low, high, base, dilation) in zip(x.dims, window, strict=True)
    ]
    sizes, strides, lows, highs, bases, dilations = zip(*window, strict=True)
    require(math.prod(dims) * math.prod(sizes) <= 30_000_000)  # XLA visits each element of each window.
    opcode, x, start, bound, error = _folding(g, x, math.prod(sizes))
    if opcode in ("maximum", "minimum") and (max(*bases, *dilations) > 1 or max(dims) > max(x.dims)):
        start = g.constant(x.dtype, 1)  # A window may hold nothing but padding.
    pads = [f"{low}_{high}" for low, high in zip(lows, highs, strict=True)]
    fields = {"size": sizes, "stride": strides, "pad": pads, "lhs_dilate": bases, "rhs_dilate": dilations}
    text = " ".join(f"{name}={'x'.join(map(str, values))}" for name, values in fields.items())
    attrs = f"window={{{text}}}, to_apply={combiner(g, (opcode, x.dtype))}"
    return g.emit("reduce-window", [x, start], attrs, dims=dims, bound=bound, error=error)


def pooling(g):
    x = g.pick(lambda x: x.rank and x.size)
    window = [(1, 1, 0, 0, 1, 1)] * x.rank
    for axis in g.some_axes(x.rank, 1, 2):
        size = g.rng.randint(1, 4)
        low, high = (g.rng.randrange(size) for _ in range(2))
        base, dilation = (2 if g.chance(0.15) else 1 for _ in range(2))
        window[axis] = size, g.rng.choice([1, 1, 2, 3]), low, high, base, dilation
    return _windowed(g, x, window)


def cumulative(g):
    x = g.pick(lambda x: x.rank and x.size)
    axis, window = g.rng.randrange(x.rank), [(1, 1, 0, 0, 1, 1)] * x.rank
    length = x.dims[axis]
    window[axis] = (length, 1, *((length - 1, 0) if g.chance(0.7) else (0, length - 1)), 1, 1)
    return _windowed(g, x, window)


def _contract(g, x, batch, summed, other_free, dtype):
    """A dot of `x` with a new operand, whose axes are in any order, on either side."""
    roles = [("batch", axis) for axis in batch] + [("summed", axis) for axis in summed]
    roles += [("free", length) for length in other_free]
    if g.chance(0.6):
        g.rng.shuffle(roles)
    y = g.operand(x.dtype, [number if role == "free" else x.dims[number] for role, number in roles])
    count = math.prod(x.dims[axis] for axis in summed)
    require(x.size * math.prod(other_free) <= 60_000_000)
    error = 0.0
    if x.error:
        y = g.tame(y, 1)
        # Errors of both signs mostly cancel.
        error = x.error * math.sqrt(count) + x.bound * EPSILON[dtype] * (count + 4)
    elif dtype.is_float:
        # Narrow results are summed in f32 and rounded once. Factors of up to 8 bits suit TF32 too.
        room = (20_000 if dtype.bits == 16 else whole_limit(dtype)) // max(count, 1)
        x, y = (g.tame(factor, min(256, math.isqrt(room))) for factor in (x, y))
    sides = [
        (x, batch, summed),
        (
            y,
            [roles.index(("batch", axis)) for axis in batch],
            [roles.index(("summed", axis)) for axis in summed],
        ),
    ]
    if g.chance(0.3):
        sides.reverse()
    dims, attrs = [x.dims[axis] for axis in batch], []
    for side, (factor, batch_axes, summed_axes) in zip(("lhs", "rhs"), sides, strict=True):
        dims += _split_dims(factor, batch_axes + summed_axes)[0]
        attrs += [f"{side}_batch_dims={braced(batch_axes)}"] if batch else []
        attrs.append(f"{side}_contracting_dims={braced(summed_axes)}")
    operands, bound = [side[0] for side in sides], x.bound * y.bound * count * 1.01
    return g.emit("dot", operands, ", ".join(attrs), dtype=dtype, dims=dims, bound=bound, error=error)


def dot(g):
    x = g.pick(lambda x: x.rank)
    if x.dtype is PRED or x.dtype.bits < 8 or (x.dtype.is_integer and g.chance(0.5)):
        x = g.convert(x, g.rng.choice([F32, F32, BF16]))
    axes = g.some_axes(x.rank, x.rank) if g.chance(0.6) else list(range(x.rank))[::-1]
    summed = axes[: g.rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 2])]
    rest = axes[len(summed) :]
    batch = rest[g.rng.randint(0, len(rest)) :] if g.chance(0.5) else []
    other_free = [g.some_length() for _ in range(g.rng.choice([0, 1, 1, 1, 1, 1, 2]))]
    dtype = {BF16: F32, F16: F32, S8: S32}.get(x.dtype, x.dtype) if g.chance(0.6) else x.dtype
    product = _contract(g, x, batch, summed, other_free, dtype)
    if g.chance(0.5):
        return product
    biased = binary(g, product)
    return smooth(g, biased) if g.chance(0.3) else biased


def attention(g):
    query = g.tame(g.convert(g.pick_exact(lambda x: 2 <= x.rank <= 4 and x.size), F32), 2)
    batch, last, keys = list(range(query.rank - 2)), query.rank - 1, g.some_length()
    weights = softmax(g, _contract(g, query, batch, [last], [keys], F32), [last])
    return _contract(g, weights, batch, [last], [g.some_length()], F32)
