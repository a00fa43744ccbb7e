"""Text summaries of data sets and metrics, shared by the commands and the experiments."""

from collections import Counter

from rcnn_jax.data import Dataset, Protocol
from rcnn_jax.data.identity import ImageSet
from rcnn_jax.evaluation import ProposalQuality, Scores
from rcnn_jax.report.tables import format_percent

MAX_LISTED_PROBLEMS = 20

_PROTOCOL_DESCRIPTIONS = {
    "voc07": "mean precision at 11 recall thresholds, IoU >= 0.5",
    "area": "area under the precision-recall curve, IoU >= 0.5",
    "coco": "mean precision at 101 recall thresholds, averaged over IoU 0.5 to 0.95",
    "ilsvrc": "area under the precision-recall curve, IoU >= 0.5 or lower for small objects",
}
_METRIC_TITLES = {
    "ap": "AP@[.5:.95]",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "AP small",
    "ap_medium": "AP medium",
    "ap_large": "AP large",
}


def describe_dataset(dataset: Dataset) -> str:
    """Summarise the data set's size, its annotation problems, and its classes without objects."""
    labels = [int(label) for record in dataset.records for label in record.truth.labels]
    sizes = f"{len(dataset.records)} images, {len(labels)} objects, {len(dataset.classes)} classes"
    listed_problems = dataset.problem_records[:MAX_LISTED_PROBLEMS]
    omitted_problems = dataset.problem_records[MAX_LISTED_PROBLEMS:]
    lines = [f"{dataset.name}: {sizes}", *map(str, listed_problems)]
    if counts := Counter(problem.kind.replace("_", " ") for problem in omitted_problems):
        breakdown = ", ".join(f"{kind}: {count}" for kind, count in counts.items())
        lines.append(
            f"and {len(omitted_problems)} more problems, which rcnn-jax check lists ({breakdown})"
        )
    # Name a class without objects only if no listed problem has already reported it.
    excluded_names = {dataset.classes[label] for label in labels}
    for problem in listed_problems:
        if problem.kind == "classes_without_objects":
            excluded_names.update(problem.values["names"])
    if empty_classes := [name for name in dataset.classes if name not in excluded_names]:
        lines.append(f"classes without objects: {', '.join(empty_classes)}")
    return "\n  ".join(lines)


def describe_proposals(dataset: Dataset, quality: ProposalQuality) -> str:
    """Summarise the number, recall and MABO of a data set's proposals in one line."""
    return (
        f"{dataset.name}: {quality.boxes_per_image:.0f} proposals per image, "
        f"recall {quality.recall:.3f} at IoU 0.5, average recall {quality.average_recall:.3f}, "
        f"MABO {quality.mabo:.3f}"
    )


def describe_protocol(protocol: Protocol) -> str:
    """Return one line with the protocol's name and its definition of AP."""
    return f"protocol: {protocol} ({_PROTOCOL_DESCRIPTIONS[protocol]})"


def describe_scores(scores: Scores) -> str:
    """Describe the protocol, followed by any COCO box and mask metrics in percent."""
    lines = [describe_protocol(scores.protocol)]
    titles = _METRIC_TITLES | {"ar100": f"AR@{scores.max_detections}"}
    for iou_type, metrics in (("box", scores.box), ("mask", scores.mask)):
        if metrics:
            values = (f"{title} {format_percent(metrics[key])}" for key, title in titles.items())
            lines.append(f"{iou_type}: {', '.join(values)}")
    if scores.max_detections:
        lines.append(
            f"COCO's metrics use the top {scores.max_detections} detections per class and image"
        )
    return "\n".join(lines)


def describe_training_overlap(dataset: Dataset, training_images: ImageSet | None) -> str:
    """State how many of the data set's images are among a model's ``training_images``."""
    if training_images is None:
        return "the model does not record its training images, which may include the scored images"
    count = training_images.count_records(dataset.records)
    consequence = ", which inflates the score" if count else ""
    return (
        f"the model was trained on {count} of the {len(dataset.records)} scored images "
        f"(including duplicates){consequence}"
    )
