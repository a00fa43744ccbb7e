"""The region proposal network (Ren, He, Girshick and Sun, 2015), on one map or a pyramid."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from rcnn_jax.detectors.components.roi_features import FeatureMaps, RoIFeatureExtractor
from rcnn_jax.detectors.components.sampling import SamplingSettings, compute_delta_loss, sample_rois
from rcnn_jax.errors import InputError, require_choices, require_fraction, require_positive
from rcnn_jax.nets.frames import make_extent_mask
from rcnn_jax.nets.heads import ProposalHead
from rcnn_jax.nets.initializers import init_module_params
from rcnn_jax.ops import (
    anchors,
    clip_boxes,
    decode_boxes,
    generalised_iou,
    match_by_fit,
    nms,
    quality_focal,
)
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Regions, Tree, Truth

INITIAL_OBJECTNESS_LOGIT = -4.0
"""The dense loss's initial bias. At 0, thousands of negatives would dominate the first steps."""
POSITIVE_WEIGHT = 6
"""In the dense loss, an object's anchors together weigh as much as this many negatives."""


@stored_as(
    "RPNSettings",
    "sizes ratios squares offset window loss sampling train_across_border box_knee min_side "
    "nms_threshold train_counts test_counts",
    box_knee="smooth_l1_beta",
)
@dataclass(frozen=True)
class RPNSettings:
    """The region proposal network. Lengths are in scaled pixels, and defaults are the paper's."""

    sizes: tuple[float, ...] = (128, 256, 512)
    """The anchor sizes. A pyramid divides them among its levels and an extra one at stride 64."""
    ratios: tuple[float, ...] = (0.5, 1, 2)
    """The anchors' aspect ratios, as height over width."""
    squares: tuple[float, ...] = ()
    """The sides of additional square anchors in every cell."""
    offset: float = 0.5
    """The position of an anchor's centre in its cell, as a fraction of the stride."""
    window: Literal[1, 3] = 3
    """The kernel size of the head's convolution."""
    loss: Literal["sampled", "dense"] = "sampled"
    """``dense`` trains every anchor to predict its regressed box's IoU, and weights all objects
    equally. It converges much faster, and ignores the next three settings."""
    sampling: SamplingSettings = SamplingSettings(256, 0.5, 0.7, (0.0, 0.3))
    """Which anchors a step trains on."""
    train_across_border: bool = False
    """Whether anchors that cross the image's edge are also trained on."""
    smooth_l1_beta: float = 1 / 9
    """The error at which the box loss changes from quadratic to linear."""
    min_side: float = 16
    """Proposals with a shorter side are dropped."""
    nms_threshold: float = 0.7
    """The IoU above which NMS suppresses a proposal."""
    train_counts: tuple[int, int] = (12_000, 2000)
    """In training, the number of boxes per level before NMS, and of all levels after it."""
    test_counts: tuple[int, int] = (6000, 300)
    """The same two numbers for inference."""

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "sizes", "ratios", "squares", "smooth_l1_beta")
        require_positive(self, "train_counts", "test_counts")
        require_fraction(self, "offset", "nms_threshold")


