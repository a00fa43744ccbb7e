"""Estimates the time, disk space and memory of a run, from a short timing run on this machine."""

import shutil
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from rcnn_jax.data import Dataset
from rcnn_jax.detectors.base import Loss
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model
from rcnn_jax.model.regions import compute_chunk_size
from rcnn_jax.proposals import propose
from rcnn_jax.stages.feature_cache import CacheEntry, FeatureCache
from rcnn_jax.stages.svms import SVMSettings
from rcnn_jax.structs import Tree
from rcnn_jax.training import hosts
from rcnn_jax.training.loop import Batches, compile_step, load_batch, make_initial_state
from rcnn_jax.training.optimizers import TrainingSettings
from rcnn_jax.training.prefetch import get_thread_count, prefetch
from rcnn_jax.training.progress import format_duration
from rcnn_jax.training.runs import Run
from rcnn_jax.training.sharding import replicate

WARM_UP_BATCH_COUNT = 12  # usually enough for both portrait and landscape batches
PASSES_PER_TRAINING_CROP = 3  # one forward, and two backward
CACHED_REGION_FRACTION = 0.05
CACHE_COPY_COUNT = 2.5  # the host's and the solver's, each with its padding
CANDIDATES_PER_CLASS = 100
BYTES_PER_DETECTION = 120  # stored for three variants, and written as text for one


class Estimate(NamedTuple):
    """The predicted cost of a run."""

    seconds: dict[str, float]  # by stage
    disk_bytes: float
    mining_bytes: float

    def __str__(self) -> str:
        return (
            f"without cached stages, {describe_times(self.seconds)}, "
            f"{self.disk_bytes / 1e9:.1f} GB of disk, "
            f"and {self.mining_bytes / 1e9:.1f} GB of memory for hard negatives"
        )


def describe_times(seconds: dict[str, float]) -> str:
    """Describe the total of ``seconds``, and each stage's part of it."""
    parts = ", ".join(f"{name} {format_duration(value)}" for name, value in seconds.items())
    return f"this takes about {format_duration(sum(seconds.values()))} ({parts})"


def estimate_cache_seconds(cache: FeatureCache, entries: Sequence[CacheEntry]) -> float:
    """Estimate the seconds needed to compute the ``entries`` that are absent from ``cache``."""
    if not (missing := cache.list_missing(entries)):
        return 0
    return len(missing) * _measure_seconds_per_call(lambda _: cache.write(missing[0]))


def warm_up_step(
    mesh: Mesh,
    loss: Loss,
    params: Tree,
    batches: Batches,
    settings: TrainingSettings,
    thread_count: int,
) -> None:
    """Compile the step for each shape among the first ``WARM_UP_BATCH_COUNT`` batches."""
    step, compiled_shapes = compile_step(loss, settings, mesh, thread_count), set()
    state = replicate(make_initial_state(params, settings), mesh)
    for index in range(WARM_UP_BATCH_COUNT):
        rows, _ = load_batch(batches, settings, mesh, index)
        if (shapes := tuple(map(np.shape, jax.tree.leaves(rows)))) not in compiled_shapes:
            compiled_shapes.add(shapes)
            state, _ = jax.block_until_ready(step(state, rows))


def measure_step_seconds(
    mesh: Mesh,
    loss: Loss,
    params: Tree,
    batches: Batches,
    settings: TrainingSettings,
    thread_count: int,
) -> float:
    """Time the faster of two steps after a warm-up step, whose compilation training reuses."""
    step = compile_step(loss, settings, mesh, thread_count)
    rows, _ = load_batch(batches, settings, mesh, 0)
    state, times = replicate(make_initial_state(params, settings), mesh), [time.perf_counter()]
    for _ in range(3):
        state, _ = jax.block_until_ready(step(state, rows))
        times.append(time.perf_counter())
    return float(np.diff(times).min())


def estimate_run_cost(
    run: Run, model: Model, train: Dataset, test: Dataset | None, *, crops: int, svm: SVMSettings
) -> Estimate:
    """Estimate the cost of a detector on crops, which trains on ``crops`` of them in all.

    Raises:
        InputError: if the disk has too little free space.
    """
    assert model.settings.crop
    test_count = len(test.records) if test else 0
    image, image_count = train.records[0].load(), len(train.records) + test_count
    boxes = propose(image, model.search)
    extract = model.extractor([model.layers["svm"]], run.mesh)
    activation_size = model.backbone.get_max_activation_size(model.settings.crop.size)
    sample = np.resize(
        boxes, (compute_chunk_size(run.mesh, floats_per_region=activation_size) * run.mesh.size, 4)
    )
    seconds_per_region = _measure_seconds_per_call(lambda _: extract(image, sample)) / len(sample)
    mined_regions = len(train.records) * len(boxes[: svm.regions_per_image])
    seconds = {
        "proposals": image_count
        * _measure_seconds_per_call(lambda _: propose(image, model.search)),
        "training": crops * PASSES_PER_TRAINING_CROP * seconds_per_region,
        "mining": mined_regions * seconds_per_region,
        "test": test_count * len(boxes) * seconds_per_region,
    }
    param_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))
    cached_regions = min(CACHED_REGION_FRACTION * mined_regions, svm.max_negatives)
    cache_bytes = cached_regions * model.get_feature_size("svm") * 4
    detection_count = test_count * len(model.classes) * CANDIDATES_PER_CLASS
    # While a checkpoint is written its predecessor still exists, hence the doubling.
    disk_bytes = (
        2 * (4 * param_bytes + cache_bytes)
        + image_count * boxes.nbytes
        + detection_count * BYTES_PER_DETECTION
    )
    free_bytes = shutil.disk_usage(run.directory).free if hosts.is_first() else disk_bytes
    if disk_bytes > run.get_disk_usage() + free_bytes:
        sizes = f"about {disk_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free"
        raise InputError(f"{run.directory}: the run needs {sizes}")
    seconds = {name: value / hosts.get_host_count() for name, value in seconds.items()}
    return Estimate(seconds, disk_bytes, CACHE_COPY_COUNT * cache_bytes)


def _measure_seconds_per_call(function: Callable[[int], object]) -> float:
    """Time ``function`` after a warm-up call, with every thread busy as in the stages."""
    function(0)
    started = time.perf_counter()
    results = list(prefetch(function, range(get_thread_count())))
    return (time.perf_counter() - started) / len(results)
