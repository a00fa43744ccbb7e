"""Store a tiny model of every method: ``python -m tests.reference.record_methods DIRECTORY``.

It also stores the run directory that trained them, and one that was interrupted while mining.
Run it once for each new format, at the commit that releases it. Older samples must keep opening.
"""

import math
import shutil
import sys
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np

import rcnn_jax
from rcnn_jax import Truth, stages
from rcnn_jax.data import Dataset, Record
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.data.rle import encode_patch
from rcnn_jax.detectors.components.refinement import Refinement
from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.components.rpn import RPNSettings
from rcnn_jax.detectors.components.skip_pooling import SkipSettings
from rcnn_jax.detectors.fast import FastSettings, SamplingSettings
from rcnn_jax.detectors.faster import FasterSettings
from rcnn_jax.detectors.ion import IONSettings
from rcnn_jax.detectors.mask import PYRAMID_RPN, MaskHeadSettings, MaskSettings
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.detectors.sppnet import SPPSettings
from rcnn_jax.nets import Backbone
from rcnn_jax.proposals import SearchSettings

IMAGE_SHAPE = 64, 80
CAFFENET = Backbone(width=1 / 128, mean=(128, 128, 128), std=(64, 64, 64))
RESNET = replace(CAFFENET, architecture="resnet18", width=1 / 64)
DINOV2 = replace(CAFFENET, architecture="dinov2-small", width=1 / 64)

_IMAGE = ImageSettings((64,), 96)
_ALIGNED = MapSettings(pooling="align", grid=2, channels=4, dense_width=16)
_JOINT = {"sampling": SamplingSettings(8, background_iou=(0.0, 0.5)), "max_detections": 6}
_COUNTS = {"train_counts": (16, 8), "test_counts": (16, 8), "train_across_border": True}
_TRAINING = stages.TrainingSettings(steps=2, batch_size=2, learning_rate=1e-4)


def _make_recipe(detector, training=_TRAINING):
    search, svm = SearchSettings(mode="single", limit=12), stages.SVMSettings(0.05, refit_after=12)
    return stages.Recipe(detector, training, search, svm=svm)


METHODS = {
    "rcnn": (CAFFENET, _make_recipe(RCNNSettings(CropSettings(67, 6), candidates=4))),
    "sppnet": (
        CAFFENET,
        _make_recipe(
            SPPSettings(
                _IMAGE, MapSettings(grid=2, coarser_grids=(1,)), _JOINT["sampling"], candidates=4
            )
        ),
    ),
    "fast": (CAFFENET, _make_recipe(FastSettings(_IMAGE, _ALIGNED, **_JOINT))),
    "faster": (
        DINOV2,
        _make_recipe(
            FasterSettings(
                ImageSettings((56,), 70, multiple=14),
                replace(_ALIGNED, neck=1),
                **_JOINT,
                rpn=RPNSettings((24, 40), (1,), loss="dense", min_side=2, **_COUNTS),
                second_look=True,
                min_score=0.001,
            ),
            replace(_TRAINING, frozen=("all",)),
        ),
    ),
    "mask": (
        RESNET,
        _make_recipe(
            MaskSettings(
                _IMAGE,
                replace(_ALIGNED, pyramid=16),
                **_JOINT,
                rpn=replace(PYRAMID_RPN, sizes=(24, 40, 64), ratios=(1,), **_COUNTS),
                mask=MaskHeadSettings(grid=3, channels=4, depth=1),
            )
        ),
    ),
    "ion": (
        CAFFENET,
        _make_recipe(
            IONSettings(
                _IMAGE,
                SkipSettings(pooling="align", grid=2, irnn_units=4),
                **_JOINT,
                refine=Refinement(voting=(0.3, 0.5), flip=True),
            )
        ),
    ),
}


