"""Semantic segmentation by classifying regions: ``python -m experiments.segmentation [PRESET]``."""

import hashlib
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import cv2
import numpy as np
import rich

from experiments.launch import launch_experiment
from experiments.results import get_split_basename, quote_record_id
from rcnn_jax import segmentation, stages
from rcnn_jax.data import Dataset, Record, open_dataset
from rcnn_jax.data.label_maps import PALETTE, make_label_map_loader, write_label_map
from rcnn_jax.data.splits import exclude_test_images
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation.segmentation import compute_class_ious, compute_pixel_confusion
from rcnn_jax.nets import load_weights
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.proposals.masks import Partition, read_masks, search_masks
from rcnn_jax.report import ap_table
from rcnn_jax.report.gallery import encode_jpeg
from rcnn_jax.report.page import write_page
from rcnn_jax.report.summaries import describe_dataset
from rcnn_jax.segmentation import FeatureSettings, PasteSettings, Source, SVRSettings
from rcnn_jax.training import hosts
from rcnn_jax.utils.outputs import write_json

logger = logging.getLogger("rcnn_jax.experiments")

PAPER_NOTE = (
    "The paper reports a mean IoU of 43.0 (full), 43.7 (fg) and 47.9 (full+fg) on VOC 2011 val. "
    "It trains on far more labels, warps 150 CPMC regions per image, and pastes the best three."
)
MAX_VISUALIZATIONS = 12
VISUALIZATION_WIDTH_PIXELS = 520


@dataclass(frozen=True)
class Segmentation:
    """Fit an overlap regressor per class, paste the best regions, and compute the mean IoU."""

    data: str = "VOCdevkit/VOC2007"
    """A VOC directory, or another dataset with masks. demo has the splits train and test."""
    train_split: str = "Segmentation/train"
    """The training split. Append a slice, as in train[:10], to use only part of it."""
    test_split: str = "Segmentation/val"
    """The split to evaluate on. Its images must have masks."""
    weights: str = "caffenet"
    """Pretrained weights: a backbone name, a hub repository or a file."""
    search: SearchSettings = SearchSettings(limit=150)
    masks: Path | None = None
    """A directory of region masks from CPMC or MCG (IMAGE.mat), instead of selective search."""
    features: FeatureSettings = FeatureSettings()
    svr: SVRSettings = SVRSettings()
    paste: PasteSettings = PasteSettings()
    run_dir: Path = Path("runs/segmentation")
    """The directory for checkpoints and results. Repeating the command resumes from it."""


PRESETS = {
    "paper": Segmentation(),
    "small": Segmentation(
        weights="dinov2-small",
        search=SearchSettings(limit=600),
        features=FeatureSettings(shared_side=336),
        paste=PasteSettings(averaged_above=0.14),
        run_dir=Path("runs/segmentation-small"),
    ),
}


def run_experiment(run: stages.Run, settings: Segmentation) -> None:
    """Fit the regressors, segment the test split, and write the results."""
    train = open_dataset(settings.data, settings.train_split)
    test = open_dataset(settings.data, settings.test_split, classes=train.classes)
    logger.info(f"{describe_dataset(train)}\n{describe_dataset(test)}")
    train = exclude_test_images(train, test, logger.warning)
    # Missing or unreadable ground truth raises here, before the slow stages.
    _, load_ground_truth = (
        make_label_map_loader(settings.data, dataset) for dataset in (train, test)
    )
    for record in test.records:
        load_ground_truth(record)
    source = make_region_source(run, settings, [*train.records, *test.records])
    svrs = segmentation.train_svrs(run, train, source, settings.svr)
    label_maps = segmentation.segment(run, test, source, svrs, settings.paste)
    if not hosts.is_first():
        return
    report_results(settings, test, load_ground_truth, label_maps)


def make_region_source(run: stages.Run, settings: Segmentation, records: list[Record]) -> Source:
    """Make the source of region masks, from ``--masks`` or selective search, and their features."""
    directory, (backbone, params) = settings.masks, load_weights(settings.weights)
    paths = {record.id: directory / f"{record.id}.mat" for record in records} if directory else {}
    if missing := [path for path in paths.values() if not path.is_file()]:
        raise InputError(f"{missing[0]}: no such file; --masks lacks {len(missing)} of the images")

    def load_regions(record: Record) -> Partition:
        if paths:
            shape = record.height, record.width
            return read_masks(paths[record.id], shape, settings.search.limit)
        return search_masks(record.load(), settings.search)

    compute_features = segmentation.region_features(backbone, params, settings.features, run.mesh)
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths.values()]
    cache_key_inputs = backbone, params, settings.features, settings.search, digests
    return Source(load_regions, compute_features, cache_key_inputs)


def report_results(
    settings: Segmentation,
    test: Dataset,
    load_ground_truth: Callable[[Record], np.ndarray],
    label_maps: Iterable[dict[str, np.ndarray]],
) -> None:
    """Write the ``full+fg`` label maps in the devkit's layout, and the IoU of every variant."""
    split = get_split_basename(settings.test_split)
    output_directory = settings.run_dir / f"Segmentation/comp6_{split}_cls"
    visualizations: list[tuple[str, str]] = []
    confusions: dict[str, np.ndarray] = defaultdict(
        lambda: np.zeros((len(test.classes) + 1,) * 2, int)
    )
    results_path, report_path = settings.run_dir / "results.json", settings.run_dir / "report.html"
    for stale_path in [results_path, report_path, *output_directory.glob("*.png")]:
        stale_path.unlink(missing_ok=True)
    for record, predictions in zip(test.records, label_maps, strict=True):
        ground_truth = load_ground_truth(record)
        for variant, labels in predictions.items():
            confusions[variant] += compute_pixel_confusion(ground_truth, labels, len(test.classes))
        write_label_map(output_directory / f"{quote_record_id(record)}.png", predictions["full+fg"])
        if len(visualizations) < MAX_VISUALIZATIONS:
            jpeg = _draw_comparison(record.load(), ground_truth, predictions["full+fg"])
            visualizations.append((record.id, jpeg))

    class_names = "(background)", *test.classes
    ious = {
        variant: dict(zip(class_names, compute_class_ious(confusion), strict=True))
        for variant, confusion in confusions.items()
    }
    mean_ious = {
        variant: fmean(iou for iou in class_ious.values() if iou is not None)
        for variant, class_ious in ious.items()
    }
    write_json(results_path, {"mean_iou": mean_ious, "iou": ious, "settings": asdict(settings)})
    summary = f"Evaluated on {test.name}. {PAPER_NOTE}"
    write_page(
        report_path,
        "segmentation.html",
        title="Segmentation",
        summary=summary,
        columns={variant: {"(mean)": mean_ious[variant], **ious[variant]} for variant in ious},
        examples=visualizations,
    )
    rich.print(ap_table(ious, title="IoU, percent"))
    print(f"{summary}\nwrote results.json, report.html and the label maps to {settings.run_dir}")


def _draw_comparison(image: np.ndarray, ground_truth: np.ndarray, prediction: np.ndarray) -> str:
    """Return a base64 JPEG of the image and the two label maps, side by side."""
    pixels = np.hstack([image, PALETTE[ground_truth], PALETTE[prediction]])
    height = max(1, VISUALIZATION_WIDTH_PIXELS * len(pixels) // pixels.shape[1])
    size = VISUALIZATION_WIDTH_PIXELS, height
    return encode_jpeg(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))


def main(arguments: list[str]) -> None:
    """Run the experiment with the command-line ``arguments``."""
    launch_experiment("segmentation", PRESETS, run_experiment, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
