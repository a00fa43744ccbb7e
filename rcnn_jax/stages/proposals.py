"""Selective search over a data set."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from rcnn_jax.data import Dataset, Record
from rcnn_jax.proposals import SearchSettings, propose
from rcnn_jax.stages.inputs import Proposals, get_image_digests
from rcnn_jax.training import hosts
from rcnn_jax.training.prefetch import get_thread_count
from rcnn_jax.training.runs import Run

MAX_BACKGROUND_IMAGES = 10_000
"""The limit per host on images searched in the background. Each result takes 40 kB of memory."""


def find_proposals(run: Run, dataset: Dataset, settings: SearchSettings) -> Proposals:
    """Run selective search on every image of a data set, in parallel threads.

    Args:
        run: the open run, which caches the result.
        dataset: the images.
        settings: the search's mode and its limit on the boxes per image.

    Returns:
        float32 boxes ``[N, 4]`` for each record, in rank order. The sequence is stored on disk.
    """
    with search_in_background(run, dataset, settings, max_images=0) as finish_search:
        return finish_search()


@contextmanager
def search_in_background(
    run: Run, dataset: Dataset, settings: SearchSettings, *, max_images: int = MAX_BACKGROUND_IMAGES
) -> Iterator[Callable[[], Proposals]]:
    """Start ``find_proposals`` on a quarter of the cores, while other stages use an accelerator.

    Yields:
        A function that completes the stage on all cores and returns its result. It reuses the
        background results, of up to ``max_images`` images. Nothing is saved until it is called.
    """

    def search_record(record: Record) -> np.ndarray:
        return propose(record.load(), settings)

    def get_boxes(record: Record) -> np.ndarray:
        future = futures.pop(record, None)
        return search_record(record) if future is None or future.cancel() else future.result()

    stage = run.stage("proposals", get_image_digests(dataset), settings, uses_network=False)
    records = hosts.get_local_shard(dataset.records[stage.completed_count :])[:max_images]
    pool = ThreadPoolExecutor(max(get_thread_count() // 4, 1))
    try:
        futures = {record: pool.submit(search_record, record) for record in records}
        yield lambda: stage.map(get_boxes, dataset.records, like=np.zeros((0, 4), np.float32))
    finally:
        pool.shutdown(cancel_futures=True)
