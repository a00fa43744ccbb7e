"""Pads row counts to a few fixed capacities, so that few shapes are compiled."""

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.structs import Array, Tree


def pad_rows(rows: Tree, count: int) -> Tree:
    """Pad every array to ``count`` rows with zeros, on the host or device where it resides."""

    def pad_array(array: Tree) -> Array:
        if len(array) == count:
            return array
        widths = [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1)
        return (jnp.pad if isinstance(array, jax.Array) else np.pad)(array, widths)

    return jax.tree.map(pad_array, rows)


def round_up_capacity(count: int, *, minimum: int, step: int | None = None) -> int:
    """Round ``count`` up to ``minimum`` times a power of 2, or above ``step`` to its multiple."""
    if step and count > step:
        return count + -count % step
    return minimum << max(0, (count - 1) // minimum).bit_length()
