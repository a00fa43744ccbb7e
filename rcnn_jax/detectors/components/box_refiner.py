"""A class-agnostic head that moves a box's edges onto its object's, and predicts the new IoU.

It is convolutional, so it needs far fewer examples than dense layers that regress box deltas.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax

from rcnn_jax.detectors.components.box_encoder import MIN_BOX_SIDE, BoxEncoder, BoxEncoderSettings
from rcnn_jax.detectors.components.chunking import map_needed_rows
from rcnn_jax.detectors.components.refinement import Candidates
from rcnn_jax.detectors.components.roi_features import FeatureMaps
from rcnn_jax.detectors.components.sampling import SampledRoIs, sample_jittered_objects
from rcnn_jax.errors import require_positive
from rcnn_jax.nets.initializers import init_module_params
from rcnn_jax.nets.localisation import EdgeDistributions, EdgeHead
from rcnn_jax.ops import clip_boxes, generalised_iou, nms
from rcnn_jax.ops.boxes import to_centre_size
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Tree, Truth

JITTER_STDS = (0.03, 0.18)
"""The noise on each edge of a ground-truth box in training, as a fraction of the box's side."""
DUPLICATE_IOU = 0.8
"""Of the regions that overlap by more than this, only the best is refined."""
QUALITY_EXPONENT = 3
"""Scores are multiplied by this power of the predicted IoU."""
CPU_CHUNK_SIZE = 16
EDGE_ERROR_SCALE = 0.02
"""The scale of the Laplace distribution around each position of an edge, in window sides."""


@stored_as("BoxRefinerSettings", "test_count passes")
@dataclass(frozen=True)
class BoxRefinerSettings(BoxEncoderSettings):
    """The box refiner, which no paper's preset has. An edge cannot move beyond the window."""

    test_count: int = 100
    """The maximum number of regions that are refined. The others are dropped."""
    passes: int = 1
    """How often a box is refined. The result is the mean of all passes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "test_count", "passes")


@dataclass(frozen=True)
class BoxRefiner(BoxEncoder):
    """The box refiner as pure functions of one image's feature maps and its parameters."""

    settings: BoxRefinerSettings

    def init(self, key: jax.Array) -> Tree:
        """Return the random parameters of the encoder and of the ``head`` that reads it."""
        encoder_key, head_key = jax.random.split(key)
        window = jnp.zeros((1, self.settings.grid, self.settings.grid, self.settings.channels))
        head = init_module_params(head_key, self._head, window)
        head["edges"]["kernel"] *= 0.1  # so that boxes start nearly unchanged
        return super().init(encoder_key) | {"head": head}

    def refine_boxes(
        self, params: Tree, maps: FeatureMaps, boxes: Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the refined ``boxes [N, 4]``, and the predicted IoU ``[N]`` of each."""
        edges, refined = self._predict_edges(params, maps, boxes)
        return clip_boxes(refined, maps.extent), jax.nn.sigmoid(edges.quality_logits)

    def refine_candidates(
        self, params: Tree, maps: FeatureMaps, candidates: Candidates, valid: Array
    ) -> tuple[Candidates, jax.Array]:
        """Refine the best ``valid [N]`` candidates, and weight their scores by the boxes' quality.

        Returns:
            At most ``test_count`` candidates, whose classes share one box, and their validity.
        """
        boxes, count = candidates.select_best_boxes(), min(self.settings.test_count, len(valid))
        indices, valid = nms(
            boxes,
            candidates.scores.max(axis=1),
            iou_threshold=DUPLICATE_IOU,
            max_outputs=count,
            valid=valid,
        )

        def run_pass(boxes: jax.Array, _: None) -> Tree:
            refine = partial(self.refine_boxes, params, maps)
            refined, ious = map_needed_rows(refine, (boxes,), valid, CPU_CHUNK_SIZE)
            return refined, (refined, ious)

        _, (boxes, ious) = jax.lax.scan(run_pass, boxes[indices], length=self.settings.passes)
        scores = candidates.scores[indices] * ious.mean(axis=0)[:, None] ** QUALITY_EXPONENT
        class_boxes = jnp.broadcast_to(boxes.mean(axis=0)[:, None], (*scores.shape, 4))
        return Candidates(class_boxes, scores), valid

    def compute_losses(
        self, params: Tree, maps: FeatureMaps, rois: SampledRoIs, truth: Truth, key: jax.Array
    ) -> dict[str, jax.Array]:
        """Compute one image's ``refined box`` and ``box quality`` loss terms."""
        boxes, targets = self._sample_boxes(rois, truth, maps.extent, key)
        edges, refined = self._predict_edges(params, maps, boxes)
        ious, gious = generalised_iou(refined, targets)
        sides = jnp.tile(jnp.maximum(to_centre_size(targets)[1], MIN_BOX_SIDE), 2)
        window_sides = jnp.tile(to_centre_size(windows := self.make_windows(boxes))[1], 2)
        distances = (targets - windows) * jnp.array([1, 1, -1, -1]) / window_sides
        errors = jnp.abs(edges.distances - distances[..., None]) / EDGE_ERROR_SCALE
        log_likelihoods = jax.nn.logsumexp(edges.log_probabilities - errors, axis=-1)
        box_losses = (
            2 * (1 - gious)
            + 2 * (jnp.abs(refined - targets) / sides).mean(axis=1)
            - 0.3 * log_likelihoods.mean(axis=1)
        )
        quality_losses = optax.sigmoid_binary_cross_entropy(
            edges.quality_logits, jax.lax.stop_gradient(ious)
        )
        weight = jnp.sqrt(jnp.minimum(truth.valid.sum(), self.settings.train_count) / 2)
        return {
            "refined box": weight * box_losses.mean(),
            "box quality": weight * quality_losses.mean(),
        }

    def _sample_boxes(
        self, rois: SampledRoIs, truth: Truth, extent: Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return training boxes and their targets, cycling through the objects in random order.

        Every other box is a proposal, with realistic errors. The rest are jittered ground truth.
        """
        count = self.settings.train_count
        objects = sample_jittered_objects(key, truth, extent, count=count, std_range=JITTER_STDS)
        rounds, positions = jnp.divmod(jnp.arange(count), jnp.maximum(truth.valid.sum(), 1))
        is_proposal = rois.foreground & (rois.indices >= len(truth.valid))
        is_match = is_proposal & (rois.truth_indices == objects.truth_indices[:, None])
        is_chosen = is_match & (is_match.cumsum(axis=1) == rounds[:, None] // 2 + 1)
        uses_proposal = is_chosen.any(axis=1) & ((rounds + positions) % 2 == 0)
        proposals = rois.boxes[is_chosen.argmax(axis=1)]
        targets = jnp.asarray(truth.boxes)[objects.truth_indices]
        return jnp.where(uses_proposal[:, None], proposals, objects.boxes), targets

    def _predict_edges(
        self, params: Tree, maps: FeatureMaps, boxes: Array
    ) -> tuple[EdgeDistributions, jax.Array]:
        apply_head = partial(self._head.apply, {"params": params["head"]})
        edges: Tree = apply_head(self.encode_windows(params, maps, boxes))
        windows = self.make_windows(boxes)
        margins = edges.compute_means() * jnp.tile(to_centre_size(windows)[1], 2)
        return edges, windows + margins * jnp.array([1, 1, -1, -1])

    @property
    def _head(self) -> EdgeHead:
        return EdgeHead(self.settings.context, parent=None)
