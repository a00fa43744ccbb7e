"""Per-class statistics for the report: precision-recall curves and bootstrap intervals of AP."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from rcnn_jax.data.records import Dataset, Protocol
from rcnn_jax.evaluation.average_precision import compute_average_precision, compute_precision_curve
from rcnn_jax.evaluation.coco import CocoMatcher
from rcnn_jax.evaluation.matching import match_detections
from rcnn_jax.evaluation.ranking import rank_by_class
from rcnn_jax.evaluation.tables import gather_objects
from rcnn_jax.structs import Detections

BOOTSTRAP_SAMPLE_COUNT = 200


class ClassDetails(NamedTuple):
    """One class's statistics. Under the COCO protocol, ``ap`` and ``precision`` are at IoU 0.5."""

    detection_count: int
    ap: float | None  # None if the class has no required object
    precision: np.ndarray  # [101]; interpolated, at each of RECALL_THRESHOLDS
    bootstrap_aps: np.ndarray  # [BOOTSTRAP_SAMPLE_COUNT]; NaN if a sample lacks the class


def compute_class_details(
    dataset: Dataset, detections: Iterable[Detections], protocol: Protocol
) -> list[ClassDetails]:
    """Compute each class's statistics. The bootstrap resamples the images with a fixed seed."""
    objects, image_count = gather_objects(dataset), len(dataset.records)
    samples = np.random.default_rng(0).multinomial(  # each image's multiplicity in each sample
        image_count, np.full(image_count, 1 / image_count), BOOTSTRAP_SAMPLE_COUNT
    )
    coco_matcher = CocoMatcher(dataset, objects, "bbox") if protocol == "coco" else None
    details = []
    for label, ranking in enumerate(rank_by_class(dataset, detections)):
        object_images = objects.image_indices[(objects.labels == label) & ~objects.difficult]
        if coco_matcher:  # at each IoU threshold, for objects of all sizes
            image_indices, _, true_masks, ignored_masks, _ = coco_matcher.match_class(
                label, ranking
            )
            outcomes = list(zip(true_masks[0], ignored_masks[0], strict=True))
        else:
            matches = match_detections(objects, ranking, protocol)
            image_indices = ranking.image_indices
            outcomes = [(matches.is_true_positive, matches.is_ignored)]
        trimmed_outcomes = [
            _trim_ranking(is_true_positive[~is_ignored], image_indices[~is_ignored])
            for is_true_positive, is_ignored in outcomes
        ]
        bootstrap_aps = [
            [
                compute_average_precision(
                    is_true_positive, sample[object_images].sum(), protocol, sample[indices]
                )
                for sample in samples
            ]
            for is_true_positive, indices in trimmed_outcomes
        ]
        is_true_positive, _ = trimmed_outcomes[0]
        details.append(
            ClassDetails(
                detection_count=len(ranking.scores),
                ap=compute_average_precision(is_true_positive, len(object_images), protocol),
                precision=compute_precision_curve(is_true_positive, len(object_images)),
                bootstrap_aps=np.array(bootstrap_aps, float).mean(axis=0),
            )
        )
    return details


def compute_ap_by_iou(dataset: Dataset, detections: Iterable[Detections]) -> dict[str, np.ndarray]:
    """Compute COCO's mean AP at each of its ten ``IOU_THRESHOLDS``.

    Returns:
        ``box``, and also ``mask`` if both the detections and the data set have masks.
    """
    objects = gather_objects(dataset)
    get_matcher, class_aps = cache(partial(CocoMatcher, dataset, objects)), defaultdict(list)
    rankings = rank_by_class(dataset, detections, include_masks=dataset.has_masks)
    for label, ranking in enumerate(rankings):
        class_aps["box"].append(get_matcher("bbox").match_class(label, ranking).compute_aps()[0])
        if ranking.masks is not None:
            aps = get_matcher("segm").match_class(label, ranking).compute_aps()[0]
            class_aps["mask"].append(aps)
    return {name: np.nanmean(aps, axis=0) for name, aps in class_aps.items()}


def bootstrap_ap_intervals(details: Iterable[ClassDetails]) -> np.ndarray:
    """Compute the 95% bootstrap confidence intervals of each class's AP and of the mAP.

    Returns:
        ``[K + 1, 2]``, with the mAP's interval last. A class without required objects has NaN. A
        class that is absent from a sample is excluded from that sample's mAP.
    """
    class_aps = np.array([class_details.bootstrap_aps for class_details in details])
    mean_aps = np.ma.masked_invalid(class_aps).mean(axis=0).filled(np.nan)
    defined_aps = (aps[~np.isnan(aps)] for aps in (*class_aps, mean_aps))
    return np.array(
        [np.percentile(aps, (2.5, 97.5)) if len(aps) else (np.nan,) * 2 for aps in defined_aps]
    )


def _trim_ranking(
    is_true_positive: np.ndarray, image_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Drop the rows after the last true positive, which do not affect AP."""
    length = np.flatnonzero(is_true_positive).max(initial=-1) + 1
    return is_true_positive[:length], image_indices[:length]
