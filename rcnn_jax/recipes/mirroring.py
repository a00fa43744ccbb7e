"""Finds classes that a horizontal flip turns into other classes, such as left and right arrows."""

from dataclasses import replace

import cv2
import numpy as np

from rcnn_jax.data import Dataset, Record
from rcnn_jax.stages import Recipe
from rcnn_jax.training.prefetch import prefetch

OBJECTS_PER_CLASS, MAX_OBJECTS_PER_IMAGE, MAX_IMAGES = 30, 8, 600
CROP_SIDE, CELL_COUNT, ORIENTATION_COUNT = 32, 4, 6
MIN_IMAGES_PER_CLASS = 4
"""With swapped objects. The objects of one image are too alike to be separate evidence."""
MIN_SWAPPED_FRACTION = 0.5
"""Of each class's objects: recognised as they are, and as the other class when mirrored."""


def disable_flips(recipe: Recipe) -> Recipe:
    """Return ``recipe`` without flips, in training and at test time."""
    return replace(
        recipe,
        detector=recipe.detector.with_refinement(replace(recipe.detector.refine, flip=False)),
        first_stage=replace(recipe.first_stage, mirror=False),
        finetune=replace(recipe.finetune, mirror=False),
    )


def find_mirror_classes(dataset: Dataset) -> tuple[str, str] | None:
    """Return two classes that swap under a flip, by a nearest-neighbour test on sampled objects."""
    class_count = len(dataset.classes)
    if class_count < 2:
        return None
    samples = _sample_objects(dataset)
    objects = [
        (index, *row)
        for index, rows in enumerate(prefetch(_describe_objects, samples))
        for row in rows
    ]
    if not objects:
        return None
    image_indices, labels, descriptors, mirrored = map(np.array, zip(*objects, strict=True))
    is_same_image = image_indices[:, None] == image_indices
    upright_labels, mirrored_labels = (
        labels[np.where(is_same_image, -1, queries @ descriptors.T).argmax(axis=1)]
        for queries in (descriptors, mirrored)
    )
    is_swapped = (upright_labels == labels) & (mirrored_labels != labels)
    swap_counts = np.zeros((class_count, class_count))
    np.add.at(swap_counts, (labels[is_swapped], mirrored_labels[is_swapped]), 1)
    required = MIN_SWAPPED_FRACTION * np.bincount(labels, minlength=class_count)[:, None]
    is_common = swap_counts >= np.maximum(required, MIN_IMAGES_PER_CLASS)
    swapped_images = np.unique(np.column_stack([labels, image_indices])[is_swapped], axis=0)
    image_counts = np.bincount(swapped_images[:, 0], minlength=class_count)
    is_common &= image_counts[:, None] >= MIN_IMAGES_PER_CLASS
    pairs = np.argwhere(is_common & is_common.T)
    return (dataset.classes[pairs[0, 0]], dataset.classes[pairs[0, 1]]) if len(pairs) else None


def _sample_objects(dataset: Dataset) -> list[tuple[Record, np.ndarray]]:
    """Sample images, each with rows of its ``objects``, until every class has enough objects."""
    rng, counts = np.random.default_rng(0), np.zeros(len(dataset.classes), int)
    samples: list[tuple[Record, np.ndarray]] = []
    for index in rng.permutation(len(dataset.records)).tolist():
        labels = np.asarray((record := dataset.records[index]).objects.labels)
        rows = rng.permutation(np.flatnonzero(counts[labels] < OBJECTS_PER_CLASS))
        if len(rows := rows[:MAX_OBJECTS_PER_IMAGE]):
            np.add.at(counts, labels[rows], 1)
            samples.append((record, rows))
        if len(samples) == MAX_IMAGES:
            break
    return samples


def _describe_objects(
    sample: tuple[Record, np.ndarray],
) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """List each sampled object's label, its descriptor, and that of its mirror image."""
    record, indices = sample
    image, objects, rows = cv2.cvtColor(record.load(), cv2.COLOR_RGB2GRAY), record.objects, []
    for box, label in zip(objects.boxes[indices], objects.labels[indices], strict=True):
        (x1, y1), (x2, y2) = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
        crop = cv2.resize(image[y1:y2, x1:x2], (CROP_SIDE,) * 2, interpolation=cv2.INTER_AREA)
        rows.append((int(label), _compute_descriptor(crop), _compute_descriptor(crop[:, ::-1])))
    return rows


def _compute_descriptor(crop: np.ndarray) -> np.ndarray:
    """Compute a histogram of oriented gradients (Dalal and Triggs, 2005), of unit length."""
    vertical, horizontal = np.gradient(crop.astype(np.float32))
    orientations = np.arange(ORIENTATION_COUNT) * np.pi / ORIENTATION_COUNT
    alignments = np.cos(np.arctan2(vertical, horizontal)[..., None] - orientations) ** 8
    energies = np.hypot(vertical, horizontal)[..., None] * alignments
    cell_side = CROP_SIDE // CELL_COUNT
    histogram = np.sqrt(
        energies.reshape(CELL_COUNT, cell_side, CELL_COUNT, cell_side, -1).sum((1, 3))
    )
    return histogram.ravel() / (np.linalg.norm(histogram) + 1e-6)
