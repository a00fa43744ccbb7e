"""The base class of the detectors that run their backbone once on the whole image."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, Self, final

import jax

from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.components.roi_features import (
    IMAGE_AXIS,
    FeatureMaps,
    MapSettings,
    RoIFeatureExtractor,
)
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.errors import InputError
from rcnn_jax.nets import Backbone
from rcnn_jax.nets.layers import truncate_dense
from rcnn_jax.structs import Array, BackboneOutput, Canvas, Detections, Example, Regions, Tree


class SharedMapSpec(DetectorSpec):
    """A detector on a shared feature map, defined by three methods that each handle one image.

    A subclass is a frozen dataclass with the fields ``image`` and ``network``.
    """

    image: ImageSettings = ImageSettings()
    """How images are scaled."""
    network: MapSettings = MapSettings()
    """How feature maps are computed, and how regions are pooled from them."""

    @abstractmethod
    def init_heads(self, network: RoIFeatureExtractor, key: jax.Array, num_classes: int) -> Tree:
        """Return the heads' random parameters, as a dictionary by the name of each head."""

    @abstractmethod
    def compute_losses(
        self,
        network: RoIFeatureExtractor,
        params: Tree,
        maps: FeatureMaps,
        example: Example,
        key: jax.Array,
    ) -> dict[str, jax.Array]:
        """Compute one image's scalar loss terms by name. Training minimises their sum."""

    @abstractmethod
    def predict_image(
        self, network: RoIFeatureExtractor, params: Tree, maps: FeatureMaps, regions: Regions | None
    ) -> Detections:
        """Detect in one image, given its feature maps and any proposals."""

    @final
    def build(self, backbone: Backbone, *, num_classes: int) -> Detector:
        """Build ``(init, loss, predict)`` from the three methods above."""
        network = self.make_network(backbone)

        def init(key: jax.Array) -> Tree:
            network_key, heads_key = jax.random.split(key)
            return network.init(network_key) | self.init_heads(network, heads_key, num_classes)

        def loss(params: Tree, batch: Example, keys: jax.Array) -> dict[str, Array]:
            maps = network.compute_batch_maps(params, batch.canvas, keys)
            compute_losses = partial(self.compute_losses, network, params)
            return dict(jax.vmap(compute_losses, axis_name=IMAGE_AXIS)(maps, batch, keys))

        def predict(
            params: Tree, canvas: Canvas | BackboneOutput, regions: Regions | None = None
        ) -> Detections:
            maps = network.compute_image_maps(params, canvas, flip=self.refine.flip)
            return self.predict_image(network, params, maps, regions)

        return Detector(init, loss, predict)

    def make_network(self, backbone: Backbone) -> RoIFeatureExtractor:
        """Make the network that ``self.network`` describes."""
        return self.network.make_extractor(backbone)

    def init_network(self, backbone: Backbone, pretrained: Tree, key: jax.Array) -> Tree:
        """Return the ``pretrained`` parameters, with random ones for the layers that it lacks."""
        network = self.make_network(backbone)
        extra_params = jax.jit(network.init_extra_params)(key)
        return network.convert_pretrained_params(pretrained) | extra_params

    def get_feature_sizes(self, backbone: Backbone) -> dict[str, int]:
        """Return the sizes of ``pool5``, ``fc6`` and ``fc7``."""
        return self.make_network(backbone).feature_sizes

    def get_network_key(self) -> tuple[Any, ...]:
        """Return the image scales and the network's settings."""
        return self.image, self.network, self.region_side

    def truncate_dense_layers(self, params: Tree, ranks: tuple[int, int]) -> tuple[Self, Tree]:
        """Return the settings and ``params`` with fc6 and fc7 as truncated SVDs of ``ranks``."""
        if self.network.ranks:
            raise InputError(f"fc6 and fc7 are already truncated, to ranks {self.network.ranks}")
        settings = self.replace(network=replace(self.network, ranks=ranks))
        return settings, params | {"dense": jax.device_get(truncate_dense(params["dense"], ranks))}

    def adapt_to_backbone(self, backbone: Backbone) -> Self:
        """Drop an unsupported pyramid, and use the grid that the backbone's own fc6 reads."""
        network, image = self.network, self.image
        network = network if backbone.supports_pyramid else replace(network, pyramid=None)
        network = replace(network, grid=None) if backbone.has_dense else network
        if image.multiple % backbone.multiple:
            image = replace(image, multiple=backbone.multiple)
        return self.replace(network=network, image=image)
