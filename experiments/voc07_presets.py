"""The presets of the VOC 2007 experiment, and the R-CNN paper's results."""

from dataclasses import replace
from pathlib import Path

from experiments.settings import Experiment, make_small_preset
from rcnn_jax.data import VOC_CLASSES
from rcnn_jax.detectors.fast import FastSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.detectors.sppnet import SPPSettings
from rcnn_jax.nets import Backbone
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.stages import RegressionSettings, ScaleSettings, TrainingSettings
from rcnn_jax.training.optimizers import ADAMW

_TWO_IMAGE_BATCHES = TrainingSettings(batch_size=2, head_rate=1.0, frozen=("early",))
_SMALL_SPLITS = {"train_split": "train[:2000]", "test_split": "val[:500]"}

_PRESETS = {
    "paper": Experiment(compare_with_paper=True),
    "voc10": Experiment(data="VOCdevkit/VOC2010", submission="VOC2010"),
    "voc12": Experiment(data="VOCdevkit/VOC2012", submission="VOC2012"),
    "small": make_small_preset("rcnn", train_split="train[:1000]", test_split="val[:500]"),
    "demo": Experiment(
        data="demo",
        train_split="train",
        weights=None,
        pretrain_data="demo",
        estimate=False,
        backbone=Backbone(width=0.25, mean=(128, 128, 128), std=(64, 64, 64), dropout=0.1),
        pretrain=replace(ADAMW, steps=300, batch_size=64),
        search=SearchSettings(limit=128),
        detector=RCNNSettings(CropSettings(67, 7)),
        finetune=replace(ADAMW, steps=800, batch_size=64),
        scaling=ScaleSettings(images=20, boxes_per_image=64),
    ),
    "sppnet": Experiment(
        SPPSettings(),
        replace(
            _TWO_IMAGE_BATCHES,
            steps=300_000,
            learning_rate=1e-4,
            drop_every=250_000,
            frozen=("all",),
        ),
        regression=RegressionSettings(min_iou=0.5),
    ),
    "fast": Experiment(
        FastSettings(),
        replace(_TWO_IMAGE_BATCHES, steps=40_000, drop_every=30_000),
        threshold=0.5,
        weights="vgg16",
    ),
    "faster": Experiment(
        FasterSettings(),
        replace(_TWO_IMAGE_BATCHES, steps=70_000, drop_every=50_000),
        threshold=0.5,
        weights="vgg16",
    ),
    "sppnet-small": make_small_preset("sppnet", train_split="train[:1000]", test_split="val[:500]"),
    "fast-small": make_small_preset("fast", **_SMALL_SPLITS),
    "faster-small": make_small_preset("faster", **_SMALL_SPLITS),
    "mask-small": make_small_preset(
        "mask",
        data="VOCdevkit/VOC2007",
        train_split="Segmentation/train",
        test_split="Segmentation/val",
    ),
}
PRESETS = {name: replace(preset, run_dir=Path("runs", name)) for name, preset in _PRESETS.items()}

# The paper's per-class AP on VOC 2007 test, for fine-tuned CaffeNet fc7 features.
_PAPER_PERCENT = {
    "paper's SVM": "64.2 69.7 50.0 41.9 32.0 62.6 71.0 60.7 32.7 58.5 "
    "46.5 56.1 60.6 66.8 54.2 31.5 52.8 48.9 57.9 64.7",
    "paper's + regression": "68.1 72.8 56.8 43.0 36.8 66.3 74.2 67.6 34.4 63.5 "
    "54.5 61.2 69.1 68.6 58.7 33.4 62.9 51.1 62.5 64.8",
}
PAPER_AP = {
    heading: {name: float(ap) / 100 for name, ap in zip(VOC_CLASSES, row.split(), strict=True)}
    for heading, row in _PAPER_PERCENT.items()
}
PAPER_NOTE = (
    "The paper trains CaffeNet on VOC 2007 trainval and evaluates on the test split; its softmax "
    "variant has 50.9 mAP.\nResults on another split or backbone are not comparable."
)
