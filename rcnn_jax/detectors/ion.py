"""ION (Bell, Zitnick, Bala and Girshick, 2016): Fast R-CNN on skip pooling and recurrent context.

It may add a ``segmentation`` head, which only training uses, and an ``rpn``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.components.classifier import init_affine_head
from rcnn_jax.detectors.components.refinement import concatenate_rows
from rcnn_jax.detectors.components.roi_features import FeatureMaps, RoIFeatureExtractor
from rcnn_jax.detectors.components.rpn import RPN, RPNSettings
from rcnn_jax.detectors.components.sampling import SampledRoIs, SamplingSettings, require_regions
from rcnn_jax.detectors.components.skip_pooling import SkipSettings
from rcnn_jax.detectors.fast import FastSettings
from rcnn_jax.errors import InputError, require_positive
from rcnn_jax.linear import Affine
from rcnn_jax.nets import Backbone
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Example, Regions, Tree

RPN_22 = RPNSettings(
    sizes=(64, 90.5, 128, 181, 256, 362, 512),
    squares=(32,),
    train_counts=(12_000, 1000),
    test_counts=(12_000, 2000),
)
"""Seven anchor sizes at three ratios and one small square, as in the authors' COCO entry."""

SEGMENTATION_STRIDE = 4
"""The segmentation loss is evaluated at one pixel in each square of this side."""
CALIBRATION_BATCH_COUNT, CALIBRATION_REGIONS_PER_IMAGE = 8, 64


@stored_as("IONSettings", "segmentation_weight rpn trained_proposals")
@dataclass(frozen=True)
class IONSettings(FastSettings):
    """The Inside-Outside Net. The defaults are the paper's for VOC."""

    method: ClassVar[str] = "ion"
    prefers_tuned_backbone: ClassVar[bool] = True

    network: SkipSettings = SkipSettings()
    sampling: SamplingSettings = SamplingSettings(128)
    segmentation_weight: float | None = 1.0
    """The weight of the segmentation loss on images that have masks. None omits that loss."""
    rpn: RPNSettings | None = None
    """An optional RPN, whose proposals are added to the given ones."""
    trained_proposals: int | None = None
    """If set, training uses only this many of an image's given proposals, best first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "segmentation_weight", "trained_proposals")
        if self.segmentation_weight and not self.network.irnn_units:
            raise InputError("segmentation_weight must be None if network.irnn_units is None")

    @property
    def uses_pixel_labels(self) -> bool:
        """Whether it has a segmentation loss."""
        return bool(self.segmentation_weight)

    def init_heads(self, network: RoIFeatureExtractor, key: jax.Array, num_classes: int) -> Tree:
        """Return the random parameters of the box head, and any segmentation head and RPN."""
        rpn_key, box_key = jax.random.split(key)
        heads = super().init_heads(network, box_key, num_classes)
        if self.segmentation_weight and (unit_count := self.network.irnn_units):
            heads["segmentation"] = init_affine_head(key, unit_count, num_classes + 1, std=0)
        return heads | ({"rpn": RPN(network, self.rpn).init(rpn_key)} if self.rpn else {})

    def compute_roi_losses(
        self,
        network: RoIFeatureExtractor,
        params: Tree,
        maps: FeatureMaps,
        example: Example,
        key: jax.Array,
    ) -> tuple[dict[str, jax.Array], SampledRoIs]:
        """Add the ``segmentation`` term and any RPN's terms to Fast R-CNN's."""
        rpn_key, box_key = jax.random.split(key)
        regions = _truncate_regions(require_regions(example.regions), self.trained_proposals)
        if rpn := self.rpn and RPN(network, self.rpn):
            proposals, _ = rpn.propose(params["rpn"], maps, rpn.settings.train_counts)
            regions = concatenate_rows(regions, proposals)
        example = example._replace(regions=regions)
        losses, rois = super().compute_roi_losses(network, params, maps, example, box_key)
        if self.segmentation_weight and example.pixel_labels is not None:
            context, stride = maps.maps[-1], network.strides[-1]
            logits = Affine(**params["segmentation"])(jax.lax.collapse(context, 0, 2))
            logits = logits.reshape(*context.shape[:2], -1)
            frame_shape = network.compute_frame_shape(maps.extent, stride)
            loss = compute_segmentation_loss(logits, example.pixel_labels, stride, frame_shape)
            losses["segmentation"] = self.segmentation_weight * loss
        if rpn:
            losses |= rpn.compute_losses(params["rpn"], maps, example.truth, rpn_key)
        return losses, rois

    def calibrate(
        self, backbone: Backbone, params: Tree, load_batch: Callable[[int], Example]
    ) -> Tree:
        """Scale the ``inside`` layer by the mean norm of conv5's RoIs in the first batches."""
        calibrate_scale, results = (
            jax.jit(self.network.make_extractor(backbone).calibrate_scale),
            [],
        )
        for batch in map(load_batch, range(CALIBRATION_BATCH_COUNT)):
            regions = jax.tree.map(
                lambda rows: rows[:, :CALIBRATION_REGIONS_PER_IMAGE], batch.regions
            )
            results.append(calibrate_scale(params, batch.canvas, regions))
        return {"inside": jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *results)}


def ion(backbone: Backbone, settings: IONSettings, *, num_classes: int) -> Detector:
    """Build ION as ``(init, loss, predict)``. Its examples need their ``regions``."""
    return settings.build(backbone, num_classes=num_classes)


def compute_segmentation_loss(
    logits: jax.Array, labels: Array, stride: int, frame_shape: Array
) -> jax.Array:
    """Compute the mean cross-entropy of bilinearly upsampled logits, or 0 if no pixel is labelled.

    Args:
        logits: ``[h, w, K + 1]``, with the background last.
        labels: ``[H, W]``, each pixel's class, or -1 where it is unknown.
        stride: of ``logits``, in pixels.
        frame_shape: ``[2]``, the height and width of ``logits`` without padding.
    """
    offset = SEGMENTATION_STRIDE // 2
    labels = labels[offset::SEGMENTATION_STRIDE, offset::SEGMENTATION_STRIDE].astype(jnp.int32)

    def compute_weights(axis: int) -> jax.Array:
        pixels = offset + SEGMENTATION_STRIDE * jnp.arange(labels.shape[axis])
        positions = jnp.clip((pixels + 0.5) / stride - 0.5, 0, frame_shape[axis] - 1)
        return jax.nn.relu(1 - jnp.abs(positions[:, None] - jnp.arange(logits.shape[axis])))

    row_weights, column_weights = compute_weights(0), compute_weights(1)
    upsampled = jnp.einsum(
        "yh,hwk,xw->yxk", row_weights, logits, column_weights, precision="highest"
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(upsampled, labels.clip(0))
    return jnp.where(labels >= 0, losses, 0).sum() / jnp.maximum((labels >= 0).sum(), 1)


def _truncate_regions(regions: Regions, count: int | None) -> Regions:
    return Regions(regions.boxes[:count], regions.valid[:count])
