"""Ranks the regions of several hierarchies in one list, and removes near-duplicates."""

from collections.abc import Sequence

import numba
import numpy as np

DEMOTION_IOU = 0.75
"""A box whose IoU with a higher-ranked box exceeds this is moved to the end of the ranking."""
DUPLICATE_IOU = 0.94
"""A box whose IoU with a higher-ranked box exceeds this is dropped."""


def rank_regions(region_counts: Sequence[int], seed: int) -> np.ndarray:
    """Order the concatenated regions of several hierarchies by depth times a random factor.

    Args:
        region_counts: The number of regions in each hierarchy. Its last region has depth 1.
        seed: Seeds the random factors.

    Returns:
        A permutation of the regions' indices, best first.
    """
    depths = np.concatenate([np.arange(count, 0, -1) for count in region_counts])
    # The paper's factor is uniform. Its square root varies less, so fewer small fragments reach
    # the first few hundred ranks.
    priorities = depths * np.sqrt(np.random.default_rng(seed).random(len(depths)))
    return np.argsort(priorities, kind="stable")


def diversify_boxes(boxes: np.ndarray) -> np.ndarray:
    """Drop duplicates from ranked ``boxes [N, 4]``, and move near-duplicates to the end."""
    boxes = boxes[_compute_nms_mask(boxes, np.float32(DUPLICATE_IOU))]
    is_distinct = _compute_nms_mask(boxes, np.float32(DEMOTION_IOU))
    return np.concatenate([boxes[is_distinct], boxes[~is_distinct]])


@numba.njit(nogil=True, cache=True)
def _compute_nms_mask(boxes: np.ndarray, max_iou: np.float32) -> np.ndarray:
    """Return which boxes greedy NMS selects. Unlike ``ops.nms``, it needs no static box count."""
    is_selected = np.zeros(len(boxes), np.bool_)
    selected = np.zeros((5, len(boxes)), np.float32)  # x1, y1, x2, y2 and area, in rows for SIMD
    selected_count = 0
    for i in range(len(boxes)):
        x1, y1, x2, y2 = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        area = (x2 - x1) * (y2 - y1)
        is_suppressed = False
        for j in range(selected_count):
            width = max(min(x2, selected[2, j]) - max(x1, selected[0, j]), np.float32(0))
            intersection = width * (min(y2, selected[3, j]) - max(y1, selected[1, j]))
            is_suppressed |= intersection > max_iou * (area + selected[4, j] - intersection)
        if not is_suppressed:
            is_selected[i] = True
            for row, value in enumerate((x1, y1, x2, y2, area)):
                selected[row, selected_count] = value
            selected_count += 1
    return is_selected
