"""R-CNN on ILSVRC2013 detection: ``python -m experiments.ilsvrc13 [paper|published] [options]``."""

import sys
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from experiments.launch import launch_experiment
from experiments.preparation import load_proposals, make_initial_model, open_splits
from experiments.results import report_results, write_outputs
from experiments.settings import Experiment
from rcnn_jax import stages
from rcnn_jax.data import Dataset, open_dataset
from rcnn_jax.data.formats.detection import resolve_source
from rcnn_jax.detectors.rcnn import RCNNSettings
from rcnn_jax.errors import InputError, require_positive
from rcnn_jax.evaluation.ilsvrc_results import write_ilsvrc_results
from rcnn_jax.model import Model
from rcnn_jax.model.published import load_published
from rcnn_jax.stages import TrainingSettings
from rcnn_jax.stages.inputs import Proposals
from rcnn_jax.training import hosts
from rcnn_jax.utils.disk_list import MappedList

NO_BOXES = np.zeros((0, 4), np.float32)


@dataclass(frozen=True)
class ILSVRC(Experiment):
    """Train R-CNN on val1 and on ground-truth boxes from train, and evaluate it on val2."""

    extra_positives: int = 1000
    """Ground-truth boxes per class from train, which is too sparsely annotated for negatives."""
    mined_images: int = 5000
    """The number of val1 images to mine hard negatives from."""
    published: bool = False
    """Skip training, and evaluate the authors' complete detector, which --weights names."""

    def __post_init__(self) -> None:
        if self.extra_positives < 0:
            raise InputError(f"extra_positives must be >= 0; got {self.extra_positives}")
        require_positive(self, "mined_images")


_PAPER = ILSVRC(
    RCNNSettings(max_detections=300),
    TrainingSettings(steps=50_000),
    data="ILSVRC2013",
    train_split="val1",
    test_split="val2",
    run_dir=Path("runs/ilsvrc13"),
)
PRESETS = {
    "paper": _PAPER,
    "published": replace(
        _PAPER,
        weights="onnxmodelzoo/rcnn-ilsvrc13-9",
        published=True,
        run_dir=Path("runs/ilsvrc13-published"),
    ),
}


def run_experiment(run: stages.Run, settings: ILSVRC) -> None:
    """Train or import the detector, and write its detections in the devkit's format."""
    settings.reject_options("submission", "first_stage")
    _, data_format, root, _ = resolve_source(settings.data)
    if data_format.protocol != "ilsvrc":
        raise InputError(f"{root}: has no ILSVRC2013_devkit directory")
    if settings.test_split.startswith("train"):
        raise InputError(
            "--test-split must be val2, val or test, because train is too sparsely annotated; "
            f"got {settings.test_split!r}"
        )
    if settings.published:
        test = open_dataset(root, settings.test_split)
        model = load_published(str(settings.weights), classes=test.classes)
        model = replace(model, settings=settings.detector, search=settings.search)
    else:
        train, test = open_splits(run, settings)
        model = train_model(run, settings, make_initial_model(run, settings, train, test), train)
    test_proposals = load_proposals(run, settings, test, settings.test_proposals)
    detections = stages.detect(run, model, test, test_proposals)
    if not hosts.is_first():
        return
    best_detections = detections[model.variants[-1]]
    write_outputs(settings, model, test, best_detections)
    write_ilsvrc_results(run.directory / "submission.txt", test, best_detections)
    if not settings.test_split.startswith("test"):  # The test annotations are withheld.
        report_results(settings, model, test, test_proposals, detections)
    print(f"wrote the detections in the devkit's format to {run.directory / 'submission.txt'}")


def train_model(run: stages.Run, settings: ILSVRC, model: Model, train: Dataset) -> Model:
    """Train on ``train``, adding the extra positives for fine-tuning and for the SVMs."""
    boxes = load_proposals(run, settings, train, settings.train_proposals)
    extra_count = settings.extra_positives
    extra_records = (
        open_dataset(settings.data, f"train{extra_count}").records if extra_count else ()
    )
    combined = replace(train, records=[*train.records, *extra_records])

    def select_proposals(indices: Container[int]) -> Proposals:
        """Return proposals for ``combined`` that are empty except at ``indices``."""
        return MappedList(
            lambda index: boxes[index] if index in indices else NO_BOXES,
            range(len(combined.records)),
        )

    all_proposals = select_proposals(range(len(boxes)))
    ranks = np.random.default_rng(0).permutation(len(boxes))
    mined_proposals = select_proposals(set(np.flatnonzero(ranks < settings.mined_images)))
    model = stages.finetune(
        run, model, combined, all_proposals, settings.finetune, settings.windows
    )
    model = stages.train_svms(run, model, combined, mined_proposals, settings.svm, settings.scaling)
    return stages.train_regressors(run, model, train, boxes, settings.regression, settings.scaling)


def main(arguments: list[str]) -> None:
    """Run the experiment with the command-line ``arguments``."""
    launch_experiment("ilsvrc13", PRESETS, run_experiment, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
