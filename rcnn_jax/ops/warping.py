"""R-CNN's warp, which resamples any box to a square crop with a fixed margin of context."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.ops.boxes import from_centre_size, to_centre_size
from rcnn_jax.ops.platforms import dispatch_by_platform
from rcnn_jax.structs import Array, Canvas

_MAX_STRIP_RATIO = 8  # image width / crop size; a strip's cost grows with the image width


class _Taps(NamedTuple):
    """The two pixels that each sample reads along one axis. Each field is ``[S]``."""

    lower: jax.Array
    upper: jax.Array
    weight: jax.Array  # of the upper pixel
    inside: jax.Array


def context_boxes(boxes: Array, *, size: int, context: int, square: bool = False) -> jax.Array:
    """Compute the windows that `warp` reads, by enlarging each box about its centre.

    Args:
        boxes: ``[..., 4]``.
        size: the side of a crop.
        context: the margin around the box, in crop pixels.
        square: if true, first enlarge the shorter side of each box to equal the longer.

    Returns:
        ``[..., 4]``, neither clipped to the image nor rounded.

    Raises:
        ValueError: unless ``0 <= 2 * context < size``.
    """
    chex.assert_shape(boxes, (..., 4))
    if not 0 <= 2 * context < size:
        raise ValueError(f"context must be >= 0 and < size / 2; got {context=}, {size=}")
    centre, sides = to_centre_size(boxes)
    if square:
        sides = sides.max(axis=-1, keepdims=True)
    return from_centre_size(centre, sides * (size / (size - 2 * context)))


def warp(
    image: Array,
    boxes: Array,
    *,
    size: int = 227,
    context: int = 16,
    square: bool = False,
    extent: Array | Sequence[int] | None = None,
    fill: Array | Sequence[float] | float = 0.0,
) -> jax.Array:
    """Resample each box and its context to a square crop (Girshick et al. 2014, appendix A).

    Sampling is bilinear at pixel centres, without antialiasing, as in ``cv2.resize``. A sample
    inside the image never blends with ``fill``: the edge pixels are replicated instead.

    Args:
        image: ``[H, W, C]``, uint8 or floating-point.
        boxes: ``[N, 4]``.
        size: ``S``, the side of a crop.
        context: the margin around the box, in crop pixels.
        square: if true, keep the aspect ratio by taking more context along the shorter side.
        extent: ``[2]``, the height and width of the unpadded part of ``image``.
        fill: the value of samples outside the image, a scalar or ``[C]``.

    Returns:
        float32 ``[N, S, S, C]``.

    Raises:
        ValueError: unless ``0 <= 2 * context < size``.
    """
    chex.assert_rank(image, 3)
    chex.assert_shape(boxes, (None, 4))
    extent = jnp.asarray(image.shape[:2] if extent is None else extent, jnp.int32)
    chex.assert_shape(extent, (2,))
    fill = jnp.broadcast_to(jnp.asarray(fill, jnp.float32), image.shape[2:])
    windows = context_boxes(boxes, size=size, context=context, square=square)
    x1, y1, x2, y2 = windows.T
    compute_taps = jax.vmap(_compute_taps, in_axes=(0, 0, None, None))
    rows, columns = compute_taps(y1, y2, size, extent[0]), compute_taps(x1, x2, size, extent[1])

    def warp_in_parallel(image: Array) -> jax.Array:
        return jax.vmap(partial(_resample_from_corners, _interpolate_fusibly, image, fill))(
            rows, columns
        )

    def warp_sequentially(image: Array) -> jax.Array:
        # One crop's intermediate arrays stay in the CPU's cache.
        is_narrow = image.shape[1] <= _MAX_STRIP_RATIO * size
        resample = (
            _resample_from_strip if is_narrow else partial(_resample_from_corners, _interpolate)
        )
        return jax.lax.map(lambda taps: resample(image, fill, *taps), (rows, columns))

    return dispatch_by_platform(image, cpu=warp_sequentially, accelerator=warp_in_parallel)


def warp_windows(
    canvases: Canvas, image_indices: Array, windows: Array, *, size: int, fill: Sequence[float]
) -> jax.Array:
    """Run `warp` without context on windows from a batch of images, without copying the images.

    Args:
        canvases: a batch, with pixels ``[B, H, W, C]``.
        image_indices: ``[N]``, the index in that batch of each window's image.
        windows: ``[N, 4]``. Swapping ``x1`` and ``x2`` gives the horizontally flipped crop.
        size: ``S``, the side of a crop.
        fill: ``[C]``, the value of samples outside the image.

    Returns:
        float32 ``[N, S, S, C]``.
    """
    all_rows = jax.lax.collapse(jnp.asarray(canvases.pixels), 0, 2)

    def warp_window(index: jax.Array, window: jax.Array) -> jax.Array:
        (x1, y1, x2, y2), (height, width) = window, jnp.asarray(canvases.extent)[index]
        rows, columns = _compute_taps(y1, y2, size, height), _compute_taps(x1, x2, size, width)
        first_row = index * canvases.pixels.shape[1]
        rows = rows._replace(lower=first_row + rows.lower, upper=first_row + rows.upper)
        return _resample_from_corners(
            _interpolate_fusibly, all_rows, jnp.array(fill, jnp.float32), rows, columns
        )

    return jax.vmap(warp_window)(jnp.asarray(image_indices), jnp.asarray(windows, jnp.float32))


def _resample_from_corners(
    interpolate: Callable[..., jax.Array],
    image: Array,
    fill: jax.Array,
    rows: _Taps,
    columns: _Taps,
) -> jax.Array:
    """Gather four pixels per sample. On an accelerator this is one fused kernel."""
    above, below = (
        interpolate(
            _gather_pixels(image, (row[:, None], columns.lower)),
            _gather_pixels(image, (row[:, None], columns.upper)),
            columns.weight[:, None],
        )
        for row in (rows.lower, rows.upper)
    )
    return _fill_outside(interpolate(above, below, rows.weight[:, None, None]), fill, rows, columns)


def _resample_from_strip(image: Array, fill: jax.Array, rows: _Taps, columns: _Taps) -> jax.Array:
    """Interpolate whole rows first, which vectorises and leaves two scattered reads per sample."""
    above, below = _gather_pixels(image, rows.lower), _gather_pixels(image, rows.upper)
    strip = _interpolate(above, below, rows.weight[:, None, None])  # [S, W, C]
    left = _gather_pixels(strip, np.s_[:, columns.lower])
    right = _gather_pixels(strip, np.s_[:, columns.upper])
    return _fill_outside(_interpolate(left, right, columns.weight[:, None]), fill, rows, columns)


def _gather_pixels(pixels: Array, index: Any) -> jax.Array:
    selection = jnp.asarray(pixels).at[index]
    return selection.get(mode="promise_in_bounds", wrap_negative_indices=False).astype(jnp.float32)


def _interpolate(first: jax.Array, second: jax.Array, weight: jax.Array) -> jax.Array:
    return first + (second - first) * weight


def _interpolate_fusibly(first: jax.Array, second: jax.Array, weight: jax.Array) -> jax.Array:
    """Interpolate with one use of each operand: XLA's GPU backend stores a gather used twice."""
    return first * (1 - weight) + second * weight


def _fill_outside(crop: jax.Array, fill: jax.Array, rows: _Taps, columns: _Taps) -> jax.Array:
    return jnp.where((rows.inside[:, None] & columns.inside)[..., None], crop, fill)


def _compute_taps(start: jax.Array, stop: jax.Array, size: int, length: jax.Array) -> _Taps:
    centres = start + (jnp.arange(size, dtype=jnp.float32) + 0.5) * ((stop - start) / size)
    inside = (centres >= 0) & (centres < length)
    position = jnp.clip(jnp.where(inside, centres - 0.5, 0), 0, length - 1)
    lower = position.astype(jnp.int32)
    return _Taps(lower, jnp.minimum(lower + 1, length - 1), position - lower, inside)
