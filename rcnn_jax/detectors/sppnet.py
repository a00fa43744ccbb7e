"""SPPnet (He, Zhang, Ren and Sun, 2014): R-CNN's heads on a spatial pyramid over a shared map."""

from dataclasses import dataclass
from typing import ClassVar

import jax

from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.components.classifier import init_affine_head
from rcnn_jax.detectors.components.roi_features import FeatureMaps, MapSettings, RoIFeatureExtractor
from rcnn_jax.detectors.components.sampling import (
    SamplingSettings,
    compute_cross_entropy,
    require_regions,
    sample_roi_features,
)
from rcnn_jax.detectors.shared_map import SharedMapSpec
from rcnn_jax.detectors.svm_heads import HeadSettings
from rcnn_jax.errors import InputError
from rcnn_jax.linear import Affine
from rcnn_jax.nets import Backbone
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Detections, Example, Regions, Tree


@stored_as("SPPSettings", "image network sampling region_side")
@dataclass(frozen=True)
class SPPSettings(HeadSettings, SharedMapSpec):
    """SPPnet. The defaults are the paper's, at one scale."""

    method: ClassVar[str] = "sppnet"

    image: ImageSettings = ImageSettings((688,), 2000)
    """How images are scaled."""
    network: MapSettings = MapSettings(coarser_grids=(3, 2, 1))
    """How the feature map is computed, and the grids of the spatial pyramid."""
    sampling: SamplingSettings = SamplingSettings()
    """Which RoIs a fine-tuning step trains on."""
    region_side: int = 224
    """With several scales, a region uses the one that brings its area nearest to this square's."""

    @property
    def predicts_in_chunks(self) -> bool:
        """True, unless a subclass changes ``predict_image``, which chunking would bypass."""
        return type(self).predict_image is SPPSettings.predict_image

    def init_heads(self, network: RoIFeatureExtractor, key: jax.Array, num_classes: int) -> Tree:
        """Return the random parameters of the softmax that fine-tuning trains."""
        return {"softmax": init_affine_head(key, network.feature_sizes["fc7"], num_classes + 1)}

    def compute_losses(
        self,
        network: RoIFeatureExtractor,
        params: Tree,
        maps: FeatureMaps,
        example: Example,
        key: jax.Array,
    ) -> dict[str, jax.Array]:
        """Compute one image's ``class`` term."""
        rois, features = sample_roi_features(self.sampling, network, params, maps, example, key)
        logits = Affine(**params["softmax"])(features["fc7"])
        return {"class": compute_cross_entropy(logits, rois, example.truth)}

    def predict_image(
        self, network: RoIFeatureExtractor, params: Tree, maps: FeatureMaps, regions: Regions | None
    ) -> Detections:
        """Detect with the best heads that ``params`` has."""

        def compute_features(boxes: Array, mirrored: bool) -> dict[str, jax.Array]:
            return network.compute_features(params, maps.select_orientation(mirrored), boxes)

        return self._predict_with_best_variant(
            compute_features, network.backbone, params, require_regions(regions), maps.extent
        )

    def get_head_layers(self, backbone: Backbone) -> dict[str, str]:
        """Return the layers that the heads read. The softmax always reads fc7."""
        return super().get_head_layers(backbone) | {"softmax": "fc7"}

    def get_loss_key(self, backbone: Backbone, params: Tree) -> list[Tree]:
        """Return the sampling settings."""
        return [self.sampling]

    def check_untuned(self, backbone: Backbone) -> None:
        """Raise an ``InputError`` if a head would read dense layers that are still random."""
        layers = self.get_head_layers(backbone)
        if not backbone.has_dense and {layers["svm"], layers["bbox"]} != {"pool5"}:
            raise InputError(
                f"steps must be >= 1: on {backbone.name}, fc6 and fc7 are random until they are "
                "trained. Without fine-tuning, set svm_layer and bbox_layer to 'pool5'"
            )


def sppnet(backbone: Backbone, settings: SPPSettings, *, num_classes: int) -> Detector:
    """Build SPPnet as ``(init, loss, predict)``. Its examples need their ``regions``."""
    return settings.build(backbone, num_classes=num_classes)
