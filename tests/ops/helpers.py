"""Random inputs, and slow float64 reference implementations of the operators."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.structs import Truth


def make_random_boxes(rng, count, span=60):
    corners = rng.uniform(0, span, (count, 2))
    sides = rng.uniform(2, span, (count, 2))
    return np.hstack([corners, corners + sides]).astype(np.float32)


def make_random_truth(rng, count, num_classes=3):
    """Return ground truth in which about a third of the rows are padding filled with NaN."""
    valid = rng.random(count) < 0.7
    boxes = np.where(valid[:, None], make_random_boxes(rng, count), np.nan)
    labels = rng.integers(num_classes, size=count, dtype=np.int32)
    return Truth(boxes, labels, rng.random(count) < 0.2, valid)


def compute_reference_iou(box, other):
    a, b = [float(x) for x in box], [float(x) for x in other]
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height)


def sort_by_score(scores, valid):
    return sorted(np.flatnonzero(valid).tolist(), key=lambda row: -float(scores[row]))


def run_reference_nms(boxes, order, threshold):
    kept = []
    for row in order:
        if all(compute_reference_iou(boxes[row], boxes[other]) <= threshold for other in kept):
            kept.append(row)
    return kept


def compute_reference_warp(image, box, size, context, square, fill):
    """Sample each output pixel so that the box maps to ``[context, size - context)``."""
    x1, y1, x2, y2 = (float(x) for x in box)
    width, height = (max(x2 - x1, y2 - y1),) * 2 if square else (x2 - x1, y2 - y1)
    padded = np.pad(image.astype(float), ((1, 1), (1, 1), (0, 0)), mode="edge")
    crop = np.full((size, size, image.shape[2]), fill, float)
    for i, j in np.ndindex(size, size):
        y = (y1 + y2) / 2 + (i + 0.5 - size / 2) * height / (size - 2 * context)
        x = (x1 + x2) / 2 + (j + 0.5 - size / 2) * width / (size - 2 * context)
        if 0 <= y < image.shape[0] and 0 <= x < image.shape[1]:
            (y_fraction, row), (x_fraction, column) = math.modf(y + 0.5), math.modf(x + 0.5)
            patch = padded[int(row) : int(row) + 2, int(column) : int(column) + 2]
            crop[i, j] = np.einsum(
                "i,j,ijc", [1 - y_fraction, y_fraction], [1 - x_fraction, x_fraction], patch
            )
    return crop


def pool_with_gradient(pool, features, boxes, extent=None):
    """Return the pooled values, and the gradient of their sum weighted by 1, 2, 3, 4, 5, 1..."""
    pooled, backward = jax.vjp(lambda x: pool(x, boxes, extent=extent), features)
    weights = (jnp.arange(pooled.size) % 5 + 1).reshape(pooled.shape)
    return pooled, *backward(jnp.zeros_like(pooled) + weights)
