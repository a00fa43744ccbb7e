"""The options of ``rcnn-jax check``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rcnn_jax.cli.options.common import (
    DatasetOptions,
    make_option,
)


@dataclass(frozen=True)
class Check(DatasetOptions):
    """Validate a dataset: read every image and annotation, and list errors and corrections."""

    split: Annotated[str | None, make_option("NAME", "every annotated image")] = None
    """The split to check, such as 'train'."""
    json: Annotated[Path | None, make_option("FILE")] = None
    """Write the object counts and the problems to this JSON file."""
