"""The rows that are timed against PyTorch: their inputs, timeouts and answer checks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import inputs
from benchmarks.accelerator.sizes import Sizes

NETWORK_SIDES, OPERATOR_SIDES = ("ours", "eager", "compiled"), ("ours", "eager")
TRAINING_IMAGE_COUNT, GRADIENT_BATCH_SIZE = 100, 32
MATCH_IOU, MATCH_MASK_ERROR = 0.7, 0.15


class Comparison(NamedTuple):
    """One row: the job that each side runs, and how their answers are compared."""

    function: str  # in ``measurements`` and in ``peers.accelerator``
    make_inputs: Callable[[Sizes], tuple[Any, ...]]
    measure_error: Callable[[Any, Any], float]  # of an answer from the float32 reference
    tolerance: float
    timeout_seconds: float
    sides: tuple[str, ...] = NETWORK_SIDES
    needs_mask_weights: bool = False  # whose path then precedes the inputs


def measure_relative_error(answer: Any, reference: Any) -> float:
    """Return the Euclidean norm of the difference over that of ``reference``."""
    if np.shape(answer) != np.shape(reference):
        return np.inf
    difference = np.subtract(answer, reference, dtype=np.float64)
    return float(np.linalg.norm(difference) / np.linalg.norm(np.asarray(reference, np.float64)))


def measure_unmatched_fraction(answer: dict[str, Any], reference: dict[str, Any]) -> float:
    """Return the fraction of reference detections that have no match in label, box and mask."""
    boxes, others = reference["boxes"][:, None], answer["boxes"][None]
    sides = np.minimum(boxes[..., 2:], others[..., 2:]) - np.maximum(boxes, others)[..., :2]
    intersections = sides.clip(0).prod(axis=2)
    areas = sum((array[..., 2:] - array[..., :2]).prod(axis=2) for array in (boxes, others))
    mask_errors = np.abs(reference["masks"][:, None] - answer["masks"]).mean(axis=(2, 3))
    matches = (
        (intersections >= MATCH_IOU * (areas - intersections))
        & (reference["labels"][:, None] == answer["labels"])
        & (mask_errors <= MATCH_MASK_ERROR)
    )
    return float(1 - matches.any(axis=1).mean())


def _make_feature_inputs(sizes: Sizes) -> tuple[Any, ...]:
    return inputs.make_image(0), inputs.make_windows(0, sizes.region_count)


def _make_caffenet_step_inputs(_: Sizes) -> tuple[Any, ...]:
    images = [inputs.make_image(seed) for seed in range(TRAINING_IMAGE_COUNT)]
    crops = np.stack([image[:227, :227] for image in images[:GRADIENT_BATCH_SIZE]])
    return images, crops, np.arange(GRADIENT_BATCH_SIZE, dtype=np.int32) % 3


def _make_mask_step_inputs(sizes: Sizes) -> tuple[Any, ...]:
    records = inputs.make_dataset(2, sizes.object_count).records
    return [record.load() for record in records], [*map(inputs.make_torchvision_target, records)]


def _make_roi_align_inputs(sizes: Sizes, *, gradient: bool) -> tuple[Any, ...]:
    feature_map = np.random.default_rng(0).standard_normal((38, 50, 512), np.float32).clip(0)
    return feature_map, inputs.make_proposals((1, sizes.region_count), 600, 800)[0], gradient


def _make_nms_inputs(
    _: Sizes, *, shape: tuple[int, int], iou_threshold: float, max_outputs: int
) -> tuple[Any, ...]:
    return *inputs.make_scored_boxes(shape), iou_threshold, max_outputs


def _make_operator_comparison(function: str, make_inputs: Any, tolerance: float) -> Comparison:
    return Comparison(function, make_inputs, measure_relative_error, tolerance, 90, OPERATOR_SIDES)


COMPARISONS = {
    "CaffeNet warp and fc7, 2,000 regions": Comparison(
        "time_caffenet_features", _make_feature_inputs, measure_relative_error, 0.03, 200
    ),
    "CaffeNet fine-tuning step, 128 crops": Comparison(
        "time_caffenet_step", _make_caffenet_step_inputs, measure_relative_error, 0.4, 240
    ),
    "Mask R-CNN inference, 800 px": Comparison(
        "time_mask_inference",
        lambda _: (inputs.make_image(0),),
        measure_unmatched_fraction,
        0.5,
        300,
        needs_mask_weights=True,
    ),
    "Mask R-CNN training step, 2 images": Comparison(
        "time_mask_step",
        _make_mask_step_inputs,
        measure_relative_error,
        0.2,
        360,
        needs_mask_weights=True,
    ),
    "RoIAlign forward, 2,000 boxes": _make_operator_comparison(
        "time_roi_align", partial(_make_roi_align_inputs, gradient=False), 1e-4
    ),
    "RoIAlign with gradient, 2,000 boxes": _make_operator_comparison(
        "time_roi_align", partial(_make_roi_align_inputs, gradient=True), 1e-4
    ),
    "NMS, 20 x 2,000 boxes to 100": _make_operator_comparison(
        "time_nms",
        partial(_make_nms_inputs, shape=(20, 2000), iou_threshold=0.3, max_outputs=100),
        0,
    ),
    "NMS, 12,000 boxes to 2,000": _make_operator_comparison(
        "time_nms",
        partial(_make_nms_inputs, shape=(1, 12_000), iou_threshold=0.7, max_outputs=2000),
        0,
    ),
}
