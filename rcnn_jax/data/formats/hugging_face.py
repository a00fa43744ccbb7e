"""The ``metadata.jsonl`` of a Hugging Face ``ImageFolder`` data set for object detection."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rcnn_jax.data.files import MAX_JSON_BYTES, read_lines
from rcnn_jax.data.formats.coco.annotations import parse_object
from rcnn_jax.data.formats.label_files.entries import (
    PARSE_ERRORS,
    ImageEntry,
    make_parse_error,
    parse_name,
)
from rcnn_jax.data.formats.label_files.format import LabelFileFormat
from rcnn_jax.data.formats.label_files.shapes import parse_coordinates
from rcnn_jax.data.formats.signatures import HUGGING_FACE_JSONL
from rcnn_jax.data.formats.yolo.config import CLASS_LIST_NAME, read_config
from rcnn_jax.data.labelled import LabelledObject, parse_image_size
from rcnn_jax.data.split_roles import get_split_role

_CLASS_KEYS = ("category", "categories", "label", "labels", "category_id")
_COCO_KEYS = ("bbox", "segmentation", "iscrowd")


class HuggingFaceFormat(LabelFileFormat):
    """One JSON object per line, with an image's ``file_name`` and its ``objects``."""

    name = "imagefolder"
    description = "Hugging Face's metadata.jsonl"
    signatures = (HUGGING_FACE_JSONL,)

    def parse_file(self, path: Path) -> Iterator[ImageEntry]:
        """Parse each line, whose boxes are COCO's ``x, y, width, height``."""
        for line_number, line in enumerate(read_lines(path, limit=MAX_JSON_BYTES), start=1):
            try:
                if line:
                    row = json.loads(line)
                    name = parse_name(row["file_name"], "file_name")
                    size = parse_image_size(row.get("height"), row.get("width"))
                    yield ImageEntry(name, _parse_objects(row["objects"] or []), size)
            except PARSE_ERRORS as error:
                raise make_parse_error(path, f"line {line_number}", error) from error

    def read_class_names(self, root: Path) -> Mapping[str, str]:
        """Return the names of the class indices from ``classes.txt``, if there is one."""
        directories = (root, root.parent) if get_split_role(root.name) else (root,)
        paths = filter(Path.is_file, (directory / CLASS_LIST_NAME for directory in directories))
        class_names = read_config(path).class_names if (path := next(paths, None)) else {}
        return {str(index): name for index, name in class_names.items()}


def _parse_objects(objects: Any) -> list[LabelledObject]:
    """Parse a list of objects, or an object with one list for each field."""
    if isinstance(objects, dict):
        columns = {key: objects[key] for key in (*_CLASS_KEYS, *_COCO_KEYS) if objects.get(key)}
        lengths = {key: len(column) for key, column in columns.items() if isinstance(column, list)}
        if len(lengths) < len(columns) or len(set(lengths.values())) > 1 or "bbox" not in objects:
            raise ValueError(
                f"'objects' must have the equally long lists 'bbox' and 'category'; got {lengths}"
            )
        rows = zip(*columns.values(), strict=True)
        objects = [dict(zip(columns, row, strict=True)) for row in rows]
    return [_parse_object(entry, f"object {number}") for number, entry in enumerate(objects, 1)]


def _parse_object(entry: dict[str, Any], location: str) -> LabelledObject:
    value: Any = next((entry[key] for key in _CLASS_KEYS if key in entry), None)
    is_index = isinstance(value, float) and value.is_integer()
    class_name = parse_name(int(value) if is_index else value, "category")
    if entry.get("segmentation") or entry.get("iscrowd") or len(entry["bbox"]) != 4:
        return parse_object(entry, class_name, location)
    x, y, width, height = parse_coordinates(entry["bbox"])  # much faster for the common case
    return LabelledObject(class_name, (x, y, x + width, y + height), location=location)
