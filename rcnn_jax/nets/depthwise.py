"""Depthwise convolution. On a CPU, a kernel or a sum of slices replaces XLA's slow operator."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.kernels import MAX_VECTOR_SIZE, match_varying_axes, uses_cpu_kernels
from rcnn_jax.nets.convolution import convolve
from rcnn_jax.nets.layers import add_bias
from rcnn_jax.nets.precision import is_cpu_platform, materialize_array


class DepthwiseConv(nn.Module):
    """Convolves each channel with its own kernel of odd ``size``, keeps the shape, adds a bias."""

    size: int

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        channels = maps.shape[-1]
        shape = (self.size, self.size, 1, channels)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        if is_cpu_platform():
            maps = _convolve_depthwise(
                match_varying_axes(maps, kernel), match_varying_axes(kernel, maps)
            )
        else:
            maps = convolve(maps, kernel, padding=self.size // 2, groups=channels)
        return add_bias(maps, self.param("bias", nn.initializers.zeros, (channels,)))


def _pad_for_kernel(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    margins = (len(kernel) // 2,) * 2
    return jnp.pad(maps, ((0, 0), margins, margins, (0, 0)))


def _run_depthwise_kernel(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    from rcnn_jax.kernels import depthwise, ffi  # numba is slow to import

    batch_size, height, width, channels = maps.shape
    plan = depthwise.Plan(height, width, channels, len(kernel))
    return ffi.run_kernel(
        depthwise.run_depthwise_task,
        plan,
        (maps, kernel),
        maps.shape,
        task_count=batch_size * channels // depthwise.LANES,
        scratch_size=depthwise.get_scratch_size(plan),
    )


@jax.custom_vjp
def _convolve_depthwise(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    if uses_cpu_kernels() and maps.size and not maps.shape[-1] % MAX_VECTOR_SIZE:
        return _run_depthwise_kernel(maps, kernel)
    padded, (height, width) = materialize_array(_pad_for_kernel(maps, kernel)), maps.shape[1:3]
    terms = (
        padded[:, y : y + height, x : x + width] * kernel[y, x, 0]
        for y, x in np.ndindex(kernel.shape[:2])
    )
    return materialize_array(sum(terms, jnp.zeros_like(maps)))


def _compute_cotangents(
    operands: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Loop over the kernel's positions, since the automatic gradient is slow to compile."""
    maps, kernel = operands
    padded = _pad_for_kernel(maps, kernel)

    def correlate_at(position: jax.Array) -> jax.Array:
        y, x = jnp.divmod(position, len(kernel))
        return (jax.lax.dynamic_slice(padded, (0, y, x, 0), maps.shape) * cotangent).sum((0, 1, 2))

    kernel_cotangent = jax.lax.map(correlate_at, jnp.arange(len(kernel) ** 2))
    maps_cotangent = _convolve_depthwise(cotangent, kernel[::-1, ::-1])
    return maps_cotangent, kernel_cotangent.reshape(kernel.shape)


_convolve_depthwise.defvjp(
    lambda *operands: (_convolve_depthwise(*operands), operands), _compute_cotangents
)
