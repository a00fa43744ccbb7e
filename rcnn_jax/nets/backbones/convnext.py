"""ConvNeXt (Liu et al., 2022), imported from timm's layout."""

from dataclasses import dataclass
from typing import override

import flax.linen as nn
import jax
import jax.numpy as jnp

from rcnn_jax.nets.backbones.builtin import (
    BuiltInNetwork,
    ImportedWeights,
    compute_sown_maps,
    sow_feature_map,
)
from rcnn_jax.nets.backbones.protocol import FeatureLevel, ReceptiveField, average_quadrants
from rcnn_jax.nets.depthwise import DepthwiseConv
from rcnn_jax.nets.frames import NO_PADDING, PaddingMask
from rcnn_jax.nets.importers.state_dict import (
    StateDict,
    convert_conv_layer,
    convert_dense_layer,
    convert_layer_norm,
    count_blocks,
    get_layer,
)
from rcnn_jax.nets.layers import Dense, gelu, scale_channels
from rcnn_jax.nets.precision import materialize_array
from rcnn_jax.structs import Tree

STEM_CHANNELS = 96
STAGE_STRIDES = (4, 8, 16, 32)
KERNEL_SIZE = 7
MLP_EXPANSION = 4
INITIAL_LAYER_SCALE = 1e-6


class Downsample(nn.Module):
    """A convolution whose stride is its ``size``, and a layer norm before or after it."""

    features: int
    size: int
    norm_first: bool

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        norm, size = _make_layer_norm(), self.size
        maps = norm(maps) if self.norm_first else maps
        batch_size, height, width = len(maps), maps.shape[1] // size, maps.shape[2] // size
        patches = maps[:, : height * size, : width * size]
        patches = patches.reshape(batch_size, height, size, width, size * maps.shape[3])
        rows = patches.swapaxes(2, 3).reshape(-1, size * size * maps.shape[3])
        maps = Dense(self.features, name="patch")(rows).astype(jnp.float32)
        maps = maps.reshape(batch_size, height, width, self.features)
        return maps if self.norm_first else norm(maps)


class ConvNeXtBlock(nn.Module):
    """A depthwise convolution and an MLP, scaled by ``gamma`` and added to the input."""

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask) -> jax.Array:
        channels = maps.shape[-1]
        branch = _make_layer_norm()(DepthwiseConv(KERNEL_SIZE, name="depthwise")(mask(maps)))
        hidden = gelu(Dense(MLP_EXPANSION * channels, name="widen")(branch))
        gamma = self.param("gamma", nn.initializers.constant(INITIAL_LAYER_SCALE), (channels,))
        return materialize_array(maps + gamma * Dense(channels, name="narrow")(hidden))


class ConvNeXtStage(nn.Module):
    """The blocks at one resolution, after a downsampling if the channel count changes."""

    depth: int
    features: int

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask) -> jax.Array:
        if maps.shape[-1] != self.features:
            maps = Downsample(self.features, 2, norm_first=True, name="downsample")(maps)
        for index in range(self.depth):
            maps = ConvNeXtBlock(name=f"block{index}")(maps, mask)
        return maps


class ConvNeXtTrunk(nn.Module):
    """A ConvNeXt up to its last stage."""

    depths: tuple[int, ...]
    width: float = 1.0

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask = NO_PADDING) -> jax.Array:
        channels = scale_channels(STEM_CHANNELS, self.width)
        maps = Downsample(channels, STAGE_STRIDES[0], norm_first=False, name="stem")(maps)
        for index, depth in enumerate(self.depths):
            stage = ConvNeXtStage(depth, channels << index, name=f"layer{index + 1}")
            maps = sow_feature_map(self, stage(maps, mask))
        return maps


