"""RoIPool and spatial pyramid pooling, as range-maximum queries on a sparse table.

The table holds the maxima of fixed-size windows at every cell. On a CPU, any range of cells in a
row is the union of two windows whose width is a power of two, so a bin takes two reads per row, or
more if the table's widest window is too narrow. On an accelerator, any bin is the union of 4 x 4
windows whose sides are powers of four, so no loop depends on the boxes.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.ops.platforms import dispatch_by_platform
from rcnn_jax.structs import Array

_QUOTIENT_TABLE_SIZE = 4096
_RADIX = 4  # of the accelerators' windows; 2 would need four times the table

type BinGrid = tuple[jax.Array, jax.Array]
"""The start and stop cells of the bins' rows ``[N, h, 2]`` and columns ``[N, w, 2]``."""


class Maxima(NamedTuple):
    """Maxima, and the flat index of the first cell in row-major order that holds each."""

    value: jax.Array
    argmax: jax.Array

    def merge(self, later: "Maxima") -> "Maxima":
        """Return the elementwise maxima of both, with ties going to ``self``."""
        argmax = jnp.where(later.value > self.value, later.argmax, self.argmax)
        return Maxima(jnp.maximum(self.value, later.value), argmax)


type SearchFn = Callable[[jax.Array, list[BinGrid], bool], Maxima]
"""Maps ``(features, grids, with_argmax)`` to maxima whose fields are ``[N, bins, C]``."""


def roi_pool(
    features: Array,
    boxes: Array,
    *,
    output_size: int | tuple[int, int],
    spatial_scale: float,
    extent: Array | Sequence[int] | None = None,
) -> jax.Array:
    """Compute the maximum over each bin of each box, as ``torchvision.ops.roi_pool`` does.

    Box coordinates are rounded to whole cells, and a bin outside the feature map gives 0. The
    gradient goes to the first cell, in row-major order, that holds the maximum.

    Args:
        features: ``[H, W, C]``.
        boxes: ``[N, 4]`` in image pixels. They receive no gradient.
        output_size: ``h, w``, or one number for both.
        spatial_scale: feature map cells per image pixel, which is 1 / stride.
        extent: ``[2]``, the height and width in cells of the unpadded part of ``features``.

    Returns:
        ``[N, h, w, C]``.
    """
    height, width = np.broadcast_to(output_size, 2).tolist()
    pooled = pool_bins(search_windows, features, boxes, [(height, width)], spatial_scale, extent)
    return pooled.reshape(len(boxes), height, width, features.shape[2])


def spatial_pyramid_pool(
    features: Array,
    boxes: Array,
    *,
    levels: Sequence[int],
    spatial_scale: float,
    extent: Array | Sequence[int] | None = None,
) -> jax.Array:
    """Run `roi_pool` at several output sizes and concatenate the bins, as SPPnet does.

    Args:
        features: ``[H, W, C]``.
        boxes: ``[N, 4]`` in image pixels.
        levels: the side of each square grid of bins, such as ``(6, 3, 2, 1)``.
        spatial_scale: as in `roi_pool`.
        extent: as in `roi_pool`.

    Returns:
        ``[N, bins, C]``: each level's bins in row-major order, with the levels in the given order.
    """
    return pool_bins(
        search_windows, features, boxes, [(level, level) for level in levels], spatial_scale, extent
    )


def pool_bins(
    search: SearchFn,
    features: Array,
    boxes: Array,
    sizes: Sequence[tuple[int, int]],
    spatial_scale: float,
    extent: Array | Sequence[int] | None,
) -> jax.Array:
    """Return ``[N, bins, C]``, the maxima that ``search`` computes for a grid of each size."""
    chex.assert_rank(features, 3)
    chex.assert_shape(boxes, (None, 4))
    extent = jnp.asarray(features.shape[:2] if extent is None else extent, jnp.int32)
    chex.assert_shape(extent, (2,))
    extent = jnp.minimum(extent, jnp.array(features.shape[:2]))
    scaled_boxes = jax.lax.stop_gradient(jnp.asarray(boxes, jnp.float32) * spatial_scale)
    x1, y1, x2, y2 = jax.lax.round(scaled_boxes, jax.lax.RoundingMethod.AWAY_FROM_ZERO).T
    grids = [
        (_compute_bin_ranges(y1, y2, h, extent[0]), _compute_bin_ranges(x1, x2, w, extent[1]))
        for h, w in sizes
    ]
    return _compute_maxima(search, jnp.asarray(features), grids)


