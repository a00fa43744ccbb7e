"""Class-agnostic assignment of detections to objects, and the resulting confusion matrix."""

import numpy as np

from rcnn_jax.evaluation.matching import MatchResult
from rcnn_jax.evaluation.tables import find_overlapping_pairs


def assign_detections(
    matches: MatchResult, score_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Assign the detections that score at least ``score_threshold`` to objects of any class.

    Returns:
        For each object, the row of the highest-scoring detection that reaches its IoU threshold,
        or -1; and the rows of the detections that reach no object's threshold.
    """
    count = np.count_nonzero(matches.ranking.scores >= score_threshold)
    ranking = matches.ranking.select_rows(slice(count))
    best_rows, is_unassigned = np.full(len(matches.objects.labels), count), np.ones(count, bool)
    for rows, object_rows, ious in find_overlapping_pairs(ranking, matches.objects):
        is_match = ious >= matches.iou_thresholds[object_rows]
        np.minimum.at(best_rows, object_rows[is_match], rows[is_match])
        is_unassigned[rows[is_match]] = False
    return np.where(best_rows < count, best_rows, -1), np.flatnonzero(is_unassigned)


def compute_confusion_matrix(
    matches: MatchResult, class_count: int, score_threshold: float
) -> np.ndarray:
    """Count the required objects by true class (row) and predicted class (column).

    Returns:
        ``[K + 1, K + 1]``. The last column counts missed objects, and the last row counts
        detections that match no object.
    """
    best_rows, unassigned_rows = assign_detections(matches, score_threshold)
    true_labels, is_required = matches.objects.labels, ~matches.objects.difficult
    predicted_labels = np.append(matches.ranking.labels, class_count)  # row -1 means missed
    matrix = np.zeros((class_count + 1, class_count + 1), int)
    np.add.at(matrix, (true_labels[is_required], predicted_labels[best_rows[is_required]]), 1)
    np.add.at(matrix[-1], predicted_labels[unassigned_rows], 1)
    return matrix
