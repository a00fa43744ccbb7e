"""The supported values of JAX's matmul precision, which can be checked before importing JAX."""

import os

from rcnn_jax.errors import InputError

PRECISION_VARIABLE = "JAX_DEFAULT_MATMUL_PRECISION"
PRECISION_VALUES = ("default", "bfloat16", "tensorfloat32", "high", "float32", "highest")


def check_precision_variable() -> None:
    """Raise an ``InputError`` for an unsupported value, on which ``import jax`` could fail."""
    if (value := os.environ.get(PRECISION_VARIABLE, "default")) not in PRECISION_VALUES:
        raise InputError(
            f"{PRECISION_VARIABLE} must be unset or one of {', '.join(PRECISION_VALUES)}; "
            f"got {value!r}. 'default' allows int8 and bfloat16, and 'highest' selects float32"
        )
