"""Measures how well proposals cover the ground truth (Uijlings et al., 2013)."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rcnn_jax.data.records import Dataset
from rcnn_jax.evaluation.matching import MIN_IOU
from rcnn_jax.evaluation.tables import count_required_objects, gather_objects, zip_with_records
from rcnn_jax.ops.host_boxes import compute_paired_iou


class ProposalQuality(NamedTuple):
    """Coverage of the ground truth by proposals. Difficult objects are excluded."""

    recall: float
    """The fraction of objects that have a proposal with an IoU of at least 0.5."""
    mabo: float
    """Mean average best overlap: each object's best IoU, averaged per class, then over classes."""
    boxes_per_image: float
    """The mean number of proposals per image."""
    average_recall: float
    """The mean of the recalls at IoU 0.5, 0.55, ..., 0.95."""


def proposal_quality(dataset: Dataset, proposals: Sequence[np.ndarray]) -> ProposalQuality:
    """Compute the recall and the mean average best overlap of ``proposals``.

    Args:
        dataset: Supplies the ground truth.
        proposals: One array of boxes ``[N, 4]`` per record, in record order.

    Raises:
        InputError: If ``proposals`` does not have one entry per record, or the data set has no
            non-difficult object.
    """
    ious, labels = compute_best_overlaps(dataset, proposals)
    best_ious = ious[:, 0]
    return ProposalQuality(
        recall=float(np.mean(best_ious >= MIN_IOU)),
        mabo=fmean(best_ious[labels == label].mean() for label in np.unique(labels)),
        boxes_per_image=fmean(map(len, proposals)),
        average_recall=float(np.mean(best_ious[:, None] >= np.arange(10, 20) / 20)),
    )


def compute_best_overlaps(
    dataset: Dataset,
    proposals: Sequence[np.ndarray],
    proposal_counts: Sequence[int | None] = (None,),
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each required object's highest IoU with the first proposals of its image.

    Args:
        dataset: Supplies the ground truth.
        proposals: One array of boxes ``[N, 4]`` per record, in record order.
        proposal_counts: The numbers of proposals to evaluate. None means all.

    Returns:
        The IoUs ``[G, len(proposal_counts)]`` and the objects' labels ``[G]``.
    """
    objects, best_ious = gather_objects(dataset), []
    count_required_objects(dataset, objects)  # raises if there are none
    for record, boxes in zip_with_records(dataset, proposals, "proposals"):
        truth = record.truth
        for object_box in np.asarray(truth.boxes)[truth.valid & ~truth.difficult]:
            ious = compute_paired_iou(boxes, object_box)
            best_ious.append([ious[:count].max(initial=0) for count in proposal_counts])
    return np.array(best_ious), objects.labels[~objects.difficult]
