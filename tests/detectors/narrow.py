"""Settings of each shared-map detector, with few enough channels to train in seconds."""

from dataclasses import replace
from functools import cache

import jax

from rcnn_jax.data import SCENE_CLASSES
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.components.rpn import RPNSettings
from rcnn_jax.detectors.components.skip_pooling import SkipSettings
from rcnn_jax.detectors.fast import FastSettings, SamplingSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.detectors.ion import IONSettings
from rcnn_jax.detectors.mask import PYRAMID_RPN, MaskHeadSettings, MaskSettings
from rcnn_jax.detectors.sppnet import SPPSettings
from rcnn_jax.model import Model
from rcnn_jax.nets import Backbone
from rcnn_jax.proposals import SearchSettings

IMAGE = ImageSettings((128,), 128)  # one canvas for all scenes
NETWORK = MapSettings(grid=3)
SAMPLING = SamplingSettings(32, background_iou=(0.0, 0.5))
SEARCH = SearchSettings(mode="single", limit=64)
RPN_OPTIONS = {"train_counts": (64, 64), "test_counts": (64, 32), "train_across_border": True}
ALEXNET = Backbone("alexnet", 1 / 8, (128, 128, 128), (64, 64, 64), dropout=0)
RESNET = replace(ALEXNET, architecture="resnet18")

DETECTORS = {
    "sppnet": (ALEXNET, SPPSettings(IMAGE, replace(NETWORK, coarser_grids=(2, 1)), SAMPLING)),
    "fast": (ALEXNET, FastSettings(IMAGE, NETWORK, SAMPLING)),
    "faster": (
        ALEXNET,
        FasterSettings(
            IMAGE,
            replace(NETWORK, pooling="align"),
            SAMPLING,
            rpn=RPNSettings((24, 40, 64), (1,), min_side=4, **RPN_OPTIONS),
        ),
    ),
    "mask": (
        RESNET,
        MaskSettings(
            IMAGE,
            MapSettings(pyramid=8, channels=16, pooling="align", grid=5, dense_width=128),
            SAMPLING,
            max_detections=16,
            rpn=replace(PYRAMID_RPN, sizes=(24, 48, 80, 128), ratios=(1,), **RPN_OPTIONS),
            mask=MaskHeadSettings(grid=7, channels=16, depth=2),
        ),
    ),
    "ion": (
        ALEXNET,
        IONSettings(IMAGE, SkipSettings(grid=3, pooling="align", irnn_units=8), SAMPLING),
    ),
}


@cache
def get_model_without_heads(method):
    """Return the method's model as ``Model.start`` creates it from a random backbone."""
    backbone, settings = DETECTORS[method]
    weights = backbone.init(jax.random.key(0), backbone.get_crop_size(3))
    return Model.start(SCENE_CLASSES, backbone, weights, settings, search=SEARCH)
