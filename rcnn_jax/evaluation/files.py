"""Detects the format of a result file and reads its detections for a data set."""

import logging
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rcnn_jax.data.files import read_json
from rcnn_jax.data.formats.yolo.annotations import read_rows
from rcnn_jax.data.records import Dataset
from rcnn_jax.errors import InputError, add_error_context
from rcnn_jax.evaluation.coco_results import make_coco_entry_parser
from rcnn_jax.evaluation.ilsvrc_results import read_ilsvrc_results
from rcnn_jax.evaluation.image_paths import match_image_paths
from rcnn_jax.evaluation.json_results import parse_json_entry
from rcnn_jax.evaluation.rows import DetectionRow, group_by_image, index_classes, parse_numbers
from rcnn_jax.evaluation.voc_results import read_devkit_results
from rcnn_jax.evaluation.yolo_results import (
    YoloResults,
    describe_yolo_results,
    find_yolo_results,
    read_yolo_results,
)
from rcnn_jax.structs import Detections

logger = logging.getLogger(__name__)

THRESHOLD_KEY = "threshold"
"""The key under which ``rcnn-jax detect`` records its score threshold in each JSON entry."""


class DetectionFile(NamedTuple):
    """The contents of a result file for one data set."""

    detections: list[Detections]  # one entry per record
    threshold: float | None = None  # the score threshold that the file records, if any
    skipped_count: int = 0  # the number of rows whose image is not in the data set
    skipped_classes: Mapping[str, int] = {}  # the row count of each class not in the data set
    notes: Sequence[str] = ()  # what the reader had to assume

    def describe_skipped_rows(self, dataset: Dataset) -> list[str]:
        """Return one message for each reason that rows were skipped."""
        counts = {f"whose image is not in {dataset.name}": self.skipped_count}
        for name, count in self.skipped_classes.items():
            counts[f"whose class {name!r} is not in {dataset.name}"] = count
        return [f"skipped {count} detections {reason}" for reason, count in counts.items() if count]


def read_detections(path: str | Path, dataset: Dataset) -> list[Detections]:
    """Read a result file in any supported format, for scoring with ``evaluate``.

    A warning is logged if rows are skipped because the data set lacks their image or class, if
    the file records a score threshold, and for what YOLO text leaves unstated.

    Args:
        path: A directory of VOC devkit result files or of YOLO text files, an ILSVRC result file
            (``.txt``), or a JSON list of COCO results or of ``detections_as_json`` entries.
        dataset: Supplies the images and classes that the file refers to.

    Returns:
        One entry per record, in record order, with every row valid. Masks are COCO RLEs, as
        ``encode_masks`` returns them.

    Raises:
        InputError: If the file is unreadable or malformed, or does not fit the data set. The
            message names the file and the line or entry.
    """
    detection_file = read_detection_file(Path(path), dataset)
    for message in (*detection_file.notes, *detection_file.describe_skipped_rows(dataset)):
        logger.warning("%s: %s", path, message)
    if (threshold := detection_file.threshold) is not None:
        logger.warning("%s omits scores below %g, so its AP is an underestimate", path, threshold)
    return detection_file.detections


def read_detection_file(path: Path, dataset: Dataset) -> DetectionFile:
    """Read like ``read_detections``, but return the threshold and skip counts without logging."""
    if path.is_dir() and (yolo_results := find_yolo_results(path, dataset)):
        return _read_yolo_directory(yolo_results, dataset)
    if path.is_dir():
        rows = read_devkit_results(path, dataset)
    elif dataset.protocol == "ilsvrc" and path.suffix == ".txt":
        rows = read_ilsvrc_results(path, dataset)
    else:
        return _read_json_file(path, dataset)
    return DetectionFile(group_by_image(rows, len(dataset.records), path=path))


def _read_yolo_directory(results: YoloResults, dataset: Dataset) -> DetectionFile:
    skipped_classes = Counter[str]()
    rows = read_yolo_results(results, dataset, skipped_classes)
    detections = group_by_image(rows, len(dataset.records), path=results.directory)
    if skipped_classes and not any(len(image.scores) for image in detections):
        raise InputError(
            f"{results.directory}: none of its classes, such as {next(iter(skipped_classes))!r}, "
            f"is in {dataset.name}"
        )
    skipped_count = sum(len(read_rows(path)) for path in results.other_files)
    notes = describe_yolo_results(results, detections)
    return DetectionFile(detections, None, skipped_count, skipped_classes, notes)


def _read_json_file(path: Path, dataset: Dataset) -> DetectionFile:
    entries = read_json(path)
    if not isinstance(entries, list):
        raise InputError(f"{path}: expected a list of detections; got {type(entries).__name__}")
    dict_entries = [entry for entry in entries if isinstance(entry, dict)]
    image_paths = [entry["image"] for entry in dict_entries if isinstance(entry.get("image"), str)]
    with add_error_context(str(path)):
        image_indices = match_image_paths(dataset, image_paths)
        thresholds = parse_numbers([*{entry.get(THRESHOLD_KEY) for entry in dict_entries} - {None}])
    if image_paths and not image_indices:
        raise InputError(
            f"{path}: none of its images, such as {image_paths[0]!r}, is in {dataset.name}. "
            "Select the split that the detections were computed on"
        )
    class_counts = Counter(
        entry["label"]
        for entry in dict_entries
        if str(entry.get("image")) in image_indices and isinstance(entry.get("label"), str)
    )
    skipped_classes = {
        name: count for name, count in class_counts.items() if name not in dataset.classes
    }
    # A model can have classes that the data set lacks. If no class is shared, the data set is
    # probably the wrong one, so nothing is skipped and the parser raises an error.
    if len(skipped_classes) == len(class_counts):
        skipped_classes = {}
    rows = _parse_json_entries(path, entries, image_indices, dataset, skipped_classes)
    return DetectionFile(
        detections=group_by_image(rows, len(dataset.records), path=path),
        threshold=max(thresholds, default=None),
        skipped_count=sum(image_path not in image_indices for image_path in image_paths),
        skipped_classes=skipped_classes,
    )


def _parse_json_entries(
    path: Path,
    entries: list[Any],
    image_indices: Mapping[str, int],
    dataset: Dataset,
    skipped_classes: Container[str],
) -> Iterator[DetectionRow]:
    parse_coco_entry, labels = make_coco_entry_parser(dataset), index_classes(dataset)
    for entry_number, entry in enumerate(entries, start=1):
        with add_error_context(f"{path}, entry {entry_number}"):
            if isinstance(entry, dict) and "image_id" in entry:
                row = parse_coco_entry(entry)
            else:
                row = parse_json_entry(entry, image_indices, labels, skipped_classes)
            if row is None:
                continue
            record = dataset.records[row.image_index]
            if row.mask and row.mask["size"] != [record.height, record.width]:
                raise ValueError(
                    "the mask's size must be the image's height and width, "
                    f"{[record.height, record.width]}; got {row.mask['size']}"
                )
        yield row
