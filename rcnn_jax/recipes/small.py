"""The recipe of each method on a pretrained ResNet-18, which is fine-tuned."""

from dataclasses import replace

from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.components.refinement import VOTING, Refinement
from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.components.skip_pooling import SkipSettings
from rcnn_jax.detectors.fast import FastSettings, SamplingSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.detectors.ion import IONSettings
from rcnn_jax.detectors.mask import PYRAMID_RPN, MaskHeadSettings, MaskSettings
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.detectors.sppnet import SPPSettings
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.stages import Recipe, ScaleSettings, SVMSettings, WindowSettings
from rcnn_jax.training.optimizers import ADAMW

SMALL_WEIGHTS = "resnet18"
"""The backbone that the ``SMALL`` recipes are tuned for."""

JOINT_TRAINING = replace(
    ADAMW, steps=3000, batch_size=2, learning_rate=2e-4, frozen=("stem", "layer1", "norms")
)
_IMAGE = ImageSettings((384,), 576)
_PYRAMID = MapSettings(pyramid=8, channels=128, pooling="align", dense_width=512)
_SAMPLING = SamplingSettings(128, background_iou=(0.0, 0.5))
_FASTER = FasterSettings(
    _IMAGE,
    _PYRAMID,
    _SAMPLING,
    smooth_l1_beta=1 / 9,
    min_score=0.01,
    nms_threshold=0.5,
    rpn=replace(
        PYRAMID_RPN, sizes=(32, 64, 128, 256), train_counts=(500, 500), test_counts=(500, 300)
    ),
)
_SCALING = ScaleSettings(images=50, boxes_per_image=64)

SMALL = {
    "rcnn": Recipe(
        RCNNSettings(CropSettings(128, 10), softmax_layer="pool5", svm_layer="pool5"),
        replace(
            ADAMW,
            steps=1400,
            batch_size=64,
            learning_rate=1.2e-3,
            head_rate=5.0,
            frozen=("stem", "layer1", "layer2"),
        ),
        SearchSettings(limit=500),
        windows=WindowSettings(foreground_fraction=0.375),
        scaling=_SCALING,
        svm=SVMSettings(regions_per_image=128),
    ),
    "sppnet": Recipe(
        SPPSettings(
            _IMAGE,
            MapSettings(grid=3, coarser_grids=(2, 1), dense_width=512),
            _SAMPLING,
            bbox_layer="fc6",
        ),
        replace(JOINT_TRAINING, steps=1000, frozen=("all",)),
        SearchSettings(limit=1000),
        scaling=_SCALING,
    ),
    "fast": Recipe(
        FastSettings(_IMAGE, _PYRAMID, _SAMPLING, min_score=0.01),
        JOINT_TRAINING,
        SearchSettings(limit=2000),
        threshold=0.5,
    ),
    "faster": Recipe(_FASTER, JOINT_TRAINING, threshold=0.5),
    "mask": Recipe(
        MaskSettings(**vars(_FASTER), mask=MaskHeadSettings(channels=128)),
        replace(JOINT_TRAINING, steps=1000),
        threshold=0.5,
    ),
    "ion": Recipe(
        IONSettings(
            ImageSettings((320,), 448, square_canvas=False),
            SkipSettings(channels=128, pooling="align", grid=5, dense_width=512, irnn_units=128),
            _SAMPLING,
            smooth_l1_beta=1 / 9,
            box_weight=0.3,
            min_score=0.01,
            refine=Refinement(voting=VOTING["voc"], flip=True),  # A second round lowers AP.
        ),
        replace(JOINT_TRAINING, steps=500, learning_rate=1e-4, head_rate=3.0),
        SearchSettings(limit=1000),
        threshold=0.5,
        first_stage=replace(
            JOINT_TRAINING, steps=2000, learning_rate=1e-3, frozen=("all",), seed=1
        ),
    ),
}
"""Each method's recipe on a fine-tuned ResNet-18, by the method's name."""
