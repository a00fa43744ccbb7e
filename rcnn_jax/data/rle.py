"""COCO's run-length masks, encoded and decoded by patch so that small objects are cheap.

Runs are in column-major order, and alternate between background and foreground, background first.
"""

from typing import Any, TypedDict

import numpy as np
import pycocotools.mask

MAX_PERIMETER_PIXELS = 10**7  # per object; pycocotools allocates five points for each pixel


class RLE(TypedDict):
    """A compressed run-length mask, as pycocotools accepts it and COCO JSON stores it."""

    size: list[int]
    """The height and width of the image."""
    counts: str
    """The run lengths in COCO's compressed encoding."""


def encode_patch(patch: np.ndarray, *, top: int, left: int, shape: tuple[int, int]) -> RLE:
    """Encode a boolean ``patch`` at ``top``, ``left`` inside an image of ``shape``."""
    height, width = shape
    columns, rows = np.nonzero(np.diff(patch.T, axis=1, prepend=False, append=False))
    edges, repeats = np.unique((left + columns) * height + top + rows, return_counts=True)
    # A run that continues in the next column produces the same edge twice.
    edges = edges[(repeats == 1) & (edges < height * width)]
    return compress_runs(np.diff(edges, prepend=0, append=height * width).tolist(), shape)


def decode_patch(rle: RLE, *, top: int, left: int, shape: tuple[int, int]) -> np.ndarray:
    """Decode the boolean window of ``shape`` at ``top``, ``left`` inside the mask's image."""
    height, width = shape
    columns, rows = np.divmod(np.cumsum(_decode_run_lengths(rle["counts"])), rle["size"][0])
    ends = ((columns - left) * height + (rows - top).clip(0, height)).clip(0, height * width)
    is_foreground = np.arange(len(ends)) % 2 == 1
    return np.repeat(is_foreground, np.diff(ends, prepend=0)).reshape(width, height).T


def crop_mask(rle: RLE) -> tuple[int, int, np.ndarray]:
    """Return the top, left and pixels of the mask's bounding box, which is at least 1 x 1."""
    left, top, width, height = map(int, pycocotools.mask.toBbox(rle))
    return top, left, decode_patch(rle, top=top, left=left, shape=(height or 1, width or 1))


def parse_rle(value: Any) -> RLE:
    """Validate a compressed or uncompressed mask, which pycocotools does not, and compress it.

    Raises:
        ValueError: if the value is malformed, or its counts do not sum to its size.
    """
    match value:
        case {"size": [height, width], "counts": str(text)}:
            runs = _decode_run_lengths(text)
        case {"size": [height, width], "counts": list(counts)}:
            runs = np.array(counts, np.int64)
        case _:
            raise ValueError("a run-length mask requires 'size', with two numbers, and 'counts'")
    height, width = int(height), int(width)
    if min(height, width) < 1 or runs.min(initial=0) < 0 or runs.sum() != height * width:
        raise ValueError(f"the mask's counts do not sum to its size, {width} x {height}")
    return compress_runs(runs.tolist(), (height, width))


def encode_polygons(polygons: list[np.ndarray], shape: tuple[int, int]) -> RLE:
    """Encode the union of one or more polygons ``x1, y1, x2, y2, ...`` of at least 3 points."""
    return merge_masks(pycocotools.mask.frPyObjects(polygons, *shape))


def merge_masks(masks: list[RLE]) -> RLE:
    """Return the union of one or more masks of the same size."""
    return _convert_to_json_types(pycocotools.mask.merge(masks))


def check_perimeter(polygons: list[np.ndarray]) -> None:
    """Raise ``ValueError`` if rasterising ``polygons`` would take too much memory."""
    # The Manhattan length of the edges, without the closing one.
    perimeter = sum(np.abs(polygon[2:] - polygon[:-2]).sum() for polygon in polygons)
    if perimeter > MAX_PERIMETER_PIXELS:
        raise ValueError(
            f"has polygons whose perimeter exceeds the limit of {MAX_PERIMETER_PIXELS:,} pixels"
        )


def compress_runs(runs: list[int], shape: tuple[int, int]) -> RLE:
    """Encode run lengths that sum to the pixel count of ``shape``."""
    return _convert_to_json_types(
        pycocotools.mask.frPyObjects({"size": shape, "counts": runs}, *shape)
    )


def _convert_to_json_types(rle: dict[str, Any]) -> RLE:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}


def _decode_run_lengths(text: str) -> np.ndarray:
    """Decode ``counts``: each character has 5 bits of a signed integer and a continuation bit."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] > 31:
        raise ValueError("the mask's counts are not in COCO's compressed form")
    is_last = codes < 32
    starts = np.flatnonzero(np.append(True, is_last[:-1]))
    digit_indices = np.arange(len(codes)) - starts[np.cumsum(is_last) - is_last]
    digits = np.where(is_last & (codes > 15), codes - 32, codes % 32)
    runs = np.add.reduceat(digits << 5 * digit_indices, starts)
    # From the fourth on, each number is the difference from the run two positions earlier.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
