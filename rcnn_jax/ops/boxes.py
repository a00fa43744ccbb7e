"""Box geometry and the box coder. The arithmetic is float32 for inputs of any dtype."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import chex
import jax
import jax.numpy as jnp

from rcnn_jax.errors import InputError
from rcnn_jax.structs import Array

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]

MAX_LOG_SCALE = math.log(1000 / 16)
"""Decoding clamps the logarithm of a side's scale factor to this, to prevent overflow."""

MIN_SIDE = 1e-3
"""Encoding clamps shorter sides to this, so that padding gives finite values and gradients."""


def iou(boxes: Array, others: Array) -> jax.Array:
    """Compute the intersection over union (IoU) of every pair of boxes.

    Args:
        boxes: ``[N, 4]``.
        others: ``[M, 4]``.

    Returns:
        ``[N, M]``, with 0 where either box has no area.
    """
    chex.assert_shape([boxes, others], (None, 4))
    x1, y1, x2, y2 = jnp.asarray(boxes, jnp.float32).T[:, :, None]
    u1, v1, u2, v2 = jnp.asarray(others, jnp.float32).T[:, None, :]
    intersection = _compute_area(
        jnp.maximum(x1, u1), jnp.maximum(y1, v1), jnp.minimum(x2, u2), jnp.minimum(y2, v2)
    )
    union = _compute_area(x1, y1, x2, y2) + _compute_area(u1, v1, u2, v2) - intersection
    return intersection / jnp.where(union > 0, union, 1)


def generalised_iou(boxes: Array, others: Array) -> tuple[jax.Array, jax.Array]:
    """Compute the IoU and the generalised IoU (Rezatofighi et al., 2019) of paired boxes.

    The generalised IoU tends to -1 as the boxes move apart, so it has a gradient even for disjoint
    boxes.

    Args:
        boxes: ``[N, 4]``.
        others: ``[N, 4]``; row ``i`` is compared with row ``i`` of ``boxes``.

    Returns:
        The IoU ``[N]`` and the generalised IoU ``[N]``.
    """
    chex.assert_shape([boxes, others], (len(boxes), 4))
    corners, other_corners = jnp.asarray(boxes, jnp.float32).T, jnp.asarray(others, jnp.float32).T
    low, high = jnp.minimum(corners, other_corners), jnp.maximum(corners, other_corners)
    intersection = _compute_area(*high[:2], *low[2:])
    enclosing_area = _compute_area(*low[:2], *high[2:])
    union = _compute_area(*corners) + _compute_area(*other_corners) - intersection
    ious = intersection / jnp.where(union > 0, union, 1)
    return ious, ious - (enclosing_area - union) / jnp.where(enclosing_area > 0, enclosing_area, 1)


def clip_boxes(boxes: Array, extent: Array | Sequence[float]) -> jax.Array:
    """Clip ``boxes [..., 4]`` to an image whose height and width are ``extent [2]``."""
    limits = jnp.asarray(extent, jnp.float32)
    chex.assert_shape(boxes, (..., 4))
    chex.assert_shape(limits, (2,))
    return jnp.clip(jnp.asarray(boxes, jnp.float32), 0, jnp.tile(limits[::-1], 2))


def mirror_boxes(boxes: Array, width: Array | float) -> jax.Array:
    """Return ``boxes [..., 4]`` after a horizontal flip of an image that is ``width`` wide."""
    chex.assert_shape(boxes, (..., 4))
    x1, y1, x2, y2 = jnp.unstack(jnp.asarray(boxes, jnp.float32), axis=-1)
    return jnp.stack([width - x2, y1, width - x1, y2], axis=-1)


