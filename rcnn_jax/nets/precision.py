"""The networks' platform-dependent choices: dtypes, compiler options and CPU kernels."""

from collections.abc import Iterator, Mapping
from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.kernels import uses_cpu_kernels
from rcnn_jax.linear.affine import split_into_bfloat16
from rcnn_jax.ops.platforms import get_default_device, is_cpu_platform, plain_operators  # noqa: F401
from rcnn_jax.utils.precision_option import PRECISION_VALUES

_CPU_COMPILER_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class _CompilerOptions(Mapping[str, str]):
    """Empty unless the default device is a CPU whose XLA accepts the options.

    XLA raises an error for an option that it does not know.
    """

    def __getitem__(self, name: str) -> str:
        return _CPU_COMPILER_OPTIONS[name]

    def __iter__(self) -> Iterator[str]:
        is_cpu = get_default_device().platform == "cpu"
        return iter(_CPU_COMPILER_OPTIONS if is_cpu and _accepts_cpu_options() else ())

    def __len__(self) -> int:
        return sum(1 for _ in self)


COMPILER_OPTIONS: Any = _CompilerOptions()
"""The ``compiler_options`` to pass to the outermost ``jax.jit`` around a network.

They reduce peak memory on a CPU, where XLA's default schedule keeps every layer's buffers alive at
once. On other platforms the mapping is empty.
"""


@cache
def _accepts_cpu_options() -> bool:
    try:
        jax.jit(lambda: 0).lower().compile(dict(_CPU_COMPILER_OPTIONS))
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True


def _get_requested_precision() -> str:
    return jax.config.values["jax_default_matmul_precision"] or "default"


def uses_int8() -> bool:
    """Return whether inference runs a backbone's ``int8_layers`` in int8.

    It does if ``jax_default_matmul_precision`` is unset, on a CPU with int8 instructions.
    """
    if _get_requested_precision() != "default" or not uses_cpu_kernels():
        return False
    from rcnn_jax.kernels.instructions import HOST_INSTRUCTIONS, NumberFormat

    return NumberFormat.INT8 in HOST_INSTRUCTIONS


def describe_precision(*, has_int8_layers: bool = True) -> str:
    """Return the name of the layers' multiplication precision. Cache keys contain this string."""
    if has_int8_layers and uses_int8():
        return "int8 in DINOv2-small's inference, else float32"
    if get_compute_dtype() == jnp.bfloat16:
        return "bfloat16 in dense layers, else float32" if is_cpu_platform() else "bfloat16"
    if (requested := _get_requested_precision()) not in PRECISION_VALUES:
        return requested  # a `jax.lax.DotAlgorithmPreset`
    is_reduced = requested in ("tensorfloat32", "high") and get_default_device().platform != "cpu"
    return "tensorfloat32" if is_reduced else "float32"


def get_compute_dtype() -> np.dtype:
    """Return the dtype that the layers multiply in, following ``jax_default_matmul_precision``.

    If that option is unset, the dtype is bfloat16 on TPUs and on NVIDIA GPUs from Ampere on, and
    float32 elsewhere.
    """
    requested, device = _get_requested_precision(), get_default_device()
    if requested == "default":
        major_capability = getattr(device, "compute_capability", "").partition(".")[0]
        is_bfloat16 = device.platform == "tpu" or (
            major_capability.isdecimal() and int(major_capability) >= 8
        )
    else:
        is_bfloat16 = requested == "bfloat16"
    return np.dtype(jnp.bfloat16 if is_bfloat16 else jnp.float32)


def get_activation_dtype() -> np.dtype:
    """Return the dtype of a layer's output.

    On a CPU it is always float32, because only matrix products are fast in bfloat16 there.
    """
    return np.dtype(jnp.float32) if is_cpu_platform() else get_compute_dtype()


def matmul(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Return ``rows @ kernel``, multiplied in the compute dtype, in the activation dtype."""
    operands = (jnp.asarray(operand, get_compute_dtype()) for operand in (rows, kernel))
    return jnp.matmul(*operands, preferred_element_type=get_activation_dtype())


def multiply_in_float32(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Compute ``rows [N, D] @ kernel [D, M]`` at float32 precision.

    ``rows`` may be bfloat16. ``kernel`` is float32, and ``M`` should be small.
    """
    if rows.dtype == jnp.bfloat16:
        return _multiply_by_split_kernel(rows, kernel)
    return jnp.matmul(rows, kernel, precision="highest")


@jax.custom_jvp
def _multiply_by_split_kernel(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Split ``kernel`` into three bfloat16 terms, so that bfloat16 rows need no float32 copy."""
    terms = split_into_bfloat16(kernel)
    # XLA would otherwise concatenate all rows that share this kernel, such as a pyramid's levels.
    operands = jax.lax.optimization_barrier((rows, jnp.hstack(terms)))
    products = jnp.matmul(*operands, preferred_element_type=jnp.float32)
    return reduce(jnp.add, jnp.split(products, len(terms), axis=1))


_multiply_by_split_kernel.defjvps(
    lambda tangent, _, rows, kernel: multiply_in_float32(tangent.astype(jnp.float32), kernel),
    lambda tangent, _, rows, kernel: multiply_in_float32(rows.astype(jnp.float32), tangent),
)


def materialize_array(array: jax.Array) -> jax.Array:
    """Return ``array`` unchanged, but make a CPU compute it and its gradient once, in this shape.

    XLA otherwise recomputes cheap operations in each consumer and fuses them with reshapes, which
    prevents vectorisation. An optimisation barrier is removed before fusion, but an in-place
    scatter is not.
    """
    if not is_cpu_platform():
        return array
    return array.at[(np.arange(2),) * array.ndim].multiply(1, mode="drop", unique_indices=True)
