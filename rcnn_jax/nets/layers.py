"""The layers that the networks share. Feature maps are ``[B, H, W, C]``."""

from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rcnn_jax.errors import InputError
from rcnn_jax.nets.convolution import convolve
from rcnn_jax.nets.pointwise import convolve_pointwise
from rcnn_jax.nets.precision import get_compute_dtype, is_cpu_platform, materialize_array, matmul
from rcnn_jax.nets.quantization import apply_quantized_layer, is_quantized
from rcnn_jax.ops.substitution import allow_substitution
from rcnn_jax.structs import Tree


def scale_channels(channels: int, width: float) -> int:
    """Multiply ``channels`` by ``width``, and round to an even number, which fits two groups."""
    return 2 * max(1, round(channels * width / 2))


class Conv(nn.Module):
    """A square convolution and a bias. ``frozen_norm`` adds the scale of a folded batch norm."""

    features: int
    size: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    frozen_norm: bool = False

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        shape = (self.size, self.size, maps.shape[-1] // self.groups, self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        scale: Tree = (
            self.param("scale", nn.initializers.ones, shape[-1:]) if self.frozen_norm else 1
        )
        bias = self.param("bias", nn.initializers.zeros, shape[-1:])

        if self.frozen_norm and not is_cpu_platform():
            kernel, scale = _fold_scale(kernel, scale), 1
        maps = convolve(maps, kernel, stride=self.stride, padding=self.padding, groups=self.groups)
        return add_bias(maps * scale, bias)


def _fold_scale(kernel: jax.Array, scale: jax.Array) -> jax.Array:
    """Multiply ``scale`` into ``kernel``, so that the gradient needs no unscaled feature map."""
    scaled_kernel = jnp.asarray(kernel * scale, get_compute_dtype())
    # A flat barrier makes XLA change to cuDNN's layout after the cast, and not in float32.
    return lax.optimization_barrier(scaled_kernel.ravel()).reshape(kernel.shape)


