"""Runs HLO text on XLA:CPU. It uses none of hlofuse, so that it can judge all of it.

jaxlib compiles only MLIR, and the conversion to it handles neither layouts nor bitcasts, so those are
rewritten first.
"""

import math
import re

import jax
import numpy as np
from jaxlib import _hlo, _jax

#: Every op rounds to its own type, and nothing is reassociated or fused: XLA's fusion has faults too.
_STRICT = {
    "xla_allow_excess_precision": False,
    "xla_backend_optimization_level": 0,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "algsimp,fusion,tree_reduction_rewriter",
}

_DEFINITION = re.compile(r"(%\S+) = (\w+)\[([\d,]*)\](?:\{([\d,]*))?")
_BITCAST = re.compile(r"(ROOT )?(%\S+) = \S+ bitcast\((%\S+?)\).*")


def run_xla(text, *arrays):
    """The module's results on XLA:CPU. Arguments and results are flat, logical NumPy arrays."""
    proto = _hlo.hlo_module_from_text(_without_layouts(text)).as_serialized_hlo_module_proto()
    stablehlo = _jax.mlir.xla_computation_to_mlir_module(_hlo.XlaComputation(proto))
    options = _jax.CompileOptions()
    options.env_option_overrides = list(_STRICT.items())
    cpu = jax.devices("cpu")[0]
    executable = cpu.client.compile_and_load(stablehlo, _jax.DeviceList((cpu,)), options)
    with jax.enable_x64(True):
        return tuple(np.array(x) for x in executable.execute([jax.device_put(x, cpu) for x in arrays]))


def _without_layouts(text):
    style = _hlo.HloPrintOptions()
    style.print_large_constants = True
    style.print_metadata = style.print_backend_config = False
    style.print_operand_shape = style.print_program_shape = False
    lines = _hlo.hlo_module_from_text(text).to_string(style).splitlines()
    arrays = {}
    for number, line in enumerate(lines):
        if line.startswith("HloModule"):
            lines[number] = "HloModule logical"
        if definition := _DEFINITION.search(line):
            name, dtype, dims, minor_to_major = definition.groups("")
            arrays[name] = dtype, _numbers(dims), _numbers(minor_to_major)[::-1]
        if bitcast := _BITCAST.search(line):
            lines[number] = _logical_bitcast(*bitcast.groups(""), arrays)
    text = re.sub(r"\]\{[^{}]*\}", "]", "\n".join(lines))
    return re.sub(r" fusion(\(.*\)), kind=\w+, calls=([^\s,]+).*", r" call\1, to_apply=\2", text)


def _numbers(text):
    return [int(number) for number in text.split(",") if number]


def _logical_bitcast(root, name, operand, arrays):
    """Puts the operand in the order of its memory, and reads the result out of that."""
    source_type, source_dims, source_order = arrays[operand]
    dtype, dims, order = arrays[name]
    if math.prod(source_dims) != math.prod(dims):
        raise ValueError(f"{name}: use bitcast-convert to change the width of elements")

    def listed(numbers):
        return ",".join(map(str, numbers))

    stored, read = listed(source_dims[axis] for axis in source_order), listed(dims[axis] for axis in order)
    back = listed(np.argsort(order))
    return f"""
        {name}.stored = {source_type}[{stored}] transpose({operand}), dimensions={{{listed(source_order)}}}
        {name}.shaped = {source_type}[{read}] reshape({name}.stored)
        {name}.typed = {dtype}[{read}] {"copy" if dtype == source_type else "bitcast-convert"}({name}.shaped)
        {root}{name} = {dtype}[{listed(dims)}] transpose({name}.typed), dimensions={{{back}}}"""
