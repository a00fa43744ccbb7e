"""R-CNN's region features: each region is warped to a square crop for the backbone."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rcnn_jax.errors import InputError
from rcnn_jax.nets import Backbone
from rcnn_jax.ops import warp
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Canvas, Tree


@stored_as("CropSettings", "size context square")
@dataclass(frozen=True)
class CropSettings:
    """How a region becomes the backbone's input. The defaults are R-CNN's."""

    size: int = 227
    """The side of the crop, in pixels."""
    context: int = 16
    """The pixels of image context on each side of the region, after scaling."""
    square: bool = False
    """Whether to widen the region's shorter side, instead of stretching it."""

    def __post_init__(self) -> None:
        if not 0 <= 2 * self.context < self.size:
            raise InputError(
                f"context must be >= 0 and less than half of size={self.size}; got {self.context}"
            )


def compute_crop_features(
    backbone: Backbone, crop: CropSettings, params: Tree, canvas: Canvas, boxes: Array
) -> dict[str, jax.Array]:
    """Compute each layer's features ``[N, D]`` for ``boxes [N, 4]``."""
    return backbone.apply(params["backbone"], warp_regions(backbone, crop, canvas, boxes))


def warp_regions(backbone: Backbone, crop: CropSettings, canvas: Canvas, boxes: Array) -> jax.Array:
    """Warp ``boxes [N, 4]`` to crops ``[N, S, S, 3]``, with the mean colour outside the image."""
    return warp(
        canvas.pixels,
        boxes,
        size=crop.size,
        context=crop.context,
        square=crop.square,
        extent=canvas.extent,
        fill=jnp.asarray(backbone.mean),  # which is zero after normalisation
    )
