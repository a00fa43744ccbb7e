"""ION and its ablation study: ``python -m experiments.ion [voc|coco|small] [options]``."""

import logging
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import rich

from experiments.launch import launch_experiment
from experiments.preparation import load_proposals, make_initial_model, open_splits
from experiments.results import report_results, write_outputs
from experiments.settings import Experiment, make_small_preset
from rcnn_jax import stages
from rcnn_jax.data import Dataset
from rcnn_jax.detectors.components.refinement import VOTING, Refinement
from rcnn_jax.detectors.components.roi_features import MapSettings
from rcnn_jax.detectors.fast import FastSettings
from rcnn_jax.detectors.ion import RPN_22, IONSettings
from rcnn_jax.evaluation import evaluate, proposal_quality
from rcnn_jax.model import Model
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.report.summaries import describe_proposals
from rcnn_jax.report.tables import make_fraction_table
from rcnn_jax.stages import TrainingSettings
from rcnn_jax.stages.inputs import Proposals, get_image_digests
from rcnn_jax.training import hosts
from rcnn_jax.utils.disk_list import DiskBackedList

logger = logging.getLogger("rcnn_jax.experiments")

FAST, SKIP_POOLING, NORMALIZED = "Fast R-CNN", "+ skip pooling", "+ normalisation"
IRNN, SEGMENTED, WITH_RPN = "+ IRNN", "+ segmentation", "+ RPN"
WITH_VOTING, WITH_FLIPS = "+ voting", "+ flips"

PAPER_MAP = {
    FAST: 0.700,
    SKIP_POOLING: 0.636,
    NORMALIZED: 0.746,
    SEGMENTED: 0.765,
    WITH_VOTING: 0.785,
}
PAPER_NOTE = (
    "The authors train VGG16 on VOC 2007 and 2012, and evaluate on VOC 2007 test. Their results "
    "are quoted from secondary sources.\nThey use dropout, and two regression rounds with voting. "
    "Without dropout they reach 79.2 mAP, and flips add 0.8."
)


@dataclass(frozen=True)
class IONExperiment(Experiment):
    """Train ION and its ablation variants, all with the same proposals and number of steps."""

    ladder: bool = True
    """Train the ablation variants, from Fast R-CNN up. With --no-ladder, train only ION."""


def _make_vgg16_preset(
    detector: IONSettings, first_steps: int, finetune_steps: int, **overrides: Any
) -> Experiment:
    schedule = TrainingSettings(batch_size=4, microbatch_size=1, clip_norm=20, head_rate=1.0)
    return Experiment(
        detector,
        replace(
            schedule, steps=finetune_steps, learning_rate=1e-3, final_rate=1e-5, frozen=("early",)
        ),
        SearchSettings(limit=2000),
        first_stage=replace(
            schedule,
            steps=first_steps,
            learning_rate=5e-3,
            final_rate=1e-4,
            frozen=("all",),
            seed=1,
        ),
        threshold=0.5,
        weights="vgg16",
        **overrides,
    )


_PRESETS = {
    "voc": _make_vgg16_preset(
        IONSettings(refine=Refinement(2, voting=VOTING["voc"], flip=True)),
        40_000,
        100_000,
        data="VOCdevkit/VOC2007",  # tfds has no masks
    ),
    "coco": _make_vgg16_preset(
        IONSettings(
            refine=Refinement(2, voting=VOTING["coco"], flip=True),
            rpn=RPN_22,
            trained_proposals=1000,
        ),
        80_000,
        320_000,
        data="coco",
        train_split="train2017",
        test_split="val2017",
    ),
    "small": make_small_preset(
        "ion", data="VOCdevkit/VOC2007", train_split="train[:2000]", test_split="val[:500]"
    ),
}
PRESETS = {
    name: replace(IONExperiment(**vars(preset)), run_dir=Path(f"runs/ion-{name}"))
    for name, preset in _PRESETS.items()
}


