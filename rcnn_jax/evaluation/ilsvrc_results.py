"""The ILSVRC devkit's result format: one text file of ``image class score x1 y1 x2 y2`` lines."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from rcnn_jax.data.files import MAX_JSON_BYTES, read_lines
from rcnn_jax.data.records import Dataset
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation.ranking import rank_by_class
from rcnn_jax.evaluation.rows import DetectionRow, parse_numbers
from rcnn_jax.structs import Detections
from rcnn_jax.utils.outputs import write_atomically


def write_ilsvrc_results(path: Path, dataset: Dataset, detections: Iterable[Detections]) -> None:
    """Write one line per detection, identifying each image by its number in the devkit's list."""
    image_numbers = np.array([record.number for record in dataset.records])
    rankings = rank_by_class(dataset, detections)
    with write_atomically(path) as file:
        for image_indices, boxes, scores, labels, _ in rankings:
            columns = image_numbers[image_indices], labels + 1, scores, boxes - (0, 0, 1, 1)
            np.savetxt(file, np.column_stack(columns), fmt="%d %d %.9g %.7g %.7g %.7g %.7g")


def read_ilsvrc_results(path: Path, dataset: Dataset) -> Iterator[DetectionRow]:
    """Yield the rows for the data set's images.

    Other rows are skipped, because a file for the whole ``val`` split includes blacklisted images.
    """
    image_indices = {record.number: index for index, record in enumerate(dataset.records)}
    class_count = len(dataset.classes)
    for line_number, line in enumerate(read_lines(path, limit=MAX_JSON_BYTES), start=1):
        if not line:
            continue
        try:
            image_number, class_number, score, x1, y1, x2, y2 = parse_numbers(line.split())
            if not (class_number.is_integer() and 1 <= class_number <= class_count):
                raise ValueError(f"class must be from 1 to {class_count}; got {class_number:g}")
        except ValueError as error:
            raise InputError(
                f"{path}, line {line_number}: expected 'image class score x1 y1 x2 y2' ({error})"
            ) from None
        if (image_index := image_indices.get(int(image_number))) is not None:
            yield DetectionRow(image_index, int(class_number) - 1, score, (x1, y1, x2 + 1, y2 + 1))
