"""The base class of R-CNN and SPPnet, whose heads are fitted after their network.

Each head is affine, a ``kernel`` and a ``bias``: ``softmax`` from fine-tuning, ``svm``, and
``bbox``, which regresses a box for each class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import chex
import jax

from rcnn_jax.detectors.components.classifier import apply_affine_heads, check_layer
from rcnn_jax.detectors.components.refinement import Candidates, Refinement, refine_candidates
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.errors import require_positive
from rcnn_jax.nets import Backbone
from rcnn_jax.ops import clip_boxes, decode_boxes, postprocess
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Detections, Regions, Tree

VARIANTS = {"softmax": ("softmax",), "svm": ("svm",), "svm_bbox": ("svm", "bbox")}
"""The ways to detect, from worst to best, and the heads that each needs."""

VOTE_OFFSET = 1.5
"""A box's voting weight is its SVM score plus this, as in Gidaris and Komodakis (2015)."""


@stored_as(
    "HeadSettings",
    "softmax_layer svm_layer bbox_layer candidates nms_threshold max_detections refine",
)
@dataclass(frozen=True, kw_only=True)
class HeadSettings(DetectorSpec):
    """The linear heads of R-CNN and SPPnet. The defaults are the papers'."""

    has_svm_heads: ClassVar[bool] = True

    softmax_layer: str | None = None
    """The layer that the softmax reads. None is the last one, which is fc7 in AlexNet."""
    svm_layer: str | None = None
    """The layer that the SVMs read. None is the last one."""
    bbox_layer: str | None = "pool5"
    """The layer that the box regressors read. None is the last one."""
    candidates: int = 100
    """The number of regions that each class keeps in an image, before regression and NMS."""
    nms_threshold: float = 0.3
    """The IoU above which NMS suppresses a box of the same class."""
    max_detections: int = 2000
    """The maximum number of detections in an image. It never applies with 20 classes."""
    refine: Refinement = Refinement()
    """The test-time options of the ``svm_bbox`` variant."""

    def __post_init__(self) -> None:
        require_positive(self, "candidates", "max_detections")

    @property
    def predicts_in_chunks(self) -> bool:
        """True: one pass over the regions serves all variants."""
        return True

    def get_head_layers(self, backbone: Backbone) -> dict[str, str]:
        """Return the layers that ``softmax``, ``svm`` and ``bbox`` read."""
        names = [*self.get_feature_sizes(backbone)]
        layers = {"softmax": self.softmax_layer, "svm": self.svm_layer, "bbox": self.bbox_layer}
        return {head: check_layer(layer or names[-1], names) for head, layer in layers.items()}

    def get_param_shapes(self, backbone: Backbone, num_classes: int) -> Tree:
        """Add the shapes of the heads that later stages fit."""
        sizes, layers = self.get_feature_sizes(backbone), self.get_head_layers(backbone)
        return super().get_param_shapes(backbone, num_classes) | {
            head: {"kernel": (sizes[layers[head]], output_count), "bias": (output_count,)}
            for head, output_count in (("svm", num_classes), ("bbox", 4 * num_classes))
        }

    def list_variants(self, params: Tree) -> list[str]:
        """List those of ``softmax``, ``svm`` and ``svm_bbox`` whose heads ``params`` has."""
        return [name for name, heads in VARIANTS.items() if all(head in params for head in heads)]

    def get_refinement(self, variant: str) -> Refinement:
        """Return the test-time options, which need box regression."""
        return self.refine if "bbox" in VARIANTS[variant] else Refinement()

    def apply_heads(self, backbone: Backbone, params: Tree, features: Tree) -> dict[str, jax.Array]:
        """Compute ``softmax [N, K + 1]``, ``svm [N, K]`` and ``bbox [N, 4 K]``, where present."""
        return apply_affine_heads(self.get_head_layers(backbone), params, features)

    def decode_outputs(
        self, variant: str, outputs: Tree, boxes: Array, extent: Array
    ) -> Candidates:
        """Take the variant's scores, and regress the boxes if it has regressors."""
        chex.assert_equal_shape_prefix([*outputs.values(), boxes], 1)
        is_softmax = variant == "softmax"
        scores = jax.nn.softmax(outputs["softmax"])[:, :-1] if is_softmax else outputs["svm"]
        if "bbox" in VARIANTS[variant]:
            boxes = decode_boxes(boxes[:, None], outputs["bbox"].reshape(*scores.shape, 4))
        return Candidates(clip_boxes(boxes, extent), scores)

    def select_detections(self, variant: str, candidates: Candidates, valid: Array) -> Detections:
        """Keep each class's best candidates, and apply NMS and any voting."""
        return postprocess(
            *candidates,
            valid,
            **self.get_refinement(variant).get_nms_options(self.nms_threshold),
            candidates=self.candidates,
            max_per_class=self.candidates,
            max_outputs=min(self.max_detections, self.candidates * candidates.scores.shape[1]),
            vote_offset=VOTE_OFFSET,
        )

    def check_untuned(self, backbone: Backbone) -> None:
        """Accept a network that is not fine-tuned, since the SVMs are trained afterwards."""

    def _predict_with_best_variant(
        self,
        compute_features: Callable[[Array, bool], dict[str, jax.Array]],
        backbone: Backbone,
        params: Tree,
        regions: Regions,
        extent: Array,
    ) -> Detections:
        """Detect with the best heads in ``params``, on ``compute_features(boxes, mirrored)``."""
        variant = self.list_variants(params)[-1]

        def run_heads(regions: Regions, mirrored: bool) -> Candidates:
            outputs = self.apply_heads(backbone, params, compute_features(regions.boxes, mirrored))
            return self.decode_outputs(variant, outputs, regions.boxes, extent)

        refinement = self.get_refinement(variant)
        candidates, valid, _ = refine_candidates(refinement, run_heads, regions, extent)
        return self.select_detections(variant, candidates, valid)
