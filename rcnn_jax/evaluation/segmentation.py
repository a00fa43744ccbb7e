"""PASCAL VOC's metric for semantic segmentation: the pixel IoU of each class."""

import numpy as np

from rcnn_jax.data.label_maps import VOID


def compute_pixel_confusion(
    true_labels: np.ndarray, predicted_labels: np.ndarray, class_count: int
) -> np.ndarray:
    """Count one image's pixels by true label (row) and predicted label (column).

    Args:
        true_labels: ``[H, W]``, where 0 is the background. ``VOID`` pixels are excluded.
        predicted_labels: ``[H, W]``.
        class_count: K, which does not include the background.

    Returns:
        ``[K + 1, K + 1]``. The sum over images is the data set's confusion matrix.
    """
    is_labelled, size = true_labels != VOID, class_count + 1
    flat_indices = true_labels[is_labelled].astype(int) * size + predicted_labels[is_labelled]
    return np.bincount(flat_indices, minlength=size * size).reshape(size, size)


def compute_class_ious(confusion: np.ndarray) -> list[float | None]:
    """Compute the IoU of the background and of each class from a pixel confusion matrix.

    A class that is in neither the ground truth nor the prediction has None.
    """
    intersections = confusion.diagonal()
    unions = confusion.sum(axis=0) + confusion.sum(axis=1) - intersections
    return [
        float(intersection / union) if union else None
        for intersection, union in zip(intersections, unions, strict=True)
    ]
