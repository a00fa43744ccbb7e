"""Conversion of an image whose pixels are identifiers to one run-length mask for each value."""

from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from rcnn_jax.data.labelled import check_object_count
from rcnn_jax.data.rle import RLE, compress_runs


class Instance(NamedTuple):
    """The pixels that have one value."""

    mask: RLE
    box: tuple[int, int, int, int]
    """``x1, y1, x2, y2``."""
    is_disconnected: bool
    """Whether a row or column of the box has none of the pixels."""


def encode_instances(values: np.ndarray, background: int, *, name: str) -> dict[int, Instance]:
    """Return the instance of each value of ``values [H, W]`` other than ``background``, in order.

    The pixels are scanned once for all values, so the time does not grow with their number.

    Raises:
        InputError: naming the file ``name``, if there are too many values.
    """
    height, width = values.shape
    run_values, starts, ends = _find_runs(values, background)
    if not len(run_values):
        return {}
    first_runs = np.concatenate([[0], (run_values[1:] != run_values[:-1]).nonzero()[0] + 1])
    check_object_count(name, len(first_runs))
    previous_ends = np.concatenate([[0], ends[:-1]])
    previous_ends[first_runs] = 0
    lengths = np.empty(2 * len(starts), int)
    lengths[::2], lengths[1::2] = starts - previous_ends, ends - starts
    (lefts, tops), last_columns = np.divmod(starts, height), (ends - 1) // height
    bottoms = ends - lefts * height
    tops[bottoms > height] = 0  # The run continues in the next column.
    follows_gap = lefts - (previous_ends - 1) // height > 1
    # Offsets keep the rows of different values apart, so that one sort serves all values.
    offsets = run_values.searchsorted(run_values) * (width * height + 1)
    follows_gap[1:] |= np.sort(tops + offsets)[1:] > np.sort(bottoms + offsets)[:-1]
    follows_gap[first_runs] = False
    instances = {}
    for (first, stop), top, bottom, is_disconnected in zip(
        pairwise([*first_runs.tolist(), len(starts)]),
        np.minimum.reduceat(tops, first_runs).tolist(),
        np.maximum.reduceat(bottoms, first_runs).tolist(),
        np.logical_or.reduceat(follows_gap, first_runs).tolist(),
        strict=True,
    ):
        last_length = values.size - int(ends[stop - 1])
        runs = lengths[2 * first : 2 * stop].tolist() + [last_length] * (last_length > 0)
        box = int(lefts[first]), top, int(last_columns[stop - 1]) + 1, min(bottom, height)
        mask = compress_runs(runs, (height, width))
        instances[int(run_values[first])] = Instance(mask, box, is_disconnected)
    return instances


def _find_runs(values: np.ndarray, background: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the value, start and end of the column-major foreground runs, sorted by value."""
    is_plain = values.dtype == np.uint8 and not background
    foreground = values if is_plain else (values != background).view(np.uint8)
    left, top, width, height = cv2.boundingRect(foreground)
    if not width:
        return np.empty(0, int), np.empty(0, int), np.empty(0, int)
    # A background row ends each column's runs, unless the region spans the whole height.
    top, bottom = max(top - 1, 0), top + height + 1
    region = values[top:bottom, left : left + width]
    pixels = cv2.transpose(region.astype(np.int32) if values.itemsize > 2 else region).ravel()
    edges = np.concatenate([[0], (pixels[1:] != pixels[:-1]).nonzero()[0] + 1, [pixels.size]])
    run_values = pixels[edges[:-1]]
    order = run_values.argsort(kind="stable")
    order = order[run_values[order] != background]
    columns, rows = np.divmod(edges[order], len(region))
    starts = (left + columns) * len(values) + top + rows
    return run_values[order], starts, starts + edges[order + 1] - edges[order]
