"""Compares the detections of an exported model with those of the original."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from rcnn_jax.ops.host_boxes import compute_paired_iou
from rcnn_jax.structs import Detections

MIN_IOU = 0.99
MAX_SCORE_ERROR = 0.01
MAX_MASK_ERROR = 0.01
"""Of the mean absolute difference between two masks' probabilities."""


class Agreement(NamedTuple):
    """How many detections two models share.

    Two detections match if they have the same label, an IoU of at least 0.99, and scores and
    masks that differ by at most 0.01.
    """

    expected_count: int
    """The number of the original model's detections."""
    actual_count: int
    """The number of the exported model's detections."""
    matched_count: int
    """The number of matched pairs."""

    @property
    def fraction(self) -> float:
        """The matches over the larger of the two counts, or 1 if there is no detection."""
        total = max(self.expected_count, self.actual_count)
        return self.matched_count / total if total else 1.0


def match_detections(expected: Detections, actual: Detections) -> list[tuple[int, int]]:
    """Pair one image's detections one to one, and return each pair's two indices."""
    ious = compute_paired_iou(np.asarray(expected.boxes)[:, None], np.asarray(actual.boxes))
    score_errors = np.abs(np.subtract.outer(expected.scores, actual.scores))
    is_match = np.equal.outer(expected.labels, actual.labels)
    is_match &= (ious >= MIN_IOU) & (score_errors <= MAX_SCORE_ERROR)
    if expected.masks is not None and actual.masks is not None:
        for row, column in np.argwhere(is_match):
            error = np.abs(expected.masks[row] - actual.masks[column]).mean()
            is_match[row, column] = error <= MAX_MASK_ERROR
    pairs = zip(*linear_sum_assignment(ious * is_match, maximize=True), strict=True)
    return [pair for pair in pairs if is_match[pair]]


def measure_agreement(results: Iterable[tuple[Detections, Detections]]) -> Agreement:
    """Count the detections and matches in each image's pair of expected and actual results."""
    counts = np.zeros(3, int)
    for expected, actual in results:
        counts += len(expected.scores), len(actual.scores), len(match_detections(expected, actual))
    return Agreement(*counts.tolist())
