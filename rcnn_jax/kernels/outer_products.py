"""The sum of the outer products of two matrices' rows, ``left.T @ right``, one block at a time.

A task copies ``CHUNK_ROWS`` rows at a time into *strips* of ``ROWS`` columns of ``left`` and
*panels* of ``LANES`` columns of ``right``. A strip and a panel give one *tile* of the result. The
last strip and the last panel overlap their predecessors, so that no matrix needs padding.

Given ``left`` transposed, this is the ordinary matrix product, and a strip is column-major.
"""

from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from rcnn_jax.kernels.instructions import LANES, ROWS
from rcnn_jax.kernels.matmul import RowMajorMatrix, StridedMatrix, multiply_matrices
from rcnn_jax.kernels.memory import jit_internal, view_floats
from rcnn_jax.kernels.vectors import load_vector, prefetch_line, store_vector

CHUNK_ROWS = 512
"""The depth of one product. A strip then fits in the L1 cache."""
COPIED_ROWS = 8
"""The rows that are copied together, so that whole cache lines are written at once."""
PACKED_STRIP_COUNT = 576 // ROWS
"""The strips that are copied at once. A taller block reuses its panels for further groups."""
CACHED_PANEL_COUNT = 96 // LANES
"""The panels that every strip is multiplied by in turn. They fit in the L2 cache."""
TILE_SIZE = ROWS * LANES
# One vector of padding keeps power-of-two strides from mapping to one cache set.
COLUMN_SIZE, PANEL_SIZE = CHUNK_ROWS + LANES, (CHUNK_ROWS + 1) * LANES
STRIP_SIZE = ROWS * COLUMN_SIZE


class Plan(NamedTuple):
    """The shapes of one product. Both widths are at least ``LANES``."""

    row_count: int
    left_width: int
    right_width: int
    is_symmetric: int  # 1 if both operands are the same matrix
    is_left_transposed: int  # 1 if ``left.T`` is what is stored; LANES then divides row_count


class Block(NamedTuple):
    """The tiles of one task."""

    first_strip: int
    strip_count: int
    first_panel: int
    panel_count: int


_PLAN_FIELD_COUNT = len(Plan._fields)


def get_scratch_size(plan: Plan, block: Block) -> int:
    """Return the number of floats of scratch memory that the task of ``block`` needs."""
    tile_count = block.strip_count * block.panel_count if plan.row_count > CHUNK_ROWS else 0
    packed_size = PACKED_STRIP_COUNT * STRIP_SIZE + block.panel_count * PANEL_SIZE
    return TILE_SIZE + packed_size + tile_count * TILE_SIZE


@jit_internal
def run_outer_products_task(
    plan_fields: np.ndarray, buffers: np.ndarray, task_index: int, scratch: int
) -> None:
    """Run one task of the product.

    The buffers are each task's `Block` in float32, ``left``, ``right`` and the output.
    """
    plan = Plan(*to_fixed_tuple(plan_fields, _PLAN_FIELD_COUNT))
    fields = view_floats(buffers[0] + 4 * task_index, (4,))
    block = Block(int(fields[0]), int(fields[1]), int(fields[2]), int(fields[3]))
    strips = scratch + TILE_SIZE
    panels = strips + PACKED_STRIP_COUNT * STRIP_SIZE
    for first_row in range(0, plan.row_count, CHUNK_ROWS):
        depth = min(CHUNK_ROWS, plan.row_count - first_row)
        _pack_panels(plan, block, panels, buffers[2] + first_row * plan.right_width, depth)
        for strip in range(0, block.strip_count, PACKED_STRIP_COUNT):
            strip_count = min(PACKED_STRIP_COUNT, block.strip_count - strip)
            group = Block(block.first_strip + strip, strip_count, *block[2:])
            if plan.is_left_transposed:
                _pack_transposed_strips(plan, group, strips, buffers[1] + first_row, depth)
            else:
                _pack_strips(plan, group, strips, buffers[1] + first_row * plan.left_width, depth)
            sums = panels + block.panel_count * (PANEL_SIZE + strip * TILE_SIZE)
            addresses = scratch, strips, panels, sums, buffers[3]
            _multiply_packed(plan, group, addresses, first_row, depth)


