"""Compares an ONNX export with its model: ``python -m benchmarks.onnx_agreement DATA SPLIT``."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import jax
import numpy as np
import tyro

import rcnn_jax
from rcnn_jax.data import open_dataset
from rcnn_jax.model.onnx import export_onnx
from rcnn_jax.model.onnx.agreement import match_detections, measure_agreement
from rcnn_jax.model.onnx.runtime import OnnxDetector
from rcnn_jax.structs import Detections
from rcnn_jax.training.process import prepare_process


def run_detector(
    name: str, detect: Callable[[np.ndarray], Detections], images: Sequence[np.ndarray]
) -> list[Detections]:
    """Return each image's detections, and print the median CPU time of ``detect``."""
    detections, seconds = [], []
    for image in images:
        started = time.process_time()
        detections.append(detect(image))
        seconds.append(time.process_time() - started)
    print(f"{name}: {1000 * median(seconds):.0f} ms of CPU time per image")
    return detections


def print_agreement(name: str, results: Sequence[tuple[Detections, Detections]]) -> None:
    """Print the share of matched detections, and the worst differences among those."""
    agreement, errors, mask_ious = measure_agreement(results), [], []
    for expected, actual in results:
        for row, column in match_detections(expected, actual):
            box_error = np.abs(expected.boxes[row] - actual.boxes[column]).max()
            errors.append((box_error, abs(expected.scores[row] - actual.scores[column])))
            if expected.masks is not None and actual.masks is not None:
                first, second = expected.masks[row] > 0.5, actual.masks[column] > 0.5
                union = (first | second).sum()
                mask_ious.append(float((first & second).sum() / union) if union else 1.0)
    box_error, score_error = np.max(errors or [(0, 0)], axis=0)
    print(f"{name}: {agreement.fraction:.2%} match, {agreement}")
    print(f"  largest differences: {box_error:.2g} px in a box, {score_error:.2g} in a score")
    if mask_ious:
        print(f"  mask IoU: mean {np.mean(mask_ious):.5f}, minimum {min(mask_ious):.4f}")


def compare_export(data: Path, split: str, model: Path | None = None, /, count: int = 100) -> None:
    """Export a model, and compare its detections in ONNX Runtime, on one thread, with JAX's.

    Args:
        data: The data set's directory.
        split: The split whose first images are used.
        model: The model's directory. By default the packaged detector.
        count: The number of images.
    """
    prepare_process()
    jax.config.update("jax_default_matmul_precision", "highest")  # The file is in float32.
    detector = rcnn_jax.load(model)
    images = [record.load() for record in open_dataset(data, split).records[:count]]
    with TemporaryDirectory() as directory:
        export_onnx(detector, path := Path(directory, "model.onnx"), threshold=-math.inf)
        exported = OnnxDetector(path.read_bytes())
    expected = run_detector("JAX", partial(detector, threshold=-math.inf), images)
    actual = run_detector("ONNX Runtime", exported, images)
    for threshold in (detector.threshold, -math.inf):
        pairs = zip(expected, actual, strict=True)
        results = [(first.above(threshold), second.above(threshold)) for first, second in pairs]
        print_agreement(f"scores from {threshold:.3g}", results)


if __name__ == "__main__":
    tyro.cli(compare_export)
