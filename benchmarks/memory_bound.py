"""Programs that do little arithmetic for each byte that they move."""

import jax
import jax.numpy as jnp
from jax import Array

from examples import layers, transformer

from .inputs import Case, Inputs


def softmax(make: Inputs) -> Case:
    return layers.softmax, [make.normal(2048, 1024)]


def layer_norm_odd(make: Inputs) -> Case:
    return layers.layer_norm, [make.normal(3001, 771), make.normal(771), make.normal(771)]


def gated_silu_bf16(make: Inputs) -> Case:
    def gate(x: Array, y: Array) -> Array:
        return (jax.nn.silu(x.astype(jnp.float32)) * y).astype(x.dtype)

    return gate, [make.normal(1024, 2048, dtype=jnp.bfloat16) for _ in range(2)]


def column_moments(make: Inputs) -> Case:
    return lambda x: (x.mean(axis=0), x.var(axis=0)), [make.normal(8191, 300)]


def transpose_add_odd(make: Inputs) -> Case:
    return lambda x, y: x.T + y, [make.normal(1023, 1537), make.normal(1537, 1023)]


def row_argmax(make: Inputs) -> Case:
    return lambda x: x.argmax(axis=-1), [make.normal(512, 4099)]


def cumulative_sum(make: Inputs) -> Case:
    return lambda x: jnp.cumsum(jnp.abs(x), axis=-1), [make.normal(256, 4096)]


def embedding_bag(make: Inputs) -> Case:
    arguments = [make.normal(20000, 96), make.indices(1024, 20, below=20000)]
    return lambda table, bags: table[bags].sum(axis=1), arguments


def cross_entropy_gradient(make: Inputs) -> Case:
    arguments = [make.normal(512, 5003), make.indices(512, below=5003)]
    return jax.value_and_grad(transformer.cross_entropy), arguments


PROGRAMS = (
    softmax,
    layer_norm_odd,
    gated_silu_bf16,
    column_moments,
    transpose_add_odd,
    row_argmax,
    cumulative_sum,
    embedding_bag,
    cross_entropy_gradient,
)
