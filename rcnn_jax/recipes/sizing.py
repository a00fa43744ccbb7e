"""Adapts a recipe's image size, anchors, capacities and step count to a data set."""

import math
from dataclasses import replace

import numpy as np

from rcnn_jax.data import Dataset
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.data.tiles import make_tiled_dataset
from rcnn_jax.detectors.spec import ObjectStatistics
from rcnn_jax.errors import InputError
from rcnn_jax.stages import Recipe
from rcnn_jax.stages.object_sizes import get_object_sizes

SMALL_OBJECT_SIDE = 21
"""In pixels. Scaling leaves three quarters of each class's objects at least this large."""
SCALE_FACTORS = (1, 4 / 3, 5 / 3, 2)
"""The candidate multiples of a recipe's image size. Beyond the last, tiles cost less."""
MIN_SHORT_SIDE = 224
MIN_OBJECTS_PER_CLASS = 10
"""A class with fewer objects does not decide the image size by itself."""
REFERENCE_IMAGE_COUNT = 2000
"""A recipe's steps are for this many images. A larger set gets more steps, but fewer epochs."""
MIN_STEP_FRACTION = 0.21


def sized_for(
    recipe: Recipe, dataset: Dataset, *, short_side: int | None = None
) -> tuple[Recipe, Dataset]:
    """Adapt the recipe's image size, anchors, capacities and step count to ``dataset``.

    Args:
        recipe: such as one from ``small_recipe``.
        dataset: the training images.
        short_side: fixes the size of the scaled images, and disables tiling.

    Returns:
        The recipe, and what to train on: ``dataset``, or its tiles if ``recipe.tile`` is set.

    Raises:
        InputError: if there are no objects, or ``short_side`` is invalid for the detector.
    """
    spec = recipe.detector
    if spec.image is None:
        if short_side is not None:
            raise InputError(f"short_side does not apply to {spec.method!r}, which warps regions")
        return _scale_steps(recipe, dataset), dataset

    image, tile = _choose_image_size(spec.image, dataset, short_side), None
    has_small_objects = _compute_small_side(dataset, image) < SMALL_OBJECT_SIDE
    if short_side is None and has_small_objects and not spec.needs_proposals:
        image, tile = _choose_tile_size(spec.image, image, dataset)
        dataset = make_tiled_dataset(dataset, tile) if tile else dataset
    counts = np.array([np.sum(~record.truth.difficult) for record in dataset.records])
    objects = ObjectStatistics(get_object_sizes(dataset, image)[0], counts)
    spec = spec.replace(image=image).adapt_to_objects(objects)
    return _scale_steps(replace(recipe, detector=spec, tile=tile), dataset), dataset


def _choose_image_size(
    default: ImageSettings, dataset: Dataset, short_side: int | None
) -> ImageSettings:
    """Choose the smallest size that keeps small objects visible, at the median aspect ratio."""
    shapes = np.sort([(record.height, record.width) for record in dataset.records], axis=1)
    default_ratio = default.long_side / default.short_sides[-1]
    ratio = np.median(shapes[:, 1] / shapes[:, 0])
    # Up to 3:2, the recipe's own aspect ratio loses too little resolution to justify more pixels.
    ratio = default_ratio if ratio < 1.55 else min(ratio, 10)
    has_squares = bool(np.mean(shapes[:, 0] == shapes[:, 1]) > 0.1)

    def make_settings(short: float) -> ImageSettings:
        short = max(1, round(short / default.multiple)) * default.multiple
        long = round(short * ratio / default.multiple) * default.multiple
        return replace(default, short_sides=(short,), long_side=long, square_canvas=has_squares)

    if short_side is not None:
        if short_side < 1:
            raise InputError(f"short_side must be positive; got {short_side}")
        return make_settings(short_side)
    # The area is limited to twice the recipe's, however elongated the images are.
    base_side = default.short_sides[-1] * min(1, math.sqrt(2 * default_ratio / ratio))
    native_side = min(base_side, max(np.median(shapes[:, 0]), MIN_SHORT_SIDE))
    for side in (native_side, *(base_side * factor for factor in SCALE_FACTORS)):
        if _compute_small_side(dataset, image := make_settings(side)) >= SMALL_OBJECT_SIDE:
            break
    return image


def _choose_tile_size(
    default: ImageSettings, largest: ImageSettings, dataset: Dataset
) -> tuple[ImageSettings, int | None]:
    """Choose a tile's scaled and original size, or no tiles if they gain little on ``largest``."""
    small_side = _compute_small_side(dataset, None)
    scale = min(SMALL_OBJECT_SIDE / small_side, 2)  # More upscaling only adds blur.
    if scale * small_side < 1.25 * _compute_small_side(dataset, largest):
        return largest, None
    return replace(default, short_sides=(default.long_side,)), round(default.long_side / scale)


def _compute_small_side(dataset: Dataset, image: ImageSettings | None) -> float:
    """Compute the lower quartile of the objects' sides, in the class where it is smallest."""
    sizes, labels = get_object_sizes(dataset, image)
    if not len(labels):
        raise InputError(f"{dataset.name}: has no objects to train on")
    sides = np.sqrt(sizes.prod(axis=1))
    common_labels = np.flatnonzero(np.bincount(labels) >= MIN_OBJECTS_PER_CLASS)
    groups = [sides, *(sides[labels == label] for label in common_labels)]
    return min(float(np.quantile(group, 0.25)) for group in groups)


def _scale_steps(recipe: Recipe, dataset: Dataset) -> Recipe:
    fraction = max(MIN_STEP_FRACTION, (len(dataset.records) / REFERENCE_IMAGE_COUNT) ** 0.75)
    return recipe.with_steps(math.ceil(recipe.steps * fraction / 10) * 10)
