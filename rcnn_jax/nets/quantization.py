"""Dense kernels in int8, for inference on CPUs: their quantisation and their product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.kernels import get_core_count
from rcnn_jax.structs import Array, Tree

MAX_BLOCK_SIZE = 48
"""The maximum rows per task. Every task reads the whole kernel."""
MAX_SPAN_SCALE = 2**14
"""The largest integer scale of a span. AVX2 multiplies by it as an int16."""


class QuantizedKernel(NamedTuple):
    """A kernel ``[D, M]`` in the layout of this CPU. It cannot be trained or saved."""

    panels: Array  # int32 [panels, words, LANES]
    scales: Array  # [M], by which the spans' integer scales are multiplied


def quantize_layer_kernel(kernel: Array) -> QuantizedKernel | list[QuantizedKernel]:
    """Quantise a kernel, or each of a stack of kernels, which then need no slicing at each call."""
    return quantize_kernel(kernel) if kernel.ndim == 2 else [*map(quantize_kernel, kernel)]


def quantize_kernel(kernel: Array) -> QuantizedKernel:
    """Round ``kernel [D, M]`` to int8, with the smallest safe scale for each span of a column.

    AVX2 adds the products of two adjacent weights and 8-bit activations in 16 bits, so their
    magnitudes must sum to at most 128. `rcnn_jax.kernels.microkernel` explains the norm's limit.
    """
    from rcnn_jax.kernels import instructions

    # NumPy finishes in a tenth of the time that XLA takes to compile this.
    xp: Any = jnp if isinstance(kernel, jax.core.Tracer) else np
    (depth, width), lanes, span_size = kernel.shape, instructions.LANES, instructions.SPAN_SIZE
    padded = xp.pad(xp.asarray(kernel, np.float32), ((0, -depth % span_size), (0, -width % lanes)))
    # The axes are the span, the word, the half of the word, the byte and the column.
    weights = padded.reshape(-1, span_size // 4, 2, 2, padded.shape[1])
    scale_by_range = xp.abs(weights).sum(axis=3).max(axis=(1, 2)) / 127
    scale_by_norm = xp.sqrt(xp.square(weights).sum(axis=(1, 3)).max(axis=1))
    scales = xp.maximum(scale_by_range, scale_by_norm / instructions.MAX_WEIGHT_NORM)
    column_scales = scales.max(axis=0) / MAX_SPAN_SCALE + np.finfo(np.float32).tiny
    span_scales = xp.ceil(scales / column_scales).clip(1)
    integers = xp.round(weights / (span_scales * column_scales)[:, None, None, None])
    integers, span_scales = integers.astype(np.int32), span_scales.astype(np.int32)

    instruction = instructions.HOST_INSTRUCTIONS[instructions.NumberFormat.INT8]
    initial = xp.unstack(-instruction.left_offset * integers.sum((1, 3), np.int32), axis=1)
    if instruction.result_type == "i16":
        header = [_pack_fields([span_scales, span_scales]), _pack_fields(initial)]
    else:
        header = [span_scales, initial[0] + initial[1]]
    words = _pack_fields([integers[:, :, half, byte] for half, byte in np.ndindex(2, 2)])
    spans = xp.hstack([xp.stack(header, axis=1), words])
    panels = spans.reshape(-1, padded.shape[1] // lanes, lanes).swapaxes(0, 1)
    return QuantizedKernel(panels, column_scales[:width])


def _pack_fields(fields: Sequence[Array]) -> Array:
    """Pack two or four integers into each word, the first in the low bits."""
    bit_count = 32 // len(fields)
    shifted = (
        (field & 2**bit_count - 1) << index * bit_count for index, field in enumerate(fields)
    )
    return sum(shifted, np.zeros((), np.int32))


def is_quantized(layer: Tree) -> bool:
    """Return whether ``layer`` has the parameters of one int8 dense layer, or of a stack."""
    return bool(layer) and isinstance(layer.get("kernel"), QuantizedKernel | list)


def apply_quantized_layer(
    layer: Tree,
    rows: jax.Array,
    *,
    norm: Tree | None = None,
    has_gelu: bool = False,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Apply a dense layer to ``rows [N, D]``, which are rounded to int8 too.

    Args:
        layer: the ``QuantizedKernel`` and any bias.
        rows: the inputs.
        norm: the parameters of a layer norm to apply first.
        has_gelu: whether to apply GELU to the layer's output.
        residual: ``[N, M]``, which is added last.
    """
    from rcnn_jax.kernels import dense, ffi, instructions  # numba is slow to import

    (row_count, depth), kernel = rows.shape, layer["kernel"]
    width, block_rows = len(kernel.scales), instructions.ROWS
    if not row_count:
        return jnp.zeros((0, width))
    rows_per_core = -(-row_count // (get_core_count() * block_rows)) * block_rows
    plan = dense.Plan(
        row_count=row_count,
        input_width=depth + -depth % instructions.SPAN_SIZE,
        unpadded_input_width=depth,
        output_width=width + -width % instructions.LANES,
        block_size=min(rows_per_core, MAX_BLOCK_SIZE),
        has_norm=norm is not None,
        has_gelu=has_gelu,
        has_residual=residual is not None,
    )
    word_count = plan.input_width // instructions.SPAN_SIZE * instructions.SPAN_WORDS
    chex.assert_shape(kernel.panels, (None, word_count, instructions.LANES))
    # The task does not read an absent operand, so another buffer is passed, at no cost.
    inputs = rows, *((norm["scale"], norm["bias"]) if norm else (rows, rows))
    bias = layer.get("bias", np.zeros(width, np.float32))
    outputs = kernel.scales, bias, bias if residual is None else residual
    return ffi.run_kernel(
        dense.run_dense_task,
        plan,
        (*_pad_columns(inputs, plan.input_width), *_pad_columns(outputs, plan.output_width)),
        (row_count, plan.output_width),
        task_count=-(-row_count // plan.block_size),
        scratch_size=dense.get_scratch_size(plan),
        packed_operands=[kernel.panels],
    )[:, :width]


def _pad_columns(arrays: Sequence[Array], width: int) -> list[Array]:
    return [
        array
        if array.shape[-1] == width
        else jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])])
        for array in arrays
    ]
