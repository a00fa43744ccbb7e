"""R-CNN (Girshick, Donahue, Darrell and Malik, 2014): warp each region, then classify it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self, final

import jax

from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.components.classifier import (
    compute_classification_loss,
    get_crop_feature_sizes,
    init_affine_head,
)
from rcnn_jax.detectors.components.crops import CropSettings, compute_crop_features
from rcnn_jax.detectors.components.refinement import mirror_canvas
from rcnn_jax.detectors.svm_heads import HeadSettings
from rcnn_jax.nets import Backbone
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Canvas, Detections, Regions, Tree


@stored_as("RCNNSettings", "crop")
@dataclass(frozen=True)
class RCNNSettings(HeadSettings):
    """The original R-CNN. The defaults are the paper's."""

    method: ClassVar[str] = "rcnn"
    prefers_tuned_backbone: ClassVar[bool] = True

    crop: CropSettings = CropSettings()
    """How regions are warped."""

    def compute_crop_losses(
        self, backbone: Backbone, params: Tree, batch: tuple[Array, Array], keys: jax.Array
    ) -> dict[str, Array]:
        """Compute the fine-tuning loss ``[B]`` of crops ``[B, S, S, 3]`` and labels ``[B]``."""
        layer = self.get_head_layers(backbone)["softmax"]
        return compute_classification_loss(backbone, layer, params, batch, keys)

    @final
    def build(self, backbone: Backbone, *, num_classes: int) -> Detector:
        """Build ``(init, loss, predict)``. ``predict`` uses the best heads that it is given."""
        feature_count = self.get_feature_sizes(backbone)[self.get_head_layers(backbone)["softmax"]]

        def init(key: jax.Array) -> Tree:
            backbone_key, head_key = jax.random.split(key)
            softmax = init_affine_head(head_key, feature_count, num_classes + 1)
            return {"backbone": backbone.init(backbone_key, self.crop.size), "softmax": softmax}

        def predict(params: Tree, canvas: Canvas, regions: Regions) -> Detections:
            def compute_features(boxes: Array, mirrored: bool) -> dict[str, jax.Array]:
                source = mirror_canvas(canvas) if mirrored else canvas
                return compute_crop_features(backbone, self.crop, params, source, boxes)

            return self._predict_with_best_variant(
                compute_features, backbone, params, regions, canvas.extent
            )

        return Detector(init, partial(self.compute_crop_losses, backbone), predict)

    def init_network(self, backbone: Backbone, pretrained: Tree, key: jax.Array) -> Tree:
        """Return the ``pretrained`` backbone, which is R-CNN's whole network."""
        return {"backbone": pretrained}

    def get_feature_sizes(self, backbone: Backbone) -> dict[str, int]:
        """Return the sizes of the backbone's layers for one crop."""
        return get_crop_feature_sizes(backbone, self.crop.size)

    def get_network_key(self) -> tuple[Any, ...]:
        """Return the crop settings."""
        return (self.crop,)

    def get_loss_key(self, backbone: Backbone, params: Tree) -> list[Tree]:
        """Return the layer that the softmax reads."""
        return [self.get_head_layers(backbone)["softmax"]]

    def adapt_to_backbone(self, backbone: Backbone) -> Self:
        """Use the paper's crops and layers if the backbone has its own fc6, which needs them."""
        if not backbone.has_dense:
            return self
        return self.replace(crop=CropSettings(), softmax_layer=None, svm_layer=None)


def rcnn(backbone: Backbone, settings: RCNNSettings, *, num_classes: int) -> Detector:
    """Build R-CNN as ``(init, loss, predict)``. Its batch is crops and their labels."""
    return settings.build(backbone, num_classes=num_classes)
