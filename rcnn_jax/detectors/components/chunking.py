"""Runs a head on padded rows. A CPU skips the chunks that hold only padding."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from rcnn_jax.nets.precision import is_cpu_platform
from rcnn_jax.ops.substitution import allow_substitution
from rcnn_jax.structs import Array, Tree


@allow_substitution
def map_needed_rows(
    function: Callable[..., Tree], arguments: tuple[Array, ...], is_needed: Array, chunk_size: int
) -> Tree:
    """Compute ``function(*arguments)``, which treats the arguments' rows independently.

    A CPU runs it on chunks of ``chunk_size`` rows, and gives zeros for a chunk in which no row
    ``is_needed [N]``. Under ``vmap`` that saves time only if ``is_needed`` is not batched.
    """
    row_count = len(is_needed)
    if not is_cpu_platform() or not 0 < chunk_size < row_count:
        return function(*arguments)

    def split_rows(array: Array) -> jax.Array:
        padding = [(0, -row_count % chunk_size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, chunk_size, *array.shape[1:])

    def run_chunk(chunk: Tree) -> Tree:
        *rows, is_needed = chunk

        def make_zeros() -> Tree:  # zeros_like varies over devices under shard_map, as rows do
            shapes = jax.eval_shape(function, *rows)
            return jax.tree.map(
                lambda leaf: jnp.zeros_like(rows[0], leaf.dtype, leaf.shape), shapes
            )

        return jax.lax.cond(is_needed.any(), lambda: function(*rows), make_zeros)

    chunks = jax.lax.map(run_chunk, [*map(split_rows, (*arguments, is_needed))])
    return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2)[:row_count], chunks)
