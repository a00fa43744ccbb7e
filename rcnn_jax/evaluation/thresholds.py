"""Selects the score threshold that maximises F1."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rcnn_jax.data.records import Dataset, Protocol
from rcnn_jax.evaluation.matching import MatchResult, match_top_detections
from rcnn_jax.evaluation.tables import count_required_objects
from rcnn_jax.structs import Detections


class OperatingPoint(NamedTuple):
    """A score threshold, and each class's precision and recall at it."""

    threshold: float
    """The minimum score of the detections that are kept."""
    precision: dict[str, float | None]
    """By class name; None for a class with no detection at or above the threshold."""
    recall: dict[str, float | None]
    """By class name; None for a class without non-difficult objects."""


def best_operating_point(
    dataset: Dataset, detections: Iterable[Detections], protocol: Protocol | None = None
) -> OperatingPoint | None:
    """Find the score threshold that maximises the F1 score over all classes.

    The threshold is midway between the lowest score that is kept and the highest that is
    discarded. Only the top 1,048,576 detections are considered, or ten per object if that is
    more; F1 is below 2 / 11 at any lower threshold.

    Args:
        dataset: Supplies the ground truth.
        detections: One entry per record, in record order.
        protocol: Detections are matched by ILSVRC's rule under ``"ilsvrc"``, and otherwise by
            VOC's at IoU 0.5. The default is ``dataset.protocol``.

    Returns:
        The operating point, or None if there is no true positive.

    Raises:
        InputError: If the detections are invalid, or the data set has no non-difficult object.
    """
    matches = match_top_detections(dataset, detections, protocol or dataset.protocol)
    return find_f1_peak(dataset, matches)


def find_f1_peak(dataset: Dataset, matches: MatchResult) -> OperatingPoint | None:
    """Find the ``best_operating_point`` of detections that are already matched."""
    required_counts = count_required_objects(dataset, matches.objects)
    if not matches.is_true_positive.any():
        return None
    scores, labels, is_true_positive = (
        column[~matches.is_ignored]
        for column in (matches.ranking.scores, matches.ranking.labels, matches.is_true_positive)
    )
    f1 = 2 * is_true_positive.cumsum() / (np.arange(1, len(scores) + 1) + required_counts.sum())
    is_valid_cutoff = np.append(scores[:-1] > scores[1:], True)  # no threshold separates ties
    cutoff = np.argmax(f1 * is_valid_cutoff) + 1
    class_count = len(dataset.classes)
    detection_counts = np.bincount(labels[:cutoff], minlength=class_count)
    true_positive_counts = np.bincount(labels[:cutoff], is_true_positive[:cutoff], class_count)

    def divide_true_positives(totals: np.ndarray) -> dict[str, float | None]:
        rows = zip(dataset.classes, true_positive_counts, totals, strict=True)
        return {name: float(count / total) if total else None for name, count, total in rows}

    return OperatingPoint(
        threshold=float(scores[cutoff - 1 : cutoff + 1].mean()),
        precision=divide_true_positives(detection_counts),
        recall=divide_true_positives(required_counts),
    )
