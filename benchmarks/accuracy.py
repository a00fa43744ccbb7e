"""Measures a row of the accuracy table: ``python -m benchmarks.accuracy {model,detr} ...``."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import tyro

import rcnn_jax
from benchmarks.harness import BenchmarkContext
from rcnn_jax.data import Dataset, open_dataset
from rcnn_jax.evaluation import evaluate
from rcnn_jax.structs import Detections
from rcnn_jax.training.process import prepare_process

VOC_NAMES = {
    "airplane": "aeroplane",
    "couch": "sofa",
    "dining table": "diningtable",
    "motorcycle": "motorbike",
    "potted plant": "pottedplant",
    "tv": "tvmonitor",
}
"""The VOC name of each COCO class whose name differs."""


def print_scores(dataset: Dataset, detect: Callable[[np.ndarray], Detections]) -> None:
    """Print COCO's metrics, the mAP at IoU 0.5, and the median time of one call of ``detect``."""
    detections, seconds = [], []
    for record in dataset.records:
        image, started = record.load(), time.perf_counter()
        detections.append(detect(image))
        seconds.append(time.perf_counter() - started)
    scores = evaluate(dataset, detections, protocol="coco")
    boxes = [result._replace(masks=None) for result in detections]
    metrics = {name: (scores.box or {}).get(name) for name in ("ap", "ap50", "ap75")}
    metrics["mask ap"] = (scores.mask or {}).get("ap")
    metrics[f"{dataset.protocol} map"] = evaluate(dataset, boxes).map
    cells = [f"{name} {100 * value:.1f}" for name, value in metrics.items() if value is not None]
    print(f"{dataset.name}: {', '.join(cells)}, {1000 * median(seconds):.0f} ms per image")


def score_model(data: Path, split: str, model: Path | None = None, /) -> None:
    """Score a trained model.

    Args:
        data: The data set's directory.
        split: The split to score on.
        model: The model's directory. By default the packaged detector.
    """
    prepare_process()
    detector = rcnn_jax.load(model)
    dataset = open_dataset(data, split, classes=detector.classes)
    print_scores(dataset, partial(detector, threshold=-math.inf))


def score_detr(data: Path, split: str, peer_python: Path, /) -> None:
    """Score the COCO-trained DETR on the data set's classes that COCO has.

    Args:
        data: The data set's directory.
        split: The split to score on.
        peer_python: An interpreter with transformers.
    """
    dataset, context = (
        open_dataset(data, split),
        BenchmarkContext(peer_python.absolute(), data, data),
    )
    labels_by_name = {name: label for label, name in enumerate(dataset.classes)}

    def detect_objects(image: np.ndarray) -> Detections:
        boxes, scores, names = context.call_peer("detr.detect_objects", image)
        labels = np.array([labels_by_name.get(VOC_NAMES.get(name, name), -1) for name in names])
        return Detections(boxes, scores, labels.astype(np.int32), labels >= 0).trimmed()

    print_scores(dataset, detect_objects)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"model": score_model, "detr": score_detr})
