"""Box geometry in NumPy, for data loading and evaluation, where JAX would compile every shape."""

import numpy as np


def compute_paired_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compute the elementwise IoU of two ``[..., 4]`` arrays that broadcast.

    The arithmetic is float64, as in the PASCAL VOC devkit.
    """
    x1, y1, x2, y2 = np.moveaxis(np.asarray(boxes, float), -1, 0)
    u1, v1, u2, v2 = np.moveaxis(np.asarray(others, float), -1, 0)
    width = np.maximum(np.minimum(x2, u2) - np.maximum(x1, u1), 0)
    height = np.maximum(np.minimum(y2, v2) - np.maximum(y1, v1), 0)
    intersection = width * height
    union = (x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - intersection
    return intersection / np.where(intersection > 0, union, 1)
