"""Softmax attention on one block of a head's queries at a time, so its weights stay in cache.

Queries lie along the vector lanes of the weights, so no sum or maximum has to reduce across lanes.
In a 16-bit format, a word holds two keys, or two channels that are half a head apart.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from rcnn_jax.kernels.instructions import LANES, NumberFormat
from rcnn_jax.kernels.matmul import RowMajorMatrix, StridedMatrix, make_multiplier
from rcnn_jax.kernels.memory import jit_internal, view_floats
from rcnn_jax.kernels.vectors import (
    ROUNDING_BIAS,
    convert_to_floats,
    evaluate_polynomial,
    find_max_lane,
    load_vector,
    store_vector,
    sum_lanes,
    take_absolute,
    view_as_floats,
    view_as_integers,
)

QUERY_BLOCK_SIZE = 3 * LANES
HEAD_SIZE_MULTIPLE = 2 * LANES
MAX_INT16, MAX_QUANTIZED_VALUE, MAX_WEIGHT_SUM = 2**15 - 1, 2**11 - 1, 2**19
"""The limits in int16. Rounding at most doubles a weight, so a weighted sum fits in int32."""
_CHEBYSHEV_NODES = np.cos(np.linspace(0, np.pi)) / 2
EXP2_COEFFICIENTS = tuple(np.polyfit(_CHEBYSHEV_NODES, 2**_CHEBYSHEV_NODES, 5).astype(np.float32))
"""A polynomial that approximates ``2 ** x`` on [-1/2, 1/2] to float32 precision."""


class Plan(NamedTuple):
    """The shapes of one attention call, and its division into tasks."""

    token_count: int
    head_count: int
    head_size: int  # a multiple of HEAD_SIZE_MULTIPLE
    unpadded_head_size: int
    shard_count: int  # tasks per image and head; each takes some of the queries


_PLAN_FIELD_COUNT = len(Plan._fields)


def get_scratch_size(plan: Plan) -> int:
    """Return the number of floats of scratch memory that one task needs."""
    token_count = plan.token_count + 1
    block_size = (token_count + 2 * plan.head_size + 1) * QUERY_BLOCK_SIZE
    return block_size + token_count * (2 * plan.head_size + 1)


@cache
def make_attention_task(number_format: NumberFormat) -> Any:
    """Return the task of attention whose two matrix products are in ``number_format``."""
    multiply_matrices = make_multiplier(number_format)
    is_integer = number_format is NumberFormat.INT16
    per_word = 1 if number_format is NumberFormat.FLOAT32 else 2
    pack_words = _PACKING_FUNCTIONS[number_format]
    load_products = _load_integers if is_integer else _load_floats

    def run_attention_task(
        plan_fields: np.ndarray, buffers: np.ndarray, task_index: int, scratch: int
    ) -> None:
        """Run one task of attention.

        The buffers are the projections ``[B, N, 3, heads, D]``, the keys' mask ``[B, N]`` and the
        output ``[B, N, heads, D]``.
        """
        token_count, head_count, head_size, unpadded_head_size, shard_count = to_fixed_tuple(
            plan_fields, _PLAN_FIELD_COUNT
        )
        image, head = divmod(task_index // shard_count, head_count)
        width, depth = head_count * head_size, head_size // per_word
        stride, half = 3 * width, head_size - depth
        queries = buffers[0] + image * token_count * stride + head * head_size
        output = buffers[2] + image * token_count * width + head * head_size

        block = scratch  # a block's queries, and then its weighted sums of values
        columns = RowMajorMatrix(block + head_size * QUERY_BLOCK_SIZE, QUERY_BLOCK_SIZE)
        normalisers = columns.address + head_size * QUERY_BLOCK_SIZE
        weights = RowMajorMatrix(normalisers + QUERY_BLOCK_SIZE, QUERY_BLOCK_SIZE)
        keys = StridedMatrix(weights.address + (token_count + 1) * QUERY_BLOCK_SIZE, depth, 1)
        values = keys.address + token_count * head_size
        tokens = view_floats(values + (token_count + 1) * head_size, (token_count + 1,))
        key_count = _list_unmasked_tokens(tokens, buffers[1] + image * token_count)
        key_depth = -(-key_count // per_word)

        query_scale = key_scale = value_scale = np.float32(1)
        if is_integer:
            limit = min(MAX_INT16, int((2**31 / head_size) ** 0.5) - 1)
            unmasked = tokens[:key_count]
            query_scale = _compute_scale(queries, stride, unmasked, head_size, limit)
            key_scale = _compute_scale(queries + width, stride, unmasked, head_size, limit)
            value_scale = _compute_scale(
                queries + 2 * width, stride, unmasked, head_size, MAX_QUANTIZED_VALUE
            )
            if np.isnan(query_scale + key_scale):  # Only value_scale is a factor of the output.
                value_scale = np.float32(np.nan)
        logit_scale = np.log2(np.e) / (unpadded_head_size**0.5 * query_scale * key_scale)

        for key in range(key_count):
            source = queries + width + int(tokens[key]) * stride
            for word in range(0, depth, LANES):
                words = pack_words(source + word, source + word + half, key_scale)
                store_vector(keys.address + key * depth + word, words)
        for word in range(key_depth):
            first = queries + 2 * width + int(tokens[per_word * word]) * stride
            last = queries + 2 * width + int(tokens[per_word * word + per_word - 1]) * stride
            for channel in range(0, head_size, LANES):
                words = pack_words(first + channel, last + channel, value_scale)
                store_vector(values + channel * key_depth + word * LANES, words)

        first_block = task_index % shard_count * QUERY_BLOCK_SIZE
        for first_query in range(first_block, token_count, shard_count * QUERY_BLOCK_SIZE):
            query_count = min(QUERY_BLOCK_SIZE, token_count - first_query)
            padded_count = query_count + -query_count % LANES
            for query in range(padded_count):
                source = queries + (first_query + min(query, query_count - 1)) * stride
                for word in range(0, depth, LANES):
                    words = pack_words(source + word, source + word + half, query_scale)
                    store_vector(block + query * depth + word, words)
            _transpose_words(columns, block, padded_count, depth)
            multiply_matrices(weights, keys, columns, key_count, depth, padded_count)

            for query in range(0, padded_count, LANES):
                logits = weights.address + query
                maxima = load_products(logits)
                for key in range(key_count):
                    maxima = max(maxima, load_products(logits + key * QUERY_BLOCK_SIZE))
                sums = maxima * 0
                for key in range(key_count):
                    address = logits + key * QUERY_BLOCK_SIZE
                    powers = _compute_exp2((load_products(address) - maxima) * logit_scale)
                    store_vector(address, powers)
                    sums = sums + powers
                store_vector(logits + key_count * QUERY_BLOCK_SIZE, sums * 0)
                store_vector(normalisers + query, sums)
                scales = _choose_weight_scales(normalisers + query, block, is_integer, value_scale)
                for word in range(key_depth * (per_word - 1)):
                    first = logits + 2 * word * QUERY_BLOCK_SIZE
                    words = pack_words(first, first + QUERY_BLOCK_SIZE, scales)
                    store_vector(logits + word * QUERY_BLOCK_SIZE, words)

            transposed = StridedMatrix(weights.address, 1, QUERY_BLOCK_SIZE)
            factors = view_floats(normalisers, (query_count,))
            for channel in range(0, head_size, LANES):
                panel = RowMajorMatrix(values + channel * key_depth, LANES)
                products = RowMajorMatrix(block, LANES)
                multiply_matrices(products, transposed, panel, query_count, key_depth, LANES)
                for query in range(query_count):
                    result = load_products(block + query * LANES) * factors[query]
                    store_vector(output + (first_query + query) * width + channel, result)

    run_attention_task.__qualname__ += f"_{number_format.value}"
    return jit_internal(run_attention_task)


@jit_internal
def _list_unmasked_tokens(tokens: np.ndarray, mask_address: int) -> int:
    """Write the indices of the unmasked tokens and then the last again, and return their count."""
    mask, count = view_floats(mask_address, (len(tokens) - 1,)), 0
    for token in range(len(mask)):
        if mask[token]:
            tokens[count] = tokens[count + 1] = token
            count += 1
    return count


@jit_internal
def _compute_scale(
    address: int, stride: int, tokens: np.ndarray, head_size: int, limit: int
) -> np.float32:
    """Return the factor that makes ``limit`` the largest magnitude in the rows of ``tokens``.

    It is NaN if an element is not finite.
    """
    maxima = sums = load_vector(address, LANES) * 0
    for token in tokens:
        for channel in range(0, head_size, LANES):
            row = load_vector(address + int(token) * stride + channel, LANES)
            maxima = max(maxima, take_absolute(row))
            sums = sums + row
    return np.float32(limit / (find_max_lane(maxima) + 1e-12) + 0 * sum_lanes(sums))


@jit_internal
def _choose_weight_scales(
    sums_address: int, scratch: int, is_integer: bool, value_scale: np.float32
) -> Any:
    """Return the factors for ``LANES`` queries' weights, and replace their sums by normalisers."""
    sums, scales = view_floats(sums_address, (LANES,)), view_floats(scratch, (LANES,))
    for lane in range(LANES):
        scales[lane] = min(MAX_INT16, MAX_WEIGHT_SUM / sums[lane]) if is_integer else 1
        sums[lane] = np.float32(1) / (sums[lane] * scales[lane] * value_scale)
    return load_vector(scratch, LANES)


