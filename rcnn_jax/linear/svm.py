"""Linear SVMs and SVRs: L-BFGS on a smoothed hinge, stopped by the true problem's duality gap."""

import logging
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from rcnn_jax.errors import InputError
from rcnn_jax.linear.affine import Affine
from rcnn_jax.linear.design import DesignMatrix, make_preconditioner
from rcnn_jax.linear.hinge import SmoothedHinge, find_step_length
from rcnn_jax.structs import Array

DEFAULT_TOLERANCE, DEFAULT_MAX_STEPS = 0.01, 10_000

_LOGGER = logging.getLogger(__name__)
_LBFGS_HISTORY_SIZE = 10
_INITIAL_SMOOTHING_WIDTH = 0.5
_SMOOTHING_DECAY = 0.3
_MAX_SCORES_PER_GROUP = 1 << 22


def svm_objective(
    svms: Affine,
    features: Array,
    signs: Array,
    *,
    c: float = 1e-3,
    positive_weight: float = 2.0,
    bias_scale: float = 10.0,
) -> jax.Array:
    """Compute the objective that `fit_svms` minimises, for each class.

    It is ``|kernel|^2 / 2 + (bias / bias_scale)^2 / 2 + c * sum(hinge)``, in which a positive's
    hinge loss is multiplied by ``positive_weight``. The other arguments are as in `fit_svms`.

    Returns:
        ``[K]``.
    """
    chex.assert_shape(signs, (len(features), len(svms.bias)))
    hinge = jax.nn.relu(jnp.where(signs != 0, 1 - signs * svms(features), 0))
    norm = jnp.square(svms.kernel).sum(axis=0) + jnp.square(svms.bias / bias_scale)
    return norm / 2 + (_compute_costs(signs, c, positive_weight) * hinge).sum(axis=0)


