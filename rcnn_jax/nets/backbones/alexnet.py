"""Two variants of Krizhevsky et al. (2012): Caffe's, which R-CNN uses, and torchvision's."""

from functools import partial
from typing import Any, ClassVar, override

import flax.linen as nn
import jax

from rcnn_jax.nets.backbones.builtin import ImportedWeights, sow_feature_map
from rcnn_jax.nets.backbones.protocol import FeatureLevel, ReceptiveField
from rcnn_jax.nets.backbones.sequential import SequentialNetwork
from rcnn_jax.nets.frames import NO_PADDING, PaddingMask
from rcnn_jax.nets.importers.onnx_graph import list_onnx_layers, list_onnx_operators
from rcnn_jax.nets.importers.state_dict import StateDict
from rcnn_jax.nets.layers import (
    Conv,
    DenseLayers,
    local_response_norm,
    max_pool,
    relu,
    scale_channels,
)

CAFFE_MEAN = (122.679, 116.669, 104.007)
"""The RGB mean that Caffe's ImageNet models subtract. They do not divide by a deviation."""


class CaffeNetTrunk(nn.Module):
    """CaffeNet up to pool5, with grouped convolutions and local response normalisation."""

    width: float = 1.0
    whole_image: bool = False

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask = NO_PADDING) -> jax.Array:
        narrow, middle, wide = (scale_channels(count, self.width) for count in (96, 256, 384))
        # Caffe rounds a pooled size up, which is padding at the end.
        pool = partial(max_pool, size=3, padding=(int(self.whole_image), 1))
        maps = Conv(narrow, 11, 4, 5 if self.whole_image else 0, name="conv1")(maps)
        maps = local_response_norm(relu(pool(maps)))
        maps = Conv(middle, 5, padding=2, groups=2, name="conv2")(mask(maps))
        maps = local_response_norm(relu(pool(maps)))
        maps = Conv(wide, 3, padding=1, name="conv3")(mask(maps))
        maps = sow_feature_map(self, relu(maps))
        maps = Conv(wide, 3, padding=1, groups=2, name="conv4")(mask(maps))
        maps = sow_feature_map(self, relu(maps))
        maps = Conv(middle, 3, padding=1, groups=2, name="conv5")(mask(maps))
        return sow_feature_map(self, relu(maps if self.whole_image else pool(maps)))


class AlexNetTrunk(nn.Module):
    """torchvision's AlexNet up to pool5, without groups or local response normalisation."""

    width: float = 1.0
    whole_image: bool = False

    @nn.compact
    def __call__(self, maps: jax.Array, mask: PaddingMask = NO_PADDING) -> jax.Array:
        channels = [scale_channels(count, self.width) for count in (64, 192, 384, 256, 256)]
        pool = partial(max_pool, size=3, padding=(1, 1) if self.whole_image else (0, 0))
        maps = Conv(channels[0], 11, 4, 5 if self.whole_image else 2, name="conv1")(maps)
        maps = Conv(channels[1], 5, padding=2, name="conv2")(mask(relu(pool(maps))))
        maps = Conv(channels[2], 3, padding=1, name="conv3")(mask(relu(pool(maps))))
        maps = sow_feature_map(self, relu(maps))
        maps = Conv(channels[3], 3, padding=1, name="conv4")(mask(maps))
        maps = sow_feature_map(self, relu(maps))
        maps = Conv(channels[4], 3, padding=1, name="conv5")(mask(maps))
        return sow_feature_map(self, relu(maps if self.whole_image else pool(maps)))


class _AlexNetVariant(SequentialNetwork):
    early_layers = ("conv1",)
    roi_grid = 6
    conv_channels: ClassVar[tuple[int, ...]]
    onnx_operators: ClassVar[str]
    """Shapes do not suffice: bvlc_alexnet has CaffeNet's, but normalises before pooling."""

    @property
    def levels(self) -> tuple[FeatureLevel, ...]:
        return tuple(
            FeatureLevel(16, self.scale_channels(count)) for count in self.conv_channels[2:]
        )

    def get_crop_size(self, map_side: int) -> int:
        return super().get_crop_size(map_side) + 35  # the unpadded layers lose a border

    def get_max_activation_size(self, crop_size: int) -> int:
        return self.scale_channels(self.conv_channels[0]) * (crop_size // 4) ** 2

    def import_onnx_graph(self, graph: Any) -> ImportedWeights | None:
        if not " ".join(list_onnx_operators(graph)).startswith(self.onnx_operators):
            return None
        return self.convert_layers(list_onnx_layers(graph, "Conv"), list_onnx_layers(graph, "Gemm"))


class CaffeNet(_AlexNetVariant):
    """Caffe's reference ImageNet model."""

    conv_channels = (96, 256, 384, 384, 256)
    onnx_operators = "Conv MaxPool LRN Conv MaxPool LRN Conv Conv Conv MaxPool Gemm Gemm"
    min_crop_size = 39
    receptive_field = ReceptiveField(-64, 195)

    @property
    @override
    def trunk(self) -> nn.Module:
        return CaffeNetTrunk(self.width, parent=None)

    @override
    def get_initial_moments(
        self, path: tuple[str, ...], shape: tuple[int, ...]
    ) -> tuple[float, float]:
        if (self.width, self.pixel_std) != (1, (1, 1, 1)):
            return super().get_initial_moments(path, shape)
        # Caffe's published values, which suit only this width and this scale of input.
        layer, parameter = path
        if parameter == "bias":
            return (0 if layer in ("conv1", "conv3") else 1), 0
        return 0, (0.005 if layer.startswith("fc") else 0.01)

    @override
    def import_onnx_graph(self, graph: Any) -> ImportedWeights | None:
        if not (weights := super().import_onnx_graph(graph)):
            return None
        conv1 = weights.params["conv1"]
        conv1["kernel"] = conv1["kernel"][:, :, ::-1]  # Caffe reads BGR
        return weights._replace(mean=CAFFE_MEAN, std=(1.0, 1.0, 1.0))


class AlexNet(_AlexNetVariant):
    """torchvision's AlexNet."""

    conv_channels = (64, 192, 384, 256, 256)
    onnx_operators = "Conv MaxPool Conv MaxPool Conv Conv Conv MaxPool Gemm Gemm"
    min_crop_size = 63
    receptive_field = ReceptiveField(-66, 195)

    @property
    @override
    def trunk(self) -> nn.Module:
        return AlexNetTrunk(self.width, parent=None)

    @property
    @override
    def dense_layers(self) -> DenseLayers:
        return super().dense_layers.clone(drop_inputs=True)

    @override
    def import_state_dict(self, tensors: StateDict) -> ImportedWeights | None:
        return self.convert_torchvision_layers(tensors, len(self.conv_channels))