@jit_internal
def _multiply_packed(
    plan: Plan, block: Block, addresses: tuple[int, ...], first_row: int, depth: int
) -> None:
    """Add one chunk's products to the block's sums. The last chunk writes them to the output."""
    product, strips, panels, sums, output = addresses
    strip_strides = (COLUMN_SIZE, 1) if plan.is_left_transposed else (1, ROWS)
    is_last = first_row + depth == plan.row_count
    for first_panel in range(0, block.panel_count, CACHED_PANEL_COUNT):
        for strip in range(block.strip_count):
            left = StridedMatrix(strips + strip * STRIP_SIZE, *strip_strides)
            top, panel_count = _get_first_row(plan, block, strip), _count_panels(plan, block, strip)
            for panel in range(first_panel, min(first_panel + CACHED_PANEL_COUNT, panel_count)):
                right = RowMajorMatrix(panels + panel * PANEL_SIZE, LANES)
                tile = sums + (strip * block.panel_count + panel) * TILE_SIZE
                column = _get_first_column(plan, block, panel)
                out = RowMajorMatrix(tile, LANES)
                if is_last:
                    out = RowMajorMatrix(output + top * plan.right_width + column, plan.right_width)
                for row in range(ROWS):
                    prefetch_line(out.address + row * out.row_stride)
                target = RowMajorMatrix(product, LANES) if first_row else out
                multiply_matrices(target, left, right, ROWS, depth, LANES)
                for row in range(ROWS if first_row else 0):
                    total = load_vector(product + row * LANES, LANES)
                    total = total + load_vector(tile + row * LANES, LANES)
                    store_vector(out.address + row * out.row_stride, total)
                if is_last and plan.is_symmetric:
                    _mirror_tile(plan, output, top, column)


@jit_internal
def _pack_panels(plan: Plan, block: Block, target: int, source: int, depth: int) -> None:
    for start in range(0, depth, COPIED_ROWS):
        for panel in range(block.panel_count):
            column = source + _get_first_column(plan, block, panel)
            for row in range(start, min(start + COPIED_ROWS, depth)):
                vector = load_vector(column + row * plan.right_width, LANES)
                store_vector(target + panel * PANEL_SIZE + row * LANES, vector)


@jit_internal
def _pack_strips(plan: Plan, block: Block, target: int, source: int, depth: int) -> None:
    for start in range(0, depth, COPIED_ROWS):
        for strip in range(block.strip_count):
            column = source + _get_first_row(plan, block, strip)
            for row in range(start, min(start + COPIED_ROWS, depth)):
                vector = load_vector(column + row * plan.left_width, ROWS)
                store_vector(target + strip * STRIP_SIZE + row * ROWS, vector)


@jit_internal
def _pack_transposed_strips(plan: Plan, block: Block, target: int, source: int, depth: int) -> None:
    for strip in range(block.strip_count):
        for index in range(ROWS):
            column = source + (_get_first_row(plan, block, strip) + index) * plan.row_count
            for row in range(0, depth, LANES):
                vector = load_vector(column + row, LANES)
                store_vector(target + strip * STRIP_SIZE + index * COLUMN_SIZE + row, vector)


@jit_internal
def _mirror_tile(plan: Plan, output_address: int, top: int, left: int) -> None:
    output = view_floats(output_address, (plan.left_width, plan.right_width))
    for column in range(left, left + LANES):
        for row in range(top, top + ROWS):
            output[column, row] = output[row, column]


@jit_internal
def _count_panels(plan: Plan, block: Block, strip: int) -> int:
    """Count the panels that a strip needs. A symmetric product stops at the diagonal."""
    if not plan.is_symmetric:
        return block.panel_count
    diagonal_panel = (_get_first_row(plan, block, strip) + ROWS - 1) // LANES
    return min(block.panel_count, diagonal_panel + 1 - block.first_panel)


@jit_internal
def _get_first_row(plan: Plan, block: Block, strip: int) -> int:
    return min((block.first_strip + strip) * ROWS, plan.left_width - ROWS)


@jit_internal
def _get_first_column(plan: Plan, block: Block, panel: int) -> int:
    return min((block.first_panel + panel) * LANES, plan.right_width - LANES)
