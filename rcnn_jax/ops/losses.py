"""Elementwise losses on box deltas and on scores."""

import jax
import jax.numpy as jnp

from rcnn_jax.structs import Array


def smooth_l1(differences: Array, *, beta: float) -> jax.Array:
    """Compute the elementwise smooth L1 loss.

    Args:
        differences: predictions minus targets, of any shape.
        beta: the absolute difference at which the loss changes from quadratic to linear. With 0,
            the loss is L1.

    Returns:
        ``x**2 / (2 * beta)`` where ``|x| < beta``, and ``|x| - beta / 2`` elsewhere, in float32.
    """
    distance = jnp.abs(jnp.asarray(differences, jnp.float32))
    is_quadratic = distance < beta
    return jnp.where(
        is_quadratic, distance**2 / jnp.where(is_quadratic, 2 * beta, 1), distance - beta / 2
    )


def quality_focal(logits: Array, targets: Array) -> jax.Array:
    """Compute the elementwise quality focal loss (Li et al., 2020).

    It is the sigmoid cross-entropy times the squared error of the probability. Easy negatives
    contribute little, so the loss can cover all anchors without sampling.

    Args:
        logits: scores before the sigmoid, of any shape.
        targets: soft labels from 0 to 1, which broadcast with ``logits``.
    """
    cross_entropies = jax.nn.softplus(logits) - targets * logits
    return cross_entropies * (jax.nn.sigmoid(logits) - targets) ** 2
