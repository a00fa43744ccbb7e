"""Balanced random sampling of foreground and background boxes, with a static output shape."""

import chex
import jax
import jax.numpy as jnp

from rcnn_jax.structs import Array


def sample(
    key: jax.Array, foreground: Array, background: Array, *, count: int, foreground_fraction: float
) -> tuple[jax.Array, jax.Array]:
    """Sample up to ``count`` indices uniformly, without replacement.

    Args:
        key: a PRNG key.
        foreground: ``[N]`` boolean mask.
        background: ``[N]`` boolean mask. An index in both masks counts as foreground.
        count: the number of indices to sample.
        foreground_fraction: the maximum fraction of ``count`` that is foreground, rounded to the
            nearest whole number of samples. Background fills the remainder.

    Returns:
        ``indices [count]`` and ``valid [count]``: foreground first, then background, then padding
        with index 0.
    """
    chex.assert_rank(foreground, 1)
    chex.assert_equal_shape([foreground, background])
    chex.assert_type([foreground, background], bool)
    chex.assert_scalar_in(foreground_fraction, 0, 1)
    padding = (0, max(count - len(foreground), 0))
    foreground, background = jnp.pad(foreground, padding), jnp.pad(background, padding)
    priorities = jax.random.uniform(key, foreground.shape)

    def sample_mask(mask: Array, size: int) -> tuple[jax.Array, jax.Array]:
        top_priorities, indices = jax.lax.top_k(jnp.where(mask, priorities, -1), size)
        return indices, top_priorities >= 0

    samples = (
        sample_mask(foreground, round(count * foreground_fraction)),
        sample_mask(background & ~foreground, count),
    )
    indices, valid = (jnp.concatenate(parts) for parts in zip(*samples, strict=True))
    order = jnp.argsort(~valid, stable=True)[:count]
    return jnp.where(valid, indices, 0)[order], valid[order]
