"""Visualization of the last feature map's units: ``python -m experiments.units [options]``."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import rcnn_jax
from experiments.launch import launch_experiment
from rcnn_jax import stages
from rcnn_jax.data import Record
from rcnn_jax.data.crops import crop_window
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.errors import InputError, require_positive
from rcnn_jax.nets import load_weights
from rcnn_jax.ops import context_boxes
from rcnn_jax.report.gallery import Thumbnail, encode_jpeg
from rcnn_jax.report.page import write_page
from rcnn_jax.stages.units import (
    Unit,
    check_units,
    get_last_map_shape,
    get_receptive_field,
    top_regions,
)
from rcnn_jax.training import hosts
from rcnn_jax.utils.outputs import write_json

THUMBNAIL_SIDE_PIXELS = 120


@dataclass(frozen=True)
class Units:
    """Find the regions of a dataset that activate given units of the last feature map most."""

    data: str = "tfds:voc/2007"
    """The dataset to search."""
    split: str = "test"
    """The split to search. Append a slice, as in test[:10], to use only part of it."""
    tfds_dir: Path | None = None
    """The directory of prepared tfds data, if it is not the default one."""
    model: Path | None = None
    """The directory of a trained R-CNN model, instead of --weights."""
    weights: str = "caffenet"
    """Pretrained weights: a backbone name, a hub repository or a file."""
    units: tuple[str, ...] = ()
    """Zero-based row,column,channel triples. By default, the central cell of channels 0 to 5."""
    count: int = 16
    """The number of regions to show for each unit."""
    max_proposals: int | None = None
    """The maximum number of proposals per image. By default, the model's limit, if it has one."""
    run_dir: Path = Path("runs/units")
    """The directory for checkpoints and results. Repeating the command resumes from it."""

    def __post_init__(self) -> None:
        require_positive(self, "count", "max_proposals")


def run_experiment(run: stages.Run, settings: Units) -> None:
    """Rank all proposals by each unit's activation, and write the top regions with thumbnails."""
    if settings.model:
        model = rcnn_jax.load(settings.model)
    else:
        model = rcnn_jax.Model.start((), *load_weights(settings.weights), RCNNSettings())
    rows, columns, channels = get_last_map_shape(model)
    central_units = [Unit(rows // 2, columns // 2, channel) for channel in range(min(6, channels))]
    units = [*map(_parse_unit, settings.units)] or central_units
    crop = check_units(model, units)
    dataset = rcnn_jax.open_dataset(settings.data, settings.split, tfds_dir=settings.tfds_dir)
    search = replace(model.search, limit=settings.max_proposals or model.search.limit)
    proposals = stages.find_proposals(run, dataset, search)
    ranking = top_regions(run, model, dataset, proposals, units, settings.count)
    if not hosts.is_first():
        return
    results: dict[str, list[dict[str, Any]]] = {}
    galleries: dict[str, list[Thumbnail]] = {}
    for unit, activations, image_indices, boxes, channel_max in zip(units, *ranking, strict=True):
        name = ",".join(map(str, unit))
        receptive_field = get_receptive_field(model.backbone, unit, crop.size)
        results[name], galleries[name] = [], []
        for activation, image_index, box in zip(activations, image_indices, boxes, strict=True):
            if activation > 0:
                record = dataset.records[image_index]
                results[name].append(
                    {"image": record.id, "box": box.tolist(), "activation": float(activation)}
                )
                caption = f"{activation / channel_max if channel_max > 0 else 0:.2f}"
                galleries[name].append(_make_thumbnail(record, crop, box, receptive_field, caption))
    write_json(run.directory / "results.json", results)
    title = f"Units of {model.backbone.name} on {dataset.name}"
    write_page(run.directory / "report.html", "units.html", title=title, galleries=galleries)
    print(f"wrote results.json and report.html to {run.directory}")


def _make_thumbnail(
    record: Record, crop: CropSettings, box: np.ndarray, receptive_field: np.ndarray, caption: str
) -> Thumbnail:
    """Crop ``box`` as the network sees it, and mark the ``receptive_field`` (in crop pixels)."""
    side, window = THUMBNAIL_SIDE_PIXELS, context_boxes(box, **vars(crop))
    pixels = crop_window(record.load(), np.asarray(window), size=side, fill=(128,) * 3)
    marked_box, no_boxes = receptive_field * side / crop.size, np.zeros((0, 4))
    return Thumbnail(caption, record.id, encode_jpeg(pixels), (side, side), marked_box, no_boxes)


def _parse_unit(text: str) -> Unit:
    try:
        return Unit(*map(int, text.split(",")))
    except (TypeError, ValueError):
        raise InputError(
            f"--units takes row,column,channel triples, such as 3,3,0; got {text!r}"
        ) from None


def main(arguments: list[str]) -> None:
    """Run the experiment with the command-line ``arguments``."""
    launch_experiment("units", {"paper": Units()}, run_experiment, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
