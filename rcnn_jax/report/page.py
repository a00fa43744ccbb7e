"""The HTML report: one self-contained page, without scripts or external resources."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np

from rcnn_jax.data import Dataset
from rcnn_jax.evaluation import Scores
from rcnn_jax.evaluation.analysis import (
    BOOTSTRAP_SAMPLE_COUNT,
    ClassDetails,
    bootstrap_ap_intervals,
    compute_ap_by_iou,
    compute_class_details,
)
from rcnn_jax.evaluation.confusion import compute_confusion_matrix
from rcnn_jax.evaluation.diagnosis import (
    MIN_OVERLAP_IOU,
    ClassGroups,
    classify_false_positives,
    make_error_kind_matrix,
)
from rcnn_jax.evaluation.matching import MatchResult, match_top_detections
from rcnn_jax.evaluation.tables import ObjectTable, count_required_objects
from rcnn_jax.evaluation.thresholds import find_f1_peak
from rcnn_jax.report.charts import (
    ERROR_KIND_NAMES,
    make_error_chart,
    make_localization_chart,
    make_loss_charts,
    make_precision_recall_chart,
    make_recall_charts,
)
from rcnn_jax.report.gallery import make_galleries
from rcnn_jax.report.summaries import describe_scores
from rcnn_jax.report.tables import Columns, format_percent
from rcnn_jax.structs import Detections
from rcnn_jax.training.prefetch import prefetch
from rcnn_jax.utils.outputs import check_output_file, write_atomically

if TYPE_CHECKING:
    from rcnn_jax.model import Model

MAX_CONFUSION_CLASSES = 30
"""The maximum number of classes in the confusion matrix."""
MIN_BOOTSTRAP_IMAGES = 5
"""A class in fewer images gets no confidence interval, which would be misleadingly narrow."""
MAX_PROPOSAL_IMAGES = 100
"""The number of images for which ``get_model_report_inputs`` recomputes proposals."""


class _ApRow(NamedTuple):
    name: str
    object_count: int
    ap: float | None
    ap50: float | None  # differs from ``ap`` only under the COCO protocol
    interval: np.ndarray  # [2]; of ``ap``, or NaN


def write_report(
    path: str | Path,
    dataset: Dataset,
    detections: Sequence[Detections],
    scores: Scores,
    *,
    title: str = "Detections",
    similar: ClassGroups | None = None,
    proposals: Sequence[np.ndarray] | None = None,
    losses: Mapping[str, Sequence[float]] | None = None,
    tables: Mapping[str, Columns] | None = None,
    threshold: float | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write a self-contained HTML page that analyses a detector's results.

    The page has each class's AP with a confidence interval, precision-recall curves, AP against
    the IoU threshold, a confusion matrix, the kinds of false positive, proposal recall, training
    losses and thumbnails.

    Args:
        path: The HTML file to write.
        dataset: The evaluated data set. Thumbnails are omitted for images that cannot be loaded.
        detections: One entry per record, in record order. It is iterated more than once.
        scores: The result of ``evaluate(dataset, detections)``.
        title: The page's title.
        similar: The groups of similar classes that were passed to ``evaluate``.
        proposals: Boxes ``[N, 4]`` for each record, or for only the first records.
        losses: ``{"step": steps, loss name: values}``, as in ``Model.losses``.
        tables: Additional tables by heading, each as ``{column: {row: value in [0, 1]}}``.
        threshold: The model's score threshold, for the confusion matrix and the missed objects.
            The default is the threshold that maximises F1.
        notes: Lines of text to show below the mAP.

    Raises:
        InputError: If ``path`` cannot be written, or the detections do not fit the data set.
    """
    check_output_file(Path(path), "report")
    details = compute_class_details(dataset, detections, scores.protocol)
    matches = match_top_detections(dataset, detections, scores.protocol)
    error_kinds = classify_false_positives(
        matches.false_positives, matches.objects, make_error_kind_matrix(dataset.classes, similar)
    )
    is_model_threshold = threshold is not None
    if threshold is None:
        operating_point = find_f1_peak(dataset, matches)
        threshold = operating_point.threshold if operating_point else -np.inf
    proposal_dataset = replace(dataset, records=dataset.records[: len(proposals or ())])
    recall_charts = []
    if proposals and proposal_dataset.has_objects:
        recall_charts = make_recall_charts(proposal_dataset, proposals)
    write_page(
        path,
        "detection.html",
        title=title,
        dataset=dataset,
        scores=scores,
        notes=[*describe_scores(scores).splitlines(), *notes],
        detection_count=sum(class_details.detection_count for class_details in details),
        tables=tables or {},
        ap_rows=_make_ap_rows(dataset, matches.objects, scores, details),
        bootstrap_sample_count=BOOTSTRAP_SAMPLE_COUNT,
        min_bootstrap_images=MIN_BOOTSTRAP_IMAGES,
        precision_recall_charts=[
            make_precision_recall_chart(name, class_details.precision)
            for name, class_details in zip(dataset.classes, details, strict=True)
            if class_details.ap is not None
        ],
        localization_chart=make_localization_chart(compute_ap_by_iou(dataset, detections)),
        threshold=threshold if np.isfinite(threshold) else None,
        is_model_threshold=is_model_threshold,
        confusion=_select_confusions(dataset, matches, threshold),
        error_counts={ERROR_KIND_NAMES[kind]: n for kind, n in scores.false_positives.items()},
        min_overlap_iou=MIN_OVERLAP_IOU,
        error_chart=make_error_chart(error_kinds) if len(error_kinds) else None,
        proposal_image_count=len(proposal_dataset.records),
        recall_charts=recall_charts,
        loss_charts=make_loss_charts(losses or {}),
        galleries=make_galleries(dataset, detections, matches, error_kinds, threshold),
    )


