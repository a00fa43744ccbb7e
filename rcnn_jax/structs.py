"""The records that all packages exchange, and the conventions that they follow.

Boxes
    float32 ``x1, y1, x2, y2``, zero-based and continuous, so a width is ``x2 - x1`` and pixel
    ``i`` covers ``[i, i + 1)``. Only the readers and writers of data formats convert boxes.
Images
    RGB, height x width x channel, with values from 0 to 255.
Labels
    int32 from 0 to ``K - 1``. Where a softmax needs a background class, its label is ``K``.
Masks
    A square array of values from 0 to 1 that is stretched over its object's box.
Padding
    A function handles one image, and ``vmap`` applies it to a batch. A variable number of rows is
    padded to a fixed capacity and has a ``valid`` mask. Padding rows never change a result.
Shapes
    ``N`` and ``M`` boxes or rows, ``G`` ground-truth objects, ``K`` classes, ``D`` features,
    ``H, W, C`` an image or a feature map, ``S`` the side of a crop or mask, ``B`` the batch size.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from rcnn_jax.stored_names import stored_as

type Array = jax.Array | np.ndarray
"""A JAX or NumPy array."""
type Tree = Any
"""A pytree of arrays, such as a network's parameters."""


class Regions(NamedTuple):
    """The region proposals of one image, padded to a fixed capacity."""

    boxes: Array
    """float32 ``[N, 4]``."""
    valid: Array
    """bool ``[N]``, False for padding."""


@stored_as("Truth", "boxes labels difficult valid")
class Truth(NamedTuple):
    """The ground-truth objects of one image."""

    boxes: Array
    """float32 ``[G, 4]``."""
    labels: Array
    """int32 ``[G]``, indices into the data set's classes."""
    difficult: Array
    """bool ``[G]``. Evaluation neither requires nor penalises a detection of a difficult object."""
    valid: Array
    """bool ``[G]``, False for padding."""


class Canvas(NamedTuple):
    """An image padded at its bottom and right to one of few shapes, to limit recompilation."""

    pixels: Array
    """``[H, W, C]``, with the image in the top left corner."""
    extent: Array
    """``[2]``, the height and width of the image without padding."""


class BackboneOutput(NamedTuple):
    """The feature maps of a canvas. Detectors that pool RoIs accept it instead of the canvas."""

    maps: list[Array]
    """One ``[H, W, C]`` array for each level, from the smallest stride to the largest."""
    extent: Array
    """``[2]``, the height and width in pixels of the image without padding."""


class Example(NamedTuple):
    """One training image and its targets. All coordinates refer to the canvas."""

    canvas: Canvas | BackboneOutput
    """The image, or its cached feature maps."""
    truth: Truth
    """The ground-truth objects."""
    regions: Regions | None = None
    """The proposals, for a detector without a region proposal network."""
    masks: Array | None = None
    """``[G, S, S]``, each object's mask within its box, for Mask R-CNN."""
    pixel_labels: Array | None = None
    """``[H, W]``, for a semantic segmentation loss. ``K`` is the background, and -1 is ignored."""


@stored_as("Detections", "boxes scores labels valid masks")
class Detections(NamedTuple):
    """The detections in one image."""

    boxes: Array
    """float32 ``[N, 4]``."""
    scores: Array
    """float32 ``[N]``. Higher is more confident; SVM scores may be negative."""
    labels: Array
    """int32 ``[N]``, indices into the model's classes."""
    valid: Array
    """bool ``[N]``, False for padding."""
    masks: Array | None = None
    """``[N, S, S]``, each within its box, as ``paste_masks`` takes them. Detections that were read
    from a file hold COCO RLEs instead."""

    def trimmed(self) -> "Detections":
        """Return the valid detections as NumPy arrays, sorted by descending score."""
        indices = np.flatnonzero(self.valid)
        indices = indices[np.argsort(-np.asarray(self.scores)[indices], kind="stable")]
        return jax.tree.map(lambda field: np.asarray(field)[indices], self)

    def above(self, threshold: float) -> "Detections":
        """Return the valid detections whose score is >= ``threshold``, sorted as by ``trimmed``."""
        return self._replace(valid=self.valid & (self.scores >= threshold)).trimmed()
