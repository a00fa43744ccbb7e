"""Runs ``experiments.voc07``, and kills it with SIGKILL after a stage has saved partial progress.

Usage: python -m tests.experiments.kill_job STAGE ITEM_COUNT [EXPERIMENT_ARGUMENT ...]
It uses one device, and prints a JSON object of the item index at which each stage started.
"""

import json
import os
import runpy
import signal
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import jax

from rcnn_jax import stages
from rcnn_jax.training import runs, stage


def run_until_killed(stage_name, item_count):
    open_stage, track_progress = runs.Run.stage, stage.track_progress
    start_indices = {}

    def open_stage_saving_every_item(run, name, *inputs, **options):
        run = replace(run, save_every=0) if name == stage_name else run
        return open_stage(run, name, *inputs, **options)

    def track_and_kill(items, name, **options):
        start_indices[name] = options["completed_count"]
        for index, item in enumerate(track_progress(items, name, **options)):
            if (name, index) == (stage_name, item_count):
                print(json.dumps(start_indices), flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            yield item

    with (
        patch.object(stages, "open_run", partial(stages.open_run, devices=jax.devices()[:1])),
        patch.object(runs.Run, "stage", open_stage_saving_every_item),
        patch.object(stage, "track_progress", track_and_kill),
    ):
        runpy.run_module("experiments.voc07", run_name="__main__")


if __name__ == "__main__":
    run_until_killed(sys.argv.pop(1), int(sys.argv.pop(1)))
