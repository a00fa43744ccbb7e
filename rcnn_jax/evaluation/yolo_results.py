"""YOLO's result format, as Ultralytics saves it: a directory with one text file per image."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_jax.data.files import list_files, normalize_unicode
from rcnn_jax.data.formats.yolo.annotations import get_class_name, make_object, parse_row, read_rows
from rcnn_jax.data.formats.yolo.config import CLASS_LIST_NAME, read_config
from rcnn_jax.data.labelled import check_object_count
from rcnn_jax.data.records import Dataset, Record
from rcnn_jax.data.rle import RLE, check_perimeter, compress_runs, encode_polygons
from rcnn_jax.errors import InputError, add_error_context
from rcnn_jax.evaluation.rows import DetectionRow, index_classes
from rcnn_jax.structs import Detections

_MAX_DESCRIBED_CLASSES = 5


class YoloResults(NamedTuple):
    """The files of a result directory, and the meaning of their class indices."""

    directory: Path
    files: Mapping[int, Path]  # by the index of the record
    other_files: Sequence[Path]  # whose images are not in the data set
    class_names: Mapping[int, str] | None  # None if the data set's names are indices too
    has_class_list: bool


def find_yolo_results(path: Path, dataset: Dataset) -> YoloResults | None:
    """Find the files in ``path`` or its ``labels``. Return None if they are not YOLO results."""
    directory = path / "labels" if (path / "labels").is_dir() else path
    indices_by_name = defaultdict(list)  # Ultralytics names a file after its image's stem alone.
    for index, record in enumerate(dataset.records):
        indices_by_name[record.id.rpartition("/")[2]].append(index)
    indices_by_name |= {record.id: [index] for index, record in enumerate(dataset.records)}
    files, other_files = dict[int, Path](), []
    for file in list_files(directory, {".txt"}):
        name = normalize_unicode(file.relative_to(directory).with_suffix("").as_posix())
        match indices_by_name.get(name, []):
            case []:
                other_files += [file] * (file.name != CLASS_LIST_NAME)
            case [index]:
                if files.setdefault(index, file) != file:
                    raise InputError(f"{file}: {files[index]} has results for the same image")
            case [first, second, *_]:
                ids = dataset.records[first].id, dataset.records[second].id
                raise InputError(
                    f"{file}: matches the images {' and '.join(ids)}; save it as {ids[0]}.txt "
                    f"or {ids[1]}.txt"
                )
    # The devkit's cat.txt may have an image's name too, but its rows begin with image ids.
    rows = (row for file in files.values() for row in read_rows(file).values())
    if not files or not next(rows, "0")[0].isdecimal():
        return None
    for class_list in filter(Path.is_file, (directory / CLASS_LIST_NAME, path / CLASS_LIST_NAME)):
        return YoloResults(directory, files, other_files, read_config(class_list).class_names, True)
    if any(problem.kind == "class_repeated" for problem in dataset.problem_records):
        raise InputError(
            f"{directory}: the class indices are ambiguous, because {dataset.name} repeats a class "
            f"name. Add a {CLASS_LIST_NAME} with the model's classes"
        )
    is_unnamed = all(map(str.isdecimal, dataset.classes))
    class_names = None if is_unnamed else dict(enumerate(dataset.classes))
    return YoloResults(directory, files, other_files, class_names, False)


def read_yolo_results(
    results: YoloResults, dataset: Dataset, skipped_classes: Counter[str]
) -> Iterator[DetectionRow]:
    """Yield the rows of all files. Count those of other classes in ``skipped_classes`` instead."""
    labels = index_classes(dataset)
    for index, path in results.files.items():
        rows, record = read_rows(path), dataset.records[index]
        check_object_count(str(path), len(rows))
        if rows and not _has_known_size(record):
            raise InputError(
                f"{path}: its coordinates require the size of the image {record.id}, which was "
                "not found. Pass the image directory (--images)"
            )
        for line_number, row in rows.items():
            with add_error_context(f"{path}, line {line_number}"):
                class_index, *values, score = numbers = parse_row(row, min_count=2)
                if len(numbers) % 2 or not 0 <= score <= 1:
                    raise ValueError(
                        f"has {len(numbers)} numbers that end in {score:g}; expected a class, a "
                        "box or polygon, and a confidence from 0 to 1 (Ultralytics' save_conf=True)"
                    )
                class_name = get_class_name(class_index, results.class_names)
                box, mask = _parse_shape(values, (record.height, record.width))
            if class_name in labels:
                yield DetectionRow(index, labels[class_name], score, box, mask)
            else:
                skipped_classes[class_name] += 1


def describe_yolo_results(results: YoloResults, detections: Sequence[Detections]) -> list[str]:
    """Return notes on what the files do not record: the class names, and the score threshold."""
    notes = []
    if results.class_names and not results.has_class_list:
        names = [f"{index} = {name}" for index, name in results.class_names.items()]
        examples = names[:_MAX_DESCRIBED_CLASSES] + ["..."] * (len(names) > _MAX_DESCRIBED_CLASSES)
        notes.append(
            f"the class indices are read as {', '.join(examples)}. For another order, add the "
            f"model's {CLASS_LIST_NAME} to {results.directory}"
        )
    if len(scores := np.concatenate([image.scores for image in detections])):
        notes.append(
            f"the lowest confidence is {scores.min():.3g}; omitting lower ones reduces the AP"
        )
    return notes


def _parse_shape(values: list[float], size: tuple[int, int]) -> tuple[Sequence[float], RLE | None]:
    if len(values) < 4:  # The contour of a tiny mask may have no point, or only one.
        return (0, 0, 0, 0), compress_runs([size[0] * size[1]], size)
    labelled = make_object("", values, size, "")
    if not isinstance(labelled.mask, list):
        return labelled.box, None
    check_perimeter(labelled.mask)
    return labelled.box, encode_polygons(labelled.mask, size)


def _has_known_size(record: Record) -> bool:
    """Exclude a record without an image or a stated size, whose size just encloses its boxes."""
    enclosing_size = [int(record.truth.boxes[:, axis].max(initial=0)) + 1 for axis in (3, 2)]
    return bool(record.digest) or enclosing_size != [record.height, record.width]
