"""ION's RoI features: skip pooling from several layers, and context features from IRNNs.

It adds the parameters ``inside``, for skip pooling, and optionally ``outside``, for the IRNNs.
"""

import math
from dataclasses import dataclass
from typing import override

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.detectors.components.roi_features import FeatureMaps, MapSettings, RoIFeatureExtractor
from rcnn_jax.errors import InputError, require_positive
from rcnn_jax.nets import Backbone, FeatureLevel
from rcnn_jax.nets.frames import mask_padding
from rcnn_jax.nets.initializers import init_module_params
from rcnn_jax.nets.irnn import StackedIRNN
from rcnn_jax.nets.precision import get_activation_dtype, matmul
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, BackboneOutput, Canvas, Tree

SKIP_LEVEL_COUNT = 3
NORM_EPSILON = 1e-6
"""Keeps the gradient finite where a region pools only zeros."""


@stored_as("SkipSettings", "normalise irnn_units irnn_matrices")
@dataclass(frozen=True)
class SkipSettings(MapSettings):
    """How ION computes RoI features from an image. The defaults are the paper's.

    The pooled layers are projected to ``channels``, or to conv5's channels if
    the backbone has its own fc6.
    """

    dropout: bool = False
    normalise: bool = True
    """Divide each layer's features of a region by their norm, and learn a scale for them."""
    irnn_units: int | None = 512
    """The hidden size of the IRNNs. None omits the context features."""
    irnn_matrices: bool = True
    """Learn the hidden-to-hidden matrices. Otherwise they are fixed to the identity."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "irnn_units")
        if self.pyramid or self.neck:
            raise InputError(
                "pyramid and neck must be None with skip pooling; "
                f"got pyramid={self.pyramid}, neck={self.neck}"
            )

    def make_extractor(self, backbone: Backbone) -> "SkipPoolingExtractor":
        """Create the extractor that applies these settings to ``backbone``."""
        return SkipPoolingExtractor(backbone, self)


@dataclass(frozen=True)
class SkipPoolingExtractor(RoIFeatureExtractor):
    """Its feature maps are the backbone's last three levels, conv3 to conv5, and the context."""

    settings: SkipSettings

    @property
    @override
    def strides(self) -> tuple[int, ...]:
        """The strides of the backbone's pooled layers."""
        return tuple(level.stride for level in self._levels)

    @property
    @override
    def channels(self) -> int:
        """The channel count after the 1 x 1 convolution that combines the layers."""
        return self._levels[-1].channels if self.backbone.has_dense else self.settings.channels

    @property
    @override
    def rpn_levels(self) -> dict[int, tuple[int, int]]:
        """The last layer at the backbone's stride, which an RPN reads."""
        indices = (i for i, stride in enumerate(self.strides) if stride == self.backbone.stride)
        index = max(indices, default=0)
        return {index: self._levels[index]}

    @override
    def init_extra_params(self, key: jax.Array) -> Tree:
        """Create random parameters for the dense layers, ``inside`` and any ``outside``."""
        dense_key, inside_key, outside_key = jax.random.split(key, 3)
        params, conv5_channels = super().init_extra_params(dense_key), self._levels[-1].channels
        total_channels = sum(self._layer_channels)
        kernel = jax.nn.initializers.xavier_normal()(inside_key, (total_channels, self.channels))
        params["inside"] = {"kernel": kernel, "bias": jnp.zeros(self.channels)}
        if self.settings.normalise:  # suits features of magnitude 1, until calibrate_scale
            params["inside"]["scale"] = jnp.full(
                total_channels, math.sqrt(conv5_channels) * self.grids[0]
            )
        if self.settings.irnn_units:
            inputs = jnp.zeros((1, 1, 1, conv5_channels)), jnp.ones((1, 2), int)
            params["outside"] = init_module_params(outside_key, self._irnn, *inputs, gain=0.25)
        return params

    def calibrate_scale(self, params: Tree, images: Canvas | BackboneOutput, regions: Tree) -> Tree:
        """Return ``params["inside"]`` with its scale set to conv5's mean norm in ``regions``.

        A pretrained fc6 expects inputs of that norm. ``images`` and ``regions`` are batches.
        """
        if not self.settings.normalise:
            return params["inside"]
        conv5_index = len(self.strides) - 1

        def compute_conv5_norms(feature_maps: FeatureMaps, boxes: Array) -> jax.Array:
            return _compute_norms(self._pool_layer(feature_maps, conv5_index, boxes))

        norms = jax.vmap(compute_conv5_norms)(
            self.compute_batch_maps(params, images), regions.boxes
        )
        mean = jnp.where(regions.valid, norms, 0).sum() / regions.valid.sum()
        scale = params["inside"]["scale"]
        return params["inside"] | {"scale": jnp.where(mean > 0, mean, scale)}

    @override
    def compute_batch_maps(
        self, params: Tree, images: Canvas | BackboneOutput, keys: jax.Array | None = None
    ) -> FeatureMaps:
        """Compute the backbone's feature maps, followed by any IRNN context map."""
        feature_maps = super().compute_batch_maps(params, images, keys)
        if not self.settings.irnn_units:
            return feature_maps
        frame_shapes = self.compute_frame_shape(feature_maps.extent, self.strides[-1])
        context: Tree = self._irnn.apply(
            {"params": params["outside"]}, feature_maps.maps[-1], frame_shapes
        )
        return feature_maps._replace(
            maps=[
                *feature_maps.maps,
                mask_padding(context.astype(get_activation_dtype()), frame_shapes),
            ]
        )

    def compute_dense_inputs(
        self, params: Tree, feature_maps: FeatureMaps, boxes: Array
    ) -> jax.Array:
        """Compute the 1 x 1 convolution of the concatenated layers as a sum, which copies none."""
        inside = params["inside"]
        kernel = inside["kernel"] * inside.get("scale", jnp.ones(1))[:, None]
        total = inside["bias"]
        for index, rows in enumerate(jnp.split(kernel, np.cumsum(self._layer_channels)[:-1])):
            pooled = self._pool_layer(feature_maps, index, boxes)
            term = matmul(jax.lax.collapse(pooled, 0, 2), rows).reshape(*pooled.shape[:2], -1)
            total += (
                term / _compute_norms(pooled)[:, None, None] if self.settings.normalise else term
            )
        return jax.nn.relu(total)

    def _pool_layer(self, feature_maps: FeatureMaps, index: int, boxes: Array) -> jax.Array:
        stride = (*self.strides, self.strides[-1])[index]
        return self.pool_rois(
            FeatureMaps([feature_maps.maps[index]], feature_maps.extent),
            boxes,
            self.grids,
            (stride,),
        )

    @property
    def _layer_channels(self) -> list[int]:
        units = self.settings.irnn_units
        return [level.channels for level in self._levels] + ([units] if units else [])

    @property
    def _levels(self) -> tuple[FeatureLevel, ...]:
        return self.backbone.levels[-SKIP_LEVEL_COUNT:]

    @property
    def _irnn(self) -> StackedIRNN:
        return StackedIRNN(self.settings.irnn_units or 0, self.settings.irnn_matrices, parent=None)


def _compute_norms(pooled: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(pooled.astype(jnp.float32)).sum(axis=(1, 2)) + NORM_EPSILON)
