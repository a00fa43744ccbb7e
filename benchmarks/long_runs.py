"""The speed-up from a second host, and the cost of checkpoints."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import rcnn_jax
from benchmarks.environments import ROOT
from benchmarks.harness import BenchmarkContext, Measurement
from benchmarks.hooks import replace_function
from rcnn_jax import stages
from rcnn_jax.nets import load_weights
from rcnn_jax.recipes import SMALL, SMALL_WEIGHTS
from rcnn_jax.training import hosts
from rcnn_jax.training.checkpoints import save_tree
from rcnn_jax.training.process import prepare_process

IMAGE_COUNT, STEP_COUNT = 64, 300


def measure_two_hosts(context: BenchmarkContext) -> Iterator[Measurement]:
    """Time the packaged detector's test stage on one and two hosts, each pinned to one core."""
    one_host, two_hosts = (_time_hosts(count, context.data_directory) for count in (1, 2))
    yield Measurement(f"{IMAGE_COUNT} images", two_hosts, 0, {"float32": ("one host", one_host)})


def measure_checkpoints(context: BenchmarkContext) -> Iterator[Measurement]:
    """Time all saves, including the final one, in Faster R-CNN's small recipe."""
    recipe, durations = SMALL["faster"].with_steps(STEP_COUNT), []
    dataset = rcnn_jax.open_dataset(context.data_directory, "train1k")

    def save_and_time(*arguments: Any) -> None:
        start = time.perf_counter()
        save_tree(*arguments)
        durations.append(time.perf_counter() - start)

    model = recipe.start(dataset.classes, *load_weights(SMALL_WEIGHTS))
    with (
        tempfile.TemporaryDirectory(dir=context.output_directory) as directory,
        stages.open_run(directory) as run,
        replace_function(save_tree, save_and_time),
    ):
        start = time.perf_counter()
        stages.train(run, model, dataset, None, recipe)
        total_seconds = time.perf_counter() - start
    size = f"{len(durations)} saves, {sum(durations) / total_seconds:.1%} of {total_seconds:.0f} s"
    yield Measurement(size, sum(durations), 0)


def _time_hosts(host_count: int, data_directory: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = os.environ | {"RCNN_JAX_HOSTS": str(host_count), "RCNN_JAX_COORDINATOR": address}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(data_directory), f"val500[:{IMAGE_COUNT}]"],
            cwd=ROOT,
            env=environment | {"RCNN_JAX_HOST": str(host_index)},
            stdout=subprocess.PIPE,
            preexec_fn=partial(os.sched_setaffinity, 0, {core}),
        )
        for host_index, core in enumerate(sorted(os.sched_getaffinity(0))[:host_count])
    ]
    return max(float(process.communicate()[0].split()[-1]) for process in processes)


def _run_host(data_directory: str, split: str) -> None:
    """Print the seconds that this host spends in the test stage."""
    hosts.join()
    prepare_process()
    model, dataset = rcnn_jax.load(), rcnn_jax.open_dataset(data_directory, split)
    for record in {record.height > record.width: record for record in dataset.records}.values():
        model(record.load())  # Fills the compilation cache for portrait and landscape canvases.
    with tempfile.TemporaryDirectory() as directory, stages.open_run(directory) as run:
        start = time.perf_counter()
        stages.detect(run, model, dataset)
        print(time.perf_counter() - start)


if __name__ == "__main__":
    _run_host(*sys.argv[1:])
