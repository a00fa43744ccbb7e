"""The box refiner's networks. They read windows ``[N, S, S, C]`` that are centred on a box."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.nets.heads import Float32Dense
from rcnn_jax.nets.layers import Conv, Dense, relu
from rcnn_jax.nets.precision import materialize_array
from rcnn_jax.structs import Array

CENTRE_STD = 0.45
"""The standard deviation of the weights that summarise an object, in half sides of its box."""
EDGE_PRIOR_STD = 0.15
"""The standard deviation of an edge's prior around the given box's edge, in window sides."""


class EdgeDistributions(NamedTuple):
    """The distances from a window's four edges to its object's, as fractions of its sides."""

    log_probabilities: jax.Array  # [N, 4, S], in the order x1, y1, x2, y2
    distances: jax.Array  # [N, 4, S]
    quality_logits: jax.Array  # [N]; predict the IoU of the expected box with its object

    def compute_means(self) -> jax.Array:
        """Compute the expected distances ``[N, 4]``."""
        return (jnp.exp(self.log_probabilities) * self.distances).sum(axis=-1)


class WindowEncoder(nn.Module):
    """Residual convolutions that separate a window's central object from all else."""

    channels: int
    depth: int
    context: float  # the window's side over the box's

    @nn.compact
    def __call__(self, features: jax.Array, extras: jax.Array) -> jax.Array:
        """Encode ``features [N, S, S, channels]``, with ``extras [N, S, S, E]`` such as pixels."""
        side = features.shape[1]
        offsets = ((np.arange(side, dtype=np.float32) + 0.5) * 2 / side - 1) * self.context
        y, x = np.meshgrid(offsets, offsets, indexing="ij")
        centre_logits = -(y**2 + x**2).ravel() / (2 * CENTRE_STD**2)
        in_box = np.clip((1 - np.abs([y, x])) * side / (2 * self.context) + 0.5, 0, 1).prod(axis=0)
        positions = np.stack([*np.abs([y, x]) / self.context, y / self.context, in_box], axis=-1)

        def summarise_cells(maps: jax.Array, logits: Array) -> jax.Array:
            weights = jnp.broadcast_to(nn.softmax(logits), (len(maps), side**2)).astype(maps.dtype)
            return jnp.einsum("np,npc->nc", weights, jax.lax.collapse(maps, 1, 3))

        similarities = features * summarise_cells(features, centre_logits)[:, None, None]
        cell_positions = jnp.broadcast_to(positions, (*features.shape[:3], 4))
        inputs = jnp.concatenate([features, similarities, extras, cell_positions], axis=-1)
        maps = Conv(self.channels, 1, name="input")(inputs.astype(features.dtype))
        for index in range(self.depth):
            if index:  # Conditions every cell on an attention-weighted summary of the object.
                attention = Conv(1, 1, name=f"attention{index}")(maps).reshape(len(maps), -1)
                summary = summarise_cells(maps, 0.3 * attention + centre_logits)
                modulation = 0.25 * Dense(2 * self.channels, name=f"modulation{index}")(summary)
                scale, shift = jnp.split(modulation[:, None, None], 2, axis=-1)
                maps = materialize_array(maps * (1 + jnp.tanh(scale)) + shift)
            branch = relu(Conv(self.channels, 3, padding=1, name=f"conv{index}")(maps))
            maps = materialize_array(maps + 0.5 * branch)
        return maps


class EdgeHead(nn.Module):
    """Locates each edge in a row or column profile, as LocNet (Gidaris and Komodakis, 2016) does.

    The four edges share their weights, so that every object is four examples.
    """

    context: float

    @nn.compact
    def __call__(self, maps: jax.Array) -> EdgeDistributions:
        count, side, _, channels = maps.shape
        columns, rows = (jnp.concatenate([maps.max(axis), maps.mean(axis)], -1) for axis in (1, 2))
        profiles = jnp.stack([columns, rows, columns[:, ::-1], rows[:, ::-1]], axis=1)
        hidden = relu(Dense(channels, name="conv0")(_gather_neighbours(profiles)))
        hidden = hidden.reshape(count, 4, side, channels)
        hidden += relu(Dense(channels, name="conv1")(_gather_neighbours(hidden))).reshape(
            hidden.shape
        )
        logits, offsets = Float32Dense(2, name="edges")(_gather_neighbours(hidden)).T.reshape(
            2, count, 4, side
        )
        centres = (np.arange(side, dtype=np.float32) + 0.5) / side
        prior = -((centres - (1 - 1 / self.context) / 2) ** 2) / (2 * EDGE_PRIOR_STD**2)
        log_probabilities, distances = nn.log_softmax(logits + prior), offsets / side + centres

        # A wide distribution is the best sign of a loose box (Li et al., 2021).
        weights, values = jax.lax.stop_gradient((jnp.exp(log_probabilities), distances))
        means = (weights * values).sum(axis=-1, keepdims=True)
        deviations = (weights * jnp.abs(values - means)).sum(axis=-1, keepdims=True)
        edge_features = jnp.einsum("nes,nesc->nec", weights, hidden)
        summaries = jnp.concatenate([edge_features, means, jnp.log(deviations + 1e-3) + 3], axis=-1)
        errors = relu(Dense(channels, name="quality_hidden")(jax.lax.collapse(summaries, 0, 2)))
        errors = errors.reshape(count, 4, channels).mean(axis=1)
        quality_logits = Float32Dense(1, name="quality")(errors)[:, 0]
        return EdgeDistributions(log_probabilities, distances, quality_logits)


def _gather_neighbours(profiles: jax.Array) -> jax.Array:
    """Unfold ``[N, 4, S, C]`` to ``[4 N S, 3 C]``, on which a dense layer is a 1D convolution."""
    padded = jnp.pad(profiles, ((0, 0), (0, 0), (1, 1), (0, 0)))
    windows = jnp.concatenate([padded[:, :, :-2], profiles, padded[:, :, 2:]], axis=-1)
    return jax.lax.collapse(windows, 0, 3)
