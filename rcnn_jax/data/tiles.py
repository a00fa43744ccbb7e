"""Division of large images into overlapping tiles, so that small objects keep their resolution."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np
import pycocotools.mask

from rcnn_jax.data.problems import make_problem
from rcnn_jax.data.records import Dataset, Record
from rcnn_jax.data.rle import RLE, decode_patch, encode_patch
from rcnn_jax.errors import InputError
from rcnn_jax.structs import Array, Truth

MIN_TILE_SIDE = 32
MAX_TILES = 4000
"""The maximum tile count, unless there are more images. It bounds training time and disk use."""

_MIN_OVERLAP = 1 / 4  # as a fraction of the tile side
_MIN_VISIBLE_FRACTION = 0.8  # of a box's area in a tile, below which the object is difficult
_MIN_LARGE_FRACTION = 1 / 32  # of the image's longer side, for detection without tiles
_EMPTY_TILE_RATIO = 1 / 4  # tiles without objects per tile with objects
_MAX_CACHED_IMAGES = 3
_MIN_TILES_PER_CLASS = 50


def check_tile_side(side: int) -> None:
    """Raise if ``side`` is less than ``MIN_TILE_SIDE``."""
    if side < MIN_TILE_SIDE:
        raise InputError(f"the tile side must be at least {MIN_TILE_SIDE} pixels; got {side}")


def compute_tile_windows(shape: tuple[int, ...], side: int) -> np.ndarray:
    """Compute ``[T, 4]`` integer boxes of equal size that cover an image of ``shape``, row-major.

    Their sides are ``side`` or the image's, if that is less. They overlap by at least a quarter.
    """
    check_tile_side(side)

    def compute_starts(length: int) -> np.ndarray:
        last_start = max(length - side, 0)
        count = 1 - (-last_start // int(side * (1 - _MIN_OVERLAP)))
        return np.linspace(0, last_start, count).round().astype(int)

    corners = np.stack(
        np.meshgrid(compute_starts(shape[1]), compute_starts(shape[0])), axis=-1
    ).reshape(-1, 2)
    return np.hstack([corners, corners + np.minimum(shape[1::-1], side)])


def clip_to_windows(boxes: Array, windows: np.ndarray) -> np.ndarray:
    """Clip ``boxes [..., 4]`` to ``windows [..., 4]``, with broadcasting."""
    return np.clip(boxes, np.tile(windows[..., :2], 2), np.tile(windows[..., 2:], 2))


def is_detected_in_full_image(boxes: Array, shape: tuple[int, ...], side: int) -> np.ndarray:
    """Mark the ``boxes [N, 4]`` that are large in the full image, or may not fit in any tile."""
    min_side = min(_MIN_LARGE_FRACTION * max(shape[:2]), _MIN_OVERLAP * side)
    return np.max(np.subtract(boxes[:, 2:], boxes[:, :2]), axis=1) >= min_side


def make_tiled_dataset(dataset: Dataset, side: int) -> Dataset:
    """Return a training set with one record per tile, whose id is ``<id>@<y1>,<x1>,<y2>,<x2>``.

    An object is difficult in a tile that contains less than 80% of its box. If it is difficult in
    all tiles, the full image is added too, with only its large objects. About one tile without
    objects is kept per four records with objects. An image that fits in a tile is unchanged. If
    there are more than ``MAX_TILES``, they are subsampled and a problem is recorded.

    Load the records in order, since only the last few decoded images are cached.
    """
    make_tile = _make_tile_factory()
    records: list[Record] = []
    empty_tiles: list[tuple[Record, np.ndarray]] = []
    for record in dataset.records:
        shape, truth = (record.height, record.width), record.truth
        windows = compute_tile_windows(shape, side)
        if len(windows) == 1:
            records.append(record)
            continue
        is_visible = (
            _compute_visible_fractions(truth.boxes, windows[:, None]) >= _MIN_VISIBLE_FRACTION
        ) & ~truth.difficult
        has_objects = is_visible.any(axis=1)
        records += [make_tile(record, window) for window in windows[has_objects]]
        if not (is_visible.any(axis=0) | truth.difficult).all():
            full_window = np.array([0, 0, record.width, record.height])
            is_large = is_detected_in_full_image(truth.boxes, shape, side)
            records.append(make_tile(record, full_window, is_large))
        empty_tiles += [(record, window) for window in windows[~has_objects]]

    positive_count = sum(not record.truth.difficult.all() for record in records)
    count = max(1, round(_EMPTY_TILE_RATIO * positive_count))
    empty_indices = np.random.default_rng(0).permutation(len(empty_tiles))[:count]
    records += [make_tile(*empty_tiles[index]) for index in empty_indices]
    problems, max_count = dataset.problem_records, max(MAX_TILES, len(dataset.records))
    if len(records) > max_count:
        counts = {"count": max_count, "total": len(records)}
        problems += (make_problem("tiles_capped", dataset.name, **counts),)
        records = _sample_tiles(records, max_count)
    records.sort(key=lambda record: record.id)
    return replace(dataset, records=records, problem_records=problems)


def _sample_tiles(tiles: list[Record], count: int) -> list[Record]:
    """Return a seeded sample that starts with a few tiles of each class, so that none is lost."""
    shuffled = [tiles[index] for index in np.random.default_rng(0).permutation(len(tiles))]
    class_counts, required, optional = Counter[int](), list[Record](), list[Record]()
    for tile in shuffled:
        labels = set(tile.truth.labels[~tile.truth.difficult].tolist())
        is_needed = any(class_counts[label] < _MIN_TILES_PER_CLASS for label in labels)
        (required if is_needed else optional).append(tile)
        class_counts.update(labels)
    return (required + optional)[:count]


def _compute_visible_fractions(boxes: Array, windows: np.ndarray) -> np.ndarray:
    """Compute the fraction of each box's area that is inside the windows."""
    clipped = clip_to_windows(boxes, windows)
    return np.prod((clipped[..., 2:] - clipped[..., :2]) / (boxes[:, 2:] - boxes[:, :2]), axis=-1)


