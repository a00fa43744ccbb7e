"""Pastes predicted masks into image coordinates and run-length encodes them to save memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from rcnn_jax.data.records import Dataset
from rcnn_jax.data.rle import encode_patch
from rcnn_jax.evaluation.tables import zip_with_records
from rcnn_jax.ops import paste_mask_patch
from rcnn_jax.structs import Detections

MASK_THRESHOLD = 0.5
"""The probability at or above which a pixel of a pasted mask is foreground."""


def encode_masks(detections: Detections, shape: tuple[int, int]) -> Detections:
    """Convert one image's predicted masks to COCO's run-length encoding (RLE).

    Each mask is pasted into its box and binarised at 0.5. Masks that are already RLEs are
    unchanged, and detections without masks are accepted.

    Args:
        detections: The detections of one image.
        shape: The image's height and width.

    Returns:
        The valid detections by descending score, as NumPy arrays. ``masks`` is None or an object
        array ``[N]`` of RLEs.
    """
    detections = detections.trimmed()
    if detections.masks is None or detections.masks.dtype == object:
        return detections
    patches = (
        paste_mask_patch(mask, box, shape)
        for mask, box in zip(detections.masks, detections.boxes, strict=True)
    )
    masks = [
        encode_patch(patch >= MASK_THRESHOLD, top=top, left=left, shape=shape)
        for top, left, patch in patches
    ]
    return detections._replace(masks=np.array(masks, object))


def encode_dataset_masks(
    dataset: Dataset, detections: Iterable[Detections]
) -> Iterator[Detections]:
    """Apply ``encode_masks`` lazily to each record's detections, to bound memory use."""
    for record, image_detections in zip_with_records(dataset, detections, "detections"):
        yield encode_masks(image_detections, (record.height, record.width))
