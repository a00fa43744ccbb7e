"""LabelMe's format: one JSON file of shapes for each image."""

import base64
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rcnn_jax.data.files import ImageError, read_json
from rcnn_jax.data.formats.label_files import shapes
from rcnn_jax.data.formats.label_files.entries import (
    PARSE_ERRORS,
    ImageEntry,
    make_parse_error,
    parse_name,
)
from rcnn_jax.data.formats.label_files.format import LabelFileFormat
from rcnn_jax.data.formats.signatures import LABELME_JSON
from rcnn_jax.data.images import decode_value_map
from rcnn_jax.data.labelled import LabelledObject, check_object_count, parse_image_size
from rcnn_jax.data.problems import Origin, make_problem

_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class LabelMeFormat(LabelFileFormat):
    """One JSON file per image, as the LabelMe desktop application and its forks save it."""

    name = "labelme"
    description = "LabelMe JSON"
    signatures = (LABELME_JSON,)
    has_file_per_image = True

    def parse_file(self, path: Path) -> Iterator[ImageEntry]:
        """Parse the shapes. Those with the same label and ``group_id`` are one object."""
        content = read_json(path)
        size = parse_image_size(content.get("imageHeight"), content.get("imageWidth"))
        check_object_count(str(path), len(content["shapes"]))
        parts, problems = [], []
        for number, shape in enumerate(content["shapes"], start=1):
            location = f"shape {number}"
            try:
                if (shape_type := shape.get("shape_type") or "polygon") in _TYPES_WITHOUT_AREA:
                    origin = Origin(str(path), location)
                    problems.append(
                        make_problem("shapes_skipped", origin, count=1, shape=shape_type)
                    )
                    continue
                labelled = _parse_shape(shape, shape_type, size)._replace(location=location)
            except PARSE_ERRORS as error:
                raise make_parse_error(path, location, error) from error
            group_id = shape.get("group_id")
            parts.append((None if group_id == "" else group_id, labelled))
        read_image = partial(_read_image_data, path) if content.get("imageData") else None
        name = str(content.get("imagePath") or "").strip()
        yield ImageEntry(name, shapes.merge_groups(parts), size, problems, read_image)


def _parse_shape(
    shape: dict[str, Any], shape_type: str, size: tuple[int, int] | None
) -> LabelledObject:
    class_name = parse_name(shape["label"], "label")
    coordinates = [value for x, y in shape["points"] for value in (x, y)]
    if shape_type in ("polygon", "oriented_rectangle", "rotation"):  # X-AnyLabeling has the last.
        return shapes.make_polygon(class_name, coordinates)
    if shape_type not in ("rectangle", "circle", "mask"):
        raise ValueError(f"unknown shape_type {shape_type!r:.60}")
    if shape_type == "rectangle" and len(coordinates) == 8:  # X-AnyLabeling saves four corners.
        return shapes.make_polygon(class_name, coordinates)._replace(mask=None)
    if len(coordinates) != 4:
        raise ValueError(f"a {shape_type} has {len(coordinates) // 2} points; expected 2")
    x1, y1, x2, y2 = shapes.parse_coordinates(coordinates)
    if shape_type == "rectangle":  # The points are in the order in which they were drawn.
        return LabelledObject(class_name, (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)))
    if shape_type == "circle":
        radius = math.hypot(x2 - x1, y2 - y1)
        return shapes.make_ellipse(class_name, (x1, y1, radius, radius))
    values, _ = decode_value_map(base64.b64decode(shape["mask"]), name="mask")
    return shapes.make_bitmap(class_name, values > 0, top=int(y1), left=int(x1), size=size)


def _read_image_data(path: Path) -> bytes:
    content = read_json(path)
    try:
        return base64.b64decode(content["imageData"])
    except PARSE_ERRORS as error:
        raise ImageError(f"{path}: imageData is not Base64 text ({error})") from error
