"""Resamples windows of an image or a feature map, with one interpolation matrix for each axis.

Unlike RoIAlign it reads every cell that a bin covers, and its gradient needs no scatter.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from rcnn_jax.structs import Array


class Resampled(NamedTuple):
    """The result of ``resample_windows``."""

    values: jax.Array  # [N, h, w, C]; beyond the extent they repeat its outermost cells
    coverage: jax.Array  # [N, h, w]; the fraction of each bin that lies within the extent


def resample_windows(
    array: Array, windows: Array, *, shape: tuple[int, int], extent: Array, stride: float = 1
) -> Resampled:
    """Resize each window of ``array`` to ``shape``, bilinearly and with antialiasing.

    Args:
        array: ``[H, W, C]``, floating-point.
        windows: ``[N, 4]``, boxes in pixels. One whose ``x2 < x1`` is mirrored.
        shape: the height and width of the result.
        extent: ``[2]``, the height and width in pixels of the image without padding.
        stride: the pixels per cell of ``array``.
    """
    chex.assert_rank(array, 3)
    chex.assert_shape(windows, (None, 4))
    windows, extent = jnp.asarray(windows) / stride, jnp.asarray(extent) / stride
    (row_weights, row_coverage), (column_weights, column_coverage) = (
        _compute_weights(windows[:, 1 - axis :: 2], shape[axis], extent[axis], array.shape[axis])
        for axis in (0, 1)
    )
    rows = jnp.einsum("nyh,hwc->nywc", row_weights.astype(array.dtype), array)
    values = jnp.einsum("nxw,nywc->nyxc", column_weights.astype(array.dtype), rows)
    return Resampled(values, row_coverage[:, :, None] * column_coverage[:, None])


def _compute_weights(
    intervals: jax.Array, bin_count: int, length: jax.Array, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """Return the weights ``[N, bin_count, capacity]``, and each bin's coverage."""
    start, stop = intervals[:, :1], intervals[:, 1:]
    step = (stop - start) / bin_count
    centres, bin_size = start + (jnp.arange(bin_count) + 0.5) * step, jnp.abs(step) + 1e-6
    # Dividing by the stride can round a whole length upwards.
    cells, last_cell = jnp.arange(capacity), jnp.maximum(jnp.ceil(length - 1e-3) - 1, 0)
    distances = jnp.abs(jnp.clip(centres - 0.5, 0, last_cell)[..., None] - cells)
    weights = jnp.maximum(1 - distances / jnp.maximum(bin_size, 1)[..., None], 0)
    weights = jnp.where(cells <= last_cell, weights, 0)
    coverage = jnp.clip(jnp.minimum(centres, length - centres) / bin_size + 0.5, 0, 1)
    return weights / weights.sum(axis=-1, keepdims=True), coverage
