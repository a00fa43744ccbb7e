"""The PASCAL VOC devkit's result format: a directory with one text file per class."""

import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from rcnn_jax.data.files import MAX_JSON_BYTES, read_lines
from rcnn_jax.data.records import Dataset
from rcnn_jax.errors import InputError, add_error_context
from rcnn_jax.evaluation.ranking import rank_by_class
from rcnn_jax.evaluation.rows import DetectionRow, index_classes, parse_numbers, resolve_key
from rcnn_jax.structs import Detections
from rcnn_jax.utils.outputs import write_atomically

_DEVKIT_BOX_OFFSET = (1, 1, 0, 0)  # The devkit's coordinates are one-based and inclusive.
_UNSAFE_FILE_NAME_CHARACTERS = r'\x00-\x1f%/\\:*?"<>|'


def write_devkit_results(
    directory: str | Path, dataset: Dataset, detections: Iterable[Detections], *, split: str
) -> None:
    """Write the VOC devkit's ``comp4_det_<split>_<class>.txt`` for every class.

    Each line is ``image score x1 y1 x2 y2``, with one-based, inclusive coordinates, and lines are
    sorted by descending score. Characters that are not allowed in file names are percent-encoded.

    Args:
        directory: The output directory, which is created if it does not exist.
        dataset: Supplies the image ids and the class names.
        detections: One entry per record, in record order.
        split: The split's name in the file names.

    Raises:
        InputError: If the detections do not fit the data set. No file is written in that case.
    """
    rankings = rank_by_class(dataset, detections)
    image_ids = [record.id for record in dataset.records]
    prefix = f"comp4_det_{_percent_encode(split, _UNSAFE_FILE_NAME_CHARACTERS + '_')}_"
    for name, (image_indices, boxes, scores, _, _) in zip(dataset.classes, rankings, strict=True):
        # Nine significant digits distinguish all float32 values; fewer could create tied scores.
        lines = (
            f"{image_ids[image_index]} {score:.9g} {x1:.9g} {y1:.9g} {x2:.9g} {y2:.9g}\n"
            for image_index, score, (x1, y1, x2, y2) in zip(
                image_indices, scores, (boxes + _DEVKIT_BOX_OFFSET).tolist(), strict=True
            )
        )
        file_name = f"{prefix}{_percent_encode(name, _UNSAFE_FILE_NAME_CHARACTERS)}.txt"
        with write_atomically(Path(directory, file_name)) as file:
            file.writelines(lines)


def read_devkit_results(directory: Path, dataset: Dataset) -> Iterator[DetectionRow]:
    """Yield the rows of every class's result file in ``directory``."""
    image_indices = {record.id: index for index, record in enumerate(dataset.records)}
    labels = index_classes(dataset)
    for name, path in _find_class_files(directory, labels).items():
        for line_number, line in enumerate(read_lines(path, limit=MAX_JSON_BYTES), start=1):
            fields = line.rsplit(maxsplit=5)  # from the right, because an id can contain spaces
            if not fields:
                continue
            with add_error_context(f"{path}, line {line_number}"):
                if len(fields) != 6:
                    raise ValueError(
                        f"expected the 6 fields 'image score x1 y1 x2 y2'; got {len(fields)}"
                    )
                score, x1, y1, x2, y2 = parse_numbers(fields[1:])
                image_index = resolve_key(image_indices, fields[0], "image")
            yield DetectionRow(image_index, labels[name], score, (x1 - 1, y1 - 1, x2, y2))


def _find_class_files(directory: Path, class_names: Container[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for path in sorted(directory.glob("[!.]*.txt")):
        words = path.stem.split("_")
        # The class name follows "comp4_det_<split>_". After any other prefix, it is the longest
        # suffix that names a class.
        suffixes = (unquote("_".join(words[start:])) for start in (3, *range(len(words))))
        name = next((suffix for suffix in suffixes if suffix in class_names), None)
        if name is None:
            raise InputError(
                f"{path}: the file name does not end in a class of the data set, as in VOC's "
                "results, nor is it that of one of its images, as in YOLO's"
            )
        if name in paths:
            raise InputError(f"{path}: {paths[name].name} is also a result file for class {name!r}")
        paths[name] = path
    if not paths:
        raise InputError(f"{directory}: no result files, such as comp4_det_test_<class>.txt")
    return paths


def _percent_encode(name: str, characters: str) -> str:
    return re.sub(f"[{characters}]", lambda match: f"%{ord(match[0]):02X}", name)
