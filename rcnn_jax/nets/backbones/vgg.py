"""VGG16: configuration D of Simonyan and Zisserman (2015)."""

from typing import override

import flax.linen as nn
import jax

from rcnn_jax.nets.backbones.builtin import ImportedWeights, sow_feature_map
from rcnn_jax.nets.backbones.protocol import FeatureLevel, ReceptiveField
from rcnn_jax.nets.backbones.sequential import SequentialNetwork
from rcnn_jax.nets.frames import NO_PADDING, PaddingMask
from rcnn_jax.nets.importers.state_dict import StateDict
from rcnn_jax.nets.layers import Conv, max_pool, relu, scale_channels

BLOCK_CHANNELS = (64, 128, 256, 512, 512)
BLOCK_DEPTHS = (2, 2, 3, 3, 3)


class VGG16Trunk(nn.Module):
    """VGG16 up to pool5."""

    width: float = 1.0
    whole_image: bool = False

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask = NO_PADDING) -> jax.Array:
        for block, (channels, depth) in enumerate(
            zip(BLOCK_CHANNELS, BLOCK_DEPTHS, strict=True), 1
        ):
            features = scale_channels(channels, self.width)
            for layer in range(1, depth + 1):
                maps = Conv(features, 3, padding=1, name=f"conv{block}_{layer}")(mask(maps))
                if layer == depth and block >= 3:
                    sow_feature_map(self, relu(maps))
                is_pooled = layer == depth and not (self.whole_image and block == 5)
                maps = relu(max_pool(maps, size=2) if is_pooled else maps)
        return maps


class VGG16(SequentialNetwork):
    """VGG16 without batch normalisation."""

    early_layers = ("conv1_1", "conv1_2", "conv2_1", "conv2_2")
    min_crop_size = 32
    receptive_field = ReceptiveField(-90, 212)

    @property
    @override
    def trunk(self) -> nn.Module:
        return VGG16Trunk(self.width, parent=None)

    @property
    @override
    def levels(self) -> tuple[FeatureLevel, ...]:
        return tuple(
            FeatureLevel(2**index, self.scale_channels(BLOCK_CHANNELS[index]))
            for index in (2, 3, 4)
        )

    @override
    def get_max_activation_size(self, crop_size: int) -> int:
        return self.scale_channels(BLOCK_CHANNELS[0]) * crop_size**2

    @override
    def import_state_dict(self, tensors: StateDict) -> ImportedWeights | None:
        return self.convert_torchvision_layers(tensors, sum(BLOCK_DEPTHS))
