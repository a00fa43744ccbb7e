"""RoIAlign on one feature map or on a feature pyramid.

Each output bin is a weighted sum of a few cells. As in filter design, each such read is a *tap*.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.ops.platforms import dispatch_by_platform
from rcnn_jax.ops.substitution import allow_substitution
from rcnn_jax.structs import Array

_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 4  # Lin et al. 2017, equation 1

_Tables = list[jax.Array]
"""Each feature map, flattened to ``[H * W, C]``."""


class _Taps(NamedTuple):
    """The cells that the bins read along one axis. Each field is ``[N, bins, taps]``."""

    offset: jax.Array  # row offset + column offset = the index in the concatenated tables
    weight: jax.Array


def roi_align(
    features: Array,
    boxes: Array,
    *,
    output_size: int | tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int = 2,
    aligned: bool = True,
    extent: Array | Sequence[int] | None = None,
) -> jax.Array:
    """Average bilinear samples over each bin of each box, as ``torchvision.ops.roi_align`` does.

    Only reverse-mode differentiation is supported.

    Args:
        features: ``[H, W, C]``.
        boxes: ``[N, 4]`` in image pixels. They receive no gradient.
        output_size: ``h, w``, or one number for both.
        spatial_scale: feature map cells per image pixel, which is 1 / stride.
        sampling_ratio: the number of samples along each side of a bin.
        aligned: if false, use torchvision's legacy mode, in which samples are shifted by half a
            cell and a box is at least one cell wide.
        extent: ``[2]``, the height and width in cells of the unpadded part of ``features``.

    Returns:
        ``[N, h, w, C]``, in the floating-point dtype of ``features``.

    Raises:
        ValueError: if ``sampling_ratio`` is less than 1.
    """
    chex.assert_rank(features, 3)
    chex.assert_shape(boxes, (None, 4))
    extent = jnp.asarray(features.shape[:2] if extent is None else extent, jnp.int32)
    chex.assert_shape(extent, (2,))
    scaled_boxes = jnp.asarray(boxes, jnp.float32) * spatial_scale
    levels = jnp.zeros(len(boxes), int)
    return align_boxes(
        [features], extent[None], scaled_boxes, levels, output_size, sampling_ratio, aligned
    )


def pyramid_roi_align(
    maps: Sequence[Array],
    boxes: Array,
    *,
    strides: Sequence[int],
    output_size: int | tuple[int, int],
    sampling_ratio: int = 2,
    aligned: bool = True,
    extent: Array | Sequence[int] | None = None,
) -> jax.Array:
    """Run `roi_align` on one pyramid level per box, as torchvision's ``MultiScaleRoIAlign`` does.

    A box whose side (the square root of its area) is from 224 to 448 pixels reads the level of
    stride 16. Each doubling or halving of the side moves it by one level.

    Args:
        maps: the feature maps, each ``[H, W, C]``, finest first.
        boxes: ``[N, 4]`` in image pixels.
        strides: the image pixels per cell of each feature map.
        output_size: as in `roi_align`.
        sampling_ratio: as in `roi_align`.
        aligned: as in `roi_align`.
        extent: ``[2]``, the unpadded image's height and width in pixels. Both must be multiples of
            every stride.

    Returns:
        ``[N, h, w, C]``.

    Raises:
        ValueError: if ``strides`` is not ascending or differs from ``maps`` in length, or if
            ``sampling_ratio`` is less than 1.
    """
    chex.assert_shape(list(maps), (None, None, maps[0].shape[-1]))
    chex.assert_shape(boxes, (None, 4))
    if len(strides) != len(maps) or list(strides) != sorted(strides):
        raise ValueError(
            f"strides must be ascending, with one value for each of {len(maps)} maps; got {strides}"
        )
    if extent is None:
        extents = jnp.array([level.shape[:2] for level in maps])
    else:
        chex.assert_shape(jnp.asarray(extent), (2,))
        extents = jnp.asarray(extent, jnp.int32) // jnp.array(strides)[:, None]
    boxes = jnp.asarray(boxes, jnp.float32)
    side = jnp.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    target_level = _CANONICAL_LEVEL + jnp.log2(side / _CANONICAL_SIDE) + 1e-6
    # strides[1:] would be simpler, but JAX 0.11 crashes on an empty constant under shard_map.
    levels = jnp.maximum((target_level[:, None] >= np.log2(strides)).sum(axis=1) - 1, 0)
    scaled_boxes = boxes * jnp.array([1 / stride for stride in strides])[levels, None]
    return align_boxes(maps, extents, scaled_boxes, levels, output_size, sampling_ratio, aligned)


@allow_substitution
def align_boxes(
    maps: Sequence[Array],
    extents: jax.Array,
    boxes: jax.Array,
    levels: jax.Array,
    output_size: int | tuple[int, int],
    sampling_ratio: int,
    aligned: bool,
) -> jax.Array:
    """Pool ``boxes [N, 4]``, each of which is given in cells of its level."""
    if sampling_ratio < 1:
        raise ValueError(
            "sampling_ratio must be at least 1, since an adaptive sample count has no static "
            f"shape; got {sampling_ratio}"
        )
    cell_counts = tuple(level.shape[0] * level.shape[1] for level in maps)
    level_offset = jnp.asarray(_compute_level_offsets(cell_counts))[levels, None, None]
    row_stride = jnp.array([level.shape[1] for level in maps])[levels, None, None]
    boxes = jax.lax.stop_gradient(boxes)
    compute_taps = partial(_compute_taps, sampling_ratio=sampling_ratio, aligned=aligned)
    rows, columns = (
        jax.vmap(partial(compute_taps, bin_count=int(bin_count)))(interval, map_lengths)
        for interval, map_lengths, bin_count in zip(
            (boxes[:, 1::2], boxes[:, 0::2]),
            extents[levels].T,
            np.broadcast_to(output_size, 2),
            strict=True,
        )
    )
    rows = rows._replace(offset=level_offset + rows.offset * row_stride)
    # Under shard_map, adding this makes replicated maps vary over devices as their gradients do.
    zero = jnp.zeros_like(rows.weight, jnp.result_type(*maps, float), shape=())
    tables = [zero + level.reshape(-1, level.shape[2]) for level in maps]
    return _sum_taps(cell_counts, tables, rows, columns)


def _compute_level_offsets(cell_counts: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *cell_counts[:-1]])


def _compute_taps(
    interval: jax.Array, length: jax.Array, *, bin_count: int, sampling_ratio: int, aligned: bool
) -> _Taps:
    start, stop = interval - 0.5 if aligned else interval
    bin_size = (stop - start if aligned else jnp.maximum(stop - start, 1)) / bin_count
    sample_offsets = (np.arange(sampling_ratio, dtype=np.float32) + 0.5) / sampling_ratio
    bin_starts = start + np.arange(bin_count, dtype=np.float32)[:, None] * bin_size
    position = bin_starts + sample_offsets * bin_size
    inside = (position >= -1) & (position <= length)
    position = jnp.clip(jnp.where(inside, position, 0), 0, length - 1)
    lower = position.astype(jnp.int32)
    upper, fraction = jnp.minimum(lower + 1, length - 1), position - lower
    weights = [jnp.where(inside, weight / sampling_ratio, 0) for weight in (1 - fraction, fraction)]
    return _Taps(jnp.maximum(jnp.hstack([lower, upper]), 0), jnp.hstack(weights))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_taps(
    cell_counts: tuple[int, ...], tables: _Tables, rows: _Taps, columns: _Taps
) -> jax.Array:
    """Sum all taps in one fused gather.

    The custom VJP avoids the copy of the result per tap that automatic differentiation would store.
    """
    table, total = jnp.concatenate(tables), jnp.float32(0)
    for row, column in product(range(rows.offset.shape[2]), repeat=2):
        index = rows.offset[:, :, None, row] + columns.offset[:, None, :, column]
        weight = rows.weight[:, :, None, row] * columns.weight[:, None, :, column]
        values = table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        total += weight[..., None] * values
    return total.astype(table.dtype)


def _sum_taps_forward(
    cell_counts: tuple[int, ...], tables: _Tables, rows: _Taps, columns: _Taps
) -> tuple[jax.Array, tuple[_Taps, _Taps]]:
    return _sum_taps(cell_counts, tables, rows, columns), (rows, columns)


def _sum_taps_backward(
    cell_counts: tuple[int, ...], taps: tuple[_Taps, _Taps], cotangent: jax.Array
) -> tuple[_Tables, None, None]:
    rows, columns = taps

    def scatter_by_box(tables: _Tables) -> _Tables:
        # One box's updates stay in the CPU's cache.
        boxes = (rows, columns, cotangent)
        return jax.lax.scan(lambda sums, box: (_scatter_taps(sums, *box), None), tables, boxes)[0]

    def scatter_all(tables: _Tables) -> _Tables:
        # XLA would otherwise share one table of zeros between two calls, and copy it.
        zero, _ = jax.lax.optimization_barrier((jnp.float32(0), rows.weight))
        return _scatter_taps([table + zero for table in tables], rows, columns, cotangent)

    zeros = [
        jnp.zeros_like(cotangent, jnp.float32, (cell_count, cotangent.shape[-1]))
        for cell_count in cell_counts
    ]
    tables = dispatch_by_platform(zeros, cpu=scatter_by_box, accelerator=scatter_all)
    return [table.astype(cotangent.dtype) for table in tables], None, None


def _scatter_taps(tables: _Tables, rows: _Taps, columns: _Taps, cotangent: jax.Array) -> _Tables:
    """Scatter-add the bins' cotangents into the cells that they read.

    Each table drops the indices that belong to other levels.
    """
    index = rows.offset[..., None, :, None] + columns.offset[..., None, :, None, :]
    weight = rows.weight[..., None, :, None] * columns.weight[..., None, :, None, :]
    updates = weight[..., None] * cotangent[..., None, None, :]
    return [
        table.at[index - level_offset].add(updates, mode="drop", wrap_negative_indices=False)
        for table, level_offset in zip(
            tables, _compute_level_offsets([len(table) for table in tables]), strict=True
        )
    ]


_sum_taps.defvjp(_sum_taps_forward, _sum_taps_backward)
