"""The smoothed hinge loss, and a line search on it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rcnn_jax.linear.affine import dot

_SLOPE_TOLERANCE = 0.03
_MAX_LINE_SEARCH_STEPS = 30


class SmoothedHinge(NamedTuple):
    """The loss ``costs * max(slacks, 0)``, smoothed to a quadratic for slacks in [0, ``width``]."""

    costs: jax.Array  # [..., N]
    slacks: jax.Array  # [..., N]; the required margin minus sign * score
    width: jax.Array  # [...]

    def compute_exact_loss(self) -> jax.Array:
        """Return the hinge loss without smoothing, summed over the rows."""
        return (self.costs * jnp.maximum(self.slacks, 0)).sum(axis=-1)

    def compute_slopes(self) -> jax.Array:
        """Return the derivatives with respect to the slacks.

        They lie between 0 and ``costs``, so they are feasible dual variables.
        """
        return self.costs * jnp.clip(self.slacks / self.width[..., None], 0, 1)

    def compute_curvatures(self) -> jax.Array:
        """Return the second derivatives with respect to the slacks."""
        width = self.width[..., None]
        return jnp.where((self.slacks > 0) & (self.slacks <= width), self.costs / width, 0)

    def shift_slacks(self, change: jax.Array) -> "SmoothedHinge":
        """Return the same loss with ``change`` added to the slacks."""
        return self._replace(slacks=self.slacks + change)


class _LineSearchState(NamedTuple):
    iteration: jax.Array
    low: jax.Array
    high: jax.Array
    length: jax.Array
    slope: jax.Array


def find_step_length(
    hinge: SmoothedHinge, slack_rates: jax.Array, weights: jax.Array, direction: jax.Array
) -> jax.Array:
    """Return the step along ``direction`` that minimises one class's ``|weights|^2 / 2 + hinge``.

    The slacks change by ``slack_rates [N]`` per unit step, so no iteration reads the features. The
    slope is piecewise linear and increasing: Newton's method finds its root, safeguarded by
    bisection.
    """
    norm_slope = dot(weights, direction)
    norm_curvature = dot(direction, direction) + jnp.finfo(direction.dtype).tiny

    def compute_slope(length: jax.Array) -> jax.Array:
        norm_term = norm_slope + length * norm_curvature
        slopes = hinge.shift_slacks(length * slack_rates).compute_slopes()
        return norm_term + (slack_rates * slopes).sum()

    def is_unfinished(state: _LineSearchState) -> jax.Array:
        is_steep = abs(state.slope) > _SLOPE_TOLERANCE * abs(initial_slope)
        return is_steep & (state.iteration < _MAX_LINE_SEARCH_STEPS)

    def refine_length(state: _LineSearchState) -> _LineSearchState:
        iteration, low, high, length, slope = state
        terms = slack_rates**2 * hinge.shift_slacks(length * slack_rates).compute_curvatures()
        curvature = norm_curvature + terms.sum()
        newton_length = length - slope / curvature
        is_bracketed = (low < newton_length) & (newton_length <= high)
        length = jnp.where(is_bracketed, newton_length, (low + high) / 2)
        slope = compute_slope(length)
        low, high = jnp.where(slope < 0, length, low), jnp.where(slope < 0, high, length)
        return _LineSearchState(iteration + 1, low, high, length, slope)

    zero = jnp.zeros_like(norm_slope)
    initial_slope = compute_slope(zero)
    # At this length, the norm's curvature alone would bring the slope to zero.
    max_length = jnp.maximum(-initial_slope / norm_curvature, 0)
    state = _LineSearchState(jnp.int32(0), zero, max_length, zero, initial_slope)
    return jax.lax.while_loop(is_unfinished, refine_length, state).length
