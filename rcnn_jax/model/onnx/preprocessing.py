"""``ImageSettings.for_testing`` as ONNX nodes, for an image whose size is not known."""

from typing import NamedTuple

import numpy as np

from rcnn_jax.data.canvases import MAX_FLOAT32_PIXELS, ImageSettings
from rcnn_jax.model.onnx.graph import GraphBuilder, Value


class CanvasValues(NamedTuple):
    """The result of `add_preprocessing`. Each shape is an int64 height and width."""

    pixels: Value  # float32 [H, W, 3]
    extent: Value  # the resized image's shape
    image_shape: Value


def add_preprocessing(
    graph: GraphBuilder, image: Value, settings: ImageSettings, multiple: int
) -> CanvasValues:
    """Resize uint8 ``image [H, W, 3]``, and pad its sides to the next ``multiple``."""
    add = graph.add
    shape = add("Shape", image, end=2)
    # In float64, as `compute_scaled_shape` is, since truncation depends on the last bit.
    sides = graph.cast(shape, np.float64)
    short_scale = add("Div", float(settings.short_sides[-1]), add("ReduceMin", sides))
    scale = add("Min", short_scale, add("Div", float(settings.long_side), add("ReduceMax", sides)))
    extent = add("Max", graph.cast(add("Mul", sides, scale), np.int64), 1)

    is_reduced = add("Less", add("Mul", add("ReduceMax", extent), 2), add("ReduceMax", shape))
    window_sizes = add("Where", add("And", is_reduced, settings.antialias), shape, extent)
    pixels = image
    for axis in (0, 1):
        lengths = [add("Gather", vector, axis) for vector in (shape, extent, window_sizes)]
        pixels = add("Transpose", _resize_rows(graph, pixels, *lengths), perm=[1, 0, 2])
    is_rounded = add("Greater", add("ReduceProd", shape), MAX_FLOAT32_PIXELS)
    pixels = add("Where", is_rounded, add("Round", pixels), pixels)

    padding = add("Concat", [0, 0, 0], add("Mod", add("Neg", extent), multiple), [0], axis=0)
    return CanvasValues(add("Pad", pixels, padding), extent, shape)


def _resize_rows(
    graph: GraphBuilder, image: Value, old_count: Value, new_count: Value, window_size: Value
) -> Value:
    """Resize the first axis of ``image [old_count, W, 3]``, by averaging a window for each row.

    Positions are exact integers, in units of ``1 / (2 new_count)`` input rows, and a window spans
    ``2 window_size`` units. So ``window_size = new_count`` gives OpenCV's ``INTER_LINEAR``, and
    ``old_count`` its ``INTER_AREA``, which ONNX's ``Resize`` does not have.
    """
    add = graph.add
    row_size = add("Mul", new_count, 2)
    centres = add("Mul", add("Unsqueeze", add("Range", 1, row_size, 2), [1]), old_count)
    start, stop = add("Sub", centres, window_size), add("Add", centres, window_size)
    # A window can start above the image, and Div rounds towards zero.
    first_row = add("Div", add("Add", start, row_size), row_size)
    tap_count = add("Add", add("Div", add("Sub", window_size, 1), new_count), 2)
    rows = add("Add", add("Sub", first_row, 1), add("Range", 0, tap_count, 1))
    tops = add("Mul", rows, row_size)
    overlaps = add("Sub", add("Min", stop, add("Add", tops, row_size)), add("Max", start, tops))
    weights = add(
        "Div",
        graph.cast(add("Max", overlaps, 0), np.float32),
        graph.cast(add("Mul", window_size, 2), np.float32),
    )
    taps = add("Gather", image, add("Clip", rows, 0, add("Sub", old_count, 1)))
    taps = graph.cast(add("Reshape", taps, [0, 0, -1]), np.float32)
    return add("Reshape", add("MatMul", add("Unsqueeze", weights, [1]), taps), [0, -1, 3])
