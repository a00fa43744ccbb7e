"""The networks that detectors add to a backbone. Feature maps are ``[B, H, W, C]``."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from rcnn_jax.nets.frames import NO_PADDING, PaddingMask
from rcnn_jax.nets.layers import Conv, Dense, add_bias, relu
from rcnn_jax.nets.precision import multiply_in_float32
from rcnn_jax.structs import Array


class FeaturePyramid(nn.Module):
    """The FPN of Lin et al. (2017): adds the upsampled coarser maps to each map, finest first."""

    channels: int

    @nn.compact
    def __call__(
        self, levels: Sequence[jax.Array], mask: PaddingMask = NO_PADDING
    ) -> list[jax.Array]:
        outputs: list[jax.Array] = []
        merged = None
        for index, maps in reversed(list(enumerate(levels))):
            lateral = Conv(self.channels, 1, name=f"lateral{index}")(maps)
            merged = lateral if merged is None else lateral + merged.repeat(2, 1).repeat(2, 2)
            outputs.insert(
                0, Conv(self.channels, 3, padding=1, name=f"output{index}")(mask(merged))
            )
        return outputs


class Neck(nn.Module):
    """A 1 x 1 projection to ``channels``, followed by ``depth`` residual 3 x 3 convolutions."""

    channels: int
    depth: int

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask = NO_PADDING) -> jax.Array:
        maps = Conv(self.channels, 1, name="narrow")(maps)
        for index in range(self.depth):
            maps += relu(Conv(self.channels, 3, padding=1, name=f"conv{index}")(mask(maps)))
        return maps


class ProposalHead(nn.Module):
    """The RPN head of Ren et al. (2015): logits ``[B, H W A]`` and box deltas ``[B, H W A, 4]``."""

    anchors_per_cell: int
    window: int = 3
    padded: bool = True

    @nn.compact
    def __call__(self, maps: jax.Array) -> tuple[jax.Array, jax.Array]:
        padding = self.window // 2 * self.padded
        hidden = relu(Conv(maps.shape[-1], self.window, padding=padding, name="conv")(maps))
        cells = jax.lax.collapse(hidden, 0, 3)
        logits = Float32Dense(self.anchors_per_cell, name="objectness")(cells)
        deltas = Float32Dense(4 * self.anchors_per_cell, name="bbox")(cells)
        return logits.reshape(len(maps), -1), deltas.reshape(len(maps), -1, 4)


class MaskHead(nn.Module):
    """The mask head of He et al. (2017).

    It maps pooled regions ``[N, S, S, C]`` to logits ``[N, 2 S, 2 S]`` of each region's label.
    """

    num_classes: int
    channels: int
    depth: int

    @nn.compact
    def __call__(self, maps: jax.Array, labels: Array) -> jax.Array:
        for index in range(self.depth):
            maps = relu(Conv(self.channels, 3, padding=1, name=f"conv{index}")(maps))
        # A 2 x 2 transposed convolution at stride 2 maps each cell to four disjoint pixels.
        roi_count, side = maps.shape[:2]
        cells = jax.lax.collapse(maps, 0, 3)
        pixel_blocks = Dense(4 * self.channels, use_bias=False, name="upsample")(cells)
        bias = self.param("bias", nn.initializers.zeros, (self.channels,))
        pixels = relu(add_bias(pixel_blocks.reshape(roi_count, -1, self.channels), bias))
        logits = _SelectedOutputDense(self.num_classes, name="logits")(pixels, labels)
        logits = logits.reshape(roi_count, side, side, 2, 2).swapaxes(2, 3)
        return logits.reshape(roi_count, 2 * side, 2 * side)


class Float32Dense(nn.Module):
    """An affine layer on rows ``[N, D]``, with float32's precision on any hardware."""

    features: int

    @nn.compact
    def __call__(self, rows: jax.Array) -> jax.Array:
        shape = (rows.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[-1:])
        return multiply_in_float32(rows, kernel) + bias


class _SelectedOutputDense(nn.Module):
    """A dense layer on ``[N, M, C]`` that computes one output for each of the N rows."""

    features: int

    @nn.compact
    def __call__(self, rows: jax.Array, output_indices: Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.he_normal(), (rows.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        columns = jnp.asarray(kernel).T[output_indices]
        logits = jnp.einsum("nmc,nc->nm", rows, columns, precision="highest")
        return logits + jnp.asarray(bias)[output_indices][:, None]