@jit_internal
def _transpose_words(out: RowMajorMatrix, address: int, row_count: int, depth: int) -> None:
    source = view_floats(address, (row_count, depth))
    target = view_floats(out.address, (depth, out.row_stride))
    for row in range(row_count):
        for word in range(depth):
            target[word, row] = source[row, word]


@jit_internal
def _compute_exp2(exponents: Any) -> Any:
    """Return ``2 ** exponents`` for a vector of exponents up to about 0."""
    exponents = max(exponents, -127)
    biased = exponents + (ROUNDING_BIAS + 127)
    fractions = exponents - (biased - (ROUNDING_BIAS + 127))
    powers = view_as_floats(view_as_integers(biased) << 23)
    return powers * evaluate_polynomial(EXP2_COEFFICIENTS, fractions)


@jit_internal
def _load_floats(address: int) -> Any:
    return load_vector(address, LANES)


@jit_internal
def _load_integers(address: int) -> Any:
    return convert_to_floats(view_as_integers(load_vector(address, LANES)))


@jit_internal
def _pack_float32(first: int, _: int, __: Any) -> Any:
    return load_vector(first, LANES)


@jit_internal
def _pack_int16(first: int, second: int, scale: Any) -> Any:
    low = view_as_integers(load_vector(first, LANES) * scale + ROUNDING_BIAS)
    high = view_as_integers(load_vector(second, LANES) * scale + ROUNDING_BIAS)
    return low & 0xFFFF | high << 16


@jit_internal
def _pack_bfloat16(first: int, second: int, _: Any) -> Any:
    return _round_to_bfloat16(first) >> 16 | _round_to_bfloat16(second)


@jit_internal
def _round_to_bfloat16(address: int) -> Any:
    """Return the bits of the nearest floats with eight significant bits (Veltkamp's splitting)."""
    values = load_vector(address, LANES)
    scaled = values * 2**16 + values
    return view_as_integers(scaled - (scaled - values)) & -(2**16)


_PACKING_FUNCTIONS = {
    NumberFormat.FLOAT32: _pack_float32,
    NumberFormat.INT16: _pack_int16,
    NumberFormat.BFLOAT16: _pack_bfloat16,
}
"""Each returns the words that pair the vectors at two addresses. Only int16 applies the scale."""
