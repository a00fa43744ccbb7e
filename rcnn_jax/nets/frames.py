"""Masks that keep a canvas's padding out of a network's feature maps.

An image's *frame* is its extent rounded up to the backbone's ``multiple``: its largest stride, or
a transformer's patch size. A network applies a ``PaddingMask`` before each convolution, which then
reads zeros beyond the frame, as it would at the edge of a canvas of exactly the frame's size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rcnn_jax.ops.substitution import allow_substitution
from rcnn_jax.structs import Array

LARGEST_STRIDE = 32


def compute_frame_shape(
    extent: Array, stride: int = 1, multiple: int = LARGEST_STRIDE
) -> jax.Array:
    """Compute the frame's height and width ``[..., 2]`` on a feature map of this ``stride``.

    Args:
        extent: ``[..., 2]``, the image's height and width in pixels.
        stride: of the feature map. With 1, the result is in pixels.
        multiple: the frame's sides in pixels are multiples of it.
    """
    frame = -(-jnp.maximum(extent, 1) // multiple) * multiple
    return -(-frame // stride)


def make_extent_mask(shape: tuple[int, ...], extent: Array) -> jax.Array:
    """Mark ``[..., H, W]`` the cells of a map of ``shape`` that lie within ``extent [..., 2]``."""
    rows, columns = (jnp.arange(shape[axis]) < extent[..., axis, None] for axis in (0, 1))
    return rows[..., :, None] & columns[..., None, :]


def mask_padding(maps: jax.Array, extents: Array) -> jax.Array:
    """Set ``maps [B, H, W, C]`` to zero beyond ``extents [B, 2]``, which count cells."""
    return jnp.where(make_extent_mask(maps.shape[1:3], extents)[..., None], maps, 0)


class PaddingMask(NamedTuple):
    """A function that zeroes a batch's feature maps, at any stride, beyond each image's frame."""

    frames: Array | None = None
    """``[B, 2]``, each frame's height and width in pixels. None means that there is no padding."""
    canvas_height: int = 0
    """In pixels. A map's stride is this divided by the map's height."""

    @allow_substitution
    def __call__(self, maps: jax.Array) -> jax.Array:
        """Set ``maps [B, H, W, C]`` to zero beyond the frames."""
        if self.frames is None:
            return maps
        return mask_padding(maps, self.frames // (self.canvas_height // maps.shape[1]))


NO_PADDING = PaddingMask()
"""The identity, for crops and for images that fill their canvas."""
