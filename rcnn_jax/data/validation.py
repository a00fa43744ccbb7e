"""Validation of one image's objects: boxes inside the upright image, and one mask per object."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rcnn_jax.data.images import ExifTransform, ImageInfo, transform_pixels
from rcnn_jax.data.labelled import LabelledImage, LabelledObject, Segmentation
from rcnn_jax.data.problems import Problem, make_problem
from rcnn_jax.data.records import Record
from rcnn_jax.data.rle import RLE, check_perimeter, crop_mask, encode_patch, encode_polygons
from rcnn_jax.errors import InputError
from rcnn_jax.structs import Truth

# Part of Record.masks_digest, and so of cache keys: this text must never change.
_STORED_TRANSFORM = "Turn(transpose={}, mirror_x={}, mirror_y={})"


def sanitize_annotations(
    image: LabelledImage, labels: Mapping[str, int], *, with_masks: bool
) -> tuple[Record, list[Problem]]:
    """Clip or drop invalid boxes, and convert boxes and masks to the upright image.

    Args:
        image: as a reader produced it.
        labels: the label of each class name.
        with_masks: whether the record gets masks. An object without one gets its filled box.

    Returns:
        The record, and the image's problems followed by one for each correction.
    """
    image = _enclose_rotated_boxes(image)
    boxes, rows, problems = _clip_boxes(image)
    objects = [image.objects[row] for row in rows]
    info = image.info if image.ignores_exif else image.info._replace(transform=ExifTransform())
    truth = Truth(
        boxes=_transform_boxes(boxes, info).astype(np.float32),
        labels=np.array([labels[labelled.class_name] for labelled in objects], np.int32),
        difficult=np.array([labelled.difficult for labelled in objects], bool),
        valid=np.ones(len(rows), bool),
    )
    record = Record(image.id, *info.size, truth, info.digest, image.load, path=image.path)
    if image.coco_id is not None:
        areas = np.array([labelled.area for labelled in objects], float)
        record = replace(record, coco_id=image.coco_id, areas=areas)
    if with_masks:
        masks = [_get_segmentation(image, row, box) for row, box in zip(rows, boxes, strict=True)]
        problems += [
            make_problem("mask_missing", image.origin, **_get_object_values(image, row))
            for row in rows
            if image.objects[row].mask is None
        ]
        digest = _compute_masks_digest(masks, info)
        record = replace(record, masks=partial(_encode_masks, masks, info), masks_digest=digest)
    return record, [*image.problems, *problems]


def _enclose_rotated_boxes(image: LabelledImage) -> LabelledImage:
    def enclose_box(labelled: LabelledObject) -> LabelledObject:
        if not labelled.rotation:
            return labelled
        offset = np.array([1, 1, 0, 0]) * image.is_one_based
        low, high = np.split(np.subtract(labelled.box, offset), 2)
        angle = math.radians(labelled.rotation)
        cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
        half_size = np.array([[cosine, sine], [sine, cosine]]) @ (high - low) / 2
        box = np.r_[(low + high) / 2 - half_size, (low + high) / 2 + half_size] + offset
        return labelled._replace(box=tuple(box.tolist()), rotation=0)

    if not (count := sum(bool(labelled.rotation) for labelled in image.objects)):
        return image
    return image._replace(
        objects=[*map(enclose_box, image.objects)],
        problems=(*image.problems, make_problem("box_rotated", image.origin, count=count)),
    )


def _clip_boxes(image: LabelledImage) -> tuple[np.ndarray, list[int], list[Problem]]:
    """Return the remaining zero-based boxes, their indices in ``image.objects``, and problems."""
    height, width = image.annotated_size
    # tfds stores float32 fractions of the image size; rounding recovers the XML's values.
    raw_boxes = np.array([labelled.box for labelled in image.objects]).reshape(-1, 4).round(3)
    offset = int(image.is_one_based)
    boxes = raw_boxes - [offset, offset, 0, 0] if offset else raw_boxes
    boxes = np.minimum(np.maximum(boxes, 0), [width, height, width, height])
    # Most images have few objects, for which a loop is faster than array operations.
    raw_rows = raw_boxes.tolist()
    float32_rows = boxes.astype(np.float32).tolist()  # A thin box far from 0 rounds to width 0.
    duplicate_rows = _find_duplicates(image.objects, raw_rows)
    rows, problems, size = [], [], {"width": width, "height": height}
    for row, ((x1, y1, x2, y2), clipped) in enumerate(zip(raw_rows, float32_rows, strict=True)):
        if x2 <= x1 or y2 <= y1:
            kind = "box_empty"
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            kind = "box_outside"
        elif row in duplicate_rows:
            kind = "box_duplicate"
        else:
            rows.append(row)
            # Many tools write a minimum of 0 for the image's edge in VOC, so that is not reported.
            if min(x1, y1) >= 0 and x2 <= width and y2 <= height:
                continue
            kind = "box_clipped"
        problems.append(make_problem(kind, image.origin, **_get_object_values(image, row), **size))
    return boxes if len(rows) == len(boxes) else boxes[rows], rows, problems


def _find_duplicates(objects: Sequence[LabelledObject], boxes: list[list[float]]) -> set[int]:
    """Return the indices of objects equal to an earlier one in class, box, difficulty and mask."""
    keys = [
        (labelled.class_name, labelled.difficult, *box)
        for labelled, box in zip(objects, boxes, strict=True)
    ]
    if len(set(keys)) == len(keys):
        return set()
    first_rows, key_counts = dict[Any, int](), Counter(keys)
    return {
        row
        for row, key in enumerate(keys)
        if key_counts[key] > 1
        for mask in [repr(_serialize_segmentation(objects[row].mask or []))]
        if first_rows.setdefault((key, mask), row) != row
    }


def _get_object_values(image: LabelledImage, row: int) -> dict[str, Any]:
    labelled = image.objects[row]
    box = [round(float(value), 3) for value in labelled.box]
    location = labelled.location or f"object {row + 1}"
    return {"object": location, "name": labelled.class_name, "box": box}


def _describe_object(image: LabelledImage, row: int) -> str:
    return "{}: {object} ({name})".format(image.origin, **_get_object_values(image, row))


def _get_segmentation(image: LabelledImage, row: int, box: np.ndarray) -> Segmentation:
    """Return the object's checked mask, or its filled ``box`` if it has none."""
    mask, size = image.objects[row].mask, image.annotated_size
    if mask is None:
        left, top = math.floor(box[0]), math.floor(box[1])
        filled = np.broadcast_to(True, (math.ceil(box[3]) - top, math.ceil(box[2]) - left))
        return encode_patch(filled, top=top, left=left, shape=size)
    if isinstance(mask, dict) and tuple(mask["size"]) != size:
        sizes = "{1} x {0}, but its image is {3} x {2}".format(*mask["size"], *size)
        raise InputError(f"{_describe_object(image, row)} has a mask of {sizes}")
    try:
        check_perimeter(mask if isinstance(mask, list) else [])
    except ValueError as error:
        raise InputError(f"{_describe_object(image, row)} {error}") from error
    return mask


