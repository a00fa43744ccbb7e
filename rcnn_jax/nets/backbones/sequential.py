"""What the AlexNets and VGG16 share: a stack of convolutions, followed by ``fc6`` and ``fc7``.

ReLU commutes with max pooling, so the trunks apply it afterwards, on a quarter of the values.
A trunk with ``whole_image=True`` computes the feature maps that regions are pooled from. It omits
the last pooling, and pads so that the last map's sides are exactly a sixteenth of the image's.
"""

import math
import re
from dataclasses import replace
from typing import override

import jax
import jax.numpy as jnp

from rcnn_jax.errors import InputError
from rcnn_jax.nets.backbones.builtin import BuiltInNetwork, ImportedWeights, compute_sown_maps
from rcnn_jax.nets.frames import PaddingMask
from rcnn_jax.nets.importers.state_dict import (
    Layer,
    StateDict,
    convert_conv_layer,
    convert_dense_layer,
    get_layer,
)
from rcnn_jax.nets.layers import DenseLayers
from rcnn_jax.structs import Tree

DENSE_FEATURES = 4096


class SequentialNetwork(BuiltInNetwork):
    """A network with its own dense layers. Its ``levels`` are conv3, conv4 and conv5."""

    @property
    @override
    def crop_layers(self) -> tuple[str, ...]:
        return "pool5", "fc6", "fc7"

    @property
    @override
    def dense_layers(self) -> DenseLayers:
        return DenseLayers(self.scale_channels(DENSE_FEATURES), self.dropout, parent=None)

    @override
    def compute_feature_maps(
        self, params: Tree, images: jax.Array, mask_padding: PaddingMask
    ) -> list[jax.Array]:
        return compute_sown_maps(self.trunk.clone(whole_image=True), params, images, mask_padding)

    @override
    def compute_crop_features(
        self, params: Tree, crops: jax.Array, dropout_keys: jax.Array | None
    ) -> dict[str, jax.Array]:
        pool5 = jax.lax.collapse(self.compute_last_map(params, crops).astype(jnp.float32), 1)
        if pool5.shape[1] != (input_count := len(params["fc6"]["kernel"])):
            raise InputError(
                f"crop size {crops.shape[1]} gives fc6 {pool5.shape[1]} inputs, but its kernel "
                f"takes {input_count}; use the crop size that the parameters were created for "
                "(227 for pretrained weights)"
            )
        dense: Tree = self.dense_layers.apply({"params": params}, pool5, dropout_keys)
        return {"pool5": pool5, **dense}

    def convert_torchvision_layers(
        self, tensors: StateDict, conv_count: int
    ) -> ImportedWeights | None:
        """Convert torchvision's or timm's state dict, if it has ``conv_count`` convolutions."""
        conv_layers = _list_numbered_layers(tensors, r"features\.")
        dense_layers = _list_numbered_layers(tensors, r"(?:classifier\.|pre_logits\.fc)")
        if len(conv_layers) != conv_count or len(dense_layers) < 2:
            return None
        return self.convert_layers(conv_layers, dense_layers)

    def convert_layers(
        self, conv_layers: list[Layer], dense_layers: list[Layer]
    ) -> ImportedWeights:
        """Convert the layers, each list in order. Dense layers after ``fc7`` are dropped."""
        fc6, fc7 = dense_layers[:2]
        width = len(fc7[1]) / DENSE_FEATURES
        shapes = replace(self, width=width).get_param_shapes(self.min_crop_size)
        conv_names = sorted(name for name in shapes if name.startswith("conv"))
        params = dict(zip(conv_names, map(convert_conv_layer, conv_layers), strict=True))
        map_side = math.isqrt(fc6[0][0].size // len(conv_layers[-1][1]))
        params |= {"fc6": convert_dense_layer(fc6, map_side), "fc7": convert_dense_layer(fc7)}
        return ImportedWeights(params, width, self.get_crop_size(map_side))


def _list_numbered_layers(tensors: StateDict, prefix_pattern: str) -> list[Layer]:
    matches = (re.fullmatch(rf"({prefix_pattern}\d+)\.bias", key) for key in tensors)
    names = sorted((match[1] for match in matches if match), key=lambda name: (len(name), name))
    return [get_layer(tensors, name) for name in names]