def fit_svms(
    features: Array,
    signs: Array,
    *,
    start: Affine | None = None,
    c: float = 1e-3,
    positive_weight: float = 2.0,
    bias_scale: float = 10.0,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> Affine:
    """Fit one linear SVM per class by minimising `svm_objective`.

    The defaults are those of Girshick et al. (2014), section 2.3. Outside ``jit``, a warning is
    logged if any class reaches ``max_steps``.

    Args:
        features: ``[N, D]``. bfloat16 features are not converted, and rows may be sharded.
        signs: ``[N, K]``: 1 for a class's positives, -1 for its negatives, 0 for ignored rows.
        start: an earlier fit to warm-start from.
        c: the weight of the hinge losses, relative to the squared norm.
        positive_weight: the weight of a positive's hinge loss, relative to a negative's.
        bias_scale: the value of the constant feature whose weight gives the bias, as in liblinear.
        tolerance: a class stops once its objective is provably within this fraction of the optimum.
        max_steps: the step limit, in case float32 is too imprecise to prove that.

    Returns:
        The SVMs, which map ``features [..., D]`` to scores ``[..., K]``.

    Raises:
        InputError: if ``signs`` has values outside [-1, 1], or has positives and no negatives. This
            is not checked under ``jit``.
    """
    if not isinstance(signs, jax.core.Tracer):
        values = np.asarray(signs)
        if (abs(values) > 1).any() or ((values > 0).any() and not (values < 0).any()):
            raise InputError(
                "signs must be 1 for a positive, -1 for a negative and 0 for an ignored row, with "
                f"some negatives; got the values {np.unique(values)[:5].tolist()}"
            )
    options = c, positive_weight, bias_scale, tolerance, max_steps
    svms, converged = solve_svms(features, signs, start, *options)
    _log_step_limit(converged, max_steps)
    return svms


@jax.jit
def solve_svms(
    features: Array,
    signs: Array,
    start: Affine | None,
    c: float,
    positive_weight: float,
    bias_scale: float,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> tuple[Affine, jax.Array]:
    """Run `fit_svms` without its checks, and also return whether each class converged: ``[K]``."""
    chex.assert_rank([features, signs], 2)
    chex.assert_equal_shape_prefix([features, signs], 1)
    feature_count, class_count = features.shape[1], signs.shape[1]
    if start is None:
        start = Affine(
            jnp.zeros((feature_count, class_count), "float32"), jnp.zeros(class_count, "float32")
        )
    chex.assert_shape(list(start), [(feature_count, class_count), (class_count,)])
    if not len(features):
        return jax.tree.map(jnp.zeros_like, start), jnp.ones(class_count, bool)
    feature_dtype = jnp.bfloat16 if features.dtype == jnp.bfloat16 else jnp.float32

    def fit_group(group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        signs, weights = group
        return _minimise_objective(
            DesignMatrix(jnp.asarray(features, feature_dtype), bias_scale),
            signs.astype(jnp.float32),
            _compute_costs(signs, c, positive_weight),
            jnp.ones(()),
            weights,
            tolerance=tolerance,
            max_steps=max_steps,
        )

    # The solver stores about eight floats per row and class, which can exceed the features' size.
    group_size = max(_MAX_SCORES_PER_GROUP // len(features), feature_count // 8, 1)
    group_count = -(-class_count // group_size)  # the last is padded with classes that have no rows
    grouped = [
        jnp.pad(array, ((0, -class_count % group_count), (0, 0))).reshape(
            group_count, -1, array.shape[1]
        )
        for array in (signs.T, jnp.column_stack([start.kernel.T, start.bias / bias_scale]))
    ]
    weights, converged = jax.lax.map(fit_group, tuple(grouped))
    weights = weights.reshape(-1, feature_count + 1)[:class_count]
    return Affine(weights[:, :-1].T, weights[:, -1] * bias_scale), converged.ravel()[:class_count]


def fit_svrs(
    features: Array,
    targets: Array,
    *,
    c: float = 1e-3,
    epsilon: float = 0.1,
    bias_scale: float = 10.0,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> Affine:
    """Fit one linear support-vector regressor (SVR) for each column of ``targets``.

    The objective is the SVMs' squared norm plus ``c * sum(max(|error| - epsilon, 0))``. That is two
    hinge losses per row, one for each sign of the error, so the SVMs' solver applies.

    Args:
        features: ``[N, D]``.
        targets: ``[N, K]``.
        c: the weight of the losses, relative to the squared norm.
        epsilon: the largest absolute error that has no loss.
        bias_scale: as in `fit_svms`.
        tolerance: as in `fit_svms`.
        max_steps: as in `fit_svms`.

    Returns:
        The regressors, which map ``features [..., D]`` to predictions ``[..., K]``.
    """
    svrs, converged = _solve_svrs(features, targets, c, epsilon, bias_scale, tolerance, max_steps)
    _log_step_limit(converged, max_steps)
    return svrs


@jax.jit
def _solve_svrs(
    features: Array,
    targets: Array,
    c: float,
    epsilon: float,
    bias_scale: float,
    tolerance: float,
    max_steps: int,
) -> tuple[Affine, jax.Array]:
    chex.assert_rank([features, targets], 2)
    chex.assert_equal_shape_prefix([features, targets], 1)
    targets = jnp.asarray(targets.T, jnp.float32)
    weights = jnp.zeros((len(targets), features.shape[1] + 1), "float32")
    converged = jnp.ones(len(weights), bool)
    if len(features):
        signs = jnp.hstack([jnp.ones_like(targets), -jnp.ones_like(targets)])
        design = DesignMatrix(jnp.asarray(features, jnp.float32), bias_scale, repeat_count=2)
        required_margins = signs * jnp.tile(targets, 2) - epsilon
        weights, converged = _minimise_objective(
            design,
            signs,
            c * abs(signs),
            required_margins,
            weights,
            tolerance=tolerance,
            max_steps=max_steps,
        )
    return Affine(weights[:, :-1].T, weights[:, -1] * bias_scale), converged


def _log_step_limit(converged: jax.Array, max_steps: int) -> None:
    if not isinstance(converged, jax.core.Tracer) and (count := int(np.sum(~np.array(converged)))):
        message = "%d of %d classes stopped at max_steps=%d, before they were within the tolerance"
        _LOGGER.warning(message, count, len(converged), max_steps)


def _compute_costs(signs: Array, c: float, positive_weight: float) -> jax.Array:
    return c * jnp.where(signs > 0, positive_weight, signs < 0)


def _compute_half_squared_norm(vectors: jax.Array) -> jax.Array:
    return jnp.square(vectors).sum(axis=-1) / 2


class _SolverState(NamedTuple):
    step: jax.Array
    weights: jax.Array  # [K, D + 1]
    hinge: SmoothedHinge  # at those weights
    lower_bound: jax.Array  # [K]; the highest dual objective so far, a lower bound on the optimum
    position: jax.Array  # [K, D + 1]; the sum of the steps, in the preconditioned variables
    lbfgs_state: optax.OptState


def _minimise_objective(
    design: DesignMatrix,
    signs: jax.Array,
    costs: jax.Array,
    required_margins: jax.Array,
    weights: jax.Array,
    *,
    tolerance: float,
    max_steps: int,
) -> tuple[jax.Array, jax.Array]:
    """Run an independent L-BFGS for each class. All share two passes over the features per step.

    A row has no loss once its sign times its score reaches ``required_margins``.

    Returns:
        The weights ``[K, D + 1]``, and whether each class converged.
    """
    # With jax_enable_x64, Python scalars would make parts of the state float64.
    costs, required_margins, weights = (
        jnp.asarray(x, jnp.float32) for x in (costs, required_margins, weights)
    )
    precondition = make_preconditioner(design.sample_rows(signs.any(axis=0)))
    lbfgs = optax.scale_by_lbfgs(_LBFGS_HISTORY_SIZE)

    def compute_margins(weights: jax.Array) -> jax.Array:
        return jnp.where(signs != 0, signs * design.compute_scores(weights), 0)

    def is_unconverged(state: _SolverState) -> jax.Array:
        objective = _compute_half_squared_norm(state.weights) + state.hinge.compute_exact_loss()
        return objective > (1 + tolerance) * state.lower_bound

    def is_unfinished(state: _SolverState) -> jax.Array:
        return is_unconverged(state).any() & (state.step < max_steps)

    def run_step(state: _SolverState) -> _SolverState:
        step, weights, hinge, lower_bound, position, lbfgs_state = state
        active = is_unconverged(state)[:, None]
        duals = active * hinge.compute_slopes()
        dual_weights = design.sum_rows(signs * duals)
        lower_bound = jnp.maximum(
            lower_bound,
            (duals * required_margins).sum(axis=1) - _compute_half_squared_norm(dual_weights),
        )
        gradient = active * (weights - dual_weights)

        # The duality gap is exactly |gradient|^2 / 2 plus this. When this is the larger part,
        # the smoothing width shrinks, and L-BFGS discards its history of the previous loss.
        smoothing_gap = hinge.compute_exact_loss() - (duals * hinge.slacks).sum(axis=1)
        should_shrink = active[:, 0] & (_compute_half_squared_norm(gradient) < smoothing_gap)

        ascent, lbfgs_state = jax.vmap(lbfgs.update)(precondition(gradient), lbfgs_state, position)
        direction = -precondition(ascent)
        slack_rates = -compute_margins(direction)
        length = jax.vmap(find_step_length)(hinge, slack_rates, weights, direction)[:, None]
        hinge = hinge.shift_slacks(length * slack_rates)
        return _SolverState(
            step + 1,
            weights + length * direction,
            hinge._replace(width=jnp.where(should_shrink, _SMOOTHING_DECAY, 1) * hinge.width),
            lower_bound,
            position - length * ascent,
            jax.vmap(optax.tree.where)(should_shrink, initial_lbfgs_state, lbfgs_state),
        )

    # A class without rows has an optimum of 0, which no relative tolerance would ever accept.
    weights = jnp.where(costs.any(axis=1, keepdims=True), weights, 0)
    hinge = SmoothedHinge(
        costs,
        required_margins - compute_margins(weights),
        jnp.full(len(signs), _INITIAL_SMOOTHING_WIDTH, jnp.float32),
    )
    initial_lbfgs_state = jax.vmap(lbfgs.init)(weights)
    lower_bound = jnp.zeros(len(signs), jnp.float32)
    state = _SolverState(
        jnp.int32(0), weights, hinge, lower_bound, jnp.zeros_like(weights), initial_lbfgs_state
    )
    state = jax.lax.while_loop(is_unfinished, run_step, state)
    return state.weights, ~is_unconverged(state)
