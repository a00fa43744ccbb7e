"""Each shared-map detector learns from random weights to detect in unseen synthetic scenes."""

import math
from dataclasses import replace
from functools import cache

import jax
import pytest

import rcnn_jax
from rcnn_jax import stages
from rcnn_jax.data import portraits
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.detectors.mask import MaskSettings
from rcnn_jax.evaluation import evaluate
from rcnn_jax.training.optimizers import ADAMW
from tests import tiny
from tests.detectors import narrow

TRAINING = replace(ADAMW, steps=400, batch_size=3, learning_rate=2e-3, frozen=("conv1",))
PRETRAINING = replace(TRAINING, steps=500, batch_size=32, frozen=())
IMAGE = ImageSettings((288,), 288)  # At stride 16, smaller shapes are indistinguishable.
SAMPLING = replace(narrow.SAMPLING, foreground_fraction=0.5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with stages.open_run(tmp_path_factory.mktemp("run"), devices=jax.devices()[:1]) as run:
        yield run


@pytest.fixture(scope="module")
def weights(run):
    """Parameters pre-trained on small crops, with a new fc6 for a larger grid."""
    backbone, images = narrow.ALEXNET, portraits(2000, seed=0)
    images = replace(images, load=cache(images.load))
    pretrained = stages.pretrain(run, backbone, images, PRETRAINING, crop_size=67)
    return pretrained | {"fc6": backbone.init(jax.random.key(0), backbone.get_crop_size(3))["fc6"]}


@pytest.fixture(scope="module")
def datasets():
    return [rcnn_jax.open_dataset("demo", split) for split in ("train", "test[:30]")]


def make_settings(method):
    if method == "mask":  # without a pyramid, which compiles faster
        head = narrow.DETECTORS["mask"][1].mask
        return MaskSettings(**vars(make_settings("faster")), mask=head)
    settings = replace(narrow.DETECTORS[method][1], image=IMAGE, sampling=SAMPLING)
    if method == "faster":
        return replace(settings, rpn=replace(settings.rpn, sizes=(48, 88, 150)))
    return settings


@pytest.mark.parametrize("method", narrow.DETECTORS)
def test_detector_learns_synthetic_scenes(
    method, run, weights, datasets, disable_optimizations, tmp_path
):
    (train, test), scaling = datasets, stages.ScaleSettings(images=10)
    augmentation = stages.Augmentation((0.9, 1.1), 0.1) if method == "fast" else None
    training = replace(TRAINING, augmentation=augmentation)
    recipe = stages.Recipe(make_settings(method), training, narrow.SEARCH, scaling=scaling)
    model = recipe.start(train.classes, narrow.ALEXNET, weights)
    train_proposals, test_proposals = (
        stages.find_proposals(run, dataset, model.search) if model.needs_proposals else None
        for dataset in datasets
    )
    model = stages.train(run, model, train, train_proposals, recipe)
    rcnn_jax.save(model, tmp_path / "model")
    loaded = rcnn_jax.load(tmp_path / "model")
    with disable_optimizations():
        detections, cached = (
            stages.detect(run, model, test, test_proposals)[model.variants[-1]] for _ in range(2)
        )
        reloaded = loaded(test.records[0].load(), threshold=-math.inf)

    scores = evaluate(test, detections)
    assert scores.map > 0.5
    assert method != "mask" or scores.mask["ap50"] > 0.5
    tiny.assert_close(cached, detections, tolerance=0)
    assert loaded.settings == model.settings
    if method == "mask":  # the test stage stores masks in float16
        reloaded = reloaded._replace(masks=reloaded.masks.astype("float16"))
    tiny.assert_close(reloaded, detections[0])
