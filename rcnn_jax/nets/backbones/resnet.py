"""ResNets (He et al., 2016) with frozen batch normalisation, in torchvision's layout."""

import re
from dataclasses import dataclass
from typing import override

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from rcnn_jax.nets.backbones.builtin import (
    BuiltInNetwork,
    ImportedWeights,
    compute_sown_maps,
    sow_feature_map,
)
from rcnn_jax.nets.backbones.protocol import FeatureLevel, ReceptiveField
from rcnn_jax.nets.frames import NO_PADDING, PaddingMask
from rcnn_jax.nets.importers.state_dict import StateDict, count_blocks, fold_batch_norm
from rcnn_jax.nets.layers import Conv, max_pool, relu, scale_channels
from rcnn_jax.nets.precision import materialize_array
from rcnn_jax.structs import Tree

STEM_CHANNELS = 64
BOTTLENECK_EXPANSION = 4
STAGE_STRIDES = (4, 8, 16, 32)


class ResidualBlock(nn.Module):
    """A basic block, or a bottleneck whose 3 x 3 convolution has the stride."""

    features: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask) -> jax.Array:
        def apply_conv(
            name: str, inputs: jax.Array, features: int, size: int, stride: int = 1
        ) -> jax.Array:
            # A frame is a multiple of the stride, so a strided window never reads beyond it.
            inputs = mask(inputs) if size > 1 and stride == 1 else inputs
            return Conv(features, size, stride, size // 2, frozen_norm=True, name=name)(inputs)

        if self.bottleneck:
            branch = relu(apply_conv("conv1", maps, self.features, 1))
            branch = relu(apply_conv("conv2", branch, self.features, 3, self.stride))
            branch = apply_conv("conv3", branch, BOTTLENECK_EXPANSION * self.features, 1)
        else:
            branch = relu(apply_conv("conv1", maps, self.features, 3, self.stride))
            branch = apply_conv("conv2", branch, self.features, 3)
        if self.stride > 1 or maps.shape[-1] != branch.shape[-1]:
            maps = apply_conv("shortcut", maps, branch.shape[-1], 1, self.stride)
        return materialize_array(relu(maps + branch))


class ResidualStage(nn.Module):
    """The blocks at one resolution. The first changes the stride and the channels."""

    depth: int
    features: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask) -> jax.Array:
        for index in range(self.depth):
            stride = self.stride if index == 0 else 1
            block = ResidualBlock(self.features, stride, self.bottleneck, name=f"block{index}")
            maps = block(maps, mask)
        return maps


class ResNetTrunk(nn.Module):
    """A ResNet up to its last stage."""

    depths: tuple[int, ...]
    bottleneck: bool
    width: float = 1.0
    last_stride: int = 2

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask = NO_PADDING) -> jax.Array:
        stem_channels = scale_channels(STEM_CHANNELS, self.width)
        maps = Conv(stem_channels, 7, 2, 3, frozen_norm=True, name="stem")(maps)
        maps = relu(max_pool(maps, size=3, padding=(1, 1)))
        strides = 1, 2, 2, self.last_stride
        for index, (depth, stride) in enumerate(zip(self.depths, strides, strict=True)):
            features = scale_channels(STEM_CHANNELS << index, self.width)
            stage = ResidualStage(
                depth, features, stride, self.bottleneck, name=f"layer{index + 1}"
            )
            maps = sow_feature_map(self, stage(maps, mask))
        return maps


@dataclass(frozen=True)
class ResNet(BuiltInNetwork):
    """A ResNet of any depth. Its single map is the last stage's, computed at stride 16."""

    depths: tuple[int, int, int, int]
    """The number of blocks in each stage."""
    bottleneck: bool = False

    early_layers = ("stem", "layer1")

    @property
    @override
    def trunk(self) -> nn.Module:
        return ResNetTrunk(self.depths, self.bottleneck, self.width, parent=None)

    @property
    @override
    def levels(self) -> tuple[FeatureLevel, ...]:
        expansion = BOTTLENECK_EXPANSION if self.bottleneck else 1
        return tuple(
            FeatureLevel(stride, self.scale_channels(STEM_CHANNELS << index) * expansion)
            for index, stride in enumerate(STAGE_STRIDES)
        )

    @property
    @override
    def single_level(self) -> FeatureLevel:
        return self.levels[-1]._replace(stride=16)

    @property
    @override
    def receptive_field(self) -> ReceptiveField:
        size, input_stride = 11, 4  # after the stem and its pooling
        for depth, stride in zip(self.depths, STAGE_STRIDES, strict=True):
            conv_count = depth if self.bottleneck else 2 * depth  # of size 3 x 3
            size += 2 * input_stride + 2 * stride * (conv_count - 1)
            input_stride = stride
        return ReceptiveField(-(size // 2), size)

    @override
    def compute_feature_maps(
        self, params: Tree, images: jax.Array, mask_padding: PaddingMask
    ) -> list[jax.Array]:
        return compute_sown_maps(self.trunk, params, images, mask_padding)

    @override
    def compute_single_map(
        self, params: Tree, images: jax.Array, mask_padding: PaddingMask
    ) -> jax.Array:
        return compute_sown_maps(self.trunk.clone(last_stride=1), params, images, mask_padding)[-1]

    @override
    def get_max_activation_size(self, crop_size: int) -> int:
        return self.scale_channels(STEM_CHANNELS) * (crop_size // 2) ** 2

    @override
    def get_initial_moments(
        self, path: tuple[str, ...], shape: tuple[int, ...]
    ) -> tuple[float, float]:
        if path[-2:] == ("conv3" if self.bottleneck else "conv2", "scale"):
            # No batch statistics bound the activations, so each block starts near the identity.
            return 0.1, 0
        return super().get_initial_moments(path, shape)

    @override
    def import_state_dict(self, tensors: StateDict) -> ImportedWeights | None:
        depths = tuple(count_blocks(tensors, f"layer{stage}") for stage in (1, 2, 3, 4))
        if (depths, "layer1.0.conv3.weight" in tensors) != (self.depths, self.bottleneck):
            return None
        layers: dict[tuple[str, ...], dict[str, np.ndarray]]
        layers = {("stem",): fold_batch_norm(tensors, "conv1", "bn1")}
        for key in tensors:
            if match := re.fullmatch(r"(layer\d)\.(\d+)\.(.+)\.weight", key):
                stage, block, layer = match.groups()
                if layer.startswith("conv"):
                    name, norm = layer, layer.replace("conv", "bn")
                elif layer == "downsample.0":
                    name, norm = "shortcut", "downsample.1"
                elif tensors[key].ndim == 1:
                    continue
                else:
                    raise ValueError(f"tensor {key} is not part of torchvision's ResNet")
                prefix = f"{stage}.{block}."
                layers[stage, f"block{block}", name] = fold_batch_norm(
                    tensors, prefix + layer, prefix + norm
                )
        width = len(tensors["conv1.weight"]) / STEM_CHANNELS
        return ImportedWeights(unflatten_dict(layers), width)
