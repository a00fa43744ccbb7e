"""The affine model that every solver returns, and a matrix product at float32 precision."""

from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array

_dot_bfloat16 = partial(jnp.dot, precision="default", preferred_element_type=jnp.float32)


def dot(left: Array, right: Array) -> jax.Array:
    """Compute a matrix product at float32 precision.

    An accelerator's default precision, TF32 or bfloat16, is too low for the solvers. A bfloat16
    ``right [M, N]`` is not converted: three bfloat16 products give the same precision and read it
    once.
    """
    if right.dtype == jnp.bfloat16 and right.ndim == 2:
        return _dot_bfloat16(jnp.stack(split_into_bfloat16(left)), right).sum(axis=0)
    return jnp.dot(left, right, precision=jax.lax.Precision.HIGHEST)


def split_into_bfloat16(array: Array) -> list[jax.Array]:
    """Return three bfloat16 terms whose sum is the float32 ``array``."""
    remainder, terms = jnp.asarray(array, jnp.float32), []
    for _ in range(3):
        # XLA may remove a conversion to bfloat16 and back, but not this rounding.
        terms.append(jax.lax.reduce_precision(remainder, exponent_bits=8, mantissa_bits=7))
        remainder -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in terms]


@stored_as("Affine", "kernel bias")
class Affine(NamedTuple):
    """``K`` affine functions of ``D`` features. Call it on features to evaluate them.

    Attributes:
        kernel: ``[D, K]``.
        bias: ``[K]``.
    """

    kernel: Array
    bias: Array

    def __call__(self, features: Array) -> jax.Array:
        """Map ``features [..., D]`` to outputs ``[..., K]``, at float32 precision."""
        chex.assert_shape(features, (..., self.kernel.shape[0]))
        return dot(features, self.kernel) + self.bias
