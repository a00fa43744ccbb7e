from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.transfers import TransferCounts, count_transfers

VALUES = np.arange(256, dtype=np.float32)
double = jax.jit(lambda values: 2 * values)


@pytest.mark.parametrize(
    "read",
    [np.asarray, np.array, jax.device_get, lambda array: array.tolist(), lambda a: np.hstack([a])],
)
def test_each_array_read_counts_once(read):
    array = double(VALUES)
    with count_transfers() as counts, ThreadPoolExecutor(1) as threads:
        for _ in range(2):
            np.testing.assert_array_equal(threads.submit(read, array).result(), 2 * VALUES)
    assert counts == TransferCounts(VALUES.nbytes, 0, 1)


def test_uploads_count_even_after_dispatch_is_cached():
    mesh = Mesh(np.array(jax.local_devices()), ("rows",))
    array = double(double(VALUES))
    with count_transfers() as counts:
        for _ in range(2):
            double(array)
            double(VALUES)
            jax.device_put(VALUES)
            jax.device_put(VALUES, NamedSharding(mesh, PartitionSpec("rows")))
    assert counts == TransferCounts(0, 6 * VALUES.nbytes, 0)


def test_one_call_on_several_arrays_is_one_wait():
    arrays = [double(VALUES), double(VALUES)]
    with count_transfers() as counts:
        jax.block_until_ready(arrays)
        arrays[0].block_until_ready()
        jax.device_get(arrays)
        jax.device_get(VALUES)
    np.asarray(double(VALUES))
    assert counts == TransferCounts(2 * VALUES.nbytes, 0, 3)
