"""The options of ``rcnn-jax export``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional

from rcnn_jax.cli.options.common import MODEL_DEFAULT, make_option


@dataclass(frozen=True)
class Export:
    """Export a model to ONNX or StableHLO, to run it without this package."""

    model: Annotated[
        Positional[str | None],
        make_option("[MODEL]", "the packaged detector of the 20 PASCAL VOC classes"),
    ] = None
    """A model directory from 'train', a torchvision checkpoint, or OWNER/NAME on the hub."""
    onnx: Annotated[Path | None, make_option("FILE")] = None
    """Write a Faster or Mask R-CNN to this ONNX file, which takes an image of any size."""
    stablehlo: Annotated[Path | None, make_option("FILE")] = None
    """Write any detector to this file, as a serialised jax.export program for one canvas."""
    threshold: Annotated[float | None, make_option("FLOAT", MODEL_DEFAULT)] = None
    """For --onnx, the minimum score of a detection."""
    check_images: Annotated[tuple[Path, ...], make_option("PATH ...", "two synthetic images")] = ()
    """For --onnx, the image files or directories on which the file must match the model."""
    canvas: Annotated[
        tuple[int, int] | None, make_option("HEIGHT WIDTH", "the canvas of a 4:3 landscape image")
    ] = None
    """For --stablehlo, the shape of the resized and padded image."""
    regions: Annotated[int | None, make_option("INT")] = None
    """For --stablehlo, the capacity for proposals. It is required if the detector has no RPN."""
    platforms: Annotated[
        tuple[Literal["cpu", "cuda", "rocm", "tpu"], ...],
        make_option("{cpu,cuda,rocm,tpu} ...", "this machine's"),
    ] = ()
    """For --stablehlo, the platforms that the program runs on."""
    without_tiles: bool = False
    """Export a model that searches tiles as one that does not. Your code then cuts the tiles."""