@dataclass(frozen=True)
class RPN:
    """The RPN as pure functions of one image's feature maps and a ``ProposalHead``'s parameters."""

    network: RoIFeatureExtractor
    settings: RPNSettings

    def __post_init__(self) -> None:
        size_count, level_count = len(self.settings.sizes), len(self.strides)
        if not self._anchors_per_cell or size_count % level_count:
            raise InputError(
                f"the number of rpn.sizes must be a positive multiple of the {level_count} "
                f"feature levels; got {size_count}"
            )

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each level that has anchors."""
        strides = tuple(stride for stride, _ in self.network.rpn_levels.values())
        return strides + ((64,) if self.network.settings.pyramid else ())

    def init(self, key: jax.Array) -> Tree:
        """Return the head's random parameters."""
        inputs = jnp.zeros((1, 1, 1, self.network.finest_level[1].channels))
        params = init_module_params(key, self._head, inputs, std=0.01)
        if self.settings.loss == "dense":
            params["conv"] = init_module_params(key, self._head, inputs, gain=2.0)["conv"]
            params["objectness"]["bias"] += INITIAL_OBJECTNESS_LOGIT
        return params

    def propose(
        self, params: Tree, maps: FeatureMaps, counts: tuple[int, int]
    ) -> tuple[Regions, jax.Array]:
        """Return the proposals, best first, and their objectness, both without a gradient.

        Args:
            params: the head's parameters.
            maps: one image's feature maps.
            counts: the number of boxes per level before NMS, and of all levels after it.
        """
        params, maps = jax.lax.stop_gradient((params, maps))
        levels, level_anchors = self._select_levels(maps), self._make_anchors(maps)
        # An export's shapes are symbolic, and then only ``counts`` bounds the capacity.
        anchor_count = level_anchors[0].boxes.shape[0]
        is_symbolic = jax.export.is_symbolic_dim(anchor_count)
        pre_nms_count = counts[0] if is_symbolic else min(counts[0], anchor_count)

        def select_top_boxes(level: jax.Array, grid: Regions) -> tuple[jax.Array, jax.Array]:
            logits, deltas = self._apply_head(params, level)
            count = jax.core.min_dim(pre_nms_count, logits.shape[0])
            logits, indices = jax.lax.top_k(jnp.where(grid.valid, logits, -jnp.inf), count)
            boxes = clip_boxes(decode_boxes(grid.boxes[indices], deltas[indices]), maps.extent)
            is_large = (boxes[:, 2:] - boxes[:, :2] >= self.settings.min_side).all(axis=1)
            logits, padding = jnp.where(is_large, logits, -jnp.inf), (0, pre_nms_count - count)
            boxes = jnp.pad(boxes, (padding, (0, 0)))
            return boxes, jnp.pad(logits, padding, constant_values=-jnp.inf)

        def apply_nms(boxes: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
            indices, valid = nms(
                boxes,
                logits,
                iou_threshold=self.settings.nms_threshold,
                max_outputs=min(counts[1], pre_nms_count),
                valid=logits > -jnp.inf,
            )
            return boxes[indices], jnp.where(valid, logits[indices], -jnp.inf)

        top_boxes = map(select_top_boxes, levels, level_anchors)
        boxes, logits = jax.vmap(apply_nms)(*map(jnp.stack, zip(*top_boxes, strict=True)))
        logits, indices = jax.lax.top_k(logits.ravel(), min(counts[1], logits.size))
        return Regions(boxes.reshape(-1, 4)[indices], logits > -jnp.inf), jax.nn.sigmoid(logits)

    def compute_losses(
        self, params: Tree, maps: FeatureMaps, truth: Truth, key: jax.Array
    ) -> dict[str, jax.Array]:
        """Compute one image's ``objectness`` and ``anchor box`` loss terms."""
        grid = jax.tree.map(lambda *fields: jnp.concatenate(fields), *self._make_anchors(maps))
        if self.settings.loss == "dense":
            terms = self._compute_dense_losses(params, maps, grid, truth)
        else:
            terms = self._compute_sampled_losses(params, maps, grid, truth, key)
        return dict(zip(("objectness", "anchor box"), terms, strict=True))

    def _compute_dense_losses(
        self, params: Tree, maps: FeatureMaps, grid: Regions, truth: Truth
    ) -> tuple[jax.Array, jax.Array]:
        outputs = [self._apply_head(params, level) for level in self._select_levels(maps)]
        logits, deltas = map(jnp.concatenate, zip(*outputs, strict=True))
        boxes = decode_boxes(grid.boxes, deltas)
        truth_indices, weights = match_by_fit(grid.boxes, boxes, truth, valid=grid.valid)
        is_positive = weights > 0
        matched_boxes = jnp.asarray(truth.boxes)[truth_indices]
        ious, gious = generalised_iou(
            boxes, jnp.where(is_positive[:, None], matched_boxes, grid.boxes)
        )
        losses = quality_focal(logits, jax.lax.stop_gradient(ious * is_positive))
        loss_weights = jnp.where(is_positive, POSITIVE_WEIGHT * weights, grid.valid)
        # An image's weight grows with the square root of its object count.
        scale = jax.lax.rsqrt(10.0 * jnp.maximum(truth.valid.sum(), 1))
        return scale * (loss_weights * losses).sum(), 4 * scale * (weights * (1 - gious)).sum()

    def _compute_sampled_losses(
        self, params: Tree, maps: FeatureMaps, grid: Regions, truth: Truth, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        settings, (boxes, valid) = self.settings, grid
        if not settings.train_across_border:
            valid &= (clip_boxes(boxes, maps.extent) == boxes).all(axis=1)
        rois = sample_rois(settings.sampling, key, Regions(boxes, valid), truth, keep_best=True)

        # Running the head again on only the sampled cells avoids a backward pass over all cells.
        cell_indices, anchor_indices = jnp.divmod(rois.indices, self._anchors_per_cell)
        windows = _gather_windows(self._select_levels(maps), cell_indices, settings.window // 2)
        outputs: Tree = replace(self._head, padded=False).apply({"params": params}, windows)
        logits, deltas = (rows[jnp.arange(len(rows)), anchor_indices] for rows in outputs)
        losses = optax.sigmoid_binary_cross_entropy(logits, rois.foreground)
        box_loss = compute_delta_loss(deltas, rois, truth, beta=settings.smooth_l1_beta)
        return rois.average_losses(losses, rois.valid), box_loss

    def _apply_head(self, params: Tree, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Compute the logit and the box deltas of each of a level's anchors."""
        outputs = self._head.apply({"params": params}, level[None])
        return jax.tree.map(lambda batch: batch[0], outputs)

    @property
    def _head(self) -> ProposalHead:
        return ProposalHead(self._anchors_per_cell, self.settings.window, parent=None)

    @property
    def _sizes_per_level(self) -> int:
        return len(self.settings.sizes) // len(self.strides)

    @property
    def _anchors_per_cell(self) -> int:
        return self._sizes_per_level * len(self.settings.ratios) + len(self.settings.squares)

    def _select_levels(self, maps: FeatureMaps) -> list[jax.Array]:
        levels = [maps.maps[index] for index in self.network.rpn_levels]
        return [*levels, levels[-1][::2, ::2]][: len(self.strides)]

    def _make_anchors(self, maps: FeatureMaps) -> list[Regions]:
        """Make each level's anchors, evenly spaced over the image's frame and valid within it."""
        settings, count, level_anchors = self.settings, self._sizes_per_level, []
        make_grid = partial(
            anchors, ratios=settings.ratios, squares=settings.squares, offset=settings.offset
        )
        for index, level in enumerate(self._select_levels(maps)):
            shape = level.shape[0], level.shape[1]
            frame_shape = self.network.compute_frame_shape(maps.extent, self.strides[index])
            stride = self.network.compute_frame_shape(maps.extent) // frame_shape
            sizes = settings.sizes[index * count : (index + 1) * count]
            boxes = make_grid(shape, stride=stride, sizes=sizes)
            valid = make_extent_mask(shape, frame_shape).repeat(self._anchors_per_cell)
            level_anchors.append(Regions(boxes, valid))
        return level_anchors


def _gather_windows(levels: list[jax.Array], cell_indices: jax.Array, radius: int) -> jax.Array:
    """Gather ``[N, S, S, C]`` around ``cell_indices [N]``, which count through all levels."""
    offsets, windows = jnp.arange(-radius, radius + 1), jnp.zeros((), levels[0].dtype)
    for level in levels:
        height, width, _ = level.shape
        row, column = jnp.divmod(cell_indices[:, None, None], width)
        rows = jnp.where((row >= 0) & (row < height), row + offsets[:, None], -1)
        indexer = level.at[rows, column + offsets]
        windows += indexer.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        cell_indices -= height * width
    return windows