def _serialize_segmentation(segmentation: Segmentation) -> Any:
    if isinstance(segmentation, dict):
        return segmentation["counts"]
    return [polygon.tobytes().hex() for polygon in segmentation]


def _compute_masks_digest(segmentations: Sequence[Segmentation], info: ImageInfo) -> str:
    header = f"({info.height}, {info.width}, {_STORED_TRANSFORM.format(*info.transform)})"
    masks = [*map(_serialize_segmentation, segmentations)]
    return hashlib.sha256(f"({header}, {masks!r})".encode()).hexdigest()


def _encode_masks(segmentations: Sequence[Segmentation], info: ImageInfo) -> list[RLE]:
    masks = [
        mask if isinstance(mask, dict) else encode_polygons(mask, info.stored_size)
        for mask in segmentations
    ]
    if info.transform == ExifTransform():
        return masks
    return [_transform_mask(mask, info) for mask in masks]


def _transform_mask(mask: RLE, info: ImageInfo) -> RLE:
    top, left, patch = crop_mask(mask)
    window = np.array([[left, top, left + patch.shape[1], top + patch.shape[0]]])
    left, top, _, _ = _transform_boxes(window, info)[0].tolist()
    patch = transform_pixels(patch.astype(np.uint8), info.transform) > 0
    return encode_patch(patch, top=top, left=left, shape=info.size)


def _transform_boxes(boxes: np.ndarray, info: ImageInfo) -> np.ndarray:
    if not any(info.transform):
        return boxes
    x1, y1, x2, y2 = boxes.T
    if info.transform.transpose:
        x1, y1, x2, y2 = y1, x1, y2, x2
    if info.transform.flip_x:
        x1, x2 = info.width - x2, info.width - x1
    if info.transform.flip_y:
        y1, y2 = info.height - y2, info.height - y1
    return np.stack([x1, y1, x2, y2], axis=1)
