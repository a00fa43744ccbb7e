"""The R-CNN paper's ablations: ``python -m experiments.ablation [paper|demo|vgg16] [options]``."""

import sys
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import rich

from experiments.launch import launch_experiment
from experiments.preparation import load_proposals, make_initial_model, open_splits
from experiments.settings import Experiment
from experiments.voc07_presets import PRESETS as VOC_PRESETS
from rcnn_jax import stages
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation import evaluate
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.report import write_report
from rcnn_jax.report.summaries import describe_protocol
from rcnn_jax.report.tables import make_fraction_table
from rcnn_jax.stages import ScaleSettings, SVMSettings, TrainingSettings
from rcnn_jax.stages.ablation import compare_layers
from rcnn_jax.training import hosts
from rcnn_jax.utils.outputs import write_json

PAPER_MAP = {
    "pool5, SVM": 0.442,
    "fc6, SVM": 0.462,
    "fc7, SVM": 0.447,
    "fine-tuned pool5, SVM": 0.473,
    "fine-tuned fc6, SVM": 0.531,
    "fine-tuned fc7, SVM": 0.542,
    "fine-tuned fc7, SVM + regression": 0.585,
    "fine-tuned softmax": 0.509,
}
PAPER_HEADING = "paper: CaffeNet, VOC 2007 test"


@dataclass(frozen=True)
class Ablation(Experiment):
    """Evaluate R-CNN's heads on each layer, before and (unless it has 0 steps) after tuning."""

    crops: tuple[Literal["stretched", "square"], ...] = ("stretched", "square")
    """The crop types to compare: the box stretched to a square, or the square that encloses it."""


_PRESETS = {
    "paper": VOC_PRESETS["paper"],
    "demo": VOC_PRESETS["demo"],
    "vgg16": Experiment(
        finetune=TrainingSettings(steps=0),
        search=SearchSettings(limit=200),
        scaling=ScaleSettings(images=20, boxes_per_image=32),
        svm=SVMSettings(regions_per_image=64),
        train_split="train[:300]",
        test_split="val[:100]",
        weights="vgg16",
    ),
}
PRESETS = {
    name: replace(Ablation(**vars(preset)), run_dir=Path(f"runs/ablation-{name}"))
    for name, preset in _PRESETS.items()
}


def run_experiment(run: stages.Run, settings: Ablation) -> None:
    """Compute the mAP of every combination of crop type, fine-tuning, layer and head."""
    detector: Any = settings.detector
    if not settings.crops or detector.crop is None:
        raise InputError("--crops must list stretched, square or both, for a detector of crops")
    settings.reject_options("submission", "first_stage")
    train, test = open_splits(run, settings)
    initial_model = make_initial_model(run, settings, train, test)
    train_data = train, load_proposals(run, settings, train, settings.train_proposals)
    test_data = test, load_proposals(run, settings, test, settings.test_proposals)
    map_by_crop: dict[str, dict[str, float]] = defaultdict(dict)
    for crop_type in settings.crops:
        crop = replace(detector.crop, square=crop_type == "square")
        models = {"": replace(initial_model, settings=replace(detector, crop=crop))}
        if settings.finetune.steps:
            models["fine-tuned "] = stages.finetune(
                run, models[""], *train_data, settings.finetune, settings.windows
            )
        for prefix, model in models.items():
            detections = compare_layers(run, model, train_data, test_data, settings)
            for variant, variant_detections in detections.items():
                row = variant.replace(" svm", ", SVM").replace("_bbox", " + regression")
                map_by_crop[crop_type][prefix + row] = evaluate(test, variant_detections).map
        if crop_type == settings.crops[0]:  # The report analyzes this crop type's last model.
            layer = model.layers["svm"]
            report_model, report_detections = model, detections[f"{layer} svm_bbox"]
            report_variant = f"{prefix}{layer} with regression, {crop_type}"

    if not hosts.is_first():
        return
    columns = {**map_by_crop, PAPER_HEADING: PAPER_MAP}
    write_json(
        run.directory / "results.json",
        {"protocol": test.protocol, "map": map_by_crop, "settings": asdict(settings)},
    )
    write_report(
        run.directory / "report.html",
        test,
        report_detections,
        evaluate(test, report_detections),
        title=f"Ablations, with details of {report_variant}",
        proposals=test_data[1],
        losses=report_model.losses,
        tables={"mAP of each variant": columns},
    )
    rich.print(make_fraction_table(columns, title="mAP, percent"))
    print(f"evaluated on {test.name}; {describe_protocol(test.protocol)}")
    print(f"wrote results.json and report.html to {run.directory}")


def main(arguments: list[str]) -> None:
    """Run the experiment with the command-line ``arguments``."""
    launch_experiment("ablation", PRESETS, run_experiment, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
