"""What the tests of the passes before fusion share: small modules, edge values and the normal form."""

import ml_dtypes
import numpy as np

from hlofuse.hlo.ir import post_order
from hlofuse.hlo.ops import is_elementwise
from hlofuse.hlo.reference.evaluator import evaluate_module
from hlofuse.hlo.shape import ArrayShape, leaves
from hlofuse.hlo.text.parser import parse_module
from hlofuse.hlo.verify.verifier import verify

REDUCERS = "\n".join(
    f"{opcode}_{dtype} {{ a = {dtype}[] parameter(0) b = {dtype}[] parameter(1) "
    f"ROOT r = {dtype}[] {opcode}(a, b) }}"
    for opcode in ("add", "maximum", "subtract")
    for dtype in ("f32", "bf16", "s32")
)


def module_of(entry, callees=""):
    """A verified module with this entry body, which may call `callees` and `add_f32` and the like."""
    module = parse_module(f"HloModule m\n{REDUCERS}\n{callees}\nENTRY main {{\n{entry}\n}}")
    verify(module)
    return module


def edge_values(dtype):
    if dtype.is_float:
        info = ml_dtypes.finfo(dtype.numpy)
        extremes = [float(info.max), float(info.min), float(info.tiny), 1 + float(info.eps)]
        return np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1, -1, 0.1, -2.5, 3, 7, *extremes], dtype.numpy)
    values = [0, 1, 2, 3, -1, 100, dtype.min, dtype.max]
    return np.array([x for x in values if dtype.min <= x <= dtype.max], dtype.numpy)


def sample_arguments(module, seed, edges=True):
    """Edge values, or else small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    shapes = [leaf for parameter in module.entry.parameters for leaf in leaves(parameter.shape)]
    pools = [edge_values(s.dtype) if edges else np.arange(1, 5).astype(s.dtype.numpy) for s in shapes]
    return [
        np.asarray(pool[rng.integers(len(pool), size=s.dims)]) for pool, s in zip(pools, shapes, strict=True)
    ]


def assert_same_bits(got, want):
    """Any NaN passes for any other."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for actual, expected in zip(got, want, strict=True):
        actual_bits, expected_bits = (x.view(f"u{x.itemsize}") for x in (actual, expected))
        both_nan = (actual != actual) & (expected != expected)
        assert ((actual_bits == expected_bits) | both_nan).all(), f"got {actual}, want {expected}"


def checked(apply_pass, module, edges=True):
    """The pass's result, which must verify, be in normal form and keep the module's values."""
    result = apply_pass(module)
    verify(result)
    assert_normal_form(result)
    for seed in range(12):
        arguments = sample_arguments(module, seed, edges)
        assert_same_bits(evaluate_module(result, arguments), evaluate_module(module, arguments))
    return result


def opcodes(computation):
    """Its ops, operands first, without parameters and constants."""
    nodes = post_order([computation.root])
    return " ".join(node.opcode for node in nodes if node.opcode not in ("parameter", "constant"))


def only(computation, opcode):
    (node,) = (node for node in computation.instructions if node.opcode == opcode)
    return node


def assert_normal_form(module):
    assert len({computation.name for computation in module.computations}) == len(module.computations)
    controlled = []
    for computation in module.computations:
        assert len({node.name for node in computation.instructions}) == len(computation.instructions)
        for node in computation.instructions:
            _assert_normal(node)
            if node.opcode in ("while", "conditional"):
                controlled += node.callees()
    assert len(set(controlled)) == len(controlled)


def _assert_normal(node):
    assert node.opcode not in ("call", "fusion", "map", "scan", "bitcast", "copy", "opt-barrier"), node
    assert all(leaf.layout is None for leaf in leaves(node.shape)), node
    if isinstance(node.shape, ArrayShape) and node.array.size == 0:
        assert node.opcode in ("constant", "parameter"), node
    if node.opcode not in ("tuple", "conditional", "custom-call"):
        assert all(x.array.size for x in node.operands if isinstance(x.shape, ArrayShape)), node
    if is_elementwise(node.opcode):
        assert all(x.dims == node.dims for x in node.operands), node
        assert len({x.dtype for x in node.operands[node.opcode == "select" :]}) == 1, node
    if node.opcode == "get-tuple-element":
        assert node.operands[0].opcode != "tuple", node
    if node.opcode == "broadcast":
        axes = node.ints("dimensions")
        assert list(axes) == sorted(axes) and tuple(node.dims[k] for k in axes) == node.operands[0].dims, node
    if node.opcode == "bitcast-convert" and "c" not in node.dtype.name + node.operands[0].dtype.name:
        assert node.dtype.bits == node.operands[0].dtype.bits, node
    if node.opcode in ("reduce", "reduce-window"):
        assert [p.dtype for p in node.attrs["to_apply"].parameters] == [x.dtype for x in node.operands], node
    if node.opcode == "while":
        assert node.operands[0].opcode == node.attrs["body"].root.opcode == "tuple", node
        assert all(isinstance(shape, ArrayShape) for shape in node.shape.elements), node
