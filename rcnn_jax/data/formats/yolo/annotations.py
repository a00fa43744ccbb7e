"""The parser of a YOLO label file: one row per object, normalised by the image size."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rcnn_jax.data.files import read_lines
from rcnn_jax.data.formats.coco.annotations import compute_bounding_box
from rcnn_jax.data.labelled import MAX_COORDINATE, LabelledObject, check_object_count
from rcnn_jax.errors import add_error_context

MAX_LABEL_BYTES = 16 * 2**20
MAX_UNNAMED_CLASSES = 10_000

_MAX_NORMALIZED_SIZE = 2  # A box may extend beyond its image, but a size this large is in pixels.
_EDGE_TOLERANCE_PIXELS = 0.5  # Rounding moves a box at the image's edge slightly beyond it.


def read_labels(
    path: Path, class_names: Mapping[int, str] | None, *, size: tuple[int, int], has_keypoints: bool
) -> tuple[list[LabelledObject], bool]:
    """Parse a label file.

    A row is a class index followed by ``centre x, centre y, width, height`` or by the points of a
    polygon. One extra column, a confidence or a track id, is ignored.

    Args:
        path: the label file.
        class_names: by class index. If None, the index is the name.
        size: the height and width of the image.
        has_keypoints: whether every row is a box followed by keypoints, which are ignored.

    Returns:
        The objects in pixels, and whether any row has ignored columns.
    """
    rows = read_rows(path)
    check_object_count(str(path), len(rows))
    objects, has_extra_columns = [], False
    for line_number, row in rows.items():
        location = f"line {line_number}"
        with add_error_context(f"{path}, {location}"):
            class_index, *values = parse_row(row)
            class_name = get_class_name(class_index, class_names)
            used_count = 4 if has_keypoints else len(values) // 2 * 2
            has_extra_columns |= used_count < len(values)
            objects.append(make_object(class_name, values[:used_count], size, location))
    return objects, has_extra_columns


def read_rows(path: Path) -> dict[int, str]:
    """Return the rows of a label file by line number, without comments and blank lines."""
    lines = enumerate(read_lines(path, limit=MAX_LABEL_BYTES), start=1)
    return {line_number: row for line_number, line in lines if (row := line.partition("#")[0])}


def get_class_name(index: float, class_names: Mapping[int, str] | None) -> str:
    """Return the name of a class index, or the index itself if ``class_names`` is None."""
    if class_names is None:
        if index.is_integer() and 0 <= index < MAX_UNNAMED_CLASSES:
            return str(int(index))
        first, last = 0, MAX_UNNAMED_CLASSES - 1
    elif index in class_names:
        return class_names[int(index)]
    else:
        first, last = min(class_names), max(class_names)
    raise ValueError(f"unknown class index {index:g}; the indices are from {first} to {last}")


def parse_row(row: str, *, min_count: int = 5) -> list[float]:
    """Parse a row of at least ``min_count`` numbers."""
    # If spaces separate the fields, a comma within a field is a decimal separator.
    fields = re.split(r"[,;]?\s+|;", row.rstrip(",; \t"))
    numbers = []
    for field in fields if len(fields) > 1 else row.split(","):
        try:
            numbers.append(float(field.replace(",", ".")))
        except ValueError:
            numbers.append(np.nan)
        if not abs(numbers[-1]) <= MAX_COORDINATE:
            raise ValueError(
                f"{field!r:.40} is not a valid number; expected class, x, y, width and height"
            )
    if len(numbers) < min_count:
        raise ValueError(f"has {len(numbers)} numbers; expected class, x, y, width and height")
    return numbers


def make_object(
    class_name: str, values: list[float], size: tuple[int, int], location: str
) -> LabelledObject:
    """Convert a normalised box, or a polygon of at least 3 points, to an object in pixels."""
    points = np.reshape(values, (-1, 2))
    is_box = len(points) == 2
    if (max_value := np.abs(points[1] if is_box else points).max()) >= _MAX_NORMALIZED_SIZE:
        raise ValueError(f"{max_value:g} is not normalised; divide pixels by the image size")
    if is_box:
        points = points[0] + points[1] * [[-0.5], [0.5]]
    points = points * size[::-1]
    clipped = points.clip(0, size[::-1])
    is_near_edge = np.abs(points - clipped) < _EDGE_TOLERANCE_PIXELS
    coordinates = np.where(is_near_edge, clipped, points).ravel()
    if is_box:
        return LabelledObject(class_name, tuple(coordinates.tolist()), location=location)
    box = compute_bounding_box([coordinates])
    return LabelledObject(class_name, box, mask=[coordinates], location=location)
