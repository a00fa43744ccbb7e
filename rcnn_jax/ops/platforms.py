"""Selects between an operator's CPU implementation and its accelerator implementation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

_PLAIN_NETWORKS = jax.make_user_context(False)
_ACCELERATOR_OPERATORS = jax.make_user_context(False)


@contextmanager
def plain_operators(*, per_platform: bool = False) -> Iterator[None]:
    """Make a CPU trace the program that accelerators run, inside a ``with`` block.

    That program uses only XLA's operators. It is slower on a CPU, but ``jax.export`` accepts it,
    and the networks can be differentiated in any mode and to any order.

    Args:
        per_platform: if true, only the networks change, and `rcnn_jax.ops` keeps one implementation
            for each platform. An exported program then runs faster on CPUs.
    """
    with _PLAIN_NETWORKS(True), _ACCELERATOR_OPERATORS(not per_platform):
        yield


def get_default_device() -> jax.Device:
    """Return the device that ``jax.default_device`` selects, or else this host's first."""
    device = jax.config.values["jax_default_device"]
    if isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device or jax.local_devices()[0]


def is_cpu_platform() -> bool:
    """Return whether the default device is a CPU and `plain_operators` is not active."""
    return get_default_device().platform == "cpu" and not _PLAIN_NETWORKS.value


def bind_tracing_context[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap ``function`` to use the caller's device, precision and operators in any thread."""
    options = jax.config.values
    plain_networks = _PLAIN_NETWORKS.value
    accelerator_operators = _ACCELERATOR_OPERATORS.value
    device, precision = options["jax_default_device"], options["jax_default_matmul_precision"]

    def call_in_context(*arguments: Any) -> Result:
        with (
            jax.default_device(device),
            jax.default_matmul_precision(precision),
            _PLAIN_NETWORKS(plain_networks),
            _ACCELERATOR_OPERATORS(accelerator_operators),
        ):
            return function(*arguments)

    return call_in_context


def dispatch_by_platform[Result](
    *operands: Any, cpu: Callable[..., Result], accelerator: Callable[..., Result]
) -> Result:
    """Call the implementation for the platform that the program is lowered for.

    Both are traced, so a multi-platform ``jax.export`` contains the right one for each platform.
    """
    if _ACCELERATOR_OPERATORS.value:
        return accelerator(*operands)
    return jax.lax.platform_dependent(*operands, cpu=cpu, default=accelerator)