def get_model_report_inputs(
    model: "Model", dataset: Dataset, proposals: Sequence[np.ndarray] | None = None
) -> dict[str, Any]:
    """Return the ``proposals``, ``losses`` and ``threshold`` arguments of ``write_report``.

    If ``proposals`` is None, the model recomputes them for the first ``MAX_PROPOSAL_IMAGES``
    images. A tiled model reports none, because its proposals are per tile.
    """
    if proposals is None:
        records = () if model.tile else dataset.records[:MAX_PROPOSAL_IMAGES]
        proposals = list(prefetch(lambda record: model.proposals(record.load()), records))
    return {"proposals": proposals, "losses": model.losses, "threshold": model.threshold}


def write_page(path: str | Path, template_name: str, **variables: Any) -> None:
    """Render a template of this package with HTML escaping, and write it atomically."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rcnn_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_percent"] = format_percent
    environment.filters["format_count"] = "{:,}".format
    page = environment.get_template(template_name).render(variables)
    with write_atomically(path) as file:
        file.write(page)


def _make_ap_rows(
    dataset: Dataset, objects: ObjectTable, scores: Scores, details: list[ClassDetails]
) -> list[_ApRow]:
    """Return the AP table's row for each class, followed by the row of means."""
    object_counts = count_required_objects(dataset, objects).tolist()
    intervals, rows = bootstrap_ap_intervals(details), []
    for label, (name, ap) in enumerate(zip(dataset.classes, scores.ap.values(), strict=True)):
        image_indices = objects.image_indices[(objects.labels == label) & ~objects.difficult]
        if len(set(image_indices)) < MIN_BOOTSTRAP_IMAGES:
            intervals[label] = np.nan
        rows.append(_ApRow(name, object_counts[label], ap, details[label].ap, intervals[label]))
    mean_ap50 = float(np.mean([row.ap50 for row in rows if row.ap50 is not None]))
    return [*rows, _ApRow("mean", sum(object_counts), scores.map, mean_ap50, intervals[-1])]


def _select_confusions(
    dataset: Dataset, matches: MatchResult, score_threshold: float
) -> tuple[list[str], np.ndarray]:
    """Return the names of the classes with the most errors, and their confusion submatrix."""
    class_count = len(dataset.classes)
    matrix = compute_confusion_matrix(matches, class_count, score_threshold)
    error_counts = (matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal())[:class_count]
    labels = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CONFUSION_CLASSES]).tolist()
    indices = [*labels, class_count]
    return [dataset.classes[label] for label in labels], matrix[np.ix_(indices, indices)]
