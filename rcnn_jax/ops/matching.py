"""Matching of boxes, such as anchors or proposals, to ground-truth objects."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from rcnn_jax.ops.boxes import iou
from rcnn_jax.structs import Array, Truth

_State = tuple[jax.Array, ...]

_MIN_RELATIVE_FIT = 0.6  # as a fraction of the object's best fit
_PREDICTED_IOU_OFFSET = 0.05  # ranks anchors even when no predicted box overlaps the object


class Matches(NamedTuple):
    """The object matched to each box. A box may be neither foreground nor background.

    Attributes:
        index: ``[N]``, the index of the ground-truth object with the highest IoU; 0 if the image
            has no objects.
        iou: ``[N]``, the IoU with that object; 0 if the image has no objects.
        foreground: ``[N]``, true for the boxes that are positive examples.
        background: ``[N]``, true for the boxes that are negative examples.
    """

    index: jax.Array  # type: ignore[assignment]
    iou: jax.Array
    foreground: jax.Array
    background: jax.Array


def match(
    boxes: Array,
    truth: Truth,
    *,
    foreground: float = 0.5,
    background: tuple[float, float] = (0.0, 0.5),
    keep_best: bool = False,
    valid: Array | None = None,
) -> Matches:
    """Match each box to the valid object with the highest IoU, in O(N) memory.

    Args:
        boxes: ``[N, 4]``.
        truth: ``G`` ground-truth objects. Difficult objects are matched too; clear their ``valid``
            to exclude them.
        foreground: a box is foreground if its IoU is at least this.
        background: ``(low, high)``; a box is background if ``low <= IoU < high``.
        keep_best: if true, the boxes with each object's highest IoU, ties included, are also
            foreground, provided that this IoU is above 0. They still match the object that they
            overlap most. This is torchvision's ``allow_low_quality_matches``.
        valid: ``[N]``. Invalid boxes match nothing and are neither foreground nor background.
    """
    chex.assert_shape(truth.valid, truth.boxes.shape[:1])
    valid = jnp.ones(len(boxes), bool) if valid is None else jnp.asarray(valid)
    chex.assert_shape(valid, (len(boxes),))
    # One extra padding row keeps the loop's indexing valid when G is 0.
    object_boxes = jnp.pad(truth.boxes, ((0, 1), (0, 0)))
    object_valid = jnp.pad(truth.valid, (0, 1))
    boxes, object_boxes = jax.lax.stop_gradient((boxes, object_boxes))

    def compute_overlaps(object_index: jax.Array | int) -> jax.Array:
        # Padding gets -1, so that it ranks below a valid object with an IoU of 0.
        return jnp.where(
            valid & object_valid[object_index], iou(object_boxes[object_index][None], boxes)[0], -1
        )

    def update_matches(object_index: jax.Array, state: _State) -> _State:
        best_iou, index, is_best_box = state
        # Computed once: two copies might round differently, and then nothing equals the maximum.
        overlaps = jax.lax.optimization_barrier(compute_overlaps(object_index))
        if keep_best:
            is_best_box |= (overlaps > 0) & (overlaps == overlaps.max(initial=0))
        return (
            jnp.maximum(best_iou, overlaps),
            jnp.where(overlaps > best_iou, object_index, index),
            is_best_box,
        )

    unmatched = compute_overlaps(-1)
    initial_state = (
        unmatched,
        jnp.zeros_like(unmatched, jnp.int32),
        jnp.zeros_like(unmatched, bool),
    )
    best_iou, index, is_best_box = _fold_over_objects(object_valid, update_matches, initial_state)
    matched_iou = jnp.maximum(best_iou, 0)
    low, high = background
    return Matches(
        index=index,
        iou=matched_iou,
        foreground=(best_iou >= foreground) | is_best_box,
        background=(low <= matched_iou) & (matched_iou < high) & valid & ~is_best_box,
    )


def match_by_fit(
    anchors: Array, moved: Array, truth: Truth, *, valid: Array
) -> tuple[jax.Array, jax.Array]:
    """Assign to each object, however small, the anchors that fit it best, in O(N) memory.

    An anchor's fit is its IoU with the object times the IoU of its predicted box, similar to the
    task alignment metric of TOOD (Feng et al., 2021).

    Args:
        anchors: ``[N, 4]``.
        moved: ``[N, 4]``, the decoded box that each anchor predicts.
        truth: ``G`` ground-truth objects, with ``G >= 1`` including padding.
        valid: ``[N]``. Invalid anchors match nothing.

    Returns:
        Each anchor's object index ``[N]`` and loss weight ``[N]``. The weights of an object's
        anchors sum to 1, and background anchors have weight 0.
    """
    chex.assert_shape([anchors, moved], (len(valid), 4))
    anchors, moved, truth = jax.lax.stop_gradient(
        jax.tree.map(jnp.asarray, (anchors, moved, truth))
    )

    def update_matches(object_index: jax.Array, state: _State) -> _State:
        (best_fit, index), box = state, truth.boxes[object_index][None]
        fit = iou(box, anchors)[0] * (_PREDICTED_IOU_OFFSET + iou(box, moved)[0])
        fit = jnp.where(valid & truth.valid[object_index], fit, 0)
        fit /= fit.max(initial=1e-9)
        return jnp.maximum(best_fit, fit), jnp.where(fit > best_fit, object_index, index)

    zeros = jnp.zeros_like(moved, jnp.float32, shape=len(moved))
    best_fit, index = _fold_over_objects(
        truth.valid, update_matches, (zeros, zeros.astype(jnp.int32))
    )
    weights = jnp.where(best_fit > _MIN_RELATIVE_FIT, best_fit, 0)
    totals = jax.ops.segment_sum(weights, index, len(truth.valid))
    return index, weights / jnp.maximum(totals[index], _MIN_RELATIVE_FIT)


def _fold_over_objects(
    valid: Array, update: Callable[[jax.Array, _State], _State], initial_state: _State
) -> _State:
    """Fold ``update`` over the object indices up to the last valid one.

    Most of the ground truth's capacity is usually trailing padding, which this skips.
    """
    object_count = (valid * jnp.arange(1, len(valid) + 1)).max()
    return jax.lax.fori_loop(jnp.zeros_like(object_count), object_count, update, initial_state)


def class_overlaps(boxes: Array, truth: Truth, *, num_classes: int) -> jax.Array:
    """Compute each box's highest IoU with the valid objects of each class.

    Args:
        boxes: ``[N, 4]``.
        truth: ``G`` ground-truth objects.
        num_classes: ``K``.

    Returns:
        ``[N, K]``, with 0 for a class that has no valid object.
    """
    chex.assert_shape([truth.labels, truth.valid], truth.boxes.shape[:1])
    overlaps = jnp.where(jnp.asarray(truth.valid)[:, None], iou(truth.boxes, boxes), 0)
    # A scatter needs N x G memory where a mask over classes would need N x G x K.
    best_iou = jnp.zeros((num_classes, len(boxes)), jnp.float32)
    return best_iou.at[truth.labels].max(overlaps).T
