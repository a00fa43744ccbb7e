"""The sum of the outer products of two matrices' rows, by a kernel on CPUs.

XLA's product is slow on a CPU if its left operand is tall and transposed, and it computes both
triangles of a symmetric result. This module plans the work, and `rcnn_jax.kernels.outer_products`
executes it.
"""

from functools import partial
from itertools import pairwise

import jax
import numpy as np

from rcnn_jax.kernels import MAX_VECTOR_SIZE, get_core_count, uses_cpu_kernels
from rcnn_jax.linear.affine import dot

MIN_MULTIPLICATIONS = 1 << 28
"""A smaller product does not save the time that loading the kernel takes."""
MAX_BLOCK_SIDE = 576
"""The largest side of a task's block of the result. Smaller blocks copy the operands more often."""
TASKS_PER_CORE = 2
"""The number of blocks of rows per core in a product of one chunk, which evens out the load."""


def uses_outer_product_kernel(row_count: int, left_width: int, right_width: int) -> bool:
    """Return whether `sum_outer_products` calls the CPU kernel for operands of these sizes."""
    return (
        uses_cpu_kernels()  # first, since an export's symbolic sizes cannot be compared
        and min(left_width, right_width) >= MAX_VECTOR_SIZE
        and row_count * left_width * right_width >= MIN_MULTIPLICATIONS
    )


def sum_outer_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """Compute ``left.T @ right`` at float32 precision, from ``left [N, D]`` and ``right [N, M]``.

    If ``left is right``, the CPU kernel computes only one triangle.
    """
    if uses_outer_product_kernel(len(left), left.shape[1], right.shape[1]):
        return _sum_with_kernel(left, right, left is right)
    return dot(left.T, right)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sum_with_kernel(left: jax.Array, right: jax.Array, is_symmetric: bool) -> jax.Array:
    return run_product_kernel(left, right, is_symmetric=is_symmetric)


@_sum_with_kernel.defjvp
def _compute_jvp(_: bool, operands: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(lambda left, right: dot(left.T, right), operands, tangents)


def run_product_kernel(
    left: jax.Array,
    right: jax.Array,
    *,
    is_symmetric: bool = False,
    is_left_transposed: bool = False,
) -> jax.Array:
    """Compute ``left.T @ right``, or ``left @ right`` if ``is_left_transposed``, with no gradient.

    `uses_outer_product_kernel` must accept the sizes. If ``is_left_transposed``, ``len(right)``
    must be a multiple of ``MAX_VECTOR_SIZE``.
    """
    from rcnn_jax.kernels import ffi  # numba is slow to import
    from rcnn_jax.kernels import outer_products as kernel

    left_width = left.shape[0 if is_left_transposed else 1]
    plan = kernel.Plan(len(right), left_width, right.shape[1], is_symmetric, is_left_transposed)
    # The partition does not change the order of any sum.
    column_parts = -(-plan.right_width // MAX_BLOCK_SIDE)
    row_parts = max(-(-plan.left_width // MAX_BLOCK_SIDE), -(-get_core_count() // column_parts))
    if plan.row_count <= kernel.CHUNK_ROWS and not is_symmetric:
        # Without partial sums a block's height is unlimited, and ``right`` is copied less often.
        row_parts = min(row_parts, TASKS_PER_CORE * get_core_count())
    blocks = [
        kernel.Block(*strips, *panels)
        for strips in _split_range(-(-plan.left_width // kernel.ROWS), row_parts)
        for panels in _split_range(-(-plan.right_width // kernel.LANES), column_parts)
    ]

    def count_rows_below_diagonal(block: kernel.Block) -> int:
        bottom = (block.first_strip + block.strip_count) * kernel.ROWS
        return max(bottom - block.first_panel * kernel.LANES, 0)

    if is_symmetric:  # The blocks on the diagonal are the shortest tasks, so they run last.
        blocks = [*filter(count_rows_below_diagonal, blocks)]
        blocks.sort(key=count_rows_below_diagonal, reverse=True)
    return ffi.run_kernel(
        kernel.run_outer_products_task,
        plan,
        (np.array(blocks, np.float32), left, right),
        (plan.left_width, plan.right_width),
        task_count=len(blocks),
        scratch_size=max(kernel.get_scratch_size(plan, block) for block in blocks),
    )


def _split_range(length: int, part_count: int) -> list[tuple[int, int]]:
    """Return the start and the length of at most ``part_count`` non-empty, nearly equal parts."""
    bounds = sorted({length * part // part_count for part in range(part_count + 1)})
    return [(start, stop - start) for start, stop in pairwise(bounds)]
