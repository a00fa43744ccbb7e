"""The programs of the multi-host tests: ``python -m tests.training.jobs JOB DIRECTORY``."""

import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from rcnn_jax.cli.failures import report_failures
from rcnn_jax.training import hosts
from rcnn_jax.training.process import prepare_process
from rcnn_jax.training.runs import open_run

SQUARE_COUNT, CROP_SIZE = 400, 32


def run_all_stages(run):
    """Return every kind of stage's results, and the ids of the images searched on this host."""
    # Imported here, so that the other job starts sooner.
    import flax.linen as nn

    from rcnn_jax import Model, stages
    from rcnn_jax.data import portraits, scenes
    from rcnn_jax.nets import Backbone
    from rcnn_jax.training.loop import fit
    from tests import tiny
    from tests.detectors import narrow
    from tests.training import toy_task

    # One layer, because three processes compile every stage.
    module = nn.Conv(32, (16, 16), strides=16)
    backbone = Backbone.from_linen(module, mean=(128, 128, 128), std=(64, 64, 64))
    params = toy_task.make_random_params(backbone.init, jax.random.key(0), CROP_SIZE)
    rcnn_settings = replace(tiny.SETTINGS, crop=replace(tiny.SETTINGS.crop, size=CROP_SIZE))

    def add_load_recorder(record):
        return replace(record, load=lambda: searched_ids.append(record.id) or record.load())

    # Only one step, because after it rounding decides the state of ReLUs near zero.
    training = stages.TrainingSettings(steps=1, batch_size=5, learning_rate=0.003, head_rate=1)
    dataset, searched_ids = scenes(5, seed=5), []
    recorded_dataset = replace(dataset, records=[*map(add_load_recorder, dataset.records)])
    boxes = stages.find_proposals(run, recorded_dataset, tiny.SEARCH)
    # With a class for the background, this step is the same program as the fine-tuning step.
    images = replace(portraits(9, seed=0), classes=(*dataset.classes, "unused"))
    pretrained = stages.pretrain(run, backbone, images, training, crop_size=CROP_SIZE)
    recipe = stages.Recipe(rcnn_settings, training, scaling=stages.ScaleSettings(images=3))
    rcnn = Model.start(dataset.classes, backbone, params, rcnn_settings)
    rcnn = stages.train(run, rcnn, dataset, boxes, recipe)
    task = toy_task.compute_noisy_loss, toy_task.make_params(), toy_task.sample_batch
    toy_params = fit(run.stage("toy"), run.training_mesh, *task, toy_task.SETTINGS)

    settings = narrow.DETECTORS["faster"][1]
    settings = replace(settings, network=replace(settings.network, dense_width=32))
    faster = Model.start(dataset.classes, backbone, params, settings)
    # With one image per step, the second host has only padding.
    faster = stages.finetune(run, faster, dataset, None, replace(training, batch_size=1))
    detections = [
        *stages.detect(run, rcnn, dataset, boxes)["softmax"],
        # One image per host, because each device that gets an image compiles the detector.
        *stages.detect(run, faster, replace(dataset, records=dataset.records[:2]))["joint"],
    ]
    top_scores = [image_detections.scores[:3] for image_detections in detections]
    results = {
        "exact": [[*boxes], pretrained, toy_params, rcnn.network_params, faster.params, top_scores],
        "solved": [rcnn.params["svm"], rcnn.params["bbox"]],
    }
    return results, searched_ids


def sum_squares(run, on_item):
    def compute_square(index):
        on_item(index)
        return np.array(index**2)

    stage, zero = run.stage("squares"), np.array(0)
    return stage.fold(np.add, zero, compute_square, range(SQUARE_COUNT), loaded_like=zero)


def main(job_name, directory):
    def mark_item_and_sleep(index):
        (directory.parent / f"item-{index}").touch()
        time.sleep(0.01)

    with report_failures():
        hosts.join()
        prepare_process()
        with open_run(directory) as run:
            if job_name == "squares":
                sum_squares(run, mark_item_and_sleep)
            else:
                results, searched_ids = run_all_stages(run)
                leaves = jax.tree.leaves(results)
                np.savez(directory.with_suffix(".npz"), *leaves, searched_ids=searched_ids)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