def _make_tile_factory() -> Callable[..., Record]:
    """Return a function that makes tile records, which share a cache of images and masks."""
    load_pixels = _cache_by_record(lambda record: record.load())
    load_masks = _cache_by_record(lambda record: record.masks())

    def make_tile(
        record: Record, window: np.ndarray, is_included: np.ndarray | bool = True
    ) -> Record:
        x1, y1, x2, y2 = window.tolist()
        fractions = _compute_visible_fractions(record.truth.boxes, window)
        rows = np.flatnonzero((fractions > 0) & is_included)
        boxes, labels, difficult, valid = (np.asarray(field)[rows] for field in record.truth)
        boxes = (clip_to_windows(boxes, window) - [x1, y1, x1, y1]).astype(np.float32)
        suffix = f"@{y1:05},{x1:05},{y2:05},{x2:05}"

        def crop_masks() -> list[RLE]:
            full_masks = load_masks(record)
            return [_crop_mask(full_masks[row], window) for row in rows]

        return Record(
            record.id + suffix,
            y2 - y1,
            x2 - x1,
            Truth(boxes, labels, difficult | (fractions[rows] < _MIN_VISIBLE_FRACTION), valid),
            _compute_digest(record.digest, suffix),
            load=lambda: load_pixels(record)[y1:y2, x1:x2].copy(),
            masks=None if record.masks is None else crop_masks,
            masks_digest=record.masks_digest
            and _compute_digest(record.masks_digest, suffix, rows.tolist()),
            coco_id=None if record.coco_id is None else f"{record.coco_id}{suffix}",
            areas=None if record.areas is None else (record.areas * fractions)[rows],
            parent=record,
        )

    return make_tile


def _cache_by_record(read: Callable[[Any], Any]) -> Callable[[Record], Any]:
    """Add a small LRU cache to ``read``. Concurrent calls for one record read it once."""
    cached = lru_cache(_MAX_CACHED_IMAGES)(read)
    locks: dict[Record, Lock] = {}

    def read_cached(record: Record) -> Any:
        with locks.setdefault(record, Lock()):
            return cached(record)

    return read_cached


def _crop_mask(rle: RLE, window: np.ndarray) -> RLE:
    """Crop a mask to ``window``, decoding only their intersection."""
    x, y, width, height = pycocotools.mask.toBbox(rle).astype(int)
    left, top, right, bottom = clip_to_windows(np.array([x, y, x + width, y + height]), window)
    patch = decode_patch(rle, top=top, left=left, shape=(bottom - top, right - left))
    x1, y1, x2, y2 = window.tolist()
    return encode_patch(patch, top=top - y1, left=left - x1, shape=(y2 - y1, x2 - x1))


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
