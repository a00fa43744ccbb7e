"""The options of ``rcnn-jax detect``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional

from rcnn_jax.cli.options.common import MODEL_DEFAULT, RefinementOptions, make_option

DEFAULT_LABEL_FORMAT = "coco"


@dataclass(frozen=True)
class Detect(RefinementOptions):
    """Detect objects in images and videos, with your own model or the packaged VOC detector."""

    inputs: Annotated[Positional[tuple[Path, ...]], make_option("PATH ...")]
    """Image and video files, or directories to search recursively for both."""
    model: Annotated[
        str | None, make_option("MODEL", "the packaged detector of the 20 PASCAL VOC classes")
    ] = None
    """A model directory from 'train', a torchvision checkpoint, or OWNER/NAME on the hub."""
    threshold: Annotated[float | None, make_option("FLOAT", MODEL_DEFAULT)] = None
    """The minimum score of a reported detection. --threshold=-inf reports all of them."""
    classes: Annotated[tuple[str, ...], make_option("NAME ...", "all")] = ()
    """Report only the detections of these classes."""
    draw: Annotated[Path | None, make_option("DIR")] = None
    """Write a copy of each image and video, with its detections drawn, to this directory."""
    json: Annotated[Path | None, make_option("FILE")] = None
    """Write the detections to this JSON file. Without --json, --coco or --labels, print them."""
    coco: Annotated[Path | None, make_option("FILE")] = None
    """Write the detections to this file in the COCO results format."""
    annotations: Annotated[Path | None, make_option("FILE", "ids count from 1")] = None
    """A COCO annotation file that supplies the image and category ids for --coco."""
    labels: Annotated[Path | None, make_option("DIR")] = None
    """Write the images and detections as a model-labelled dataset to this new directory."""
    label_format: Annotated[
        Literal["voc", "coco", "yolo"] | None, make_option("{voc,coco,yolo}", DEFAULT_LABEL_FORMAT)
    ] = None
    """The format of --labels. Only coco stores every box and mask without loss."""
    frame_stride: Annotated[int, make_option("N", "1")] = 1
    """Process every Nth frame of a video."""
    tile: Annotated[int | None, make_option("PIXELS", "as in training")] = None
    """Also detect in overlapping square tiles of this side, for small objects in large images."""