@dataclass(frozen=True)
class ConvNeXt(BuiltInNetwork):
    """A ConvNeXt. Its single feature map is the third stage's."""

    depths: tuple[int, int, int, int]
    """The number of blocks in each stage."""

    early_layers = ("stem", "layer1")
    min_crop_size = STAGE_STRIDES[-1]

    @property
    @override
    def trunk(self) -> nn.Module:
        return ConvNeXtTrunk(self.depths, self.width, parent=None)

    @property
    @override
    def levels(self) -> tuple[FeatureLevel, ...]:
        channels = self.scale_channels(STEM_CHANNELS)
        return tuple(
            FeatureLevel(stride, channels << index) for index, stride in enumerate(STAGE_STRIDES)
        )

    @property
    @override
    def receptive_field(self) -> ReceptiveField:
        stages = zip(self.depths, STAGE_STRIDES, strict=True)
        radius = sum(KERNEL_SIZE // 2 * depth * stride for depth, stride in stages)
        return ReceptiveField(-radius, STAGE_STRIDES[-1] + 2 * radius)

    @override
    def compute_feature_maps(
        self, params: Tree, images: jax.Array, mask_padding: PaddingMask
    ) -> list[jax.Array]:
        # The stages' outputs differ widely in magnitude, so each cell is standardised.
        maps = compute_sown_maps(self.trunk, params, images, mask_padding)
        return [_standardize_channels(level) for level in maps]

    @override
    def compute_crop_features(
        self, params: Tree, crops: jax.Array, dropout_keys: jax.Array | None
    ) -> dict[str, jax.Array]:
        maps, norm = self.compute_last_map(params, crops), params["norm"]
        pooled = _standardize_channels(maps.mean((1, 2))) * norm["scale"] + norm["bias"]
        return {"pool5": average_quadrants(_standardize_channels(maps)), "pooled": pooled}

    @override
    def get_param_shapes(self, crop_size: int) -> Tree:
        vector = jax.ShapeDtypeStruct((self.levels[-1].channels,), jnp.float32)
        return super().get_param_shapes(crop_size) | {"norm": {"bias": vector, "scale": vector}}

    @override
    def get_max_activation_size(self, crop_size: int) -> int:
        stride, channels = self.levels[0]
        return MLP_EXPANSION * channels * (crop_size // stride) ** 2

    @override
    def get_initial_moments(
        self, path: tuple[str, ...], shape: tuple[int, ...]
    ) -> tuple[float, float]:
        means = {"bias": 0, "scale": 1, "gamma": INITIAL_LAYER_SCALE}
        return (0, 0.02) if path[-1] == "kernel" else (means[path[-1]], 0)

    @override
    def import_state_dict(self, tensors: StateDict) -> ImportedWeights | None:
        depths = tuple(count_blocks(tensors, f"stages.{stage}.blocks") for stage in range(4))
        if depths != self.depths or "stages.0.blocks.0.conv_dw.weight" not in tensors:
            return None
        params = {
            "stem": _convert_downsample(tensors, conv="stem.0", norm="stem.1"),
            "norm": convert_layer_norm(tensors, "head.norm"),
        }
        for stage, depth in enumerate(depths):
            prefix = f"stages.{stage}"
            layers = params[f"layer{stage + 1}"] = {
                f"block{index}": _convert_block(tensors, f"{prefix}.blocks.{index}")
                for index in range(depth)
            }
            if stage > 0:
                layers["downsample"] = _convert_downsample(
                    tensors, conv=f"{prefix}.downsample.1", norm=f"{prefix}.downsample.0"
                )
        return ImportedWeights(params, len(tensors["stem.0.bias"]) / STEM_CHANNELS)


def _make_layer_norm() -> nn.LayerNorm:
    return nn.LayerNorm(use_fast_variance=False, name="norm")


def _standardize_channels(activations: jax.Array) -> jax.Array:
    norm = nn.LayerNorm(use_bias=False, use_scale=False, use_fast_variance=False, parent=None)
    standardized: Tree = norm.apply({}, activations)
    return standardized


def _convert_downsample(tensors: StateDict, conv: str, norm: str) -> Tree:
    weight, bias = get_layer(tensors, conv)
    patch = convert_dense_layer((weight, bias), weight.shape[-1])
    return {"patch": patch, "norm": convert_layer_norm(tensors, norm)}


def _convert_block(tensors: StateDict, prefix: str) -> Tree:
    return {
        "depthwise": convert_conv_layer(get_layer(tensors, f"{prefix}.conv_dw")),
        "norm": convert_layer_norm(tensors, f"{prefix}.norm"),
        "widen": convert_dense_layer(get_layer(tensors, f"{prefix}.mlp.fc1")),
        "narrow": convert_dense_layer(get_layer(tensors, f"{prefix}.mlp.fc2")),
        "gamma": tensors[f"{prefix}.gamma"],
    }
