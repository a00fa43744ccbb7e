"""Matches detections to ground truth at a single IoU threshold per object.

The rules are those of the PASCAL VOC devkit (Everingham et al., 2010) and of the ILSVRC devkit
(Russakovsky et al., 2015). COCO's matching at ten thresholds is in ``rcnn_jax.evaluation.coco``.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rcnn_jax.data.records import Dataset, Protocol
from rcnn_jax.evaluation.ranking import rank_top_detections
from rcnn_jax.evaluation.tables import (
    ObjectTable,
    Ranking,
    count_required_objects,
    find_overlapping_pairs,
    gather_objects,
)
from rcnn_jax.structs import Detections

MIN_IOU = 0.5
"""The IoU at or above which a box matches an object."""
ILSVRC_TOLERANCE_PIXELS = 10
"""By how much a box may exceed a small object in width and height under the ILSVRC protocol."""
MIN_TOP_DETECTIONS = 1 << 20
"""The lower bound on the size limit of a ranking across classes."""
TOP_DETECTIONS_PER_OBJECT = 10
"""The size limit of a ranking across classes per object, if that gives a higher limit."""


class MatchResult(NamedTuple):
    """The outcome of matching each detection of a ranking to the ground truth."""

    objects: ObjectTable
    ranking: Ranking
    is_true_positive: np.ndarray  # bool [N]
    is_ignored: np.ndarray  # bool [N]; matched to a difficult object, so neither true nor false
    iou_thresholds: np.ndarray  # [G]; the minimum IoU for a match with each object

    @property
    def false_positives(self) -> Ranking:
        """The false positives, by descending score."""
        return self.ranking.select_rows(~self.is_true_positive & ~self.is_ignored)


def match_detections(objects: ObjectTable, ranking: Ranking, protocol: Protocol) -> MatchResult:
    """Match by ILSVRC's rule if ``protocol`` is ``"ilsvrc"``, and otherwise by VOC's."""
    match_fn = _match_by_ilsvrc_rule if protocol == "ilsvrc" else _match_by_voc_rule
    return match_fn(objects, ranking)


def match_top_detections(
    dataset: Dataset, detections: Iterable[Detections], protocol: Protocol
) -> MatchResult:
    """Match the highest-scoring detections across all classes.

    Truncating the ranking bounds memory use. It changes no outcome, because a detection's match
    does not depend on detections with lower scores.

    Raises:
        InputError: If the data set has no required object, or the detections are invalid.
    """
    objects = gather_objects(dataset)
    count_required_objects(dataset, objects)  # raises if there are none
    count = max(MIN_TOP_DETECTIONS, TOP_DETECTIONS_PER_OBJECT * len(objects.labels))
    return match_detections(objects, rank_top_detections(dataset, detections, count), protocol)


def _match_by_voc_rule(objects: ObjectTable, ranking: Ranking) -> MatchResult:
    """Assign each detection to the object of its class with the highest IoU, matched or not.

    That assignment is independent of the other detections, so the devkit's sequential loop
    reduces to marking the first detection that is assigned to each object as the true positive.
    """
    assigned_objects = np.full(len(ranking.scores), -1)
    for rows, object_rows, ious in find_overlapping_pairs(ranking, objects, same_class=True):
        pairs = np.flatnonzero(ious >= MIN_IOU)
        pairs = pairs[np.argsort(-ious[pairs], kind="stable")]
        assigned_rows, best_pairs = np.unique(rows[pairs], return_index=True)
        assigned_objects[assigned_rows] = object_rows[pairs[best_pairs]]
    is_ignored = (assigned_objects >= 0) & objects.difficult[assigned_objects]
    candidate_rows = np.flatnonzero((assigned_objects >= 0) & ~is_ignored)
    _, first_indices = np.unique(assigned_objects[candidate_rows], return_index=True)
    is_true_positive = np.zeros_like(is_ignored)
    is_true_positive[candidate_rows[first_indices]] = True
    iou_thresholds = np.full(len(objects.labels), MIN_IOU)
    return MatchResult(objects, ranking, is_true_positive, is_ignored, iou_thresholds)


def _match_by_ilsvrc_rule(objects: ObjectTable, ranking: Ranking) -> MatchResult:
    """Assign each detection to the unmatched object of its class with the highest IoU.

    Small objects have an IoU threshold below ``MIN_IOU``.
    """
    sides = (objects.boxes[:, 2:] - objects.boxes[:, :2]).astype(float)
    enlarged_areas = (sides + ILSVRC_TOLERANCE_PIXELS).prod(axis=1)
    iou_thresholds = np.minimum(MIN_IOU, sides.prod(axis=1) / enlarged_areas)
    pairs: list[tuple[int, float, int]] = []
    for rows, object_rows, ious in find_overlapping_pairs(ranking, objects, same_class=True):
        is_eligible = ious >= iou_thresholds[object_rows]
        columns = (column[is_eligible].tolist() for column in (rows, -ious, object_rows))
        pairs += zip(*columns, strict=True)
    is_true_positive, is_ignored = np.zeros((2, len(ranking.scores)), bool)
    matched_objects = set()
    for row, _, object_row in sorted(pairs):
        if is_true_positive[row] or is_ignored[row] or object_row in matched_objects:
            continue
        # ILSVRC has no difficult objects, but other data sets can use its protocol.
        if objects.difficult[object_row]:
            is_ignored[row] = True
        else:
            is_true_positive[row] = True
            matched_objects.add(object_row)
    return MatchResult(objects, ranking, is_true_positive, is_ignored, iou_thresholds)
