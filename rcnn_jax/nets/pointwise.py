"""The 1 x 1 convolution as a matrix product. On a CPU, a kernel computes the large products."""

import jax
import jax.numpy as jnp
from jax import lax

from rcnn_jax.kernels import MAX_VECTOR_SIZE, match_varying_axes
from rcnn_jax.linear import outer_products
from rcnn_jax.nets.precision import get_compute_dtype, matmul

MIN_KERNEL_DEPTH = 96
"""With fewer input channels, XLA's product is as fast as the CPU kernel."""


def convolve_pointwise(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiply each cell of ``maps [B, H, W, C]`` by ``kernel [C, D]``, as `matmul` does."""
    if _uses_kernel(maps.size // len(kernel), *kernel.shape):
        return _multiply_cells(match_varying_axes(maps, kernel), match_varying_axes(kernel, maps))
    return _multiply_cells.fun(maps, kernel)


def compute_kernel_gradient(maps: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Compute the gradient ``[C, D]`` of `convolve_pointwise` for its kernel."""
    cells, cotangent = lax.collapse(maps, 0, 3), lax.collapse(cotangent, 0, 3)
    if _uses_kernel(len(cells), cells.shape[1], cotangent.shape[1]):
        return outer_products.run_product_kernel(cells, cotangent)
    return matmul(cells.T, cotangent)


def _uses_kernel(depth: int, row_count: int, column_count: int) -> bool:
    is_large = outer_products.uses_outer_product_kernel(depth, row_count, column_count)
    return is_large and get_compute_dtype() == jnp.float32


@jax.custom_vjp
def _multiply_cells(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    cells, (channels, output_channels) = lax.collapse(maps, 0, 3), kernel.shape
    is_deep = channels >= MIN_KERNEL_DEPTH and not channels % MAX_VECTOR_SIZE
    # The choice ignores the batch size, so that an image's result does not depend on it.
    image_sizes = channels, maps.shape[1] * maps.shape[2], output_channels
    if len(maps) and is_deep and _uses_kernel(*image_sizes):
        outputs = outer_products.run_product_kernel(cells, kernel, is_left_transposed=True)
    else:
        outputs = matmul(cells, kernel)
    return outputs.reshape(*maps.shape[:3], output_channels)


def _multiply_forward(maps: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple]:
    return _multiply_cells(maps, kernel), (maps, kernel)


def _multiply_backward(operands: tuple, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    maps, kernel = operands
    return _multiply_cells(cotangent, kernel.T), compute_kernel_gradient(maps, cotangent)


_multiply_cells.defvjp(_multiply_forward, _multiply_backward)
