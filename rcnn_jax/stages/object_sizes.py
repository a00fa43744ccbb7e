"""The sizes of a data set's objects, after their images are scaled."""

import numpy as np

from rcnn_jax.data import Dataset
from rcnn_jax.data.canvases import ImageSettings

MIN_DETECTABLE_SIDE = 8
MIN_REPORTED_FRACTION = 0.05


def get_object_sizes(
    dataset: Dataset, image: ImageSettings | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each training object's width and height ``[G, 2]``, and its label ``[G]``.

    The sizes are scaled as ``image`` scales them at test time, if it is given.
    """
    sizes, labels = [], []
    for record in dataset.records:
        is_trained, shape = ~record.truth.difficult, (record.height, record.width)
        factors = image.compute_scale_factors(shape, image.short_sides[-1]) if image else 1
        boxes = record.truth.boxes[is_trained] * factors
        sizes.append(boxes[:, 2:] - boxes[:, :2])
        labels.append(record.truth.labels[is_trained])
    return np.concatenate(sizes), np.concatenate(labels)


def describe_small_objects(dataset: Dataset, image: ImageSettings) -> str:
    """Return a warning if scaling makes many objects too small to detect, and else ``""``."""
    sizes, labels = get_object_sizes(dataset, image)
    small_counts = np.bincount(labels, np.sqrt(sizes.prod(axis=1)) < MIN_DETECTABLE_SIDE)
    small_labels = np.flatnonzero(2 * small_counts > np.bincount(labels))
    names = ", ".join(dataset.classes[label] for label in small_labels)
    if (fraction := small_counts.sum() / max(len(sizes), 1)) < MIN_REPORTED_FRACTION and not names:
        return ""
    return (
        f"{dataset.name}: after scaling, {fraction:.0%} of the objects are under "
        f"{MIN_DETECTABLE_SIDE} px, too small to detect{names and f', including most of {names}'}. "
        f"Choose a short side above {image.short_sides[-1]}"
    )
