"""A JAX primitive that stands for one ONNX node. It can be traced, but not executed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from numpy.typing import DTypeLike

from rcnn_jax.model.onnx.shapes import Shape
from rcnn_jax.structs import Array

ONNX_NODE = Primitive("onnx_node")
ONNX_NODE.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


def call_onnx(
    operator: str, *inputs: Array, shape: Shape, dtype: DTypeLike = jnp.float32, **attributes: Any
) -> jax.Array:
    """Trace the ONNX ``operator``, whose output has this ``shape`` and ``dtype``.

    A dimension variable in ``shape`` that no input has is defined by the output's actual size.
    JAX's int32 stands for ONNX's int64 in the inputs and in the output.
    """
    return ONNX_NODE.bind(
        *map(jnp.asarray, inputs),
        operator=operator,
        shape=tuple(shape),
        dtype=jnp.dtype(dtype),
        attributes=tuple(attributes.items()),
    )


def call_on_last_axis(
    operator: str, array: jax.Array, *params: Array, **attributes: Any
) -> jax.Array:
    """Call `call_onnx` for an operator that maps each vector of ``array``. It supports ``vmap``."""
    wrapped = jax.custom_batching.custom_vmap(
        lambda array: call_onnx(operator, array, *params, shape=array.shape, **attributes)
    )
    wrapped.def_vmap(lambda size, are_batched, batch: (wrapped(batch), True))
    return wrapped(array)


def merge_batch_axes(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Support ``vmap`` in a function of independent rows, by concatenating the batch's rows."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def call_on_batch(size: Any, are_batched: list[bool], *arrays: jax.Array) -> tuple[Any, bool]:
        batches = [
            array if is_batched else jax.lax.broadcast(array, (size,))
            for array, is_batched in zip(arrays, are_batched, strict=True)
        ]
        rows = wrapped(*(jax.lax.collapse(batch, 0, 2) for batch in batches))
        return rows.reshape(*batches[0].shape[:2], *rows.shape[1:]), True

    return wrapped
