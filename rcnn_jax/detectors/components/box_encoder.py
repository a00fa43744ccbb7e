"""Class-agnostic features of the window around a box, for the box refiner and fine mask heads."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rcnn_jax.detectors.components.roi_features import FeatureMaps, RoIFeatureExtractor
from rcnn_jax.errors import InputError, require_positive
from rcnn_jax.nets.initializers import init_module_params
from rcnn_jax.nets.layers import Conv
from rcnn_jax.nets.localisation import WindowEncoder
from rcnn_jax.nets.precision import materialize_array
from rcnn_jax.ops.boxes import from_centre_size, to_centre_size
from rcnn_jax.ops.resampling import resample_windows
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Tree

MIN_BOX_SIDE = 4
"""In pixels. A smaller box gets the window of a box of this side."""


@stored_as("BoxEncoderSettings", "grid channels depth context train_count")
@dataclass(frozen=True)
class BoxEncoderSettings:
    """A small convolutional network on the window around a box."""

    grid: int = 14
    """The side of the resampled window, in cells."""
    channels: int = 32
    """The channels of each convolution."""
    depth: int = 3
    """The number of residual 3 x 3 convolutions."""
    context: float = 1.5
    """The window's width and height over the box's."""
    train_count: int = 6
    """The number of boxes that each training image contributes."""

    def __post_init__(self) -> None:
        require_positive(self, "grid", "channels", "depth", "train_count")
        if not self.context > 1:
            raise InputError(f"{type(self).__name__}: context must be above 1; got {self.context}")


@dataclass(frozen=True)
class BoxEncoder:
    """The encoder as pure functions of one image's feature maps. Its parameters suit any grid."""

    network: RoIFeatureExtractor
    settings: BoxEncoderSettings

    def init(self, key: jax.Array) -> Tree:
        """Return the random parameters."""
        projection_key, encoder_key = jax.random.split(key)
        cell = jnp.zeros((1, 1, 1, self.network.finest_level[1].channels))
        features, extras = (
            jnp.zeros((1, self.settings.grid, self.settings.grid, channels))
            for channels in (self.settings.channels, 1 + self.network.pixel_block_size)
        )
        return {
            "projection": init_module_params(projection_key, self._projection, cell),
            "encoder": init_module_params(encoder_key, self._encoder, features, extras),
        }

    def make_windows(self, boxes: Array) -> jax.Array:
        """Enlarge ``boxes [N, 4]`` by the context. The result has no gradient."""
        centres, sizes = to_centre_size(jax.lax.stop_gradient(boxes))
        return from_centre_size(centres, jnp.maximum(sizes, MIN_BOX_SIDE) * self.settings.context)

    def encode_windows(self, params: Tree, maps: FeatureMaps, boxes: Array) -> jax.Array:
        """Compute the features ``[N, grid, grid, channels]`` of the window around each box."""
        index, (stride, _) = self.network.finest_level
        level: Tree = self._projection.apply(
            {"params": params["projection"]}, maps.maps[index][None]
        )
        windows, side = self.make_windows(boxes), self.settings.grid
        features, coverage = resample_windows(
            level[0], windows, shape=(side, side), extent=maps.extent, stride=stride
        )
        coverage = coverage[..., None].astype(features.dtype)
        extras = jnp.concatenate([coverage, self.network.crop_pixels(maps, windows, side)], axis=-1)
        inputs = materialize_array(features * coverage), extras
        encoded: Tree = self._encoder.apply({"params": params["encoder"]}, *inputs)
        return encoded

    def pool_boxes(self, params: Tree, maps: FeatureMaps, boxes: Array, side: int) -> jax.Array:
        """Compute ``[N, side, side, C]`` within ``boxes``: resized features, and any pixels."""
        grid, context = self.settings.grid, self.settings.context
        features = jax.image.scale_and_translate(
            self.encode_windows(params, maps, boxes),
            (len(boxes), side, side, self.settings.channels),
            spatial_dims=(1, 2),
            scale=jnp.full(2, side * context / grid),
            translation=jnp.full(2, side * (1 - context) / 2),
            method="linear",
        )
        pixels = self.network.crop_pixels(maps, boxes, side)
        return materialize_array(jnp.concatenate([features.astype(pixels.dtype), pixels], axis=-1))

    @property
    def _projection(self) -> Conv:
        return Conv(self.settings.channels, 1, parent=None)

    @property
    def _encoder(self) -> WindowEncoder:
        settings = self.settings
        return WindowEncoder(settings.channels, settings.depth, settings.context, parent=None)
