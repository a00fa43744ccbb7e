"""A depthwise convolution that keeps the shape, on one vector of channels of one map at a time."""

from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from rcnn_jax.kernels.instructions import LANES
from rcnn_jax.kernels.memory import jit_internal, view_floats
from rcnn_jax.kernels.vectors import load_vector, store_vector

BLOCK_COLUMNS = 4
"""The adjacent outputs whose sums are in registers together."""


class Plan(NamedTuple):
    """The shapes of one convolution."""

    height: int
    width: int
    channels: int  # a multiple of LANES
    kernel_size: int  # odd


_PLAN_FIELD_COUNT = len(Plan._fields)


def get_scratch_size(plan: Plan) -> int:
    """Return the number of floats of scratch memory that one task needs."""
    size = plan.kernel_size
    return (size * size + size * (plan.width + size + BLOCK_COLUMNS)) * LANES


@jit_internal
def run_depthwise_task(
    plan_fields: np.ndarray, buffers: np.ndarray, task_index: int, scratch: int
) -> None:
    """Run one task of the convolution. The buffers are the maps, the kernel and the output."""
    height, width, channels, size = to_fixed_tuple(plan_fields, _PLAN_FIELD_COUNT)
    image_index, vector_index = divmod(task_index, channels // LANES)
    first_channel, radius = vector_index * LANES, size // 2
    first_cell = image_index * height * width * channels + first_channel
    # The rows are a ring buffer of the last `size` input rows, with zeros on both sides.
    rows, row_size = scratch + size * size * LANES, (width + size + BLOCK_COLUMNS) * LANES
    view_floats(rows, (size * row_size,)).fill(0)
    zeros_address = rows + row_size - LANES
    for tap in range(size * size):
        weights = load_vector(buffers[1] + tap * channels + first_channel, LANES)
        store_vector(scratch + tap * LANES, weights)
    for y in range(-radius, height):
        target = rows + (y + radius) % size * row_size + radius * LANES
        for x in range(width if y + radius < height else 0):
            source = buffers[0] + first_cell + ((y + radius) * width + x) * channels
            store_vector(target + x * LANES, load_vector(source, LANES))
        for x in range(0, width if y >= 0 else 0, BLOCK_COLUMNS):
            first = second = third = fourth = load_vector(zeros_address, LANES)
            for input_y in range(max(y - radius, 0), min(y + radius + 1, height)):
                row = rows + input_y % size * row_size + x * LANES
                taps = scratch + (input_y - y + radius) * size * LANES
                for offset in range(0, size * LANES, LANES):
                    weights = load_vector(taps + offset, LANES)
                    first = first + weights * load_vector(row + offset, LANES)
                    second = second + weights * load_vector(row + offset + LANES, LANES)
                    third = third + weights * load_vector(row + offset + 2 * LANES, LANES)
                    fourth = fourth + weights * load_vector(row + offset + 3 * LANES, LANES)
            for column, sums in enumerate((first, second, third, fourth)):
                if x + column < width:
                    cell = first_cell + (y * width + x + column) * channels
                    store_vector(buffers[2] + cell, sums)
