"""Faster R-CNN (Ren, He, Girshick and Sun, 2015): Fast R-CNN on the boxes of its own ``rpn``."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.detectors.base import Detector
from rcnn_jax.detectors.components.refinement import Candidates, refine_candidates
from rcnn_jax.detectors.components.roi_features import FeatureMaps, RoIFeatureExtractor
from rcnn_jax.detectors.components.rpn import RPN, RPNSettings
from rcnn_jax.detectors.components.sampling import SampledRoIs, SamplingSettings
from rcnn_jax.detectors.fast import FastSettings, grow_capacity
from rcnn_jax.detectors.spec import ObjectStatistics
from rcnn_jax.nets import Backbone
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Detections, Example, Regions, Tree

MIN_ANCHOR_SIDE = 16
"""In pixels. Smaller anchors would leave gaps between the feature map's cells."""


@stored_as("FasterSettings", "rpn second_look")
@dataclass(frozen=True)
class FasterSettings(FastSettings):
    """Faster R-CNN. The defaults are the authors' approximate joint training."""

    method: ClassVar[str] = "faster"
    needs_proposals: ClassVar[bool] = False

    sampling: SamplingSettings = SamplingSettings(128, background_iou=(0.0, 0.5))
    """Which RoIs a step trains on."""
    rpn: RPNSettings = RPNSettings()
    """The region proposal network."""
    second_look: bool = False
    """Whether the box head runs again on each regressed box. A score is then the mean of both
    passes, times the square root of the proposal's objectness."""

    def init_heads(self, network: RoIFeatureExtractor, key: jax.Array, num_classes: int) -> Tree:
        """Return the random parameters of the RPN and the box head."""
        rpn_key, box_key = jax.random.split(key)
        rpn_params = RPN(network, self.rpn).init(rpn_key)
        return {"rpn": rpn_params, **super().init_heads(network, box_key, num_classes)}

    def compute_roi_losses(
        self,
        network: RoIFeatureExtractor,
        params: Tree,
        maps: FeatureMaps,
        example: Example,
        key: jax.Array,
    ) -> tuple[dict[str, jax.Array], SampledRoIs]:
        """Compute the RPN's two loss terms, and the box head's on the RPN's proposals."""
        rpn, (rpn_key, box_key) = RPN(network, self.rpn), jax.random.split(key)
        proposals, _ = rpn.propose(params["rpn"], maps, self.rpn.train_counts)
        example = example._replace(regions=proposals)
        losses, rois = super().compute_roi_losses(network, params, maps, example, box_key)
        return rpn.compute_losses(params["rpn"], maps, example.truth, rpn_key) | losses, rois

    def predict_image(
        self, network: RoIFeatureExtractor, params: Tree, maps: FeatureMaps, regions: Regions | None
    ) -> Detections:
        """Detect among the RPN's proposals, or among ``regions`` if they are given."""
        rpn, objectness = RPN(network, self.rpn), None
        if regions is None:
            regions, objectness = rpn.propose(params["rpn"], maps, self.rpn.test_counts)

        def run_heads(regions: Regions, mirrored: bool) -> Candidates:
            run_box_head = partial(
                self.run_box_head, network, params, maps.select_orientation(mirrored)
            )
            first = run_box_head(regions.boxes)
            if not self.second_look:
                return first
            second = run_box_head(first.select_best_boxes())
            return second._replace(scores=(first.scores + second.scores) / 2)

        candidates, valid, indices = refine_candidates(self.refine, run_heads, regions, maps.extent)
        if objectness is not None and (self.second_look or self.box_refiner):
            # A refiner predicts the box's quality, which objectness also approximates.
            weights = jnp.sqrt(objectness) ** (0.5 if self.box_refiner else 1)
            candidates = candidates._replace(scores=candidates.scores * weights[indices, None])
        return self.finish_detections(network, params, maps, candidates, valid)

    def adapt_to_backbone(self, backbone: Backbone) -> Self:
        """Also give the RPN the counts of a single feature map, if the pyramid is dropped."""
        settings = super().adapt_to_backbone(backbone)
        if settings.network.pyramid == self.network.pyramid:
            return settings
        rpn = replace(
            self.rpn, offset=RPNSettings.offset, train_counts=(2000, 500), test_counts=(2000, 300)
        )
        return settings.replace(rpn=rpn)

    def adapt_to_objects(self, objects: ObjectStatistics) -> Self:
        """Also fit the anchors and the proposal counts to the objects."""
        settings = super().adapt_to_objects(objects)
        sample_count = max(self.rpn.sampling.count, settings.sampling.count)
        rpn = replace(
            _fit_anchors(self.rpn, objects.sizes, keep_sizes=bool(self.network.pyramid)),
            sampling=replace(self.rpn.sampling, count=sample_count),
            train_counts=_grow_counts(self.rpn.train_counts, int(np.median(objects.counts))),
            test_counts=_grow_counts(self.rpn.test_counts, int(objects.counts.max())),
        )
        return settings.replace(rpn=rpn)

    def describe_settings(self) -> list[str]:
        """Describe the anchors and the detection limit."""
        sizes, ratios = (
            ", ".join(f"{value:g}" for value in values)
            for values in (self.rpn.sizes, self.rpn.ratios)
        )
        return [
            f"anchor sizes {sizes} px, aspect ratios {ratios}",
            f"up to {self.max_detections} detections per image",
        ]


def faster_rcnn(backbone: Backbone, settings: FasterSettings, *, num_classes: int) -> Detector:
    """Build Faster R-CNN as ``(init, loss, predict)``. ``predict`` needs no regions."""
    return settings.build(backbone, num_classes=num_classes)


def _fit_anchors(rpn: RPNSettings, object_sizes: np.ndarray, *, keep_sizes: bool) -> RPNSettings:
    """Take aspect ratios from the objects' quantiles, and sizes about an octave apart."""
    widths, heights = object_sizes.T
    ratios = np.quantile(heights / widths, [0.1, 0.5, 0.9])
    if rpn.loss == "dense" and ratios[2] < 8 * ratios[0]:
        ratios = ratios[1:2]  # That loss does not need an anchor with a high IoU.
    rpn = replace(rpn, ratios=tuple(np.unique(ratios.round(2).clip(0.01)).tolist()))
    if not keep_sizes:
        low, high = np.quantile(np.sqrt(widths * heights), [0.05, 0.9]).clip(MIN_ANCHOR_SIDE)
        sizes = np.geomspace(low, high, 1 + max(2, round(math.log2(high / low))))
        rpn = replace(rpn, sizes=tuple(np.unique(sizes.round()).tolist()))
    return replace(rpn, min_side=min(rpn.min_side, 2))


def _grow_counts(counts: tuple[int, int], object_count: int) -> tuple[int, int]:
    """Scale the counts before and after NMS, to leave three proposals per object."""
    post_nms_count = grow_capacity(counts[1], 3 * object_count)
    return counts[0] * post_nms_count // counts[1], post_nms_count
