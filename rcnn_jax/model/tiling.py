"""Detection in a large image, from overlapping tiles and the full image."""

from collections.abc import Callable, Iterable
from itertools import chain

import jax
import numpy as np

from rcnn_jax.data.tiles import clip_to_windows, compute_tile_windows, is_detected_in_full_image
from rcnn_jax.ops import nms
from rcnn_jax.ops.host_boxes import compute_paired_iou
from rcnn_jax.structs import Array, Detections
from rcnn_jax.utils.padding import pad_rows, round_up_capacity

_DUPLICATE_IOU = 0.5  # above this, boxes from two windows are the same object
_EDGE_MARGIN = 0.02  # of a tile's side; a box this near to the edge may be truncated
_MIN_NMS_CAPACITY = 1024


def detect_in_tiles(
    detect: Callable[[Iterable[np.ndarray]], Iterable[Detections]], image: np.ndarray, side: int
) -> Detections:
    """Merge the detections in tiles of ``side`` pixels with the full image's large detections.

    A box that a tile's edge truncates is dropped if another window detects the complete object.
    That detection takes the higher of the two scores, so no threshold loses the object.

    Args:
        detect: from images to the trimmed detections of each.
        image: ``[H, W, 3]``. If it fits in a tile, the result is its own detections.
        side: of the tiles, which overlap by a quarter or more.

    Returns:
        Trimmed detections, best first.
    """
    windows = compute_tile_windows(image.shape, side)
    if len(windows) == 1:
        (full,) = detect([image])
        return full
    tiles = (np.ascontiguousarray(image[y1:y2, x1:x2]) for x1, y1, x2, y2 in windows.tolist())
    full, *per_tile = detect(chain([image], tiles))
    parts = [
        full._replace(valid=is_detected_in_full_image(full.boxes, image.shape, side)).trimmed()
    ]
    for tile_detections, corner in zip(per_tile, windows[:, :2].astype(np.float32), strict=True):
        boxes = tile_detections.boxes + np.tile(corner, 2)
        parts.append(tile_detections._replace(boxes=boxes))
    detections = jax.tree.map(lambda *fields: np.concatenate(fields), *parts)
    window_indices = np.repeat(np.arange(len(parts)), [len(part.valid) for part in parts])
    full_window = np.array([0, 0, image.shape[1], image.shape[0]])
    windows = np.vstack([full_window, windows])
    is_at_edge = np.abs(detections.boxes - windows[window_indices]) <= _EDGE_MARGIN * side
    is_truncated = (is_at_edge & (windows[window_indices] != full_window)).any(axis=1)
    return _remove_duplicates(
        _merge_truncated_boxes(detections, is_truncated, window_indices, windows)
    ).trimmed()


def _merge_truncated_boxes(
    detections: Detections,
    is_truncated: np.ndarray,
    window_indices: np.ndarray,
    windows: np.ndarray,
) -> Detections:
    """Merge each truncated box into the best complete box that matches it within its tile."""
    boxes, scores, labels = map(np.asarray, detections[:3])
    merged_scores, valid = scores.copy(), np.ones(len(is_truncated), bool)
    complete = np.flatnonzero(~is_truncated)
    complete = complete[np.argsort(-scores[complete], kind="stable")]
    starts, ends = boxes[complete, :2], boxes[complete, 2:]
    for window_index in np.unique(window_indices[is_truncated]):
        window, truncated = (
            windows[window_index],
            np.flatnonzero(is_truncated & (window_indices == window_index)),
        )
        overlapping = complete[((starts < window[2:]) & (ends > window[:2])).all(axis=1)]
        overlapping = overlapping[window_indices[overlapping] != window_index]
        rows, columns = np.nonzero(labels[truncated, None] == labels[overlapping])
        truncated, overlapping = truncated[rows], overlapping[columns]
        is_match = (
            compute_paired_iou(boxes[truncated], clip_to_windows(boxes[overlapping], window))
            > _DUPLICATE_IOU
        )
        truncated, first_matches = np.unique(truncated[is_match], return_index=True)
        valid[truncated] = False
        np.maximum.at(merged_scores, overlapping[is_match][first_matches], scores[truncated])
    return detections._replace(scores=merged_scores, valid=valid)


def _remove_duplicates(detections: Detections) -> Detections:
    """Apply NMS to each class in turn, since offsetting classes would lose float32 precision."""
    valid = np.zeros(len(detections.valid), bool)
    for label in np.unique(detections.labels[detections.valid]):
        rows = np.flatnonzero(detections.valid & (detections.labels == label))
        candidates = detections.boxes[rows], detections.scores[rows], detections.valid[rows]
        padded = pad_rows(candidates, round_up_capacity(len(rows), minimum=_MIN_NMS_CAPACITY))
        indices, is_kept = jax.device_get(_apply_nms(*padded))
        valid[rows[indices[is_kept]]] = True
    return detections._replace(valid=valid)


@jax.jit
def _apply_nms(boxes: Array, scores: Array, valid: Array) -> tuple[jax.Array, jax.Array]:
    return nms(boxes, scores, iou_threshold=_DUPLICATE_IOU, max_outputs=len(boxes), valid=valid)
