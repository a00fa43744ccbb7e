"""Counts the bytes and blocking waits between the host and JAX's devices, on any backend.

JAX's transfer guard ignores reads on a CPU and reports no sizes, so this patches JAX's private
transfer paths. It also disables ``jit``'s C++ dispatch: never time code while counting.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from jax._src import pjit
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla
from jax._src.lib import xla_client


@dataclass
class TransferCounts:
    """The traffic between the host and the devices."""

    device_to_host_bytes: float = 0
    """Each array counts once, because an accelerator's array caches its host copy."""
    host_to_device_bytes: float = 0
    """From ``device_put`` and NumPy arguments to compiled functions, for one device's copy."""
    wait_count: float = 0
    """Calls of ``device_get`` or ``block_until_ready`` on device arrays, and other first reads."""


@contextmanager
def count_transfers() -> Iterator[TransferCounts]:
    """Count the transfers of all threads while the context is open."""
    counter = _TransferCounter()
    with ExitStack() as patches:
        for target, name, replacement in [
            (ArrayImpl, "_value", property(counter.wrap_read(ArrayImpl._value.fget))),
            (ArrayImpl, "__buffer__", _raise_buffer_error),
            (ArrayImpl, "block_until_ready", counter.wrap_wait(ArrayImpl.block_until_ready)),
            (jax, "block_until_ready", counter.wrap_wait(jax.block_until_ready)),
            (jax, "device_get", counter.wrap_wait(jax.device_get)),
            (xla_client, "batched_device_put", counter.wrap_put(xla_client.batched_device_put)),
            (pjit, "_get_fastpath_data", lambda *_, **__: None),
        ]:
            patches.enter_context(patch.object(target, name, replacement))
        handlers = {
            kind: counter.wrap_handler(handler)
            for kind, handler in pxla.shard_arg_handlers.items()
            if issubclass(kind, np.ndarray | np.generic | int | float)
        }
        patches.enter_context(patch.dict(pxla.shard_arg_handlers, handlers))
        patches.callback(_clear_dispatch_caches)
        _clear_dispatch_caches()
        yield counter.counts


def _raise_buffer_error(array: jax.Array, flags: int) -> memoryview:
    """Make NumPy read a CPU array through ``__array__``, as it reads an accelerator's."""
    raise BufferError("the buffer protocol is disabled while transfers are counted")


def _clear_dispatch_caches() -> None:
    """Clear the C++ dispatch entries. Traces and executables stay cached."""
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()


class _TransferCounter:
    """Wraps JAX's functions. They call each other, so only a thread's outermost call counts."""

    def __init__(self) -> None:
        self.counts = TransferCounts()
        self._lock, self._thread_state = threading.Lock(), threading.local()
        self._read_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def wrap_read(self, read: Callable[[Any], np.ndarray]) -> Callable[[Any], np.ndarray]:
        def read_and_count(array: Any) -> np.ndarray:
            with self._count_once("wait_count", id(array) not in self._read_arrays):
                value = read(array)
            with self._lock:
                if id(array) not in self._read_arrays:
                    self._read_arrays[id(array)] = array
                    self.counts.device_to_host_bytes += value.nbytes
            return value

        return read_and_count

    def wrap_wait(self, wait: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def wait_and_count(tree: Any) -> Any:
            is_blocking = any(
                isinstance(leaf, jax.Array) and id(leaf) not in self._read_arrays
                for leaf in jax.tree.leaves(tree)
            )
            with self._count_once("wait_count", is_blocking):
                return wait(tree)

        return wait_and_count

    def wrap_handler(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        def upload_and_count(values: Sequence[Any], *arguments: Any) -> Any:
            byte_count = sum(np.asarray(value).nbytes for value in values)
            with self._count_once("host_to_device_bytes", byte_count):
                return handler(values, *arguments)

        return upload_and_count

    def wrap_put(self, put: Callable[..., Any]) -> Callable[..., Any]:
        def put_and_count(aval: Any, sharding: Any, shards: Any, *rest: Any, **options: Any) -> Any:
            is_upload = any(not isinstance(shard, jax.Array) for shard in shards)
            byte_count = aval.size * aval.dtype.itemsize if is_upload else 0
            with self._count_once("host_to_device_bytes", byte_count):
                return put(aval, sharding, shards, *rest, **options)

        return put_and_count

    @contextmanager
    def _count_once(self, field: str, amount: int) -> Iterator[None]:
        is_nested = getattr(self._thread_state, field, False)
        if not is_nested:
            with self._lock:
                setattr(self.counts, field, getattr(self.counts, field) + amount)
        setattr(self._thread_state, field, True)
        try:
            yield
        finally:
            setattr(self._thread_state, field, is_nested)
