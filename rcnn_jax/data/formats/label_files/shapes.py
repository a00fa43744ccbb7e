"""Conversion of the shapes that labelling tools draw to objects with a box and a mask.

Every function validates its input, and raises ``ValueError`` or ``TypeError`` if it is invalid.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from rcnn_jax.data.formats.coco.annotations import MAX_COCO_COORDINATE, compute_bounding_box
from rcnn_jax.data.images import MAX_PIXELS
from rcnn_jax.data.labelled import LabelledObject, Segmentation
from rcnn_jax.data.rle import check_perimeter, encode_patch, encode_polygons, merge_masks

ELLIPSE_VERTEX_COUNT = 64

_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(ELLIPSE_VERTEX_COUNT) / ELLIPSE_VERTEX_COUNT)
_UNIT_SQUARE = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])


def parse_coordinates(values: Iterable[Any]) -> list[float]:
    """Convert numbers, or their text, to pixel coordinates."""
    numbers = []
    for value in values:
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not -MAX_COCO_COORDINATE <= number <= MAX_COCO_COORDINATE:  # true for NaN too
            raise ValueError(
                f"a coordinate is {value!r:.60}; expected pixels, such as 12 or 12.5, up to "
                f"{MAX_COCO_COORDINATE:,}"
            )
        numbers.append(number)
    return numbers


def make_box(class_name: str, corners: Iterable[Any], degrees: float = 0) -> LabelledObject:
    """Make an object from ``x1, y1, x2, y2``. A clockwise rotation also gives it a mask."""
    x1, y1, x2, y2 = box = parse_coordinates(corners)
    if not degrees or x2 <= x1 or y2 <= y1:
        return LabelledObject(class_name, box)
    center, radii = ((x1 + x2) / 2, (y1 + y2) / 2), ((x2 - x1) / 2, (y2 - y1) / 2)
    polygon = _transform_vertices(_UNIT_SQUARE, center, radii, math.radians(degrees))
    return LabelledObject(class_name, box, mask=[polygon], rotation=degrees)


def make_polygon(class_name: str, coordinates: Iterable[Any]) -> LabelledObject:
    """Make an object from ``x1, y1, x2, y2, ...``. With fewer than 3 points, its box is empty."""
    numbers = parse_coordinates(coordinates)
    if len(numbers) % 2:
        raise ValueError(f"a polygon has {len(numbers)} coordinates; expected pairs of x and y")
    if len(numbers) < 6:
        return LabelledObject(class_name, (numbers[:2] or [0, 0]) * 2)
    xs, ys = numbers[::2], numbers[1::2]
    box = min(xs), min(ys), max(xs), max(ys)
    return LabelledObject(class_name, box, mask=[np.array(numbers)])


def make_ellipse(class_name: str, parameters: Iterable[Any], radians: float = 0) -> LabelledObject:
    """Make an object from ``centre x, centre y, radius x, radius y``, rotated clockwise."""
    x, y, radius_x, radius_y, radians = parse_coordinates([*parameters, radians])
    cosine, sine = math.cos(radians), math.sin(radians)
    half_width = math.hypot(radius_x * cosine, radius_y * sine)
    half_height = math.hypot(radius_x * sine, radius_y * cosine)
    box = x - half_width, y - half_height, x + half_width, y + half_height
    polygon = _transform_vertices(_UNIT_CIRCLE, (x, y), (radius_x, radius_y), radians)
    return LabelledObject(class_name, box, mask=[polygon])


def make_bitmap(
    class_name: str, patch: np.ndarray, *, top: int, left: int, size: tuple[int, int] | None
) -> LabelledObject:
    """Make an object from a boolean ``patch`` at ``top``, ``left`` in an image of ``size``."""
    if size is None or size[0] * size[1] > MAX_PIXELS:
        raise ValueError(
            f"a bitmap mask requires an image size of up to {MAX_PIXELS:,} pixels; got {size}"
        )
    visible = patch[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
    if not visible.any():
        return LabelledObject(class_name, [left, top] * 2)
    mask = encode_patch(visible, top=max(top, 0), left=max(left, 0), shape=size)
    return LabelledObject(class_name, compute_bounding_box(mask), mask=mask)


def merge_groups(shapes: Iterable[tuple[Hashable | None, LabelledObject]]) -> list[LabelledObject]:
    """Merge the shapes of one group id and class into one object, if any of them has a mask."""
    groups: dict[Hashable, list[LabelledObject]] = {}
    for index, (group_id, shape) in enumerate(shapes):
        key = index if group_id is None else (group_id, shape.class_name)
        groups.setdefault(key, []).append(shape)
    objects = []
    for parts in groups.values():
        masks = [part.mask for part in parts if part.mask]
        if len(parts) == 1 or not masks:
            objects += parts
            continue
        boxes = np.array([compute_bounding_box(p.mask) if p.mask else p.box for p in parts])
        box = [*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist()]
        objects.append(parts[0]._replace(box=box, mask=_compute_union(masks), rotation=0))
    return objects


def _compute_union(masks: Sequence[Segmentation]) -> Segmentation:
    polygons = [polygon for mask in masks if isinstance(mask, list) for polygon in mask]
    if not (bitmaps := [mask for mask in masks if isinstance(mask, dict)]):
        return polygons
    if polygons:
        check_perimeter(polygons)
        height, width = bitmaps[0]["size"]
        bitmaps.append(encode_polygons(polygons, (height, width)))
    return merge_masks(bitmaps)


def _transform_vertices(
    vertices: np.ndarray, center: tuple[float, float], radii: tuple[float, float], radians: float
) -> np.ndarray:
    """Scale, rotate and translate complex ``vertices``, and return ``x1, y1, x2, y2, ...``."""
    scaled = vertices.real * radii[0] + 1j * vertices.imag * radii[1]
    return (scaled * np.exp(1j * radians) + complex(*center)).view(float)
