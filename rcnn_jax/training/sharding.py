"""Data parallelism over a one-axis device mesh: replicated arguments and sharded rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rcnn_jax.nets import COMPILER_OPTIONS
from rcnn_jax.ops.platforms import get_default_device
from rcnn_jax.structs import Tree

AXIS = "rows"
REPLICATED = PartitionSpec()
SHARDED = PartitionSpec(AXIS)


def make_device_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Create a one-axis mesh of ``devices``, by default all local ones of the default platform."""
    devices = devices or jax.local_devices(backend=get_default_device().platform)
    return Mesh(np.array(devices), (AXIS,))


def shard_function(
    function: Callable[[Tree, Tree], Tree],
    mesh: Mesh,
    *,
    outputs: Tree = SHARDED,
    donate: bool = False,
) -> Callable[[Tree, Tree], Tree]:
    """Compile ``function(shared, rows)`` so that each device processes one shard of ``rows``.

    Args:
        function: takes a replicated pytree, and a pytree that is sharded along its first axis.
        mesh: the devices. Their count must divide the row count.
        outputs: the partition spec of the results, ``SHARDED`` or ``REPLICATED``.
        donate: whether the buffers of ``shared`` are donated.
    """
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=(REPLICATED, SHARDED), out_specs=outputs, check_vma=False
    )
    return jax.jit(mapped, donate_argnums=(0,) if donate else (), compiler_options=COMPILER_OPTIONS)


def jit_round_robin(function: Callable[..., Tree], params: Tree, mesh: Mesh) -> Callable[..., Tree]:
    """Compile ``function(params, ...)``, and run each call on the next device of ``mesh``."""
    compiled = jax.jit(function, compiler_options=COMPILER_OPTIONS)
    replicas = cycle_replicas(params, mesh)
    return lambda *arguments: compiled(next(replicas)[1], *arguments)


def cycle_replicas(params: Tree, mesh: Mesh) -> Iterator[tuple[jax.Device, Tree]]:
    """Yield each device of ``mesh`` with its own copy of ``params``, in an endless cycle."""
    replicas = [(device, jax.device_put(params, device)) for device in mesh.devices.flat]
    return itertools.cycle(replicas)


def is_accelerator(mesh: Mesh) -> bool:
    """Return whether the devices of ``mesh`` are GPUs or TPUs."""
    return mesh.devices.flat[0].platform != "cpu"


def get_memory_limit(mesh: Mesh) -> int | None:
    """Return the bytes that each device of ``mesh`` can allocate, or None for the host's memory."""
    return (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")


def replicate(tree: Tree, mesh: Mesh) -> Tree:
    """Copy ``tree`` to every device of ``mesh``."""
    return _put_on_devices(tree, NamedSharding(mesh, REPLICATED))


def shard_batch(rows: Tree, mesh: Mesh) -> Tree:
    """Shard ``rows`` along their first axis. Each host passes only its ``get_local_rows``."""
    return _put_on_devices(rows, NamedSharding(mesh, SHARDED))


def get_local_rows(row_count: int, mesh: Mesh) -> range:
    """Return this host's row indices, once ``row_count`` is padded to a multiple of the devices."""
    rows_per_device = -(-row_count // mesh.size)
    start = rows_per_device * list(mesh.devices.flat).index(mesh.local_devices[0])
    return range(start, start + rows_per_device * len(mesh.local_devices))


def _put_on_devices(tree: Tree, sharding: NamedSharding) -> Tree:
    if all(getattr(leaf, "sharding", None) == sharding for leaf in jax.tree.leaves(tree)):
        return tree  # device_put would take 0.3 ms to do nothing.
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.make_array_from_process_local_data(sharding, jax.device_get(tree))
