"""Detectors on PASCAL VOC 2007: ``python -m experiments.voc07 [PRESET] [options]``."""

import sys

from experiments.launch import launch_experiment
from experiments.preparation import (
    defer_test_proposals,
    load_proposals,
    make_initial_model,
    open_splits,
)
from experiments.results import report_results, write_outputs, write_submission
from experiments.settings import Experiment
from experiments.voc07_presets import PRESETS
from rcnn_jax import stages
from rcnn_jax.training import hosts


def run_experiment(run: stages.Run, settings: Experiment) -> None:
    """Train a detector, run it on the test split, and write the results or a submission."""
    train, test = open_splits(run, settings)
    model = make_initial_model(run, settings, train, test)
    if model.needs_proposals:
        train_proposals = load_proposals(run, settings, train, settings.train_proposals)
        with defer_test_proposals(run, settings, test) as get_test_proposals:
            model = stages.train(run, model, train, train_proposals, settings)
            test_proposals = get_test_proposals()
    else:
        model, test_proposals = stages.train(run, model, train, None, settings), None
    detections = stages.detect(run, model, test, test_proposals)
    if not hosts.is_first():
        return
    write_outputs(settings, model, test, detections[model.variants[-1]])
    if settings.submission:
        write_submission(settings)
    else:
        report_results(settings, model, test, test_proposals, detections)


def main(arguments: list[str]) -> None:
    """Run the experiment with the command-line ``arguments``."""
    launch_experiment("voc07", PRESETS, run_experiment, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