def _compute_bin_ranges(
    first: jax.Array, last: jax.Array, bin_count: int, length: jax.Array
) -> jax.Array:
    """Return ``[N, bin_count, 2]``, the start and stop cell of each bin along one axis."""
    side = jnp.maximum(last - first + 1, 1)
    # A quotient's last bit can move an edge by a cell, and XLA does not round it as C does.
    quotients = jnp.asarray(
        np.arange(_QUOTIENT_TABLE_SIZE, dtype=np.float32) / np.float32(bin_count)
    )
    step = jnp.where(side < len(quotients), quotients[side.astype(jnp.int32)], side / bin_count)
    edges = step[:, None] * np.arange(bin_count + 1, dtype=np.float32)
    ranges = jnp.stack([jnp.floor(edges[:, :-1]), jnp.ceil(edges[:, 1:])], axis=-1)
    return jnp.clip(jnp.nan_to_num(ranges + first[:, None, None]), 0, length).astype(jnp.int32)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_maxima(search: SearchFn, features: jax.Array, grids: list[BinGrid]) -> jax.Array:
    return search(features, grids, False).value


@_compute_maxima.defjvp
def _compute_maxima_jvp(
    search: SearchFn,
    primals: tuple[jax.Array, list[BinGrid]],
    tangents: tuple[jax.Array, list[BinGrid]],
) -> tuple[jax.Array, jax.Array]:
    maxima, argmax = search(*primals, True)
    channels = maxima.shape[-1]
    # In float32, because the transpose sums every bin's gradient into its cell.
    tangent = tangents[0].astype(jnp.promote_types(tangents[0].dtype, jnp.float32)).ravel()
    selection = tangent.at[argmax.astype(jnp.int32) * channels + jnp.arange(channels)]
    output_tangent = selection.get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return maxima, output_tangent.astype(tangents[0].dtype)


