"""A dense layer with an int8 kernel, on one block of float32 rows at a time.

A task also does the elementwise work before and after its product, while the rows are in cache.
`rcnn_jax.nets.quantization` quantises the kernel, and stores it as *panels* of ``LANES`` columns.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from rcnn_jax.kernels import NORM_EPSILON
from rcnn_jax.kernels.instructions import (
    HEADER_WORDS,
    HOST_INSTRUCTIONS,
    LANES,
    MAX_ACTIVATION_NORM,
    SPAN_SIZE,
    SPAN_WORDS,
    NumberFormat,
)
from rcnn_jax.kernels.matmul import RowMajorMatrix, StridedMatrix, make_multiplier
from rcnn_jax.kernels.memory import jit_internal, view_floats
from rcnn_jax.kernels.vectors import (
    ROUNDING_BIAS,
    evaluate_polynomial,
    find_max_lane,
    load_vector,
    store_vector,
    sum_lanes,
    take_absolute,
    truncate_to_bytes,
    view_as_integers,
)

MIN_SCALE = np.float32(1e-19)
"""Added to every scale. The squares of smaller values underflow, so their norm is unknown."""
GELU_RADIUS = 2.5
_GELU_NODES = GELU_RADIUS * np.cos(np.linspace(0, np.pi))
_GELU_VALUES = [-x * math.erfc(x * 0.5**0.5) / 2 for x in _GELU_NODES + GELU_RADIUS]
GELU_COEFFICIENTS = tuple(np.polyfit(_GELU_NODES, _GELU_VALUES, 10).astype(np.float32))
"""A polynomial in ``|x| - GELU_RADIUS`` that is within 1e-4 of ``gelu(x) - relu(x)``."""
_BYTE_BIAS = ROUNDING_BIAS + HOST_INSTRUCTIONS[NumberFormat.INT8].left_offset
_multiply_in_int8 = make_multiplier(NumberFormat.INT8)


class Plan(NamedTuple):
    """The shapes and operations of one layer, and its division into tasks."""

    row_count: int
    input_width: int  # a multiple of SPAN_SIZE
    unpadded_input_width: int
    output_width: int  # a multiple of LANES
    block_size: int  # rows per task
    has_norm: bool
    has_gelu: bool
    has_residual: bool


_PLAN_FIELD_COUNT = len(Plan._fields)


def get_scratch_size(plan: Plan) -> int:
    """Return the number of floats of scratch memory that one task needs."""
    depth = plan.input_width // SPAN_SIZE * SPAN_WORDS
    return plan.input_width + plan.block_size * (plan.output_width + LANES + depth)


@jit_internal
def run_dense_task(
    plan_fields: np.ndarray, buffers: np.ndarray, task_index: int, scratch: int
) -> None:
    """Run one task of the layer.

    The buffers are the rows, the norm's scale and bias, the columns' scales, the bias, the
    residual, the kernel's panels and the output.
    """
    plan = Plan(*to_fixed_tuple(plan_fields, _PLAN_FIELD_COUNT))
    inputs, norm_scale, norm_bias, scales, bias, residual, panels, output = to_fixed_tuple(
        buffers, 8
    )
    first_row, span_count = task_index * plan.block_size, plan.input_width // SPAN_SIZE
    row_count = min(plan.block_size, plan.row_count - first_row)
    depth, stride = span_count * SPAN_WORDS, plan.output_width + LANES
    products = scratch + plan.input_width
    rows = StridedMatrix(products + plan.block_size * stride, depth, 1)
    for row in range(row_count):
        source = inputs + (first_row + row) * plan.input_width
        if plan.has_norm:
            _normalize_row(plan, scratch, source, norm_scale, norm_bias)
        _quantize_spans(
            rows.address + row * depth, scratch if plan.has_norm else source, span_count
        )
    for column in range(0, plan.output_width, LANES):
        out = RowMajorMatrix(products + column, stride)
        weights = RowMajorMatrix(panels + column * depth, LANES)
        _multiply_in_int8(out, rows, weights, row_count, depth, LANES)
    for row in range(row_count):
        for column in range(0, plan.output_width, LANES):
            offset = (first_row + row) * plan.output_width + column
            result = load_vector(products + row * stride + column, LANES)
            result = result * load_vector(scales + column, LANES)
            result = result + load_vector(bias + column, LANES)
            if plan.has_gelu:
                result = _compute_gelu(result)
            if plan.has_residual:
                result = result + load_vector(residual + offset, LANES)
            store_vector(output + offset, result)


@jit_internal
def _normalize_row(plan: Plan, target: int, source: int, scale: int, bias: int) -> None:
    """Write the layer norm of a row whose padding is zero."""
    width, unpadded_width = plan.input_width, plan.unpadded_input_width
    sums = squares = load_vector(source, LANES) * 0
    for column in range(0, width, LANES):
        sums = sums + load_vector(source + column, LANES)
    mean = sum_lanes(sums) / unpadded_width
    for column in range(0, width, LANES):
        centred = load_vector(source + column, LANES) - mean
        squares = squares + centred * centred
    padding_squares = (width - unpadded_width) * mean * mean
    variance = max((sum_lanes(squares) - padding_squares) / unpadded_width, 0)
    factor = 1 / math.sqrt(variance + NORM_EPSILON)
    for column in range(0, width, LANES):
        z_scores = (load_vector(source + column, LANES) - mean) * factor
        result = z_scores * load_vector(scale + column, LANES) + load_vector(bias + column, LANES)
        store_vector(target + column, result)


@jit_internal
def _compute_gelu(values: Any) -> Any:
    x = min(take_absolute(values) - GELU_RADIUS, GELU_RADIUS)
    return max(values, 0) + evaluate_polynomial(GELU_COEFFICIENTS, x)


@jit_internal
def _quantize_spans(target: int, source: int, span_count: int) -> None:
    """Write each span's scale and then its int8 numbers. A NaN gives a scale of NaN."""
    headers = view_floats(target, (span_count, SPAN_WORDS))
    for span in range(span_count):
        values = load_vector(source + span * SPAN_SIZE, SPAN_SIZE)
        scale_by_norm = np.sqrt(sum_lanes(values * values)) * np.float32(1 / MAX_ACTIVATION_NORM)
        scale_by_range = find_max_lane(take_absolute(values)) * np.float32(1 / 127)
        scale = scale_by_range if scale_by_norm < scale_by_range else scale_by_norm
        headers[span, 0] = scale + MIN_SCALE
    # In a separate loop, the divisions do not wait for the reductions.
    for span in range(span_count):
        values = load_vector(source + span * SPAN_SIZE, SPAN_SIZE)
        rounded = values * (np.float32(1) / headers[span, 0]) + _BYTE_BIAS
        store_vector(
            target + span * SPAN_WORDS + HEADER_WORDS, truncate_to_bytes(view_as_integers(rounded))
        )
