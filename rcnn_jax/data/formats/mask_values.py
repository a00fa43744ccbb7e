"""The meaning of the pixel values of PNG masks: the background, and instances or regions."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from rcnn_jax.data.files import read_bytes
from rcnn_jax.data.formats.label_files.entries import DEFAULT_CLASS_NAME, ImageEntry
from rcnn_jax.data.images import MAX_IMAGE_BYTES, decode_value_map
from rcnn_jax.data.labelled import LabelledObject
from rcnn_jax.data.problems import Origin, Problem, make_problem
from rcnn_jax.data.rle import crop_mask
from rcnn_jax.data.value_maps import Instance, encode_instances
from rcnn_jax.errors import InputError

MAX_SAMPLED_MASKS = 32
"""The number of non-empty masks from which the encoding of a source is inferred."""
MIN_REGION_AREA_RATIO = 0.1
"""A region is a fragment, not a second object, below this fraction of its value's largest one."""

_MAX_SAMPLED_VALUES_PER_MASK = 8
_VOID_INDEX = 255
_WHITE_VALUES = {1: 0xFF, 2: 0xFFFF, 4: 0xFFFFFF}  # by the item size of the decoded array


class MaskEncoding(NamedTuple):
    """What the values of all masks of a source mean."""

    background: int = 0
    is_binary: bool = False
    """Whether the objects are the connected regions of one foreground value."""


class _MaskSample(NamedTuple):
    path: Path
    border_value: int  # covers most of the border, or else is 0
    is_white_border: bool
    is_divided: dict[int, bool]  # for the lowest values, whether they have several large regions


def infer_mask_encoding(paths: Sequence[Path], problems: list[Problem]) -> MaskEncoding:
    """Infer the encoding from a sample of ``paths``, and append notices about it to ``problems``.

    Raises:
        InputError: if the background is ambiguous, or the values do not identify objects.
    """
    if not (samples := _sample_masks(paths)):
        return MaskEncoding()
    background = _infer_background(samples)
    path = samples[0].path
    if background:
        problems.append(make_problem("masks_background", path, value=_format_value(background)))
    objects = [
        (sample.path, value, is_divided)
        for sample in samples
        for value, is_divided in sample.is_divided.items()
        if value != (background if background in sample.is_divided else sample.border_value)
    ]
    if len({value for _, value, _ in objects}) == 1:
        return MaskEncoding(background, is_binary=True)
    divided = [(path, value) for path, value, is_divided in objects if is_divided]
    if 2 * len(divided) > len(objects):
        raise InputError(
            f"{divided[0][0]}: the value {_format_value(divided[0][1])} has several separate "
            f"regions, as {len(divided)} of {len(objects)} sampled values do, so the masks are "
            "semantic (one value per class) or anti-aliased. Give each object its own value, or "
            "all objects the same value"
        )
    return MaskEncoding(background)


def read_mask_entry(path: Path, encoding: MaskEncoding) -> ImageEntry:
    """Decode the mask file ``path`` to its objects."""
    values, has_palette = _decode_mask(path)
    background = encoding.background
    # A file in another colour mode, or from another tool, may have a white background of its own.
    if values[0, 0] != background and not (values == background).any():
        white = _WHITE_VALUES[values.itemsize]
        if _find_border_value(values) == white and (background or values.min() < white):
            background = white
    instances = _encode_without_void(path, values, background, has_palette)
    unit, problems = "value", []
    if encoding.is_binary and len(instances) == 1:
        count, regions = cv2.connectedComponents((values == next(iter(instances))).view(np.uint8))
        if count > 2:  # The count includes the background.
            unit, instances = "region", encode_instances(regions, 0, name=str(path))
            problems.append(make_problem("masks_binary", path, count=1))
    objects = []
    for value, (mask, box, is_disconnected) in instances.items():
        location = f"{unit} {value}"
        objects.append(LabelledObject(DEFAULT_CLASS_NAME, box, mask=mask, location=location))
        if is_disconnected:
            origin = Origin(str(path), location)
            problems.append(make_problem("masks_disconnected", origin, count=1))
    return ImageEntry("", objects, (values.shape[0], values.shape[1]), problems)


def _decode_mask(path: Path) -> tuple[np.ndarray, bool]:
    return decode_value_map(read_bytes(path, limit=MAX_IMAGE_BYTES), name=str(path))


def _encode_without_void(
    path: Path, values: np.ndarray, background: int, has_palette: bool
) -> dict[int, Instance]:
    instances = encode_instances(values, background, name=str(path))
    # VOC's palette images mark object borders with 255.
    if has_palette and len(instances) > 1 and _VOID_INDEX - 1 not in instances:
        instances.pop(_VOID_INDEX, None)
    return instances


def _sample_masks(paths: Sequence[Path]) -> list[_MaskSample]:
    """Inspect evenly spaced masks, and further ones instead of those that have only one value."""
    stride, samples = max(len(paths) // MAX_SAMPLED_MASKS, 1), list[_MaskSample]()
    for path in (path for offset in range(stride) for path in paths[offset::stride]):
        with suppress(InputError):  # An unusable file is reported when its split is read.
            values, has_palette = _decode_mask(path)
            if values.min() < values.max():
                samples.append(_inspect_mask(path, values, has_palette))
        if len(samples) == MAX_SAMPLED_MASKS:
            break
    return samples


def _inspect_mask(path: Path, values: np.ndarray, has_palette: bool) -> _MaskSample:
    border_value = _find_border_value(values)
    instances = _encode_without_void(path, values, 0, has_palette)
    sampled_values = [*instances][:_MAX_SAMPLED_VALUES_PER_MASK]
    is_divided = {
        value: _has_several_regions(crop_mask(instances[value].mask)[2])
        for value in [*sampled_values, *instances.keys() & {border_value}]
    }
    if not values.all():
        is_divided[0] = bool(border_value) and _has_several_regions(values == 0)
    is_white = not has_palette and border_value == _WHITE_VALUES[values.itemsize]
    return _MaskSample(path, border_value, is_white, is_divided)


def _infer_background(samples: Sequence[_MaskSample]) -> int:
    """Return the value on the border of most masks, unless 0 could be the background too."""
    value, count = Counter(sample.border_value for sample in samples).most_common(1)[0]
    if not value or 2 * count <= len(samples):
        return 0
    matching = [sample for sample in samples if sample.border_value == value]
    if not (with_zero := [sample for sample in matching if 0 in sample.is_divided]):
        return value
    if matching[0].is_white_border and any(len(sample.is_divided) > 2 for sample in matching):
        return value  # Black is one of several object colours.
    raise InputError(
        f"{with_zero[0].path}: the background is ambiguous: the value {_format_value(value)} "
        "covers most of the border of most masks, but they also contain 0. Save the masks with "
        "the background 0. If it is 0 already, convert the masks to another format"
    )


def _find_border_value(values: np.ndarray) -> int:
    """Return the value of more than half of the outermost pixels, or else 0."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    border_values, counts = np.unique(border, return_counts=True)
    return int(border_values[counts.argmax()]) if 2 * counts.max() > len(border) else 0


def _has_several_regions(mask: np.ndarray) -> bool:
    _, _, statistics, _ = cv2.connectedComponentsWithStats(np.ascontiguousarray(mask, np.uint8))
    areas = statistics[1:, cv2.CC_STAT_AREA]
    return bool((areas >= MIN_REGION_AREA_RATIO * areas.max()).sum() > 1)


def _format_value(value: int) -> str:
    return "white" if value == _WHITE_VALUES[4] else str(value)
