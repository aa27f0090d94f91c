"""Matrix products, alone and with work before or after them."""

import jax.numpy as jnp
from jax import Array

from examples import layers

from .inputs import Case, Inputs


def square(make: Inputs) -> Case:
    return jnp.matmul, [make.normal(768, 768), make.weights(768, 768)]


def prime_sizes(make: Inputs) -> Case:
    return jnp.matmul, [make.normal(509, 383), make.weights(383, 641)]


def dense_gelu(make: Inputs) -> Case:
    return layers.dense_gelu, [make.normal(512, 256), make.weights(256, 1024), make.normal(1024)]


def skinny(make: Inputs) -> Case:
    return jnp.matmul, [make.normal(3, 2048), make.weights(2048, 2048)]


def long_contraction(make: Inputs) -> Case:
    return lambda x, y: x.T @ y, [make.normal(50000, 24), make.weights(50000, 40)]


def batched_small(make: Inputs) -> Case:
    return jnp.matmul, [make.normal(2000, 12, 12), make.weights(2000, 12, 12)]


def bf16_weights(make: Inputs) -> Case:
    def product(x: Array, weights: Array) -> Array:
        return x @ weights.astype(x.dtype)

    return product, [make.normal(64, 1024), make.weights(1024, 1024, dtype=jnp.bfloat16)]


PROGRAMS = (square, prime_sizes, dense_gelu, skinny, long_contraction, batched_small, bf16_weights)