def convert_boxes(boxes: Array, input_format: BoxFormat, output_format: BoxFormat) -> jax.Array:
    """Convert boxes between the formats of torchvision's ``box_convert``.

    A coordinate or size that both formats have is copied without rounding.

    Args:
        boxes: ``[..., 4]``.
        input_format: ``xyxy`` (two corners, as in all other operators), ``xywh`` (the top left
            corner and the size) or ``cxcywh`` (the centre and the size).
        output_format: the format of the result.

    Returns:
        ``[..., 4]``.

    Raises:
        InputError: if a format is unknown.
    """
    chex.assert_shape(boxes, (..., 4))
    for name, value in {"input_format": input_format, "output_format": output_format}.items():
        if value not in (formats := get_args(BoxFormat)):
            raise InputError(f"{name} must be one of {', '.join(formats)}; got {value!r}")
    boxes = jnp.asarray(boxes, jnp.float32)
    if input_format == output_format:
        return boxes
    if input_format == "xyxy":
        low, (centre, size) = boxes[..., :2], to_centre_size(boxes)
        return jnp.concatenate([low if output_format == "xywh" else centre, size], axis=-1)
    point, size = jnp.split(boxes, 2, axis=-1)
    if input_format == "xywh":
        halves = [point, point + size] if output_format == "xyxy" else [point + size / 2, size]
        return jnp.concatenate(halves, axis=-1)
    corners = from_centre_size(point, size)
    return corners if output_format == "xyxy" else corners.at[..., 2:].set(size)


def encode_boxes(boxes: Array, targets: Array) -> jax.Array:
    """Compute the regression deltas from ``boxes`` to ``targets``.

    The parameterisation is that of Girshick et al. (2014), appendix C. Boxes without area give
    finite deltas and gradients.

    Args:
        boxes: ``[..., 4]``, the reference boxes, such as anchors or proposals.
        targets: ``[..., 4]``. Its leading dimensions broadcast with those of ``boxes``.

    Returns:
        ``[..., 4]``: the centre's shift in x and y divided by the reference box's width and height,
        then the logarithms of the width ratio and of the height ratio.
    """
    chex.assert_shape([boxes, targets], (..., 4))
    centre, size = to_centre_size(boxes)
    target_centre, target_size = to_centre_size(targets)
    size, target_size = jnp.maximum(size, MIN_SIDE), jnp.maximum(target_size, MIN_SIDE)
    return jnp.concatenate([(target_centre - centre) / size, jnp.log(target_size / size)], axis=-1)


def decode_boxes(boxes: Array, deltas: Array) -> jax.Array:
    """Apply regression deltas to boxes. This is the inverse of `encode_boxes`.

    Args:
        boxes: ``[..., 4]``, the reference boxes.
        deltas: ``[..., 4]``. Leading dimensions broadcast, so ``boxes[:, None]`` can be combined
            with per-class deltas ``[N, K, 4]``.

    Returns:
        ``[..., 4]``. A side grows by a factor of at most 62.5.
    """
    chex.assert_shape([boxes, deltas], (..., 4))
    centre, size = to_centre_size(boxes)
    shift, log_scale = jnp.split(jnp.asarray(deltas, jnp.float32), 2, axis=-1)
    scale = jnp.exp(jnp.minimum(log_scale, MAX_LOG_SCALE))
    return from_centre_size(centre + shift * size, size * scale)


def to_centre_size(boxes: Array) -> tuple[jax.Array, jax.Array]:
    """Convert ``boxes [..., 4]`` to centres ``x, y`` and sizes ``w, h``, each ``[..., 2]``."""
    low, high = jnp.split(jnp.asarray(boxes, jnp.float32), 2, axis=-1)
    return (low + high) / 2, high - low


def from_centre_size(centre: jax.Array, size: jax.Array) -> jax.Array:
    """Convert centres and sizes, each ``[..., 2]``, to boxes ``[..., 4]``."""
    return jnp.concatenate([centre - size / 2, centre + size / 2], axis=-1)


def _compute_area(x1: jax.Array, y1: jax.Array, x2: jax.Array, y2: jax.Array) -> jax.Array:
    return jnp.maximum(x2 - x1, 0) * jnp.maximum(y2 - y1, 0)
