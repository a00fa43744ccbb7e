"""Random scales, crops, flips and colours, applied to an example on the device."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from rcnn_jax.detectors.base import Loss
from rcnn_jax.errors import InputError, require_fraction, require_positive
from rcnn_jax.nets.frames import make_extent_mask
from rcnn_jax.ops import clip_boxes, crop_masks, mirror_boxes
from rcnn_jax.ops.boxes import to_centre_size
from rcnn_jax.ops.resampling import resample_windows
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Canvas, Example, Regions, Tree

MIN_VISIBLE_FRACTION = 0.3
"""A box with less of its area in the crop is dropped."""
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
KEY_STREAM = 0x617567  # separates these random numbers from those of the detector's loss


@stored_as("Augmentation", "scale_range colour_jitter")
@dataclass(frozen=True)
class Augmentation:
    """How a training image changes before the backbone. Hues stay, as classes may use them."""

    scale_range: tuple[float, float] = (0.6, 1.5)
    """The bounds of a log-uniform scale factor. An image that exceeds its canvas is cropped."""
    colour_jitter: float = 0.3
    """The maximum relative change of brightness, contrast and saturation."""

    def __post_init__(self) -> None:
        require_positive(self, "scale_range")
        require_fraction(self, "colour_jitter")


def add_augmentation(loss: Loss, settings: Augmentation, *, mirror: bool = True) -> Loss:
    """Return a loss that first applies ``augment_example`` to each example of its batch."""

    def compute_augmented_loss(params: Tree, batch: Example, keys: jax.Array) -> dict[str, Array]:
        augment = partial(augment_example, settings, mirror=mirror)
        return loss(params, jax.vmap(augment)(batch, keys), keys)

    return compute_augmented_loss


def augment_example(
    settings: Augmentation, example: Example, key: jax.Array, *, mirror: bool = True
) -> Example:
    """Scale, crop, recolour and with ``mirror`` flip an example at random. All shapes stay.

    Raises:
        InputError: if the example holds feature maps instead of pixels.
    """
    if not isinstance(canvas := example.canvas, Canvas):
        raise InputError("augmentation needs a Canvas; got cached feature maps")
    samples = jax.random.uniform(jax.random.fold_in(key, KEY_STREAM), (7,))
    (low, high), shape = settings.scale_range, (canvas.pixels.shape[0], canvas.pixels.shape[1])
    scale, is_flipped = low * (high / low) ** samples[0], (samples[1] < 0.5) & mirror
    extent = jnp.clip((scale * canvas.extent).astype(jnp.int32), 1, jnp.array(shape))
    offset = (jnp.maximum(scale * canvas.extent - extent, 0) * samples[2:4])[::-1]

    def transform_boxes(boxes: Array, valid: Array) -> tuple[jax.Array, Regions]:
        """Return the boxes on the new canvas, and their visible parts."""
        moved = scale * boxes - jnp.tile(offset, 2)
        moved = jnp.where(is_flipped, mirror_boxes(moved, extent[1]), moved)
        clipped = clip_boxes(moved, extent)
        area, visible_area = (to_centre_size(rows)[1].prod(axis=1) for rows in (moved, clipped))
        return moved, Regions(clipped, valid & (visible_area > MIN_VISIBLE_FRACTION * area))

    # The part of the old canvas that the new one shows. A flip reads it from right to left.
    start = (offset + is_flipped * jnp.array([extent[1], 0])) / scale
    step = jnp.array([1 - 2 * is_flipped, 1]) / scale
    window = jnp.concatenate([start, start + step * jnp.array(shape[::-1])])
    is_inside = make_extent_mask(shape, extent)
    (pixels,), _ = resample_windows(
        canvas.pixels.astype(jnp.float32), window[None], shape=shape, extent=canvas.extent
    )
    pixels = _jitter_colours(pixels, is_inside, 1 + settings.colour_jitter * (2 * samples[4:] - 1))

    truth, regions, masks, labels = example[1:]
    moved, visible = transform_boxes(truth.boxes, truth.valid)
    if masks is not None:
        masks = jnp.where(is_flipped, masks[..., ::-1], masks)
        masks = crop_masks(masks, moved, jnp.arange(len(moved)), visible.boxes, size=masks.shape[1])
    if labels is not None:
        columns, rows = (
            (start[axis] + step[axis] * (jnp.arange(length) + 0.5)).astype(jnp.int32)
            for axis, length in enumerate(shape[::-1])
        )
        labels = jnp.where(is_inside, jnp.asarray(labels)[rows[:, None], columns], -1)
    return Example(
        Canvas(pixels, extent),
        truth._replace(boxes=visible.boxes, valid=visible.valid),
        None if regions is None else transform_boxes(*regions)[1],
        masks,
        labels,
    )


def _jitter_colours(pixels: jax.Array, is_inside: jax.Array, factors: jax.Array) -> jax.Array:
    brightness, contrast, saturation = factors
    luma = (pixels * jnp.array(LUMA_WEIGHTS)).sum(axis=-1, keepdims=True)
    mean = luma.mean(where=is_inside[..., None])
    pixels = brightness * (mean + contrast * (luma + saturation * (pixels - luma) - mean))
    return jnp.where(is_inside[..., None], pixels.clip(0, 255), 0)
