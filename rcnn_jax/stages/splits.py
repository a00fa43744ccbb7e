"""Opens a data set for training, and logs which images are excluded."""

import logging
from pathlib import Path
from typing import Any

from rcnn_jax.data import Dataset
from rcnn_jax.data.splits import select_training_images

logger = logging.getLogger(__name__)


def open_for_training(
    source: str | Path, split: str | None = None, val_split: str | None = None, **options: Any
) -> tuple[Dataset, Dataset | None]:
    """Open a data set's training and validation images, as ``rcnn-jax train`` selects them.

    Images that are excluded from training are reported as warnings.

    Args:
        source: the data set, as in ``open_dataset``.
        split: the training split. By default it is selected by the splits' names.
        val_split: the validation split. By default it is selected by name, or else is a slice of
            the training images.
        **options: passed to ``open_dataset``, such as ``data_format``.

    Returns:
        The training set and the validation set. The latter is None if there are too few images.
    """
    return select_training_images(source, split, val_split, logger.warning, **options)
