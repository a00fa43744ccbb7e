"""COCO's average precision and recall (Lin et al., 2014), equal to those of pycocotools.

Only overlapping pairs are matched, whereas pycocotools and its faster ports compare every
detection with every object of its image.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import pycocotools.mask

from rcnn_jax.data.formats.coco.annotations import get_id_sort_key
from rcnn_jax.data.records import Dataset
from rcnn_jax.evaluation.average_precision import compute_average_precision
from rcnn_jax.evaluation.tables import ObjectTable, Ranking, find_overlapping_pairs

COCO_METRICS = (
    "ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large",
    "ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large",
)  # fmt: skip
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])
"""The inclusive bounds, in square pixels, of all, small, medium and large objects."""
STANDARD_MAX_DETECTIONS = 100

type CocoMetrics = dict[str, float | None]
"""A value in [0, 1] for each of ``COCO_METRICS``, or None if no object is in its area range."""


class CocoMatches(NamedTuple):
    """The matches of one class's N detections, for A area ranges and T IoU thresholds.

    Detections are sorted by descending score, and limited to the maximum number per image.
    """

    image_indices: np.ndarray  # [N]
    ranks: np.ndarray  # [N]; zero-based, within the image
    is_true_positive: np.ndarray  # bool [A, T, N]
    is_ignored: np.ndarray  # bool [A, T, N]
    required_counts: np.ndarray  # [A]

    def compute_aps(self) -> np.ndarray:
        """Compute the AP ``[A, T]``, with NaN for an area range without objects."""
        aps = np.empty(self.is_true_positive.shape[:2])
        for index in np.ndindex(aps.shape):
            is_true_positive = self.is_true_positive[index][~self.is_ignored[index]]
            ap = compute_average_precision(is_true_positive, self.required_counts[index[0]], "coco")
            aps[index] = np.nan if ap is None else ap
        return aps

    def compute_metrics(self) -> np.ndarray:
        """Compute the twelve ``COCO_METRICS``, with NaN for an area range without objects."""
        aps = self.compute_aps()
        required_counts = np.where(self.required_counts, self.required_counts, np.nan)
        recalls = self.is_true_positive.sum(axis=2).mean(axis=1) / required_counts
        top_recalls = [
            self.is_true_positive[0][:, self.ranks < limit].sum(axis=1).mean() / required_counts[0]
            for limit in (1, 10)
        ]
        return np.r_[aps[0].mean(), aps[0, [0, 5]], aps[1:].mean(axis=1), top_recalls, recalls]


def compute_max_detections(objects: ObjectTable) -> int:
    """Compute how many detections per class and image are evaluated.

    This is COCO's standard 100, or the largest number of objects in one image if that is higher.
    """
    return max(STANDARD_MAX_DETECTIONS, int(np.bincount(objects.image_indices).max(initial=0)))


class CocoMatcher:
    """Matches detections to a data set's ground truth by COCO's rules, one class at a time.

    Args:
        dataset: Supplies the masks, and the areas, crowds and image ids of a COCO file.
        objects: The result of ``gather_objects(dataset)``.
        iou_type: Whether to compare boxes (``"bbox"``) or masks (``"segm"``).
    """

    def __init__(
        self, dataset: Dataset, objects: ObjectTable, iou_type: Literal["bbox", "segm"]
    ) -> None:
        records, self._max_detections = dataset.records, compute_max_detections(objects)
        self._masks = None
        if iou_type == "segm":
            masks = [mask for record in records if record.masks for mask in record.masks()]
            self._masks = np.array(masks, object)
        boxes, areas = _compute_boxes_and_areas(objects.boxes, self._masks)
        self._objects, self._is_crowd = objects._replace(boxes=boxes), np.zeros(len(boxes), bool)
        self._image_order = np.arange(len(records))
        if all(record.areas is not None for record in records):
            areas = np.concatenate([np.asarray(record.areas) for record in records])
            self._is_crowd = objects.difficult
            # pycocotools breaks ties between scores by image id.
            keys = [get_id_sort_key(record.coco_id) for record in records]
            self._image_order = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))
        self._is_required = _is_in_area_ranges(areas) & ~objects.difficult  # [A, G]

    def match_class(self, label: int, ranking: Ranking) -> CocoMatches:
        """Match ``ranking``, which holds the detections of class ``label``."""
        order = np.lexsort((self._image_order[ranking.image_indices], -ranking.scores))
        ranks = _rank_within_images(ranking.image_indices[order])
        is_within_limit = ranks < self._max_detections
        ranking, ranks = ranking.select_rows(order[is_within_limit]), ranks[is_within_limit]
        masks = None if self._masks is None else ranking.masks
        boxes, areas = _compute_boxes_and_areas(ranking.boxes, masks)
        pairs = self._find_pairs(ranking._replace(boxes=boxes, masks=masks), areas)
        matched_rows = self._assign_objects(ranking.image_indices, *pairs)
        is_matched, area_indices = matched_rows >= 0, np.arange(len(AREA_RANGES))[:, None, None]
        is_true_positive = is_matched & self._is_required[area_indices, matched_rows]
        is_ignored = np.where(is_matched, ~is_true_positive, ~_is_in_area_ranges(areas)[:, None])
        required_counts = self._is_required[:, self._objects.labels == label].sum(axis=1)
        return CocoMatches(
            ranking.image_indices, ranks, is_true_positive, is_ignored, required_counts
        )

    def _find_pairs(self, ranking: Ranking, areas: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the detection rows, object rows and IoUs of the pairs that can match."""
        blocks = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        overlapping_pairs = find_overlapping_pairs(ranking, self._objects, same_class=True)
        for rows, object_rows, ious in overlapping_pairs:
            boxes, object_boxes = ranking.boxes[rows], self._objects.boxes[object_rows]
            starts = np.maximum(boxes[:, :2], object_boxes[:, :2])
            stops = np.minimum(boxes[:, 2:], object_boxes[:, 2:])
            intersections = (stops - starts).clip(0).prod(axis=1)
            coverage = intersections / np.maximum(areas[rows], np.finfo(float).tiny)
            is_crowd = self._is_crowd[object_rows]
            # For a crowd, the intersection is divided by the detection's area, not by the union.
            ious = np.where(is_crowd, coverage, ious)
            if ranking.masks is not None and self._masks is not None:
                ious = np.zeros(len(rows))
                for index in np.flatnonzero(coverage >= IOU_THRESHOLDS[0]):
                    masks = [ranking.masks[rows[index]]], [self._masks[object_rows[index]]]
                    ious[index] = pycocotools.mask.iou(*masks, [int(is_crowd[index])])[0, 0]
            is_eligible = ious >= IOU_THRESHOLDS[0]
            blocks.append((rows[is_eligible], object_rows[is_eligible], ious[is_eligible]))
        return tuple(map(np.concatenate, zip(*blocks, strict=True)))

    def _assign_objects(
        self, image_indices: np.ndarray, rows: np.ndarray, object_rows: np.ndarray, ious: np.ndarray
    ) -> np.ndarray:
        """Return the row of each detection's matched object ``[A, T, N]``, or -1.

        By descending score, each detection is assigned the unmatched object with the highest IoU,
        with priority for required objects. One iteration handles one detection of every image.
        """
        shape = len(AREA_RANGES), len(IOU_THRESHOLDS)
        matched_rows = np.full((*shape, len(image_indices)), -1, np.int32)
        distinct_objects, object_indices = np.unique(object_rows, return_inverse=True)
        is_matched = np.zeros((*shape, len(distinct_objects)), bool)
        distinct_rows, row_indices = np.unique(rows, return_inverse=True)
        iterations = _rank_within_images(image_indices[distinct_rows])[row_indices]
        order = np.lexsort((object_rows, ious, rows, iterations))  # a detection's best pair last
        for start, stop in pairwise(np.r_[0, np.bincount(iterations).cumsum()]):
            pairs = order[start:stop]
            is_free = ~is_matched[..., object_indices[pairs]] | self._is_crowd[object_rows[pairs]]
            is_eligible = is_free & (ious[pairs] >= IOU_THRESHOLDS[:, None])
            priorities = (
                np.arange(len(pairs)) + len(pairs) * self._is_required[:, None, object_rows[pairs]]
            )
            first_pairs = np.flatnonzero(np.diff(rows[pairs], prepend=-1))
            max_priorities = np.maximum.reduceat(
                np.where(is_eligible, priorities, -1), first_pairs, axis=2
            )
            area_indices, threshold_indices, _ = np.nonzero(max_priorities >= 0)
            selected = pairs[max_priorities[max_priorities >= 0] % len(pairs)]
            matched_rows[area_indices, threshold_indices, rows[selected]] = object_rows[selected]
            is_matched[area_indices, threshold_indices, object_indices[selected]] = True
        return matched_rows