def search_windows(features: jax.Array, grids: list[BinGrid], with_argmax: bool) -> Maxima:
    """Implement `SearchFn` in plain JAX. XLA removes the argmax if nothing reads it."""
    height, width, _ = features.shape
    bin_count = sum(rows.shape[0] * rows.shape[1] * columns.shape[1] for rows, columns in grids)
    # Wider windows would serve only the bins of boxes that overhang the map.
    power_count = max(width // min(columns.shape[1] for _, columns in grids), 1).bit_length()

    def search_sequentially() -> Maxima:
        # One box's bins stay in cache, and each box's loop runs only for its own height. For few
        # boxes, building the table would cost more than it saves.
        windows = _tabulate_row_windows(
            features, power_count if 2 * bin_count > height * width else 1
        )
        return jax.lax.map(
            lambda box: _concatenate_maxima([_search_grid(windows, *grid) for grid in box], 0),
            grids,
        )

    def search_in_parallel() -> Maxima:
        table = _tabulate_rectangles(features)
        return _concatenate_maxima([_search_rectangles(table, *grid) for grid in grids], axis=1)

    return dispatch_by_platform(cpu=search_sequentially, accelerator=search_in_parallel)


def _concatenate_maxima(parts: list[Maxima], axis: int) -> Maxima:
    return jax.tree.map(lambda *fields: jnp.concatenate(fields, axis), *parts)


def _stack_tables(tables: list[Maxima]) -> Maxima:
    return jax.tree.map(lambda *fields: jnp.stack(fields), *tables)


def _tabulate_cells(features: jax.Array) -> Maxima:
    """Return the table of 1 x 1 windows: the features and their flat cell indices."""
    height, width, _ = features.shape
    cells = jnp.arange(height * width, dtype=np.min_scalar_type(height * width))
    return Maxima(features, jnp.broadcast_to(cells.reshape(height, width, 1), features.shape))


def _zero_empty_bins(bin_maxima: Maxima, is_nonempty: jax.Array, cell_count: int) -> Maxima:
    """Give each empty bin the maximum 0 and an out-of-range argmax."""
    is_nonempty = is_nonempty[..., None]
    return Maxima(
        jnp.where(is_nonempty, bin_maxima.value, 0),
        jnp.where(is_nonempty, bin_maxima.argmax, cell_count),
    )


def _tabulate_rectangles(features: jax.Array) -> Maxima:
    """Return ``[P, Q, H, W, C]``, the maxima of the ``4**p`` x ``4**q`` window at each cell."""
    table = _tabulate_cells(features)
    for axis in (-2, -3):
        tables, side = [table], 1
        while side * _RADIX < features.shape[axis]:
            # The windows that wrap around are never read.
            shifts = [partial(jnp.roll, shift=-step * side, axis=axis) for step in range(_RADIX)]
            tables.append(
                reduce(Maxima.merge, [jax.tree.map(shift, tables[-1]) for shift in shifts])
            )
            side *= _RADIX
        table = _stack_tables(tables)
    return table


def _search_rectangles(table: Maxima, rows: jax.Array, columns: jax.Array) -> Maxima:
    """Return the maxima ``[N, h * w, C]`` of one grid of every box."""
    row_powers, column_powers, height, width, _ = table.value.shape

    def cover_ranges(ranges: jax.Array, power_count: int) -> list[tuple[jax.Array, jax.Array]]:
        """Return the power and the start of each window in a cover of the ranges."""
        start, stop = jnp.unstack(ranges, axis=-1)
        power = ((stop - start)[..., None] > _RADIX ** np.arange(power_count)).sum(axis=-1)
        power = jnp.maximum(power - 1, 0)
        side = _RADIX**power
        starts = [jnp.minimum(start + step * side, stop - side) for step in range(_RADIX)]
        return [(power, jnp.maximum(first, 0)) for first in starts]

    rows, columns = rows[:, :, None], columns[:, None]
    windows = product(cover_ranges(rows, row_powers), cover_ranges(columns, column_powers))
    indices = [((p * column_powers + q) * height + y) * width + x for (p, y), (q, x) in windows]
    table = jax.tree.map(lambda field: jax.lax.collapse(field, 0, -1), table)
    maxima = reduce(jnp.maximum, [_gather_maxima(table, (index,)).value for index in indices])
    # The argmax takes a second pass, because XLA's GPU backend stores a gather with two uses.
    table = table._replace(value=jax.lax.optimization_barrier(table.value))
    candidates = [_gather_maxima(table, (index,)) for index in indices]
    cells = [jnp.where(value == maxima, cell, height * width) for value, cell in candidates]
    is_nonempty = (rows[..., 0] < rows[..., 1]) & (columns[..., 0] < columns[..., 1])
    bin_maxima = _zero_empty_bins(
        Maxima(maxima, reduce(jnp.minimum, cells)), is_nonempty, height * width
    )
    return jax.tree.map(lambda field: jax.lax.collapse(field, 1, 3), bin_maxima)


def _tabulate_row_windows(features: jax.Array, power_count: int) -> Maxima:
    """Return ``[P, H, W, C]``, the maxima of the 1 x ``2**p`` window at each cell."""
    tables = [_tabulate_cells(features)]
    for power in range(power_count - 1):
        # The windows that wrap around are never read.
        shifted = jax.tree.map(partial(jnp.roll, shift=-(2**power), axis=1), tables[-1])
        tables.append(tables[-1].merge(shifted))
    return _stack_tables(tables)


def _search_grid(windows: Maxima, rows: jax.Array, columns: jax.Array) -> Maxima:
    """Return the maxima ``[h * w, C]`` of one grid of one box."""
    power_count, height, width, _ = windows.value.shape
    (top, bottom), (left, right) = rows.T[..., None], columns.T
    power = ((right - left)[:, None] > 2 ** np.arange(1, power_count)).sum(axis=1)

    span_width = 2**power_count  # the cells that two of the widest windows cover
    span_count = jnp.maximum(-(-(right - left).max() // span_width), 1)

    def read_span(step: jax.Array | int) -> Maxima:
        y = jnp.minimum(top + step // span_count, bottom - 1).clip(0)
        first = left + step % span_count * span_width
        xs = (jnp.minimum(x, right - (1 << power)) for x in (first, first + span_width // 2))
        return Maxima.merge(
            *(_gather_maxima(windows, (power, y, x.clip(0, width - 1))) for x in xs)
        )

    step_count = (bottom - top).max() * span_count
    bin_maxima = jax.lax.fori_loop(
        1, step_count, lambda step, bin_maxima: bin_maxima.merge(read_span(step)), read_span(0)
    )
    bin_maxima = _zero_empty_bins(bin_maxima, (top < bottom) & (left < right), height * width)
    return jax.tree.map(lambda field: jax.lax.collapse(field, 0, 2), bin_maxima)


def _gather_maxima(table: Maxima, index: tuple) -> Maxima:
    return jax.tree.map(
        lambda field: field.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False),
        table,
    )
