"""Mask and Faster R-CNN on COCO: ``python -m experiments.coco [mask|faster|small] [options]``."""

import sys
from dataclasses import replace
from pathlib import Path

from experiments.launch import launch_experiment
from experiments.settings import Experiment, make_small_preset
from experiments.voc07 import run_experiment
from rcnn_jax.detectors.mask import MaskSettings
from rcnn_jax.stages import TrainingSettings

_MASK_RCNN = Experiment(
    MaskSettings(),
    TrainingSettings(
        steps=160_000,
        batch_size=16,
        learning_rate=0.02,
        drop_every=120_000,
        warmup_steps=500,
        weight_decay=1e-4,
        head_rate=1.0,
        frozen=("stem", "layer1", "norms"),
    ),
    threshold=0.5,
    weights="timm/resnet50.tv_in1k",
)
_PRESETS = {
    "mask": _MASK_RCNN,
    "faster": replace(_MASK_RCNN, detector=MaskSettings().to_faster_settings()),
    "small": make_small_preset("mask"),
}
PRESETS = {
    name: replace(
        preset,
        data="coco",
        train_split="train2017",
        test_split="val2017",
        run_dir=Path(f"runs/coco-{name}"),
    )
    for name, preset in _PRESETS.items()
}

if __name__ == "__main__":
    launch_experiment("coco", PRESETS, run_experiment, sys.argv[1:])
