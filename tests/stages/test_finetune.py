"""Training heads on one CPU device, where compilation, feature maps and shards are concurrent."""

import logging
from dataclasses import replace

import jax
import pytest

from rcnn_jax import open_dataset, stages
from rcnn_jax.data.canvases import ImageSettings
from rcnn_jax.nets import Backbone
from rcnn_jax.recipes import FROZEN
from rcnn_jax.stages.finetune import MIN_STEPS_FOR_ESTIMATE

pytestmark = pytest.mark.usefixtures("quick_compilation")

BACKBONE = Backbone("dinov2-small", 1 / 32, (128, 128, 128), (64, 64, 64))


def test_heads_train_and_validate_on_cached_maps_after_a_time_estimate(tmp_path, caplog):
    dataset, held_out = open_dataset("demo", "test[:3]"), open_dataset("demo", "val[:2]")
    recipe = FROZEN["faster"].with_steps(MIN_STEPS_FOR_ESTIMATE)
    detector = recipe.detector.replace(
        image=ImageSettings((56,), 56, multiple=14),
        network=replace(recipe.detector.network, channels=8, dense_width=8),
        box_refiner=None,
    )
    recipe, metrics = replace(recipe, detector=detector), []
    model = recipe.start(dataset.classes, BACKBONE, BACKBONE.init(jax.random.key(0), 14))
    with (
        caplog.at_level(logging.INFO, "rcnn_jax"),
        stages.open_run(tmp_path, devices=jax.devices()[:1], callback=metrics.append) as run,
    ):
        stages.train_and_validate(run, model, dataset, recipe, held_out)

    losses = [row.values["loss"] for row in metrics if row.phase == "training"]
    assert sum(losses[-10:]) < sum(losses[:10])
    assert [row.step for row in metrics if row.phase == "validation"] == [25, 38, 50]
    assert len(list(tmp_path.glob("stages/maps-*/*"))) == 5
    assert caplog.text.index("compiling and preparing") < caplog.text.index("this takes about")
