"""Store a tiny run directory and model: ``python -m tests.reference.record_formats DIRECTORY``.

Run it once for each new format. Older samples are never changed, and must still load.
"""

import math
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np

import rcnn_jax
from rcnn_jax import Truth, stages
from rcnn_jax.data import Dataset, Record
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.nets import Backbone
from rcnn_jax.proposals import SearchSettings
from tests.reference.network_inputs import make_tensor

BACKBONE = Backbone(width=1 / 128, mean=(128, 128, 128), std=(64, 64, 64))
RECIPE = stages.Recipe(
    RCNNSettings(CropSettings(67, 6), candidates=4),
    stages.TrainingSettings(steps=2, batch_size=4),
    SearchSettings(mode="single", limit=12),
)


def make_image(left):
    """Compute an image with one square. A drawing library's output might change."""
    image = (np.indices((64, 80, 3)).sum(axis=0) // 16 * 25).astype(np.uint8)
    image[10:40, left : left + 30] = 255, 40, 0
    return image


def make_dataset():
    def make_record(left):
        box, difficult = np.float32([[left, 10, left + 30, 40]]), np.zeros(1, bool)
        truth = Truth(box, np.zeros(1, np.int32), difficult, ~difficult)
        return Record(f"at{left}", 64, 80, truth, f"at{left}", partial(make_image, left))

    return Dataset("squares", ("square",), [make_record(5), make_record(40)], "area")


def train_and_detect(run_directory):
    """Return the trained model, its detections in the training images, and the proposals."""
    dataset = make_dataset()
    weights = jax.tree.map_with_path(
        lambda path, leaf: make_tensor(f"{path[0].key}.{path[1].key}", leaf.shape),
        BACKBONE.get_param_shapes(67),
    )
    with stages.open_run(run_directory, devices=jax.devices()[:1]) as run:
        proposals = stages.find_proposals(run, dataset, RECIPE.search)
        model = stages.train(
            run, RECIPE.start(dataset.classes, BACKBONE, weights), dataset, proposals, RECIPE
        )
        return model, stages.detect(run, model, dataset, proposals)["svm_bbox"], proposals


def record_samples(output_directory):
    model, _, proposals = train_and_detect(output_directory / "run")
    rcnn_jax.save(model, output_directory / "model")
    detections = model(make_image(5), proposals[0], threshold=-math.inf)
    np.savez(
        output_directory / "found.npz",
        proposals=proposals[0],
        boxes=detections.boxes,
        scores=detections.scores,
    )
    for marker in output_directory.rglob("commit_success.txt"):
        marker.write_text("")  # it contains the recording machine's paths
    (output_directory / "run/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    record_samples(Path(sys.argv[1]))