class Dense(nn.Module):
    """An affine layer on rows ``[N, D]`` or maps ``[B, H, W, D]``, in the compute dtype or int8."""

    features: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, rows: jax.Array) -> jax.Array:
        if is_quantized(layer := self.variables.get("params")):
            outputs = apply_quantized_layer(layer, rows.reshape(-1, rows.shape[-1]))
            return outputs.reshape(*rows.shape[:-1], self.features)
        shape = (rows.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        rows = convolve_pointwise(rows, kernel) if rows.ndim == 4 else matmul(rows, kernel)
        if not self.use_bias:
            return rows
        return add_bias(rows, self.param("bias", nn.initializers.zeros, shape[-1:]))


def add_bias(activations: jax.Array, bias: jax.Array) -> jax.Array:
    """Add ``bias`` in the activations' dtype, which cuDNN fuses. Its gradient sums in float32."""
    return activations + jnp.broadcast_to(bias, activations.shape).astype(activations.dtype)


def relu(activations: jax.Array) -> jax.Array:
    """Apply ReLU. On an accelerator the gradient reads the output, so the input is not stored."""
    return nn.relu(activations) if is_cpu_platform() else _relu_from_output(activations)


@jax.custom_jvp
def _relu_from_output(activations: jax.Array) -> jax.Array:
    return jnp.maximum(activations, 0)


# XLA would rewrite `output > 0` as a test of the input.
_relu_from_output.defjvps(lambda tangent, output, _: jnp.where(output == 0, 0, tangent))


@allow_substitution
def gelu(activations: jax.Array) -> jax.Array:
    """Apply the exact GELU."""
    return activations * ((1 + lax.erf(activations * 0.5**0.5)) / 2)


@allow_substitution
def max_pool(maps: jax.Array, *, size: int, padding: tuple[int, int] = (0, 0)) -> jax.Array:
    """Max-pool ``size`` x ``size`` windows at stride 2, with ``padding`` before and after."""
    if not is_cpu_platform():
        return _max_pool_with_argmax(maps, size, padding)
    # On a CPU, maxima of slices are faster than reduce_window, especially in the gradient.
    maps = jnp.pad(maps, ((0, 0), padding, padding, (0, 0)), constant_values=-jnp.inf)
    for axis in (1, 2):
        span = maps.shape[axis] - size + 1
        shifts = (lax.slice_in_dim(maps, start, start + span, 2, axis) for start in range(size))
        maps = reduce(jnp.maximum, shifts)
    return materialize_array(maps)


def _slice_windows(maps: jax.Array, size: int, padding: tuple[int, int]) -> list[jax.Array]:
    """List, for each position of a window in row-major order, its values in all windows."""
    maps = jnp.pad(maps, ((0, 0), padding, padding, (0, 0)), constant_values=-jnp.inf)
    height, width = (side - size + 1 for side in maps.shape[1:3])
    return [
        lax.slice(
            maps, (0, y, x, 0), (len(maps), y + height, x + width, maps.shape[3]), (1, 2, 2, 1)
        )
        for y, x in np.ndindex(size, size)
    ]


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _max_pool_with_argmax(maps: jax.Array, size: int, padding: tuple[int, int]) -> jax.Array:
    """Max-pool in one fused kernel each way. The gradient stores an int8 argmax per output."""
    return reduce(jnp.maximum, _slice_windows(maps, size, padding))


@_max_pool_with_argmax.defjvp
def _max_pool_jvp(
    size: int, padding: tuple[int, int], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    maxima, *later_values = _slice_windows(*primals, size, padding)
    argmax = jnp.zeros_like(maxima, jnp.int8)
    for position, values in enumerate(later_values, 1):
        maxima, argmax = jnp.maximum(maxima, values), jnp.where(values > maxima, position, argmax)
    maxima, argmax = lax.optimization_barrier((maxima, argmax))

    # In 2 x 2 tiles, a window covers up to 2 x 2 tiles, so the transpose needs no scatter.
    (tangent,), (batch_size, height, width, channels) = tangents, maxima.shape
    extra_tiles = (size - 1) // 2
    pad_widths = [
        (padding[0], 2 * (pooled + extra_tiles) - side - padding[0], 0)
        for pooled, side in zip((height, width), tangent.shape[1:3], strict=True)
    ]
    tiles = lax.pad(tangent, jnp.zeros((), tangent.dtype), [(0, 0, 0), *pad_widths, (0, 0, 0)])
    tiles = tiles.reshape(batch_size, height + extra_tiles, 2, width + extra_tiles, 2, channels)
    terms = []
    for top, left in np.ndindex(extra_tiles + 1, extra_tiles + 1):
        y, x = np.ogrid[2 * top : 2 * top + 2, 2 * left : 2 * left + 2]
        positions = np.where((y < size) & (x < size), y * size + x, -1).astype(np.int8)
        is_maximum = argmax[:, :, None, :, None] == positions[:, None, :, None]
        tile = tiles[:, top : top + height, :, left : left + width]
        terms.append(lax.reduce_sum(jnp.where(is_maximum, tile, 0), (2, 4)))
    return maxima, reduce(jnp.add, terms)


def local_response_norm(maps: jax.Array) -> jax.Array:
    """Divide by ``(1 + 1e-4 * mean square of five adjacent channels) ** 0.75``, as Caffe does."""
    squares = jnp.pad(maps, ((0, 0), (0, 0), (0, 0), (2, 2))).astype(jnp.float32) ** 2
    total = sum(squares[..., start : start + maps.shape[-1]] for start in range(5))
    inverse_root = lax.rsqrt(1 + 1e-4 / 5 * total)  # two roots cost far less than a power
    return (maps * inverse_root * jnp.sqrt(inverse_root)).astype(maps.dtype)


class DenseLayers(nn.Module):
    """fc6 and fc7 of the AlexNets and VGG16, on flat rows ``[N, D]``.

    Dropout takes one key for each row, so a row's result does not depend on how a batch is split.
    """

    features: int
    dropout: float
    drop_inputs: bool = False  # torchvision's AlexNet drops before each layer, the others after
    ranks: tuple[int, int] | None = None  # see truncate_dense

    @nn.compact
    def __call__(self, rows: jax.Array, keys: jax.Array | None = None) -> dict[str, jax.Array]:
        outputs = {}
        for index, name in enumerate(("fc6", "fc7")):
            if self.drop_inputs:
                rows = self._apply_dropout(rows, keys, index)
            if self.ranks:
                rows = Dense(self.ranks[index], use_bias=False, name=f"{name}_basis")(rows)
            rows = relu(Dense(self.features, name=name)(rows))
            if not self.drop_inputs:
                rows = self._apply_dropout(rows, keys, index)
            outputs[name] = rows.astype(jnp.float32)
        return outputs

    def _apply_dropout(
        self, rows: jax.Array, keys: jax.Array | None, layer_index: int
    ) -> jax.Array:
        if keys is None or self.dropout == 0:
            return rows
        keep_rate = 1 - self.dropout

        def sample_keep_mask(key: jax.Array) -> jax.Array:
            layer_key = jax.random.fold_in(key, layer_index)
            return jax.random.bernoulli(layer_key, keep_rate, rows.shape[1:])

        return jnp.where(jax.vmap(sample_keep_mask)(keys), rows / keep_rate, 0)


def truncate_dense(params: Tree, ranks: tuple[int, int]) -> Tree:
    """Factor fc6 and fc7 each into two layers, whose product is its SVD truncated to ``ranks``.

    Raises:
        InputError: if a rank exceeds the smaller side of the layer's kernel.
    """
    truncated = {}
    for name, rank in zip(("fc6", "fc7"), ranks, strict=True):
        kernel = jnp.asarray(params[name]["kernel"])
        if rank > min(kernel.shape):
            raise InputError(f"the rank of {name} must be <= {min(kernel.shape)}; got {rank}")
        # The right singular vectors, without computing the much larger left ones.
        _, vectors = jnp.linalg.eigh(jnp.matmul(kernel.T, kernel, precision="highest"))
        basis = vectors[:, -rank:]
        truncated[f"{name}_basis"] = {"kernel": jnp.matmul(kernel, basis, precision="highest")}
        truncated[name] = {"kernel": basis.T, "bias": params[name]["bias"]}
    return truncated
