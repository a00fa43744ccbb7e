"""The outputs of a detection experiment: the files in its run directory, and its AP table."""

import os
import tarfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

import rich

from experiments.settings import Experiment
from experiments.voc07_presets import PAPER_AP, PAPER_NOTE
from rcnn_jax.data import VOC_CLASSES, Dataset, Record
from rcnn_jax.data.images import VISUALIZATION_SUFFIX
from rcnn_jax.detectors.svm_heads import VARIANTS
from rcnn_jax.evaluation import evaluate, write_coco_results, write_devkit_results
from rcnn_jax.model import Model, save
from rcnn_jax.model.card import write_model_card
from rcnn_jax.report import ap_table, draw_detections, write_report
from rcnn_jax.report.files import make_visualization_name, write_visualization
from rcnn_jax.report.page import get_model_report_inputs
from rcnn_jax.report.summaries import describe_scores, describe_training_overlap
from rcnn_jax.report.tables import Columns
from rcnn_jax.stages.inputs import Proposals
from rcnn_jax.structs import Detections
from rcnn_jax.utils.outputs import write_atomically, write_json

HEADINGS = {"softmax": "softmax", "svm": "SVM", "svm_bbox": "SVM + regression", "joint": "AP"}


def get_split_basename(split: str) -> str:
    """Return the split's name in result files, such as ``val`` for ``Segmentation/val[:10]``."""
    return PurePath(split.partition("[")[0]).name


def quote_record_id(record: Record) -> str:
    """Percent-encode a record's id, which may contain slashes, for use as a file name."""
    return quote(os.fsencode(record.id), safe="")


def write_outputs(
    settings: Experiment, model: Model, test: Dataset, detections: Sequence[Detections]
) -> None:
    """Write the model, the detection files and the visualizations, replacing earlier ones."""
    run_directory = settings.run_dir
    # The summaries are deleted first and written last, so they always describe the saved model.
    for name in ("results.json", "report.html", "submission.tar.gz", "submission.txt"):
        (run_directory / name).unlink(missing_ok=True)
    model = replace(model, uses_imported_proposals=settings.train_proposals is not None)
    save(model, run_directory / "model", pretrained=settings.weights)
    patterns = (
        "detections/comp4_det_*.txt",
        "detections/coco.json",
        f"pictures/*{VISUALIZATION_SUFFIX}",
    )
    for stale_path in [path for pattern in patterns for path in run_directory.glob(pattern)]:
        stale_path.unlink()
    if test.protocol == "coco":
        write_coco_results(run_directory / "detections/coco.json", test, detections)
    elif test.protocol != "ilsvrc":
        split = get_split_basename(settings.test_split)
        write_devkit_results(run_directory / "detections", test, detections, split=split)
    records = test.records[: settings.visualization_count]
    for record, image_detections in zip(records, detections, strict=False):
        confident = image_detections.above(settings.threshold)
        path = run_directory / "pictures" / make_visualization_name(quote_record_id(record))
        write_visualization(path, draw_detections(record.load(), confident, test.classes))


def write_submission(settings: Experiment) -> None:
    """Archive the detection files in the layout that the VOC evaluation server expects."""
    path = settings.run_dir / "submission.tar.gz"
    with write_atomically(path, "wb") as output, tarfile.open(path, "w:gz", output) as archive:
        for file in sorted(settings.run_dir.glob("detections/comp4_det_*.txt")):
            archive.add(file, f"results/{settings.submission}/Main/{file.name}")
    print(f"wrote {path.name}, model/, detections/ and pictures/ to {settings.run_dir}")


def report_results(
    settings: Experiment,
    model: Model,
    test: Dataset,
    proposals: Proposals | None,
    detections: dict[str, Sequence[Detections]],
    *,
    ablation: Columns | None = None,
) -> None:
    """Evaluate the detections, write ``results.json`` and ``report.html``, and print the AP table.

    Args:
        detections: The detections of each of the model's variants, with the best variant last.
        ablation: Columns of mAP by ablation variant. The first column holds this run's results.
    """
    scores = {variant: evaluate(test, detections[variant]) for variant in detections}
    ap_by_variant = {variant: scores[variant].ap for variant in scores}
    best_variant = list(detections)[-1]
    best_scores = scores[best_variant]
    write_model_card(
        settings.run_dir / "model", model, scores=best_scores, pretrained=settings.weights
    )
    variants = VARIANTS if settings.detector.has_svm_heads else scores
    results = {
        "protocol": test.protocol,
        "map": {name: scores[name].map if name in scores else None for name in variants},
        "ap": ap_by_variant,
        "box": best_scores.box,
        "mask": best_scores.mask,
        "settings": asdict(settings),
    } | ({"ladder": next(iter(ablation.values()))} if ablation else {})
    write_json(settings.run_dir / "results.json", results)

    columns: dict[str, Any] = {HEADINGS[variant]: ap for variant, ap in ap_by_variant.items()}
    compare_with_paper = settings.compare_with_paper and test.classes == VOC_CLASSES
    columns |= PAPER_AP if compare_with_paper else {}
    overlap_note = describe_training_overlap(test, model.training_images)
    options: dict[str, Any] = get_model_report_inputs(model, test, proposals) | {
        "notes": [overlap_note]
    }
    options["title"] = f"{model.method} on {model.backbone.name}"
    options["tables"] = {"Variants": columns} if len(columns) > 1 else {}
    options["tables"] |= {"mAP of each ablation variant": ablation} if ablation else {}
    report_path = settings.run_dir / "report.html"
    write_report(report_path, test, detections[best_variant], best_scores, **options)
    rich.print(ap_table(columns, title="AP, percent"))
    print(f"evaluated on {test.name}; {describe_scores(best_scores)}\n{overlap_note}")
    if compare_with_paper:
        print(PAPER_NOTE)
    print(
        f"wrote results.json, report.html, model/, detections/ and pictures/ to {settings.run_dir}"
    )
