"""The options that several subcommands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg


def make_option(metavar: str, default: str = "", **options: Any) -> Any:
    """Make tyro's configuration of an option. ``default`` describes what None stands for."""
    hint = f"(default: {default})" if default else ""
    return arg(metavar=metavar, help_behavior_hint=hint, **options)


MODEL_DEFAULT = "the model's setting"


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """The options of the subcommands that read a dataset."""

    data: Annotated[Positional[str], arg(metavar="DATA")]
    """A dataset's path (VOC, COCO, YOLO, LabelMe, CVAT and more), tfds:voc/2007, or 'demo'."""
    images: Annotated[Path | None, make_option("DIR")] = None
    """The image directory, if the images are not stored with the annotations."""
    tfds_dir: Annotated[Path | None, make_option("DIR", "tfds's own")] = None
    """For a tfds (TensorFlow Datasets) name, the directory of prepared data."""
    archives: Annotated[Path | None, make_option("DIR")] = None
    """For a tfds name, a directory with the official tar archives, to avoid downloading them."""
    skip_unreadable: bool = False
    """Skip and report missing or undecodable images instead of failing."""

    @property
    def dataset_options(self) -> dict[str, Any]:
        """The keyword arguments for ``open_dataset``."""
        paths = {"image_folder": self.images, "tfds_dir": self.tfds_dir, "archives": self.archives}
        return paths | {"skip_unreadable": self.skip_unreadable}


@dataclass(frozen=True, kw_only=True)
class RefinementOptions:
    """The options that override a model's test-time settings."""

    rounds: Annotated[Literal[1, 2] | None, make_option("{1,2}", MODEL_DEFAULT)] = None
    """The number of box regression rounds."""
    voting: Annotated[
        Literal["voc", "coco", "off"] | None, make_option("{voc,coco,off}", MODEL_DEFAULT)
    ] = None
    """Average each box with those that overlap it, using the IoU thresholds for VOC or COCO."""
    flip: Annotated[Literal["on", "off"] | None, make_option("{on,off}", MODEL_DEFAULT)] = None
    """Average the predictions for the image and its horizontal flip. This doubles the run time."""
