"""The options of ``rcnn-jax train``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import arg

from rcnn_jax.cli.options.common import (
    DatasetOptions,
    make_option,
)

_BACKBONE_HELP = (
    "The pretrained network: dinov2-small, dinov2-base, resnet18, resnet34, resnet50, resnet101, "
    "resnet152, convnext-tiny, vgg16 or caffenet; a Hugging Face repository; a weights "
    "file; or 'untrained' for random weights."
)


@dataclass(frozen=True)
class Train(DatasetOptions):
    """Train a detector on a dataset. Repeat the command to resume after an interruption."""

    out: Annotated[Path, arg(metavar="DIR")]
    """The output directory of the model. Checkpoints, caches and logs are stored in DIR.run."""
    split: Annotated[str | None, make_option("NAME", "the splits named as training data")] = None
    """The training split: a name, several names joined by '+', or 'all'."""
    val_split: Annotated[
        str | None, make_option("NAME", "the validation split, else part of the training images")
    ] = None
    """The held-out split, which selects the checkpoint and the score threshold."""
    method: Annotated[
        str | None, make_option("NAME", "mask if the dataset has instance masks, else faster")
    ] = None
    """The detector, an R-CNN variant: rcnn, sppnet, fast, faster, mask or ion."""
    backbone: Annotated[
        str | None,
        make_option("NAME", "dinov2-small; resnet18 for rcnn and ion", help=_BACKBONE_HELP),
    ] = None
    quality: Literal["fast", "best"] = "fast"
    """'best' uses the larger dinov2-base, and fine-tunes it on a GPU or TPU."""
    initial_model: Annotated[str | None, make_option("MODEL")] = None
    """Continue from a model directory, a hub's OWNER/NAME, a torchvision file or 'packaged'."""
    random_heads: bool = False
    """Start from random heads, instead of from the packaged detector's class-agnostic parts."""
    steps: Annotated[int | None, make_option("INT", "from the method and dataset size")] = None
    """The number of training steps."""
    batch_size: Annotated[int | None, make_option("INT", "from the recipe")] = None
    """The number of images per step, or of crops for rcnn, over all devices."""
    learning_rate: Annotated[float | None, make_option("FLOAT", "from the recipe")] = None
    """The peak learning rate."""
    short_side: Annotated[int | None, make_option("PIXELS", "from the object sizes")] = None
    """Resize images so that their shorter side has this length. This disables tiling."""
    mirror: Literal["auto", "on", "off"] = "auto"
    """Whether training flips images. 'auto' does unless two classes are mirror images."""
    seed: int = 0
    """The random seed of the initial weights, the order of the images and all sampling."""
    heads_only: bool = False
    """Save the model without its frozen backbone's weights, which are then loaded by name."""
