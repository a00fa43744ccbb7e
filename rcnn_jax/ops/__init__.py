"""Stateless operators on the boxes of one image, for use under ``jit``, ``vmap`` and ``pmap``."""

from rcnn_jax.ops.anchor_generation import anchors
from rcnn_jax.ops.batched_suppression import batched_nms
from rcnn_jax.ops.boxes import (
    clip_boxes,
    convert_boxes,
    decode_boxes,
    encode_boxes,
    generalised_iou,
    iou,
    mirror_boxes,
)
from rcnn_jax.ops.losses import quality_focal, smooth_l1
from rcnn_jax.ops.masks import crop_masks, paste_mask_patch, paste_masks
from rcnn_jax.ops.matching import Matches, class_overlaps, match, match_by_fit
from rcnn_jax.ops.non_max_suppression import nms, postprocess, vote
from rcnn_jax.ops.roi_alignment import pyramid_roi_align, roi_align
from rcnn_jax.ops.roi_pooling import roi_pool, spatial_pyramid_pool
from rcnn_jax.ops.sampling import sample
from rcnn_jax.ops.warping import context_boxes, warp

__all__ = [
    "Matches",
    "anchors",
    "batched_nms",
    "class_overlaps",
    "clip_boxes",
    "context_boxes",
    "convert_boxes",
    "crop_masks",
    "decode_boxes",
    "encode_boxes",
    "generalised_iou",
    "iou",
    "match",
    "match_by_fit",
    "mirror_boxes",
    "nms",
    "paste_mask_patch",
    "paste_masks",
    "postprocess",
    "pyramid_roi_align",
    "quality_focal",
    "roi_align",
    "roi_pool",
    "sample",
    "smooth_l1",
    "spatial_pyramid_pool",
    "vote",
    "warp",
]
