"""The recipe of each method on a frozen DINOv2, whose feature maps are computed once."""

import math
from dataclasses import replace

from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.components.box_encoder import BoxEncoderSettings
from rcnn_jax.detectors.components.box_refiner import BoxRefinerSettings
from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.components.rpn import RPNSettings
from rcnn_jax.detectors.components.skip_pooling import SkipSettings
from rcnn_jax.detectors.fast import FastSettings, SamplingSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.detectors.ion import IONSettings
from rcnn_jax.detectors.mask import MaskHeadSettings, MaskSettings
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.detectors.sppnet import SPPSettings
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.stages import Recipe, ScaleSettings, SVMSettings
from rcnn_jax.training.optimizers import ADAMW

FROZEN_WEIGHTS = "dinov2-small"
"""The backbone that the ``FROZEN`` recipes are tuned for."""
BEST_WEIGHTS = "dinov2-base"
BEST_STEP_FACTOR, BEST_CHANNEL_DROPOUT = 1.5, 0.1

_PATCH_SIZE = 14
_SVM_TRAINING = replace(ADAMW, batch_size=4, weight_decay=0.05, frozen=("all",))
_HEAD_TRAINING = replace(_SVM_TRAINING, steps=4000, includes_difficult=True)
_IMAGE = ImageSettings((24 * _PATCH_SIZE,), 32 * _PATCH_SIZE, multiple=_PATCH_SIZE)
_NETWORK = MapSettings(
    neck=1, channels=128, channel_dropout=0.2, pooling="align", grid=5, context=1.4, dense_width=512
)
_SAMPLING = SamplingSettings(48, 0.5, background_iou=(0.0, 0.5))
_SEARCH_SAMPLING = replace(_SAMPLING, count=128, foreground_fraction=0.25)
_FAST = FastSettings(
    _IMAGE,
    replace(_NETWORK, keeps_pixels=True),
    _SAMPLING,
    smooth_l1_beta=1 / 9,
    box_weight=0.5,
    min_score=0.001,
    nms_threshold=0.8,
    box_refiner=BoxRefinerSettings(),
    classifies_cells=True,
    decay_variance=0.3,
)
_FASTER = FasterSettings(
    **vars(_FAST),
    rpn=RPNSettings(
        sizes=(36, 72, 144, 288),
        ratios=(1,),
        window=1,
        loss="dense",
        min_side=2,
        train_counts=(200, 128),
        test_counts=(600, 100),
    ),
)
_MASK_HEAD = MaskHeadSettings(
    grid=28,
    channels=16,
    depth=2,
    class_agnostic=True,
    encoder=BoxEncoderSettings(grid=20, context=1.25, train_count=4),
    dice_weight=1.0,
)
_SKIP = SkipSettings(**vars(replace(_NETWORK, neck=None)), irnn_units=128)
_THRESHOLD = 0.3  # lower than a probability of 0.5, since scores are weighted by quality
_SCALING = ScaleSettings(images=50, boxes_per_image=64)

FROZEN = {
    "rcnn": Recipe(
        RCNNSettings(CropSettings(6 * _PATCH_SIZE, 6), svm_layer="pool5"),
        replace(_SVM_TRAINING, steps=0),
        SearchSettings(limit=300),
        scaling=_SCALING,
        svm=SVMSettings(regions_per_image=64),
    ),
    "sppnet": Recipe(
        SPPSettings(
            _IMAGE,
            replace(_NETWORK, pooling="max", grid=3, coarser_grids=(2, 1)),
            _SEARCH_SAMPLING,
            bbox_layer="fc6",
        ),
        replace(_SVM_TRAINING, steps=1000),
        SearchSettings(limit=1000),
        scaling=_SCALING,
    ),
    "fast": Recipe(
        replace(_FAST, sampling=_SEARCH_SAMPLING),
        _HEAD_TRAINING,
        SearchSettings(limit=2000),
        threshold=_THRESHOLD,
    ),
    "faster": Recipe(_FASTER, _HEAD_TRAINING, threshold=_THRESHOLD),
    "mask": Recipe(
        MaskSettings(**vars(_FASTER), mask=_MASK_HEAD),
        _HEAD_TRAINING,
        threshold=_THRESHOLD,
    ),
    "ion": Recipe(
        IONSettings(**vars(replace(_FAST, network=_SKIP, sampling=_SEARCH_SAMPLING))),
        _HEAD_TRAINING,
        SearchSettings(limit=2000),
        threshold=_THRESHOLD,
    ),
}
"""Each method's recipe on a frozen DINOv2, by the method's name."""


def apply_best_head_settings(recipe: Recipe) -> Recipe:
    """Give a ``FROZEN`` recipe the step count and the channel dropout of quality ``best``."""
    spec = recipe.detector
    if isinstance(spec, FastSettings):
        spec = spec.replace(network=replace(spec.network, channel_dropout=BEST_CHANNEL_DROPOUT))
    steps = math.ceil(recipe.steps * BEST_STEP_FACTOR / 10) * 10
    return replace(recipe, detector=spec).with_steps(steps)
