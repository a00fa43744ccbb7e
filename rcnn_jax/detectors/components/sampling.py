"""Samples the regions of interest (RoIs) that a step trains on, and computes their losses."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rcnn_jax.detectors.components.refinement import concatenate_rows
from rcnn_jax.detectors.components.roi_features import FeatureMaps, RoIFeatureExtractor
from rcnn_jax.errors import InputError, require_fraction, require_positive
from rcnn_jax.ops import clip_boxes, encode_boxes, match, sample, smooth_l1
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Example, Regions, Tree, Truth

MAX_JITTER = 0.4
"""As a fraction of a box's side. Below a half, opposite edges cannot cross."""


@stored_as("SamplingSettings", "count foreground_fraction foreground_iou background_iou")
@dataclass(frozen=True)
class SamplingSettings:
    """Which of an image's boxes a step trains on. The defaults are Fast R-CNN's."""

    count: int = 64
    """The number of boxes that are sampled from each image."""
    foreground_fraction: float = 0.25
    """The maximum fraction of foreground boxes. Background fills the rest."""
    foreground_iou: float = 0.5
    """The minimum IoU of a foreground box with a ground-truth box."""
    background_iou: tuple[float, float] = (0.1, 0.5)
    """The half-open IoU range of background. In an image without objects, all boxes are."""

    def __post_init__(self) -> None:
        require_positive(self, "count", "foreground_fraction", "foreground_iou")
        require_fraction(self, "foreground_fraction", "foreground_iou", "background_iou")


class SampledRoIs(NamedTuple):
    """The boxes that one image trains on, foreground first."""

    indices: jax.Array
    """``[N]``: each RoI's index among the boxes that it was sampled from."""
    boxes: jax.Array
    """``[N, 4]``."""
    truth_indices: jax.Array
    """``[N]``: the index of each RoI's best-matching ground-truth object."""
    foreground: jax.Array
    """``[N]``: which RoIs are valid and match an object."""
    valid: jax.Array
    """``[N]``: which RoIs are not padding."""

    def average_losses(self, losses: jax.Array, mask: jax.Array) -> jax.Array:
        """Sum ``losses [N]`` where ``mask [N]`` is true, and divide by the valid RoI count."""
        return jnp.where(mask, losses, 0).sum() / jnp.maximum(self.valid.sum(), 1)

    def get_labels(self, truth: Truth, background_label: int) -> jax.Array:
        """Return each RoI's class ``[N]``, or ``background_label`` if it is not foreground."""
        return jnp.where(self.foreground, truth.labels[self.truth_indices], background_label)


def sample_rois(
    settings: SamplingSettings,
    key: jax.Array,
    regions: Regions,
    truth: Truth,
    *,
    keep_best: bool = False,
) -> SampledRoIs:
    """Match ``regions`` to the ground truth, and sample foreground and background among them.

    With ``keep_best``, each object's best region is foreground whatever its IoU.
    """
    matches = match(
        regions.boxes,
        truth,
        foreground=settings.foreground_iou,
        background=settings.background_iou,
        keep_best=keep_best,
        valid=regions.valid,
    )
    indices, valid = sample(
        key,
        matches.foreground,
        jnp.where(truth.valid.any(), matches.background, regions.valid),
        count=settings.count,
        foreground_fraction=settings.foreground_fraction,
    )
    boxes = jnp.where(valid[:, None], regions.boxes[indices], 0)
    foreground = matches.foreground[indices] & valid
    return SampledRoIs(indices, boxes, matches.index[indices], foreground, valid)


def sample_jittered_objects(
    key: jax.Array, truth: Truth, extent: Array, *, count: int, std_range: tuple[float, float]
) -> SampledRoIs:
    """Cycle through the objects in random order, and add Gaussian noise to their boxes' edges.

    Each box has its own standard deviation within ``std_range``, as a fraction of its sides.
    """
    order_key, std_key, noise_key = jax.random.split(key, 3)
    priorities = jax.random.uniform(order_key, truth.valid.shape) + truth.valid
    _, order = jax.lax.top_k(priorities, min(count, len(priorities)))
    indices = order[jnp.arange(count) % jnp.maximum(truth.valid.sum(), 1)]
    boxes, valid = jnp.asarray(truth.boxes)[indices], jnp.asarray(truth.valid)[indices]
    stds = jax.random.uniform(std_key, (count, 1), minval=std_range[0], maxval=std_range[1])
    noise = jnp.clip(stds * jax.random.normal(noise_key, (count, 4)), -MAX_JITTER, MAX_JITTER)
    boxes = clip_boxes(boxes + noise * jnp.tile(boxes[:, 2:] - boxes[:, :2], 2), extent)
    return SampledRoIs(indices, boxes, indices, valid, valid)


def sample_roi_features(
    settings: SamplingSettings,
    network: RoIFeatureExtractor,
    params: Tree,
    maps: FeatureMaps,
    example: Example,
    key: jax.Array,
) -> tuple[SampledRoIs, dict[str, jax.Array]]:
    """Sample RoIs from the ground-truth boxes and the proposals, and compute their features."""
    sample_key, dropout_key = jax.random.split(key)
    truth = example.truth
    regions = concatenate_rows(Regions(truth.boxes, truth.valid), require_regions(example.regions))
    rois = sample_rois(settings, sample_key, regions, truth)
    return rois, network.compute_features(params, maps, rois.boxes, dropout_key)


def compute_cross_entropy(logits: jax.Array, rois: SampledRoIs, truth: Truth) -> jax.Array:
    """Compute the valid RoIs' mean cross-entropy of ``logits [N, K + 1]``, background last."""
    labels = rois.get_labels(truth, logits.shape[1] - 1)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return rois.average_losses(losses, rois.valid)


def compute_delta_loss(
    deltas: jax.Array, rois: SampledRoIs, truth: Truth, *, beta: float, std: Array | float = 1.0
) -> jax.Array:
    """Compute the smooth L1 loss between ``deltas [N, 4]`` and the foreground RoIs' targets.

    The regression targets are divided by ``std``, and the sum by the valid RoI count.
    """
    targets = encode_boxes(rois.boxes, truth.boxes[rois.truth_indices]) / std
    errors = jnp.where(rois.foreground[:, None], deltas - targets, 0)
    return rois.average_losses(smooth_l1(errors, beta=beta).sum(axis=1), rois.foreground)


def require_regions(regions: Regions | None) -> Regions:
    """Return ``regions``, or raise an ``InputError`` if they are None."""
    if regions is None:
        raise InputError("regions is None, but this detector needs proposals")
    return regions
