"""Converts a model to ONNX, checks the result, and writes it."""

import logging
import math
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

import cv2
import jax
import numpy as np

from rcnn_jax.data import scenes
from rcnn_jax.errors import InputError
from rcnn_jax.model.model import Model
from rcnn_jax.model.onnx.agreement import Agreement, measure_agreement
from rcnn_jax.model.onnx.runtime import OnnxDetector
from rcnn_jax.model.selection import check_threshold
from rcnn_jax.utils.outputs import write_atomically

logger = logging.getLogger(__name__)

MAX_PARAM_BYTES = 2_000_000_000
"""An ONNX file is one protocol buffer, of less than 2 GiB."""
MIN_AGREEMENT = 0.95
"""Rounding can reorder nearly equal scores, after which NMS keeps a different box."""


def export_onnx(
    model: Model,
    path: str | Path,
    *,
    threshold: float | None = None,
    check_images: Iterable[np.ndarray] | None = None,
) -> Agreement:
    """Write a Faster or Mask R-CNN as one ONNX file, if ONNX Runtime reproduces its detections.

    The file maps a uint8 RGB ``image [H, W, 3]`` of any size to ``boxes``, ``scores``, ``labels``
    and any ``masks``, as ``model(image)`` does in float32.

    Args:
        model: a trained model that needs no proposals, and has no ``tile``.
        path: the file to write or replace. After an error it is unchanged.
        threshold: the minimum score of a detection, instead of the model's.
        check_images: uint8 RGB images on which all detections are compared, including those below
            ``threshold``. By default they are two synthetic ones.

    Returns:
        The numbers of detections that the check compared and matched.

    Raises:
        InputError: if the ``onnx`` extra is missing, if the model cannot be exported, or if fewer
            than 95% of the detections match.
    """
    threshold = model.threshold if threshold is None else float(threshold)
    _check_exportable(model, threshold)
    from rcnn_jax.model.onnx.conversion import convert_model  # imports onnx

    serialized = convert_model(model, threshold).SerializeToString()
    detect = OnnxDetector(serialized, threshold=-math.inf)
    images = _generate_check_images(model) if check_images is None else check_images
    with jax.default_matmul_precision("highest"):
        agreement = measure_agreement(
            (model(image, threshold=-math.inf), detect(np.asarray(image))) for image in images
        )
    if agreement.fraction < MIN_AGREEMENT:
        raise InputError(
            f"{path}: not written, because ONNX Runtime returns {agreement.actual_count} "
            f"detections, of which {agreement.matched_count} match the model's "
            f"{agreement.expected_count}; at least {MIN_AGREEMENT:.0%} must match"
        )
    if not agreement.expected_count:
        logger.warning(
            "the check compared no detections; pass images that contain objects as check images"
        )
    with write_atomically(path, "wb") as file:
        file.write(serialized)
    return agreement


def _check_exportable(model: Model, threshold: float) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError(
            "exporting to ONNX needs the onnx extra: pip install onnx onnxruntime. "
            "If onnxruntime has no build for this Python, export with Python 3.14"
        )
    if model.needs_proposals:
        raise InputError(
            f"cannot export method {model.method!r} to ONNX, because it needs proposals from "
            "selective search. Train method 'faster' or 'mask', or export to StableHLO"
        )
    if not model.variants:
        raise InputError("cannot export a model that has no trained heads")
    if model.tile is not None:
        raise InputError(
            f"cannot export a model with tile={model.tile} to ONNX, because the file would not "
            "search tiles. To tile the images in your own code, export "
            "dataclasses.replace(model, tile=None)"
        )
    check_threshold("threshold", threshold, has_svm_scores=model.has_svm_scores)
    if (size := 4 * sum(leaf.size for leaf in jax.tree.leaves(model.params))) > MAX_PARAM_BYTES:
        raise InputError(
            f"cannot export to ONNX: the parameters take {size / 1e9:.1f} GB, and one file holds "
            f"at most {MAX_PARAM_BYTES / 1e9:g} GB"
        )


def _generate_check_images(model: Model) -> Iterator[np.ndarray]:
    """Yield a landscape image that the model enlarges, and a portrait one that it reduces."""
    side = model.settings.get_image_settings().short_sides[-1]
    rng = np.random.default_rng(0)
    for record, sides in zip(scenes(2, seed=0).records, [(0.6, 0.9), (3, 2.2)], strict=True):
        height, width = (math.ceil(side * factor) for factor in sides)
        image = cv2.resize(record.load(), (width, height))
        # Without noise, a flat region would give boxes of equal scores.
        yield (image + rng.integers(-8, 9, image.shape)).clip(0, 255).astype(np.uint8)
