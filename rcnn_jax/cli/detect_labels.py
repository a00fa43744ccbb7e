"""``rcnn-jax detect --labels``: converts results to the images and labels of a data set."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_jax.cli.options.detect import DEFAULT_LABEL_FORMAT, Detect
from rcnn_jax.data.formats.builtin import get_builtin_format
from rcnn_jax.data.formats.model_labels import MODEL_LABEL_MARK
from rcnn_jax.data.formats.writing import DatasetWriter, WritableFormat
from rcnn_jax.data.images import encode_image, make_portable_image
from rcnn_jax.model import Model, Result
from rcnn_jax.structs import Detections


class LabelledFile(NamedTuple):
    """The arguments of ``DatasetWriter.add_image``."""

    name: str
    encoded: bytes
    shape: tuple[int, int]
    detections: Detections


def make_label_writer(command: Detect, model: Model, threshold: float) -> DatasetWriter | None:
    """Return the writer of ``--labels``, or None without that option."""
    if not command.labels:
        return None
    data_format = get_builtin_format(command.label_format or DEFAULT_LABEL_FORMAT)
    assert isinstance(data_format, WritableFormat)
    description = f"{MODEL_LABEL_MARK}, with a score threshold of {threshold:g}."
    return data_format.make_writer(command.labels, model.classes, description)


def make_labelled_file(result: Result, relative_path: Path) -> LabelledFile:
    """Encode the image of ``result``, and name it after ``relative_path`` and any frame index."""
    stem = "_".join(relative_path.with_suffix("").parts)
    if result.path and result.frame_index is None:
        suffix, encoded = make_portable_image(result.path)
    else:
        stem, suffix = f"{stem}_{result.frame_index:06}", ".jpg"
        encoded = encode_image(result.image, suffix)
    masks = None if result.rle_masks is None else np.array(result.rle_masks, object)
    detections = result.detections._replace(masks=masks)
    return LabelledFile(stem + suffix, encoded, result.image_shape, detections)