def average_class_metrics(class_metrics: Sequence[np.ndarray]) -> CocoMetrics:
    """Average each metric over the classes that have objects in its area range."""
    columns = [column[~np.isnan(column)] for column in np.transpose(class_metrics)]
    means = (float(column.mean()) if len(column) else None for column in columns)
    return dict(zip(COCO_METRICS, means, strict=True))


def _compute_boxes_and_areas(
    boxes: np.ndarray, masks: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the float64 boxes and the areas of ``masks``, or of ``boxes`` if there are none."""
    if masks is None:
        boxes = np.asarray(boxes, float)
        return boxes, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    boxes = np.reshape([pycocotools.mask.toBbox(mask) for mask in masks], (-1, 4))
    areas = np.array([pycocotools.mask.area(mask) for mask in masks], float)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), areas


def _is_in_area_ranges(areas: np.ndarray) -> np.ndarray:
    return (areas >= AREA_RANGES[:, :1]) & (areas <= AREA_RANGES[:, 1:])


def _rank_within_images(image_indices: np.ndarray) -> np.ndarray:
    """Count, for each row, the earlier rows of the same image."""
    order, ranks = np.argsort(image_indices, kind="stable"), np.zeros(len(image_indices), int)
    sorted_indices = image_indices[order]
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_indices, sorted_indices)
    return ranks
