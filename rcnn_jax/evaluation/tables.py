"""A data set's ground truth and detections as flat tables, and the overlaps between them.

In this package, ``G`` is a number of ground-truth objects, ``N`` of detections and ``K`` of
classes. An object is *required* if it is not marked difficult; only required objects count
towards recall.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rcnn_jax.data.records import Dataset, Record
from rcnn_jax.errors import InputError
from rcnn_jax.ops.host_boxes import compute_paired_iou

PAIRS_PER_BLOCK = 1 << 15
"""The approximate number of detection-object pairs that are compared in one vectorised step."""


class ObjectTable(NamedTuple):
    """Every ground-truth object of a data set, in record order."""

    image_indices: np.ndarray  # [G]; indices into the data set's records
    boxes: np.ndarray  # [G, 4]
    labels: np.ndarray  # [G]
    difficult: np.ndarray  # bool [G]


class Ranking(NamedTuple):
    """Valid detections by descending score. Ties are in record order, then in row order."""

    image_indices: np.ndarray  # [N]; indices into the data set's records
    boxes: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    masks: np.ndarray | None = None  # object [N]; COCO RLEs

    def select_rows(self, rows: np.ndarray | slice) -> "Ranking":
        """Index every column with ``rows``: integer indices, a boolean mask or a slice."""
        return Ranking._make(None if column is None else column[rows] for column in self)


def gather_objects(dataset: Dataset) -> ObjectTable:
    """Concatenate the valid ground-truth rows of all records."""
    truths = [record.truth for record in dataset.records]
    empty_truth = np.empty((0, 4)), np.empty(0, int), np.empty(0, bool), np.empty(0, bool)
    boxes, labels, difficult, valid = map(np.concatenate, zip(empty_truth, *truths, strict=True))
    image_indices = np.repeat(np.arange(len(truths)), [len(truth.valid) for truth in truths])
    columns = image_indices, boxes, labels.astype(int), difficult.astype(bool)
    return ObjectTable(*(column[np.flatnonzero(valid)] for column in columns))


def count_required_objects(dataset: Dataset, objects: ObjectTable) -> np.ndarray:
    """Count the required objects of each class, as an array ``[K]``.

    Raises:
        InputError: If the data set has no required object.
    """
    if objects.difficult.all():
        raise InputError(f"Cannot evaluate on {dataset.name}: it has no non-difficult objects")
    return np.bincount(objects.labels[~objects.difficult], minlength=len(dataset.classes))


def zip_with_records[Item](
    dataset: Dataset, items: Iterable[Item], parameter_name: str
) -> Iterator[tuple[Record, Item]]:
    """Yield each record with its item.

    Raises:
        InputError: After the last pair, if the numbers of items and records differ. The message
            refers to ``items`` as ``parameter_name``.
    """
    item_count = 0
    for item_count, item in enumerate(items, start=1):
        if item_count <= len(dataset.records):
            yield dataset.records[item_count - 1], item
    if item_count != len(dataset.records):
        raise InputError(
            f"`{parameter_name}` must have one entry for each of the {len(dataset.records)} "
            f"images of {dataset.name}; got {item_count}"
        )


def find_overlapping_pairs(
    ranking: Ranking, objects: ObjectTable, *, same_class: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Find the pairs of a detection and an object that overlap in the same image.

    A detection is compared only with the objects in its horizontal range, so the cost on a
    crowded image grows with the number of overlaps instead of quadratically.

    Args:
        ranking: The detections.
        objects: The ground truth.
        same_class: Whether to return only pairs with equal labels.

    Yields:
        Blocks of ``(detection rows, object rows, IoUs)``, sorted by detection row and then by
        object row. All pairs of one detection are in the same block.
    """
    candidates = np.arange(len(objects.labels))
    if same_class:
        candidates = candidates[np.isin(objects.labels, np.unique(ranking.labels))]
    # Complex numbers sort lexicographically, so each key below is an (image index, x) pair.
    left_keys = objects.image_indices[candidates] + 1j * objects.boxes[candidates, 0].astype(float)
    order = np.argsort(left_keys, kind="stable")
    candidates, left_keys = candidates[order], left_keys[order]
    right_keys = left_keys.real + 1j * objects.boxes[candidates, 2].astype(float)
    right_keys = np.maximum.accumulate(right_keys)
    starts = np.searchsorted(right_keys, ranking.image_indices + 1j * ranking.boxes[:, 0], "right")
    stops = np.searchsorted(left_keys, ranking.image_indices + 1j * ranking.boxes[:, 2], "left")
    pair_counts = np.maximum(stops - starts, 0)
    offsets = pair_counts.cumsum() - pair_counts
    block_boundaries = np.flatnonzero(np.diff(offsets // PAIRS_PER_BLOCK)) + 1
    blocks = np.split(np.arange(len(pair_counts)), block_boundaries) if len(pair_counts) else []
    for block in blocks:
        rows = block.repeat(pair_counts[block])
        indices_in_range = np.arange(len(rows)) - (offsets[rows] - offsets[block[0]])
        object_rows = candidates[starts[rows] + indices_in_range]
        is_selected = ranking.boxes[rows, 1] < objects.boxes[object_rows, 3]
        is_selected &= ranking.boxes[rows, 3] > objects.boxes[object_rows, 1]
        if same_class:
            is_selected &= ranking.labels[rows] == objects.labels[object_rows]
        rows, object_rows = rows[is_selected], object_rows[is_selected]
        order = np.lexsort((object_rows, rows))
        rows, object_rows = rows[order], object_rows[order]
        yield rows, object_rows, compute_paired_iou(ranking.boxes[rows], objects.boxes[object_rows])
