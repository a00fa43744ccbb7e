"""Measures time per image and peak memory on N images: ``python -m benchmarks.scale N``.

The images and the network are tiny, so the result is the overhead of the pipeline around them.
"""

import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from benchmarks.harness import get_peak_bytes
from rcnn_jax import open_dataset, stages
from rcnn_jax.data import open_classification_set
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.evaluation import evaluate
from rcnn_jax.nets import Backbone
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.report import write_report
from rcnn_jax.training.process import prepare_process
from rcnn_jax.utils.disk_list import DiskBackedList

CLASS_COUNT = 200
CLASSIFICATION_FILES_PER_IMAGE = 25.6
"""With N = 50,000, the classification set has ImageNet's size."""
ANNOTATION = (
    "<annotation><size><width>64</width><height>48</height></size><object><name>c{}</name><bndbox>"
    "<xmin>{}</xmin><ymin>9</ymin><xmax>{}</xmax><ymax>38</ymax></bndbox></object></annotation>"
)
BACKBONE = Backbone(width=1 / 32, mean=(128, 128, 128), std=(64, 64, 64))
RECIPE = stages.Recipe(
    RCNNSettings(CropSettings(39, 2), candidates=8),
    stages.TrainingSettings(steps=100, batch_size=32),
    SearchSettings(mode="single", limit=8),
    scaling=stages.ScaleSettings(images=20),
)


@contextmanager
def _print_cost(name: str, image_count: int) -> Iterator[None]:
    start = time.process_time()
    yield
    milliseconds = 1000 * (time.process_time() - start) / image_count
    peak_gigabytes = get_peak_bytes() / 1e9
    print(f"{name}: {milliseconds:.2f} ms of CPU time per image, peak {peak_gigabytes:.1f} GB")


def _write_dataset(directory: Path, image_count: int) -> None:
    """Write images of one square each, whose colour determines its class."""
    random = np.random.default_rng(0)
    colours = random.integers(256, size=(CLASS_COUNT, 3))
    for index in range(image_count):
        image = np.full((48, 64, 3), random.integers(90, 160), np.uint8)
        label, left = index % CLASS_COUNT, index % 31
        image[8:38, left : left + 30] = colours[label]
        Image.fromarray(image).save(directory / f"{index}.jpg")
        (directory / f"{index}.xml").write_text(ANNOTATION.format(label, left + 1, left + 30))


def _measure_detection(directory: Path, image_count: int) -> None:
    _write_dataset(directory, image_count)
    with _print_cost("opening", image_count):
        dataset = open_dataset(directory)
    model = RECIPE.start(dataset.classes, BACKBONE, BACKBONE.init(jax.random.key(0), 39))
    with stages.open_run(directory / "run") as run:
        with _print_cost("proposals", image_count):
            proposals = stages.find_proposals(run, dataset, RECIPE.search)
        with _print_cost("fine-tuning with 2,000 proposals", image_count):
            repeated = DiskBackedList(np.resize(boxes, (2000, 4)) for boxes in proposals)
            stages.finetune(run, model, dataset, repeated, RECIPE.finetune)
        with _print_cost("training", image_count):
            model = stages.train(run, model, dataset, proposals, RECIPE)
        with _print_cost("testing", image_count):
            detections = stages.detect(run, model, dataset, proposals)["svm_bbox"]
    with _print_cost("scoring", image_count):
        scores = evaluate(dataset, detections)
    with _print_cost("report", image_count):
        write_report(directory / "report.html", dataset, detections, scores)
    detection_count = sum(len(image_detections.scores) for image_detections in detections)
    print(f"{detection_count:,} detections, {100 * scores.map:.1f} mAP")


def _measure_classification(directory: Path, file_count: int) -> None:
    Image.new("RGB", (8, 8)).save(jpeg := io.BytesIO(), "JPEG")
    for label in range(1000):
        (directory / str(label)).mkdir()
        (first_path := directory / f"{label}/0.jpg").write_bytes(jpeg.getvalue())
        for index in range(1, file_count // 1000):
            (directory / f"{label}/{index}.jpg").hardlink_to(first_path)
    with _print_cost(f"opening {file_count:,} files in class directories", file_count):
        open_classification_set(directory)


def _run_in_temporary_directory(measure: Callable[[Path, int], None], count: int) -> None:
    prepare_process()
    with tempfile.TemporaryDirectory() as directory:
        measure(Path(directory), count)


def main(image_count: int) -> None:
    """Run each measurement in a new process, so that it has its own peak memory."""
    file_count = round(image_count * CLASSIFICATION_FILES_PER_IMAGE)
    for task in ((_measure_classification, file_count), (_measure_detection, image_count)):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(_run_in_temporary_directory, *task).result()


if __name__ == "__main__":
    main(int(sys.argv[1]))
