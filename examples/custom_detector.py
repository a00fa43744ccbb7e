"""A custom detector: Faster R-CNN with a cosine classifier and a generalised IoU box loss.

Usage: python examples/custom_detector.py --output-directory runs/custom-detector --steps 600
"""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import tyro

import rcnn_jax
from rcnn_jax import Model, Truth, stages
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors import MapSettings, RPNSettings, SampledRoIs, SamplingSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.evaluation import evaluate
from rcnn_jax.nets import Backbone
from rcnn_jax.ops import decode_boxes, generalised_iou
from rcnn_jax.structs import Tree


@dataclass(frozen=True)
class CosineFaster(FasterSettings):
    """Replaces one head and one loss term. Everything else is inherited."""

    logit_scale: float = 10.0

    def apply_box_head(self, params: Tree, features: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """Score each class by the cosine similarity between fc7 and the class's weights."""
        fc7, class_weights = features["fc7"][:, None], params["softmax"]["kernel"].T
        logits = self.logit_scale * optax.cosine_similarity(fc7, class_weights, epsilon=1e-6)
        return super().apply_box_head(params, features) | {"softmax": logits}

    def compute_box_loss(self, deltas: jax.Array, rois: SampledRoIs, truth: Truth) -> jax.Array:
        """Compute 1 - GIoU between each foreground RoI's regressed box and its object."""
        boxes = decode_boxes(rois.boxes, deltas * jnp.array(self.box_delta_std))
        _, gious = generalised_iou(boxes, truth.boxes[rois.truth_indices])
        return rois.average_losses(1 - gious, rois.foreground)


def main(output_directory: Path = Path("runs/custom-detector"), steps: int = 600) -> Model:
    """Train the detector on generated scenes, save it, load it and score it."""
    train = rcnn_jax.open_dataset("demo", "train[:200]")
    test = rcnn_jax.open_dataset("demo", "test[:20]")
    settings = CosineFaster(
        image=ImageSettings((256,), 256),
        network=MapSettings(pooling="align", grid=3),
        sampling=SamplingSettings(32, background_iou=(0.0, 0.5)),
        rpn=RPNSettings((48, 96), (1,), loss="dense", train_counts=(64, 32)),
    )
    backbone = Backbone("alexnet", 0.125, mean=(128, 128, 128), std=(64, 64, 64), dropout=0)
    weights = backbone.init(jax.random.key(0), backbone.get_crop_size(3))
    model = Model.start(train.classes, backbone, weights, settings)
    training = stages.TrainingSettings(steps, 4, optimizer="adamw", drop_every=None, head_rate=1)

    with stages.open_run(output_directory) as run:
        model = stages.finetune(run, model, train, None, training)
        rcnn_jax.save(replace(model, threshold=0.5), output_directory / "model")
        model = rcnn_jax.load(output_directory / "model", method=CosineFaster)
        detections = stages.detect(run, model, test)["joint"]
    print(f"mAP: {evaluate(test, detections).map:.3f}")
    return model


if __name__ == "__main__":
    tyro.cli(main)
