"""Multi-host jobs: initialisation, collectives, and the sharding of work among hosts.

Every host runs the same program. ``all_gather``, ``broadcast_from_first`` and ``shard_stream`` are
collectives that wait for all hosts, so call them only from the main thread. With one host they
return immediately.
"""

import io
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from rcnn_jax.errors import InputError
from rcnn_jax.structs import Tree
from rcnn_jax.training import sharding
from rcnn_jax.training.prefetch import Stream

HOST_COUNT_VARIABLE = "RCNN_JAX_HOSTS"
HOST_INDEX_VARIABLE = "RCNN_JAX_HOST"
COORDINATOR_VARIABLE = "RCNN_JAX_COORDINATOR"
ITEMS_PER_EXCHANGE = 8
"""The results that each host sends at a time. More balance the load better, but use more memory."""
MIN_MESSAGE_WORDS = 1 << 12
SHUTDOWN_TIMEOUT_SECONDS = 24 * 3600
"""How long the other hosts wait at exit for the first host, which writes the results."""


def join() -> None:
    """Join the multi-host job that the environment variables describe, if there is one.

    Call it before any JAX computation, and after any ``jax.distributed.initialize`` of your own.

    Raises:
        InputError: if ``RCNN_JAX_HOSTS``, ``RCNN_JAX_HOST`` or ``RCNN_JAX_COORDINATOR`` is invalid.
    """
    host_count = os.environ.get(HOST_COUNT_VARIABLE) or "1"
    if host_count != "1" and not jax.distributed.is_initialized():
        _initialize_distributed(host_count)
    if get_host_count() > 1:
        # On CPUs the first collective of each device group times out after 30 s, and later ones
        # never do. So each kind runs now, before loading and compiling desynchronise the hosts.
        mesh = make_global_mesh()
        sum_rows = sharding.shard_function(lambda _, rows: jax.lax.psum(rows, sharding.AXIS), mesh)
        rows = sharding.shard_batch(np.ones(len(mesh.local_devices)), mesh)
        jax.block_until_ready(sum_rows((), rows))
        broadcast_from_first(0)


def _initialize_distributed(host_count: str) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # the stages handle SIGTERM
    if host_count == "auto":
        try:
            return jax.distributed.initialize(shutdown_timeout_seconds=SHUTDOWN_TIMEOUT_SECONDS)
        except ValueError as error:
            raise InputError(
                f"{HOST_COUNT_VARIABLE} is 'auto', but JAX detects no cluster: {error}"
            ) from None
    host_index = os.environ.get(HOST_INDEX_VARIABLE, "")
    address = os.environ.get(COORDINATOR_VARIABLE, "")
    if not host_count.isdecimal() or not int(host_count):
        raise InputError(
            f"{HOST_COUNT_VARIABLE} must be unset, 'auto' or an integer >= 1; got {host_count!r}"
        )
    if not host_index.isdecimal() or int(host_index) >= int(host_count):
        raise InputError(
            f"{HOST_INDEX_VARIABLE} must be an integer in [0, {host_count}); got {host_index!r}"
        )
    if not address.partition(":")[2].rpartition(":")[2].isdecimal():
        raise InputError(f"{COORDINATOR_VARIABLE} must be host 0's ADDRESS:PORT; got {address!r}")
    jax.distributed.initialize(
        address,
        int(host_count),
        int(host_index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,  # by default it listens on every interface
        shutdown_timeout_seconds=SHUTDOWN_TIMEOUT_SECONDS,
    )


def get_host_count() -> int:
    """Return the number of hosts in the job, without initialising a JAX backend."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def make_global_mesh() -> Mesh:
    """Create a mesh of all hosts' devices, in which each host's devices are contiguous."""
    return sharding.make_device_mesh(sorted(jax.devices(), key=lambda device: device.process_index))


def is_first() -> bool:
    """Return whether this is host 0, the only one that prints and accesses the run directory."""
    return get_host_count() == 1 or jax.process_index() == 0


def is_in_local_shard(name: str) -> bool:
    """Return whether the hash of ``name`` assigns it to this host."""
    return (
        get_host_count() == 1 or zlib.crc32(name.encode()) % get_host_count() == jax.process_index()
    )


def get_local_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return the ``items`` that this host computes in ``shard_stream``."""
    return items if get_host_count() == 1 else items[jax.process_index() :: get_host_count()]


def all_gather(value: int) -> list[int]:
    """Return every host's ``value``, a 32-bit integer, in host order."""
    if get_host_count() == 1:
        return [value]
    return multihost_utils.process_allgather(np.int32(value)).tolist()


def broadcast_from_first(tree: Tree) -> Tree:
    """Return the first host's ``tree``. All hosts pass one structure, but the shapes may differ."""
    if get_host_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    message = multihost_utils.broadcast_one_to_all(_encode_message(leaves if is_first() else []))
    return jax.tree.unflatten(structure, _decode_message(message))


def shard_stream[Item, Result](
    stream: Stream[Item, Result], items: Sequence[Item], *, like: Result
) -> Iterator[Result]:
    """Yield all results of ``stream(items)`` in order, while each host computes only its shard.

    Args:
        stream: computes one result for each item.
        items: the same on every host.
        like: a pytree with the structure of a result. Results cross between hosts as NumPy arrays;
            with one host they stay on their device.
    """
    if (host_count := get_host_count()) == 1:
        yield from stream(items)
        return
    leaves, structure = jax.tree.flatten(like)
    leaf_count, exchange_size = len(leaves), host_count * ITEMS_PER_EXCHANGE
    with closing(stream(get_local_shard(items))) as local_results:
        for start in range(0, len(items), exchange_size):
            message = _encode_message(jax.tree.leaves([*islice(local_results, ITEMS_PER_EXCHANGE)]))
            host_leaves = [*map(_decode_message, multihost_utils.process_allgather(message))]
            for index in range(min(exchange_size, len(items) - start)):
                local_index, host_index = divmod(index, host_count)
                leaves = host_leaves[host_index][local_index * leaf_count :][:leaf_count]
                yield jax.tree.unflatten(structure, leaves)


def _encode_message(arrays: Sequence[Tree]) -> np.ndarray:
    """Serialise ``arrays`` to uint32 words, padded to the same length on every host.

    Each distinct length compiles a collective, so lengths are rounded up to two per power of 2.
    """
    buffer = io.BytesIO()
    for array in (len(arrays), *arrays):
        np.save(buffer, np.asarray(array), allow_pickle=False)
    word_count = max(*all_gather(-(-buffer.tell() // 4)), MIN_MESSAGE_WORDS)
    words = np.zeros(word_count + -word_count % (1 << word_count.bit_length() - 2), np.uint32)
    words.view(np.uint8)[: buffer.tell()] = buffer.getbuffer()
    return words


def _decode_message(words: np.ndarray) -> list[np.ndarray]:
    buffer = io.BytesIO(words.tobytes())
    return [np.load(buffer) for _ in range(np.load(buffer))]
