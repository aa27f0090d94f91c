"""Runs the kernels of a GPU plan without a GPU, to check their numbers.

Elemental kernels are printed for the host, so that each GPU thread becomes a task of the host's pool.
Triton source goes through Triton's interpreter, whose private names are used here and nowhere else.
"""

import ctypes
import dataclasses
from unittest import mock

import ml_dtypes
import numpy as np

from hlofuse.emitters.triton.printer import print_triton, signature
from hlofuse.hlo.program import Copy, Run, Space
from hlofuse.hlo.shape import leaves
from hlofuse.platforms.targets import host
from hlofuse.runtime.gpu.jobs import load_triton
from hlofuse.service.executable import Executable

#: Fresh memory is NaN in every float type, so that an element which no kernel wrote is noticed.
_UNWRITTEN = 0xFF
#: The C library's, by the bytes of an element.
_FMA = {
    ctypes.sizeof(kind): np.frompyfunc(ctypes.CFUNCTYPE(*[kind] * 4)((name, ctypes.CDLL("libm.so.6"))), 3, 1)
    for name, kind in (("fmaf", ctypes.c_float), ("fma", ctypes.c_double))
}


def run_elemental(plan, *arguments):
    """For a plan that has no Triton kernel."""
    return Executable(dataclasses.replace(plan, platform=host()))(*arguments)


def run_triton(plan, *arguments):
    """For a plan of Triton kernels and copies. An access outside its buffer fails the test."""
    program, results = plan.program, list(leaves(plan.module.entry.root.shape))
    arena = np.full(program.arena_bytes, _UNWRITTEN, np.uint8)
    arrays = {
        Space.PARAMETER: list(map(_bytes, arguments)),
        Space.CONSTANT: [_bytes(node.attrs["literal"]) for node in program.constants],
        Space.RESULT: [np.full(x.bytes, _UNWRITTEN, np.uint8) for x in results],
    }

    def memory(slot):
        whole = arena[slot.place :] if slot.space is Space.ARENA else arrays[slot.space][slot.place]
        return whole[: slot.size]

    for step in program.steps:
        if isinstance(step, Copy):
            memory(step.target)[:] = memory(step.source)
            continue
        assert isinstance(step, Run) and plan.built[step.fusion.name].template.emitter == "triton"
        for symbol, kernel in plan.built[step.fusion.name].kernels.items():
            interpret(kernel, symbol, [memory(slot) for slot in step.slots[: len(kernel.parameters)]])
    found = zip(arrays[Space.RESULT], results, strict=True)
    return tuple(raw.view(x.dtype.numpy).reshape(x.dims) for raw, x in found)


def _bytes(array):
    return np.array(array, order="C").reshape(-1).view(np.uint8)


def interpret(kernel, symbol, arrays):
    import triton.language as tl
    from triton.runtime import interpreter

    function = load_triton(print_triton(kernel, symbol), symbol)
    pointers = []
    for array, name in zip(arrays, signature(kernel).values(), strict=True):
        kind = tl.str_to_ty(name, None)
        handle = interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind)
        pointers.append(tl.tensor(handle, kind))

    def counters(*bounds):
        """The interpreter would count in Python ints, where the compiler counts in tensors."""
        numbers = (x if isinstance(x, int) else x.handle.data.item() for x in bounds)
        return (tl.full((), k, tl.int32) for k in range(*numbers))

    function.fn.__globals__["range"], mended = counters, _mended_builder(interpreter, tl, arrays)
    with (
        mock.patch.multiple(interpreter.InterpreterBuilder, create=True, **mended),
        mock.patch.object(tl, "max", lambda x: x.handle.data.max().item()),
        np.errstate(all="ignore"),
    ):
        interpreter.InterpretedFunction(function.fn)[(kernel.tasks,)](*pointers)


def _mended_builder(interpreter, tl, arrays):
    """As shipped, it is silently wrong for bf16, may round an fma twice, and checks no bounds."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    load, store, binary_op = builder.create_masked_load, builder.create_masked_store, builder.binary_op

    def numbers(x):
        return x.data.view(ml_dtypes.bfloat16) if x.dtype.scalar == tl.bfloat16 else x.data

    def cast(self, x, kind, *_):
        if kind.scalar == tl.bfloat16:
            return handle(numbers(x).astype(ml_dtypes.bfloat16).view(np.uint16), kind.scalar)
        return handle(numbers(x).astype(interpreter._get_np_dtype(kind)), kind.scalar)

    def typed_binary_op(self, x, y, op):
        """A comparison would keep the type of its operands."""
        result = binary_op(self, x, y, op)
        return handle(result.data, tl.int1) if result.data.dtype == bool else result

    def dot(self, x, y, total, *_):
        x, y = (numbers(operand).astype(total.data.dtype) for operand in (x, y))
        return handle(x @ y + total.data, total.dtype.scalar)

    def fma(self, x, y, z):
        exact = _FMA[z.data.itemsize](x.data, y.data, z.data)
        return handle(exact.astype(z.data.dtype), z.dtype.scalar)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        spans = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays]
        assert any(((low <= addresses) & (addresses < high)).all() for low, high in spans), "out of bounds"

    def checked_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    return {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "binary_op": typed_binary_op,
        "create_dot": dot,
        "create_fma": fma,
        "get_bf16": lambda self, x: cast(self, self.get_fp32(x), tl.bfloat16),
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
    }
