"""The host's CPU time and transfers for each image of a stage, measured on any backend.

The network is narrow, so that a CPU can be the device. While features stay on the device, the
host's work does not depend on the network's size.
"""

import math
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import inputs
from benchmarks.hooks import observe_passes, replace_function
from benchmarks.transfers import TransferCounts, count_transfers
from benchmarks.worker import Channel
from rcnn_jax import stages
from rcnn_jax.data import VOC_CLASSES, Dataset, Record
from rcnn_jax.detectors.rcnn import CropSettings, RCNNSettings
from rcnn_jax.model import Model
from rcnn_jax.nets import Backbone
from rcnn_jax.training import sharding
from rcnn_jax.training.process import prepare_process

BACKBONE = Backbone(width=1 / 16, std=(64, 64, 64))
SETTINGS = RCNNSettings(CropSettings(39, 2), bbox_layer="fc7")
SCALING = stages.ScaleSettings(images=1)
OBJECT_COUNT, REGION_COUNT = 3, 2300
TIMED_IMAGE_COUNT, IMAGES_PER_SAMPLE = 96, 8
PASS_NAMES = {"mining": "mine negatives", "test": "test"}


class Workload(NamedTuple):
    """The inputs of the measured stages."""

    model: Model
    dataset: Dataset
    proposals: Sequence[np.ndarray]
    svm_settings: stages.SVMSettings


def make_workload(image_count: int, region_count: int, refit_after: int) -> Workload:
    """Return a model with random heads, and decoded images of VOC's usual size.

    Every image has one object of each of the first classes. Half of its proposals overlap them.
    """
    random, class_count = np.random.default_rng(0), len(VOC_CLASSES)
    feature_count = SETTINGS.get_feature_sizes(BACKBONE)["fc7"]
    shapes = {"backbone": BACKBONE.get_param_shapes(SETTINGS.crop.size)} | {
        head: {"kernel": np.zeros((feature_count, count)), "bias": np.zeros(count)}
        for head, count in {
            "softmax": class_count + 1,
            "svm": class_count,
            "bbox": 4 * class_count,
        }.items()
    }
    params = jax.tree.map(lambda leaf: np.float32(random.normal(0, 0.05, leaf.shape)), shapes)

    def make_record(record: Record) -> Record:
        labels = np.arange(OBJECT_COUNT, dtype=np.int32)
        truth = record.truth._replace(labels=labels, difficult=labels < 0)
        return replace(record, truth=truth, load=record.load().view)

    def make_proposals(record: Record) -> np.ndarray:
        boxes = inputs.make_windows(random.integers(1 << 30), region_count).astype(np.float32)
        boxes[::2] = np.resize(record.truth.boxes, boxes[::2].shape)
        return boxes

    dataset = inputs.make_dataset(image_count, OBJECT_COUNT)
    records = [make_record(record) for record in dataset.records]
    return Workload(
        Model(VOC_CLASSES, BACKBONE, params, SETTINGS),
        replace(dataset, records=records),
        [make_proposals(record) for record in records],
        stages.SVMSettings(refit_after=refit_after),
    )


def run_stage(name: str, workload: Workload, image_count: int) -> None:
    """Run ``mining``, ``regression`` or ``test`` on the first images, on one device."""
    dataset = replace(workload.dataset, records=workload.dataset.records[:image_count])
    arguments = workload.model, dataset, workload.proposals[:image_count]
    with (
        tempfile.TemporaryDirectory() as directory,
        stages.open_run(directory, devices=jax.local_devices()[:1], save_every=math.inf) as run,
    ):
        if name == "mining":
            stages.train_svms(run, *arguments, workload.svm_settings, SCALING)
        elif name == "regression":
            stages.train_regressors(run, *arguments, scaling=SCALING)
        else:
            stages.detect(run, *arguments)


def count_transfers_per_image(name: str, workload: Workload, image_count: int) -> TransferCounts:
    """Return the marginal counts per image between ``image_count`` images and twice as many."""
    totals = []
    # The first run is discarded, because tracing and compiling transfer constants.
    for count in (2 * image_count, image_count, 2 * image_count):
        with count_transfers() as counts:
            run_stage(name, workload, count)
        totals.append(astuple(counts))
    return TransferCounts(*(np.subtract(totals[2], totals[1]) / image_count).tolist())


def measure_host_cost(channel: Channel, name: str) -> None:
    """Report the costs per image, with the chunk sizes and capacities of an accelerator.

    The times are the CPU time of Python's threads, which excludes XLA's threads and all waiting.
    """
    prepare_process()
    workload = make_workload(TIMED_IMAGE_COUNT, REGION_COUNT, stages.SVMSettings.refit_after)
    samples: list[dict[threading.Thread, float]] = []

    def on_item(pass_name: str, index: int, total: int) -> None:
        # The loader threads are idle during the last third, or have exited.
        if (
            pass_name == PASS_NAMES[name]
            and not index % IMAGES_PER_SAMPLE
            and index <= total * 2 / 3
        ):
            samples.append({thread: _get_cpu_seconds(thread) for thread in threading.enumerate()})

    with replace_function(sharding.is_accelerator, lambda mesh: True):
        with observe_passes(on_item):
            run_stage(name, workload, TIMED_IMAGE_COUNT)
        counts = count_transfers_per_image(name, workload, IMAGES_PER_SAMPLE // 2)
    thread_seconds = [sample[threading.current_thread()] for sample in samples]
    python_seconds = [sum(sample.values()) for sample in samples]
    channel.report(
        # The median discards the samples that include a compilation.
        thread_seconds=float(np.median(np.diff(thread_seconds))) / IMAGES_PER_SAMPLE,
        python_seconds=float(np.median(np.diff(python_seconds))) / IMAGES_PER_SAMPLE,
        **asdict(counts),
    )


def _get_cpu_seconds(thread: threading.Thread) -> float:
    assert thread.ident
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