def make_image(left, label):
    """Compute a textured image with one square. A drawing library's output might change."""
    rows, columns, channels = np.indices((*IMAGE_SHAPE, 3))
    image = ((rows + columns) // 16 * 25 + rows * (columns + channels) % 13).astype(np.uint8)
    image[10:40, left : left + 30] = [(255, 40, 0), (0, 200, 255)][label]
    return image


def make_dataset():
    def make_record(left, label):
        name, difficult = f"at{left}", np.zeros(1, bool)
        boxes = np.float32([[left, 10, left + 30, 40]])
        truth = Truth(boxes, np.int32([label]), difficult, ~difficult)
        mask = encode_patch(np.ones((30, 30), bool), top=10, left=left, shape=IMAGE_SHAPE)
        load_image = partial(make_image, left, label)
        return Record(name, *IMAGE_SHAPE, truth, name, load_image, lambda: [mask], name)

    records = [make_record(5, 0), make_record(40, 1), make_record(20, 0)]
    return Dataset("squares", ("red", "blue"), records, "area")


def make_params(shapes):
    """Sample parameters with NumPy: stage keys hash their bits, which XLA does not keep stable."""

    def sample_leaf(path, leaf):
        rng = np.random.default_rng(zlib.crc32("/".join(part.key for part in path).encode()))
        if path[-1].key == "kernel":
            return np.float32(rng.normal(0, math.prod(leaf.shape[:-1]) ** -0.5, leaf.shape))
        return np.float32(rng.uniform(0, 0.1, leaf.shape) + (path[-1].key == "scale"))

    return jax.tree.map_with_path(sample_leaf, shapes)


def make_initial_model(method, classes):
    backbone, recipe = METHODS[method]
    detector = recipe.detector.build(backbone, num_classes=len(classes))
    shapes = jax.eval_shape(detector.init, jax.random.key(0))
    parts = shapes.keys() - {"softmax", "bbox", "rpn", "mask", "segmentation"}
    params = make_params({part: shapes[part] for part in parts})
    return rcnn_jax.Model(classes, backbone, params, recipe.detector, recipe.search)


def train_and_detect(method, run_directory, dataset=None, **run_options):
    """Return the trained model, its last variant's detections, and the proposals or None."""
    dataset, recipe = dataset or make_dataset(), METHODS[method][1]
    model, proposals = make_initial_model(method, dataset.classes), None
    with stages.open_run(run_directory, devices=jax.devices()[:1], **run_options) as run:
        if model.needs_proposals:
            proposals = stages.find_proposals(run, dataset, recipe.search)
        model = stages.train(run, model, dataset, proposals, recipe)
        return model, stages.detect(run, model, dataset, proposals)[model.variants[-1]], proposals


def record_interrupted_run(complete_directory, run_directory):
    """Store R-CNN's stages up to a mining checkpoint that lacks the last image."""

    def raise_interruption():
        raise InterruptedError

    for name in ("proposals", "fine-tune", "feature-scale", "positives"):
        for stage in complete_directory.glob(f"stages/{name}-*"):
            shutil.copytree(stage, run_directory / "stages" / stage.name)
    dataset = make_dataset()
    records = [*dataset.records[:-1], replace(dataset.records[-1], load=raise_interruption)]
    with suppress(InterruptedError):
        train_and_detect("rcnn", run_directory, replace(dataset, records=records), save_every=0)


def record_samples(output_directory):
    for method in METHODS:
        model, _, proposals = train_and_detect(method, output_directory / "run")
        if method == "rcnn":
            record_interrupted_run(output_directory / "run", output_directory / "interrupted")
        rcnn_jax.save(model, output_directory / method)
        inputs = {"proposals": proposals[0]} if proposals else {}
        detections = model(make_image(5, 0), *inputs.values(), threshold=-math.inf)._asdict()
        fields = {name: field for name, field in detections.items() if field is not None}
        np.savez(output_directory / f"{method}.npz", **inputs, **fields)
    for marker in output_directory.rglob("commit_success.txt"):
        marker.write_text("")  # it contains the recording machine's paths
    for lock in output_directory.glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    record_samples(Path(sys.argv[1]))
