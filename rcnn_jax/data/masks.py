"""Training targets for a mask head."""

import math

import numpy as np

from rcnn_jax.data.records import Record
from rcnn_jax.data.rle import decode_patch
from rcnn_jax.errors import InputError


def boxed_masks(record: Record, *, size: int) -> np.ndarray:
    """Crop each object's mask to its ground-truth box, and resize it to a square.

    Only one box is decoded at a time, so memory does not depend on the image size.

    Returns:
        float32 ``[G, size, size]``: the fraction of each cell that the mask covers.

    Raises:
        InputError: if the record has no masks.
    """
    if record.masks is None:
        raise InputError(f"image {record.id} has boxes, but no masks")
    boxes = np.asarray(record.truth.boxes).tolist()
    targets = np.empty((len(boxes), size, size), np.float32)
    for target, (x1, y1, x2, y2), rle in zip(targets, boxes, record.masks(), strict=True):
        row_weights, column_weights = (
            _compute_cell_weights(y1, y2, size),
            _compute_cell_weights(x1, x2, size),
        )
        shape = (row_weights.shape[1], column_weights.shape[1])
        patch = decode_patch(rle, top=math.floor(y1), left=math.floor(x1), shape=shape)
        target[:] = row_weights @ patch.astype(np.float32) @ column_weights.T
    return targets.clip(0, 1, out=targets)


def _compute_cell_weights(start: float, end: float, size: int) -> np.ndarray:
    """Return ``[size, pixels]``: the fraction of each cell in each pixel of the interval."""
    edges = np.linspace(start, end, size + 1)[:, None]
    covered = (edges - np.arange(math.floor(start), math.ceil(end))).clip(0, 1)
    return (np.diff(covered, axis=0) * (size / (end - start))).astype(np.float32)
