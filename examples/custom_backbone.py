"""A custom backbone: Faster R-CNN with a feature pyramid on a small Linen network.

Usage: python examples/custom_backbone.py --output-directory runs/custom-backbone --steps 600
"""

from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import jax
import tyro

import rcnn_jax
from rcnn_jax import Model, stages
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors import MapSettings, RPNSettings, SamplingSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.evaluation import evaluate
from rcnn_jax.nets import Backbone, PaddingMask


class SmallNet(nn.Module):
    """Five strided convolutions. The last two feature maps have strides 16 and 32."""

    @nn.compact
    def __call__(self, maps: jax.Array, mask_padding: PaddingMask) -> list[jax.Array]:
        levels = []
        for features in (16, 32, 48, 64, 64):
            maps = nn.Conv(features, (3, 3), strides=2)(mask_padding(maps))
            maps = nn.relu(nn.LayerNorm()(maps))
            levels.append(maps)
        return levels[-2:]


def main(output_directory: Path = Path("runs/custom-backbone"), steps: int = 600) -> Model:
    """Train a detector on generated scenes, save it, load it and score it."""
    train = rcnn_jax.open_dataset("demo", "train[:200]")
    test = rcnn_jax.open_dataset("demo", "test[:20]")
    backbone = Backbone.from_linen(SmallNet())
    settings = FasterSettings(
        image=ImageSettings((128,), 128),
        network=MapSettings(pyramid=16, channels=32, pooling="align", grid=3, dense_width=128),
        sampling=SamplingSettings(32, background_iou=(0.0, 0.5)),
        rpn=RPNSettings((24, 48, 96), (1,), loss="dense", train_counts=(64, 32)),
    )
    model = Model.start(train.classes, backbone, backbone.init(jax.random.key(0), 64), settings)
    training = stages.TrainingSettings(steps, 4, optimizer="adamw", drop_every=None, head_rate=1)

    with stages.open_run(output_directory) as run:
        model = stages.finetune(run, model, train, None, training)
        rcnn_jax.save(replace(model, threshold=0.5), output_directory / "model")
        model = rcnn_jax.load(output_directory / "model", backbone=backbone)
        detections = stages.detect(run, model, test)["joint"]
    print(f"mAP: {evaluate(test, detections).map:.3f}")
    return model


if __name__ == "__main__":
    tyro.cli(main)
