"""The design matrix as a linear operator, and its preconditioner."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rcnn_jax.linear.affine import dot

_CHUNK_ROWS = 256  # few enough to stay in a CPU's cache between the gather and the product
_SAMPLE_ROW_COUNT = 1024
_PRECONDITIONER_RANK = 4
_POWER_ITERATIONS = 3


class DesignMatrix(NamedTuple):
    """The matrix ``[features, constant]``. It is never materialised, as a copy may not fit."""

    features: jax.Array  # [N, D]; float32 or bfloat16
    constant: float
    repeat_count: int = 1  # how many times the rows are tiled

    def compute_scores(self, weights: jax.Array) -> jax.Array:
        """Return ``[K, N]``, the product of ``weights [K, D + 1]`` with every row."""
        scores = dot(weights[:, :-1], self.features.T) + self.constant * weights[:, -1:]
        return jnp.tile(scores, self.repeat_count)

    def sum_rows(self, coefficients: jax.Array) -> jax.Array:
        """Return ``[K, D + 1]``, the sums of the rows weighted by ``coefficients [K, N]``."""
        coefficients = coefficients.reshape(len(coefficients), self.repeat_count, -1).sum(axis=1)
        # An accelerator reads every row in less time than a loop takes to synchronise.
        total = jax.lax.platform_dependent(
            coefficients, self.features, cpu=_dot_sparse, default=dot
        )
        return jnp.column_stack([total, self.constant * coefficients.sum(axis=1)])

    def sample_rows(self, mask: jax.Array) -> jax.Array:
        """Return evenly spaced rows among those in ``mask [N]``, or zeros if there are none."""
        order, count = _argsort_true_first(mask[: len(self.features)])
        positions = (jnp.arange(_SAMPLE_ROW_COUNT) / _SAMPLE_ROW_COUNT * count).astype(int)
        rows = jnp.where(count > 0, self.features[order[positions]].astype(jnp.float32), 0)
        return jnp.pad(rows, ((0, 0), (0, 1)), constant_values=self.constant)


def _dot_sparse(coefficients: jax.Array, features: jax.Array) -> jax.Array:
    """Multiply, reading only the rows with a non-zero coefficient: an SVM's support vectors."""
    order, row_count = _argsort_true_first(coefficients.any(axis=0))

    def add_chunk(chunk_index: jax.Array, total: jax.Array) -> jax.Array:
        positions = chunk_index * _CHUNK_ROWS + jnp.arange(_CHUNK_ROWS)
        rows = order[jnp.minimum(positions, row_count - 1)]
        return total + dot(
            jnp.where(positions < row_count, coefficients[:, rows], 0), features[rows]
        )

    total = jnp.zeros((len(coefficients), features.shape[1]), jnp.float32)
    return jax.lax.fori_loop(0, (row_count + _CHUNK_ROWS - 1) // _CHUNK_ROWS, add_chunk, total)


def _argsort_true_first(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the indices of ``mask`` with the true entries first, and the count of those."""
    return jnp.argsort(~mask), mask.sum()


def make_preconditioner(rows: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Return a symmetric linear map of ``[..., D]`` that conditions ``rows [N, D]``.

    The map equalises the top few singular values of ``rows``. ReLU features have one dominant
    direction, their mean, followed by a spectrum that decays quickly.
    """
    eigenvectors = rows[:: len(rows) // _PRECONDITIONER_RANK][: rows.shape[1]]

    def run_power_iteration(
        step: int, estimate: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        product = dot(dot(estimate[1], rows.T), rows)
        _, eigenvalues, eigenvectors = jnp.linalg.svd(product, full_matrices=False)
        return eigenvalues, eigenvectors

    eigenvalues, eigenvectors = jax.lax.fori_loop(
        0,
        _POWER_ITERATIONS,
        run_power_iteration,
        (jnp.zeros_like(eigenvectors[:, 0]), eigenvectors),
    )
    # The floor keeps the map invertible when the rows span fewer directions than are equalised.
    eigenvalues += 1e-3 * eigenvalues[0] + jnp.finfo(eigenvalues.dtype).tiny
    shrinkage = 1 - jnp.sqrt(eigenvalues[-1] / eigenvalues)
    return lambda vectors: vectors - dot(shrinkage * dot(vectors, eigenvectors.T), eigenvectors)