def list_ablation_variants(full: IONSettings) -> dict[str, FastSettings]:
    """Return the ablation variants by name, from Fast R-CNN to ``full``, each adding one component.

    Only the last two, which need no training of their own, have test-time refinement. A component
    that ``full`` disables has no variant.
    """
    with_rpn = replace(full, refine=Refinement())
    segmented = replace(with_rpn, rpn=None, trained_proposals=None)
    recurrent = replace(segmented, segmentation_weight=None)
    normalized = replace(recurrent, network=replace(full.network, irnn_units=None))
    network = MapSettings(**_get_field_values(MapSettings, full.network))
    variants = {
        FAST: replace(FastSettings(**_get_field_values(FastSettings, segmented)), network=network),
        SKIP_POOLING: replace(normalized, network=replace(normalized.network, normalise=False)),
        NORMALIZED: normalized,
        IRNN: recurrent,
        SEGMENTED: segmented,
        WITH_RPN: with_rpn,
        WITH_VOTING: replace(full, refine=replace(full.refine, flip=False)),
        WITH_FLIPS: full,
    }
    return {
        name: variant
        for (name, variant), previous in zip(
            variants.items(), (None, *variants.values()), strict=False
        )
        if variant != previous
    }


def _get_field_values(base_class: type, settings: object) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(base_class)}


def run_experiment(run: stages.Run, settings: IONExperiment) -> None:
    """Train and evaluate each ablation variant, and write the results of the last."""
    full = settings.detector
    assert isinstance(full, IONSettings)
    settings.reject_options("submission")
    train, test = open_splits(run, settings)
    if not any(record.masks for record in train.records):
        logger.warning(f"{train.name}: no image has masks, so the segmentation loss is disabled")
        full = replace(full, segmentation_weight=None)
    make_initial_model(run, settings, train, test)  # Validates the settings before the slow stages.
    train_proposals = load_proposals(run, settings, train, settings.train_proposals)
    test_proposals = load_proposals(run, settings, test, settings.test_proposals)

    # Variants that differ only at test time share a model. Only the latest stays in memory.
    map_by_variant, trained_models = {}, {}
    for name, detector in (
        list_ablation_variants(full) if settings.ladder else {"ION": full}
    ).items():
        logger.info(f"== {name}")
        if (unrefined := replace(detector, refine=Refinement())) not in trained_models:
            recipe = replace(settings, detector=unrefined)
            model = make_initial_model(run, recipe, train, test)
            trained_models = {unrefined: stages.train(run, model, train, train_proposals, recipe)}
        model = replace(trained_models[unrefined], settings=detector)
        detections = stages.detect(run, model, test, test_proposals)
        map_by_variant[name] = evaluate(test, detections[model.variants[-1]]).map
        logger.info(f"{name}: {100 * map_by_variant[name]:.1f} mAP")

    if full.rpn:
        test_proposals = _add_rpn_proposals(run, model, test, test_proposals)
    if not hosts.is_first():
        return
    write_outputs(settings, model, test, detections[model.variants[-1]])
    columns = {"this run": map_by_variant, "authors": PAPER_MAP} if settings.ladder else None
    report_results(settings, model, test, test_proposals, detections, ablation=columns)
    if columns:
        rich.print(make_fraction_table(columns, title="mAP, percent"))
        print(PAPER_NOTE)


def _add_rpn_proposals(
    run: stages.Run, model: Model, test: Dataset, external: Proposals
) -> Proposals:
    """Append the RPN's proposals to the ``external`` ones, and log the recall of both sets."""
    stage = run.stage(
        "RPN", model.backbone, model.unrefined().settings, model.params, get_image_digests(test)
    )
    from_rpn = stage.map(
        lambda record: model.rpn_proposals(record.load()), test.records, like=external[0]
    )
    mixed = DiskBackedList(np.concatenate(pair) for pair in zip(external, from_rpn, strict=True))
    for name, boxes in (("RPN only", from_rpn), ("mixed", mixed)):
        logger.info(f"{name}, {describe_proposals(test, proposal_quality(test, boxes))}")
    return mixed


def main(arguments: list[str]) -> None:
    """Run the experiment with the command-line ``arguments``."""
    launch_experiment("ion", PRESETS, run_experiment, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
