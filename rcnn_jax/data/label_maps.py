"""Semantic segmentation label maps, as in VOC: a class index per pixel, with 0 for background."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from rcnn_jax.data.formats.detection import resolve_source
from rcnn_jax.data.images import read_index_image
from rcnn_jax.data.records import Dataset, Record
from rcnn_jax.data.rle import crop_mask, decode_patch
from rcnn_jax.errors import InputError
from rcnn_jax.utils.outputs import write_atomically

VOID = 255
"""The value of the pixels that evaluation ignores."""

_INDEX_BITS = np.arange(256)[:, None, None] >> np.arange(3)[:, None] + 3 * np.arange(3) & 1
PALETTE = (_INDEX_BITS << 7 - np.arange(3)).sum(axis=2).astype(np.uint8)
"""VOC's colours ``[256, 3]``: bit ``3k + c`` of an index is bit ``7 - k`` of channel ``c``."""


def decode_object_masks(record: Record) -> np.ndarray:
    """Decode the instance masks of ``record`` to bool ``[G, H, W]``."""
    shape, masks = (record.height, record.width), record.masks() if record.masks else []
    decoded = [decode_patch(rle, top=0, left=0, shape=shape) for rle in masks]
    return np.array(decoded, bool).reshape(-1, *shape)


def rasterize_labels(record: Record, *, background: int, first_label: int, void: int) -> np.ndarray:
    """Rasterise the instance masks of ``record`` to an int16 label map ``[H, W]``.

    Args:
        record: with masks. Later objects overwrite earlier ones.
        background: the value of pixels without an object.
        first_label: the value of label 0.
        void: the value of difficult objects.
    """
    labels = np.full((record.height, record.width), background, np.int16)
    masks = record.masks() if record.masks else []
    for mask, label, difficult in zip(masks, *record.truth[1:3], strict=True):
        top, left, patch = crop_mask(mask)
        window = labels[top : top + patch.shape[0], left : left + patch.shape[1]]
        window[patch] = void if difficult else first_label + label
    return labels


def make_label_map_loader(source: str | Path, dataset: Dataset) -> Callable[[Record], np.ndarray]:
    """Return a function from a record of ``dataset`` to its uint8 label map ``[H, W]``.

    It reads the label maps of ``source`` if there are any, and otherwise rasterises the masks.
    """
    if not dataset.has_masks or len(dataset.classes) >= VOID:
        raise InputError(
            f"{dataset.name}: segmentation requires a mask for every object, and fewer than {VOID} "
            "classes. In VOC, the splits Segmentation/train and Segmentation/val have masks"
        )
    _, data_format, path, _ = resolve_source(source)
    if directory := data_format.find_label_map_directory(path, dataset.classes):
        return partial(_read_label_map, directory, len(dataset.classes))
    return _rasterize_label_map


def write_label_map(path: Path, labels: np.ndarray) -> None:
    """Write ``labels [H, W]`` as an indexed PNG with VOC's palette."""
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(PALETTE.tobytes())
    with write_atomically(path, "wb") as file:
        image.save(file, "PNG")


def _rasterize_label_map(record: Record) -> np.ndarray:
    return rasterize_labels(record, background=0, first_label=1, void=VOID).astype(np.uint8)


def _read_label_map(directory: Path, class_count: int, record: Record) -> np.ndarray:
    path = directory / f"{record.id}.png"
    labels = read_index_image(path)
    max_index = labels[labels != VOID].max(initial=0)
    if labels.shape != (record.height, record.width) or max_index > class_count:
        raise InputError(
            f"{path}: expected {record.width} x {record.height} indices up to {class_count}; "
            f"got {labels.shape[1]} x {labels.shape[0]} up to {max_index}"
        )
    return labels
