"""Evaluates detections on a data set under any of the protocols."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache, partial
from statistics import fmean
from typing import Any, get_args

import numpy as np

from rcnn_jax.data.records import Dataset, Protocol
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation.average_precision import compute_average_precision
from rcnn_jax.evaluation.coco import (
    CocoMatcher,
    CocoMetrics,
    average_class_metrics,
    compute_max_detections,
)
from rcnn_jax.evaluation.diagnosis import (
    ERROR_KINDS,
    ClassGroups,
    classify_false_positives,
    make_error_kind_matrix,
)
from rcnn_jax.evaluation.matching import match_detections
from rcnn_jax.evaluation.ranking import rank_by_class
from rcnn_jax.evaluation.tables import count_required_objects, gather_objects
from rcnn_jax.structs import Detections


@dataclass(frozen=True)
class Scores:
    """A detector's metrics on one data set. Precisions and recalls are in [0, 1]."""

    protocol: Protocol
    """The protocol that ``ap`` was computed under."""
    ap: dict[str, float | None]
    """The box AP by class name; None for a class without non-difficult objects."""
    false_positives: dict[str, int]
    """The number of false positives of each kind: ``loc``, ``sim``, ``oth`` and ``bg``."""
    box: CocoMetrics | None = None
    """COCO's twelve box metrics under the ``coco`` protocol, and otherwise None."""
    mask: CocoMetrics | None = None
    """COCO's twelve mask metrics if both the detections and the data set have masks."""
    max_detections: int | None = None
    """The number of detections per class and image that ``box`` and ``mask`` evaluate."""

    @property
    def map(self) -> float:
        """The mean AP over the classes whose AP is defined."""
        return fmean(ap for ap in self.ap.values() if ap is not None)

    def as_json(self) -> dict[str, Any]:
        """Return the fields and ``map`` as the dict that ``rcnn-jax evaluate --json`` writes."""
        fields = {"protocol": self.protocol, "map": self.map} | asdict(self)
        if self.max_detections is None:
            del fields["max_detections"]
        return fields


def evaluate(
    dataset: Dataset,
    detections: Iterable[Detections],
    *,
    protocol: Protocol | None = None,
    similar: ClassGroups | None = None,
) -> Scores:
    """Compute the average precision of each class, and count the false positives by kind.

    Args:
        dataset: Supplies the ground truth. Its images are not read.
        detections: One entry per record, in record order. Only one class's detections are held
            in memory at a time, so a generator keeps memory use low.
        protocol: ``"voc07"``, ``"area"``, ``"ilsvrc"`` or ``"coco"``. The default is
            ``dataset.protocol``.
        similar: Groups of class names whose confusions count as ``sim`` false positives. The
            default is the groups of PASCAL VOC's classes.

    Raises:
        InputError: If ``protocol`` or a name in ``similar`` is unknown, ``detections`` does not
            have one entry per record, a detection has a non-finite value or an unknown label, or
            the data set has no non-difficult object.
    """
    protocol = protocol or dataset.protocol
    if protocol not in (protocols := get_args(Protocol.__value__)):
        raise InputError(f"`protocol` must be one of {', '.join(protocols)}; got {protocol!r}")
    objects = gather_objects(dataset)
    required_counts = count_required_objects(dataset, objects)
    error_kind_matrix = make_error_kind_matrix(dataset.classes, similar)
    get_matcher = cache(partial(CocoMatcher, dataset, objects))
    aps, error_counts = {}, np.zeros(len(ERROR_KINDS), int)
    box_metrics, mask_metrics = [], []
    rankings = rank_by_class(dataset, detections, include_masks=dataset.has_masks)
    for label, ranking in enumerate(rankings):
        name, matches = dataset.classes[label], match_detections(objects, ranking, protocol)
        kinds = classify_false_positives(matches.false_positives, objects, error_kind_matrix)
        error_counts += np.bincount(kinds, minlength=len(ERROR_KINDS))
        is_true_positive = matches.is_true_positive[~matches.is_ignored]
        aps[name] = compute_average_precision(is_true_positive, required_counts[label], protocol)
        if required_counts[label] and protocol == "coco":
            box_metrics.append(get_matcher("bbox").match_class(label, ranking).compute_metrics())
            aps[name] = float(box_metrics[-1][0])
        if required_counts[label] and ranking.masks is not None:
            mask_metrics.append(get_matcher("segm").match_class(label, ranking).compute_metrics())
    return Scores(
        protocol=protocol,
        ap=aps,
        false_positives=dict(zip(ERROR_KINDS, error_counts.tolist(), strict=True)),
        box=average_class_metrics(box_metrics) if box_metrics else None,
        mask=average_class_metrics(mask_metrics) if mask_metrics else None,
        max_detections=compute_max_detections(objects) if box_metrics or mask_metrics else None,
    )
