"""Train a small Faster R-CNN in a plain optax loop: ``python examples/training_loop.py --steps N``.

It uses only the detector's three pure functions and the batch loader, on the generated demo data.
"""

import argparse

import jax
import numpy as np
import optax

from rcnn_jax import Example, open_dataset
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.components.rpn import RPNSettings
from rcnn_jax.detectors.components.sampling import SamplingSettings
from rcnn_jax.detectors.faster import FasterSettings, faster_rcnn
from rcnn_jax.nets import Backbone
from rcnn_jax.stages.examples import example_batches
from rcnn_jax.structs import Tree

BATCH_SIZE, IMAGE_SIDE, LOG_INTERVAL = 4, 192, 10
BACKBONE = Backbone("alexnet", width=1 / 8, mean=(128, 128, 128), std=(64, 64, 64), dropout=0)
SETTINGS = FasterSettings(
    image=ImageSettings((IMAGE_SIDE,), IMAGE_SIDE),  # one canvas shape, so one compilation
    network=MapSettings(pooling="align", grid=3),
    sampling=SamplingSettings(32, background_iou=(0.0, 0.5)),
    rpn=RPNSettings((32, 60, 100), (1,), train_counts=(64, 64), test_counts=(64, 32)),
    min_score=0.001,
)


def main(step_count: int) -> None:
    """Train for ``step_count`` steps, and print the loss and a test image's best detections."""
    dataset = open_dataset("demo", "train")
    detector = faster_rcnn(BACKBONE, SETTINGS, num_classes=len(dataset.classes))
    optimizer = optax.adam(1e-3)

    @jax.jit
    def train_step(params: Tree, optimizer_state: Tree, batch: Example, step: int) -> Tree:
        keys = jax.random.split(jax.random.key(step), BATCH_SIZE)  # one for each example

        def compute_loss(params: Tree) -> jax.Array:
            return sum(term.mean() for term in detector.loss(params, batch, keys).values())

        loss, gradients = jax.value_and_grad(compute_loss)(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state, loss

    params = jax.jit(detector.init)(jax.random.key(0))
    optimizer_state = jax.jit(optimizer.init)(params)
    load_batch, rng = example_batches(dataset, None, SETTINGS.image), np.random.default_rng(0)
    for step in range(step_count):
        batch, _ = load_batch(rng, BATCH_SIZE, step)
        params, optimizer_state, loss = train_step(params, optimizer_state, batch, step)
        if step % LOG_INTERVAL == 0 or step == step_count - 1:
            print(f"step {step}: loss {loss:.3f}")

    image = open_dataset("demo", "test[:1]").records[0].load()
    canvas, scale_factors = SETTINGS.image.fit(image, IMAGE_SIDE)
    detections = jax.jit(detector.predict)(params, canvas).trimmed()
    boxes = np.rint(detections.boxes[:3] / scale_factors)  # in the original image's pixels
    for box, score, label in zip(boxes, detections.scores, detections.labels, strict=False):
        print(f"{dataset.classes[label]}: score {score:.2f}, box {box}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="the number of training steps")
    main(parser.parse_args().steps)
