"""Mask cropping and pasting, with one interpolation matrix for each axis."""

from types import ModuleType
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.ops.boxes import MIN_SIDE
from rcnn_jax.structs import Array


def crop_masks(
    masks: Array, object_boxes: Array, index: Array, boxes: Array, *, size: int
) -> jax.Array:
    """Resample each matched object's mask into a box, to give Mask R-CNN's training targets.

    Upsampling is bilinear at cell centres, and downsampling averages over each cell's area. A
    target is 0 outside its object's box.

    Args:
        masks: ``[G, S, S]`` with values from 0 to 1. Each mask spans its object's box.
        object_boxes: ``[G, 4]``.
        index: ``[N]``, the index of the object matched to each box.
        boxes: ``[N, 4]``.
        size: the side of a target, in cells.

    Returns:
        float32 ``[N, size, size]``.
    """
    chex.assert_rank(masks, 3)
    chex.assert_shape(object_boxes, (len(masks), 4))
    chex.assert_shape(boxes, (None, 4))
    chex.assert_shape(index, (len(boxes),))
    if len(masks) == 0:
        return jnp.zeros((len(boxes), size, size), jnp.float32)

    def crop_mask(mask: jax.Array, object_box: jax.Array, box: jax.Array) -> jax.Array:
        row_weights = _compute_crop_weights(object_box[1::2], box[1::2], mask.shape[0], size)
        column_weights = _compute_crop_weights(object_box[0::2], box[0::2], mask.shape[1], size)
        # Rounding can exceed 1, and the cross-entropy with such a target has no lower bound.
        return jnp.minimum(_resample_mask(mask, row_weights, column_weights), 1)

    matched_boxes = jnp.asarray(object_boxes, jnp.float32)[index]
    return jax.vmap(crop_mask)(
        jnp.asarray(masks)[index], matched_boxes, jnp.asarray(boxes, jnp.float32)
    )


def paste_masks(masks: Array, boxes: Array, shape: tuple[int, int]) -> jax.Array:
    """Resize each mask to its box in an image, as torchvision's ``paste_masks_in_image`` does.

    Args:
        masks: ``[N, S, S]``.
        boxes: ``[N, 4]``.
        shape: the image's height and width.

    Returns:
        float32 ``[N, H, W]``, not thresholded.
    """
    chex.assert_rank(masks, 3)
    chex.assert_shape(boxes, (len(masks), 4))

    def paste_mask(mask: jax.Array, box: jax.Array) -> jax.Array:
        row_weights, column_weights = (
            _compute_paste_weights(
                jnp, jnp.arange(length), *_compute_paste_span(jnp, interval, mask_size), mask_size
            )
            for interval, mask_size, length in zip(
                (box[1::2], box[0::2]), mask.shape, shape, strict=True
            )
        )
        return _resample_mask(mask, row_weights, column_weights)

    return jax.vmap(paste_mask)(jnp.asarray(masks), jnp.asarray(boxes, jnp.float32))


def paste_mask_patch(
    mask: Array, box: Array, shape: tuple[int, int]
) -> tuple[int, int, np.ndarray]:
    """Compute only the part of a `paste_masks` image that the box covers, in NumPy.

    Args:
        mask: ``[S, S]``.
        box: ``[4]``.
        shape: the image's height and width.

    Returns:
        ``top``, ``left`` and a float32 patch, which lies within the image and may be empty. The
        rest of the image is 0.
    """
    chex.assert_rank(mask, 2)
    chex.assert_shape(box, (4,))
    mask, box = np.asarray(mask, np.float32), np.asarray(box, np.float32)

    def compute_axis_weights(
        interval: np.ndarray, mask_size: int, length: int
    ) -> tuple[int, np.ndarray]:
        span = _compute_paste_span(np, interval, mask_size)
        first, stop = np.clip(np.nan_to_num(span), 0, length).astype(int)
        return int(first), _compute_paste_weights(np, np.arange(first, stop), *span, mask_size)

    (top, row_weights), (left, column_weights) = map(
        compute_axis_weights, (box[1::2], box[0::2]), mask.shape, shape
    )
    return top, left, row_weights @ mask @ column_weights.T


def _compute_paste_span(xp: ModuleType, interval: Array, mask_size: int) -> tuple[Any, Any]:
    """Return the start and stop pixels of a pasted mask, including its border of one cell."""
    centre = (interval[0] + interval[1]) / 2
    half_length = xp.maximum(
        (interval[1] - interval[0]) / 2 * xp.float32((mask_size + 2) / mask_size), 0
    )
    return xp.trunc(centre - half_length), xp.trunc(centre + half_length) + 1


def _compute_paste_weights(
    xp: ModuleType, pixels: Array, start: Any, stop: Any, mask_size: int
) -> Any:
    """Return bilinear weights ``[pixels, mask_size]``. The zero border needs no columns."""
    position = (pixels.astype(xp.float32) - start + 0.5) * ((mask_size + 2) / (stop - start)) - 1.5
    return xp.fmax(1 - xp.abs(position[:, None] - xp.arange(mask_size, dtype=xp.float32)), 0)


def _compute_crop_weights(
    object_interval: jax.Array, interval: jax.Array, mask_size: int, size: int
) -> jax.Array:
    """Return ``[size, mask_size]``, the weight of each mask cell in each target cell."""
    start, stop = (interval - object_interval[0]) * (
        mask_size / jnp.maximum(object_interval[1] - object_interval[0], MIN_SIDE)
    )
    step = jnp.maximum((stop - start) / size, MIN_SIDE)
    centres = start + (jnp.arange(size, dtype=jnp.float32)[:, None] + 0.5) * step

    def compute_overlap(width: jax.Array, low: jax.Array | int, high: jax.Array | int) -> jax.Array:
        intersection = jnp.minimum(high - centres, width / 2) - jnp.maximum(
            low - centres, -width / 2
        )
        return jnp.where(intersection > 0, intersection, 0)

    # The mean over a window one cell wide is linear interpolation.
    weights = compute_overlap(
        jnp.maximum(step, 1), jnp.arange(mask_size), jnp.arange(mask_size) + 1
    )
    total = weights.sum(axis=1, keepdims=True)
    inside_fraction = compute_overlap(step, 0, mask_size) / step
    return jnp.where(total > 0, weights / total * inside_fraction, 0)


def _resample_mask(mask: jax.Array, row_weights: jax.Array, column_weights: jax.Array) -> jax.Array:
    matrices = [row_weights, mask.astype(jnp.float32), column_weights.T]
    return jnp.linalg.multi_dot(matrices, precision=jax.lax.Precision.HIGHEST)
