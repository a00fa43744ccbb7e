"""The options of ``rcnn-jax evaluate``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from rcnn_jax.cli.options.common import (
    DatasetOptions,
    RefinementOptions,
    make_option,
)


@dataclass(frozen=True)
class Evaluate(RefinementOptions, DatasetOptions):
    """Compute the average precision (AP) of a model, or of saved detections, on a dataset."""

    split: Annotated[
        str | None,
        make_option("NAME", "the test split, else validation, else the images not trained on"),
    ] = None
    """The split to evaluate, or 'all' for every image."""
    model: Annotated[str | None, make_option("MODEL")] = None
    """A model's path, or OWNER/NAME on the hub. Give either --model or --detections."""
    detections: Annotated[Path | None, make_option("PATH")] = None
    """The --json output of 'detect', COCO results, or a directory of VOC or YOLO text."""
    proposals: Annotated[Path | None, make_option("FILE")] = None
    """A .mat or .npz file of region proposals for --model, instead of selective search."""
    protocol: Annotated[
        Literal["voc07", "area", "coco", "ilsvrc"] | None,
        make_option("{voc07,area,coco,ilsvrc}", "the dataset's own protocol, else area"),
    ] = None
    """How AP is computed: voc07 interpolates 11 points, and area integrates the whole curve."""
    json: Annotated[Path | None, make_option("FILE")] = None
    """Write the metrics to this JSON file."""
    report: Annotated[Path | None, make_option("FILE.html")] = None
    """Write a report with precision-recall curves, a confusion matrix and an error analysis."""
    similar: Annotated[tuple[str, ...] | None, make_option("GROUP ...", "VOC's groups")] = None
    """Groups of similar classes for the false-positive analysis, such as: cat,dog car,bus."""
