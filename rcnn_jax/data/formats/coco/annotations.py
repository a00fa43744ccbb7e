"""Parsers for the values in COCO JSON, as tools write them. Invalid ones raise ``ValueError``."""

from contextlib import suppress
from typing import Any

import numpy as np
import pycocotools.mask

from rcnn_jax.data.labelled import LabelledObject, Segmentation, parse_rotation
from rcnn_jax.data.rle import parse_rle

MAX_COCO_COORDINATE = 10**6  # pycocotools rasterises a polygon's edges point by point.

_FLAG_VALUES = {"none": False, "": False, "0": False, "false": False, "1": True, "true": True}


def normalize_id(value: Any) -> str:
    """Return the same string for 7, 7.0, "7" and "007", which converters mix within a file."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | str):
        raise ValueError(f"an id must be an integer or a string; got {value!r}")
    text = str(value).strip()
    return str(int(text)) if text.isdecimal() else text


def get_id_sort_key(value: Any) -> tuple[int, str]:
    """Return a key that sorts numeric ids by value, as pycocotools does."""
    key = normalize_id(value)
    return (len(key) if key.isdecimal() else 0), key


def parse_box(value: Any) -> tuple[float, ...]:
    """Convert ``x, y, width, height`` to ``x1, y1, x2, y2``."""
    numbers = _parse_coordinates(value, "bbox")
    if len(numbers) != 4:
        raise ValueError(f"bbox has {len(numbers)} numbers; expected x, y, width and height")
    x, y, width, height = numbers.tolist()
    return x, y, x + width, y + height


def compute_bounding_box(mask: Segmentation) -> tuple[float, ...]:
    """Compute the ``x1, y1, x2, y2`` that enclose a run-length mask or polygons."""
    if isinstance(mask, dict):
        x, y, width, height = pycocotools.mask.toBbox([mask])[0].tolist()
        return x, y, x + width, y + height
    points = np.concatenate(mask).reshape(-1, 2)
    return (*points.min(axis=0).tolist(), *points.max(axis=0).tolist())


def parse_object(entry: dict[str, Any], class_name: str, location: str) -> LabelledObject:
    """Parse one annotation. A missing box comes from the mask, and a missing area from the box."""
    mask = parse_segmentation(entry.get("segmentation"))
    bbox = [0, 0, 0, 0] if entry.get("bbox") == [] else entry.get("bbox")  # Validation drops it.
    box = compute_bounding_box(mask) if mask and not entry.get("bbox") else parse_box(bbox)
    crowd_flag = str(entry.get("iscrowd")).strip().lower().removesuffix(".0")
    if crowd_flag not in _FLAG_VALUES:
        raise ValueError(f"iscrowd must be 0 or 1; got {entry['iscrowd']!r}")
    try:
        area = float(entry.get("area") or 0)
    except (TypeError, ValueError):
        raise ValueError(f"area must be a number of pixels; got {entry['area']!r}") from None
    if not area > 0:
        area = (box[2] - box[0]) * (box[3] - box[1])
    is_crowd = _FLAG_VALUES[crowd_flag] and not is_cvat_brush_mask(entry)
    attributes = entry.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) and not mask else None
    return LabelledObject(class_name, box, is_crowd, mask, area, location, parse_rotation(rotation))


def is_cvat_brush_mask(entry: dict[str, Any]) -> bool:
    """Return whether CVAT set ``iscrowd`` only because the mask is run-length encoded."""
    attributes = entry.get("attributes")
    is_cvat = isinstance(attributes, dict) and "occluded" in attributes
    return is_cvat and isinstance(entry.get("segmentation"), dict) and entry.get("iscrowd") == 1


def parse_segmentation(value: Any) -> Segmentation | None:
    """Parse a run-length mask, a polygon or polygons. Drop polygons with fewer than 3 points."""
    if isinstance(value, np.ndarray):
        raise ValueError("a mask must be a run-length dictionary or a list of polygons")
    if not value:
        return None
    if isinstance(value, dict):
        return parse_rle(value)
    is_nested = isinstance(value, list) and isinstance(value[0], list | np.ndarray)
    polygons = [
        _parse_coordinates(polygon, "segmentation") for polygon in (value if is_nested else [value])
    ]
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError(
            "segmentation has a polygon with an odd count of numbers; expected x1, y1, x2, y2, ..."
        )
    return [polygon for polygon in polygons if len(polygon) >= 6] or None


def _parse_coordinates(value: Any, field: str) -> np.ndarray:
    with suppress(TypeError, ValueError):
        numbers = np.array(value, float)
        if numbers.ndim and (np.abs(numbers) <= MAX_COCO_COORDINATE).all():  # false for NaN too
            return numbers.ravel()
    actual = "missing" if value is None else f"{value!r:.60}"
    raise ValueError(
        f"{field} is {actual}; expected a list of pixel coordinates up to {MAX_COCO_COORDINATE:,}"
    )
