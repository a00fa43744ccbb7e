"""The cache of hard examples that the SVMs are fitted to. It is stored on the devices."""

import logging
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rcnn_jax.errors import InputError
from rcnn_jax.linear import Affine
from rcnn_jax.linear.affine import dot
from rcnn_jax.linear.svm import solve_svms
from rcnn_jax.nets.precision import get_activation_dtype
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Tree
from rcnn_jax.training import sharding
from rcnn_jax.utils.padding import pad_rows, round_up_capacity

logger = logging.getLogger(__name__)

MIN_CPU_ROWS, MIN_ACCELERATOR_ROWS = 4096, 65_536
"""The minimum capacity per device. A new capacity costs a GPU more than padding does."""
CLASSES_PER_MATMUL = 32
"""The number of classes that eviction scores at a time, which bounds its memory."""


@stored_as("MiningCheckpoint", "svms features signs row_count added_counts")
class MiningCheckpoint(NamedTuple):
    """The content of a ``HardNegativeCache``, as NumPy arrays."""

    svms: Affine
    features: np.ndarray  # float32 [>= row_count, D]; the rows in use come first
    signs: np.ndarray  # [capacity, K]: positive +1, negative -1, neither 0; a free row is all 0
    row_count: np.ndarray  # of the rows in use
    added_counts: np.ndarray  # [K]: hard negatives since the last refit

    @classmethod
    def from_rows(cls, features: np.ndarray, signs: np.ndarray) -> "MiningCheckpoint":
        """Create a checkpoint with all-zero SVMs, from rows that each have a non-zero sign."""
        feature_count, class_count = features.shape[1], signs.shape[1]
        svms = Affine(np.zeros((feature_count, class_count), "f"), np.zeros(class_count, "f"))
        return cls(svms, features, signs, np.array(len(signs)), np.zeros(class_count, int))


class _Rows(NamedTuple):
    """The cache's storage, sharded by row."""

    features: Tree  # [capacity, D]
    signs: Tree  # [capacity, K]


class HardNegativeCache:
    """Mutable SVMs, and the rows that they are fitted to. Classes share a region's row.

    Evicting a row clears its signs, and a later region overwrites it. Features have the dtype of
    the network's activations. A cache that would exceed ``max_device_bytes`` per device spills to
    the host's CPU device, where the same programs run.
    """

    svms: Affine
    dropped_count = 0  # hard negatives that were evicted only because of ``max_count``
    _rows: _Rows
    _row_count: int
    _added_counts: np.ndarray
    _free_rows: jax.Array  # indices, of which the first _inserted_count have been used since
    _inserted_count: int

    def __init__(
        self, checkpoint: MiningCheckpoint, mesh: Mesh, max_device_bytes: float | None = None
    ) -> None:
        self.mesh, self._max_device_bytes = mesh, max_device_bytes
        self._dtype, self._feature_count = get_activation_dtype(), len(checkpoint.svms.kernel)
        self._unread_counts: jax.Array | None = None
        if not self._fits_on_devices(len(checkpoint.signs)):
            self._switch_to_host()
        self._load_checkpoint(checkpoint)

    def add_hard_negatives(
        self, features: Array, signs: Array, *, scale: float, region_count: int, min_score: float
    ) -> None:
        """Dispatch the insertion of each negative that scores above ``min_score`` for its class.

        Args:
            features: ``[N, D]``, unscaled.
            signs: ``[N, K]``, -1 where a region is a class's negative and else 0.
            scale: the factor that multiplies the features.
            region_count: the number of rows that are not padding.
            min_score: the score above which a negative is hard.
        """
        self._read_counts()
        self._reserve_rows(self._row_count + region_count)
        features, signs = sharding.replicate((features, signs), self.mesh)
        features, selected, counts = _select_hard_negatives(
            self.svms, features, signs, scale, min_score, self._dtype
        )
        self._unread_counts = jax.copy_to_host_async(counts)
        new_rows = _Rows(features, signs)
        self._rows = _insert_rows(
            self._rows, new_rows, selected, self._free_rows, self._inserted_count, self.mesh
        )

    def get_added_counts(self) -> np.ndarray:
        """Wait for pending insertions, and return each class's count since the last refit."""
        self._read_counts()
        return self._added_counts

    def refit(self, *, c: float, positive_weight: float, bias_scale: float) -> jax.Array:
        """Fit every class, starting from the last fit. Return whether each converged: ``[K]``."""
        self._read_counts()
        svms, converged = solve_svms(*self._rows, self.svms, c, positive_weight, bias_scale)
        self.svms = sharding.replicate(svms, self.mesh)
        self._added_counts = np.zeros_like(self._added_counts)
        return converged

    def evict_easy_negatives(self, *, min_score: float, max_count: int) -> None:
        """Keep the positives, and ``max_count`` hardest negatives scoring >= ``min_score``."""
        self._read_counts()
        signs, counts = _evict_easy_negatives(
            self.svms, self._rows, min_score, max_count, self.mesh
        )
        self._row_count, hard_count = jax.device_get(counts).tolist()
        self.dropped_count += max(hard_count - max_count, 0)
        self._set_rows(self._rows._replace(signs=signs))

    def clear(self) -> None:
        """Release every row, and keep the SVMs."""
        features = np.zeros((0, self._feature_count), np.float32)
        signs = np.zeros((0, len(self.svms.bias)), np.int8)
        self._unread_counts = None
        self._load_checkpoint(MiningCheckpoint.from_rows(features, signs)._replace(svms=self.svms))

    def make_checkpoint(self) -> MiningCheckpoint:
        """Copy the SVMs and the rows in use to the host."""
        self._read_counts()
        svms, (features, signs) = jax.device_get((self.svms, self._rows))
        features = features[signs.any(axis=1)].astype(np.float32, copy=False)
        counts = np.array(self._row_count), self._added_counts
        return MiningCheckpoint(svms, features, np.array(signs), *counts)

    def _load_checkpoint(self, checkpoint: MiningCheckpoint) -> None:
        self._row_count, self._added_counts = int(checkpoint.row_count), checkpoint.added_counts
        capacity = len(checkpoint.signs) + -len(checkpoint.signs) % self.mesh.size
        signs = pad_rows(checkpoint.signs, capacity)
        features = np.zeros((capacity, self._feature_count), self._dtype)
        features[signs.any(axis=1)] = checkpoint.features[: self._row_count]
        self.svms = sharding.replicate(checkpoint.svms, self.mesh)
        self._set_rows(sharding.shard_batch(_Rows(features, signs), self.mesh))

    def _set_rows(self, rows: _Rows) -> None:
        self._rows, self._inserted_count = rows, 0
        self._free_rows = _list_free_rows(rows.signs, self.mesh)

    def _read_counts(self) -> None:
        if self._unread_counts is not None:
            counts, self._unread_counts = jax.device_get(self._unread_counts), None
            self._row_count += int(counts[0])
            self._inserted_count += int(counts[0])
            self._added_counts = self._added_counts + counts[1:]

    def _reserve_rows(self, row_count: int) -> None:
        if row_count <= len(self._rows.signs):
            return
        if not self._fits_on_devices(compute_capacity(row_count, self.mesh)):
            checkpoint = self.make_checkpoint()
            self._switch_to_host()
            self._load_checkpoint(checkpoint)
        capacity = max(compute_capacity(row_count, self.mesh), len(self._rows.signs))
        self._set_rows(_grow_rows(self._rows, capacity, self.mesh))

    def _fits_on_devices(self, capacity: int) -> bool:
        device_bytes = capacity * self._feature_count * self._dtype.itemsize / self.mesh.size
        return self._max_device_bytes is None or device_bytes <= self._max_device_bytes

    def _switch_to_host(self) -> None:
        cause = "the hard negatives exceed the devices' memory"
        try:
            self.mesh = sharding.make_device_mesh(jax.local_devices(backend="cpu")[:1])
        except RuntimeError as error:
            advice = "add cpu to JAX_PLATFORMS, as in cuda,cpu, or lower max_negatives"
            raise InputError(f"{cause}, and JAX has no CPU backend: {advice}") from error
        logger.warning("%s, so the SVMs are now fitted on the host's CPU, which is slower", cause)
        self._max_device_bytes, self._dtype = None, np.dtype(np.float32)


def compute_capacity(row_count: int, mesh: Mesh) -> int:
    """Round ``row_count`` up to a cache capacity.

    Small capacities double, since compiling the solver dominates their cost. Large ones grow by at
    most a quarter, since memory does.
    """
    min_rows = MIN_ACCELERATOR_ROWS if sharding.is_accelerator(mesh) else MIN_CPU_ROWS
    device_rows = -(-row_count // mesh.size)
    doubled = round_up_capacity(device_rows, minimum=min_rows)
    if doubled <= 8 * min_rows:
        return mesh.size * doubled
    return mesh.size * (device_rows + -device_rows % (doubled // 8))


@partial(jax.jit, static_argnums=5)
def _select_hard_negatives(
    svms: Affine, features: Array, signs: Array, scale: float, min_score: float, dtype: np.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the scaled features, the mask of hard rows, and ``[1 + K]`` counts.

    The first count is that of the hard rows, and the others are each class's hard negatives.
    """
    features = (scale * jnp.asarray(features)).astype(dtype)
    is_hard = jnp.less(signs, 0) & (_compute_scores(svms, features) > min_score)
    selected = is_hard.any(axis=1)
    return features, selected, jnp.column_stack([selected, is_hard]).sum(axis=0)


def _compute_scores(svms: Affine, features: jax.Array) -> jax.Array:
    return dot(svms.kernel.T, features.T).T + svms.bias


@partial(jax.jit, static_argnums=5, donate_argnums=0)
def _insert_rows(
    rows: _Rows, new_rows: _Rows, selected: Array, free_rows: Array, offset: int, mesh: Mesh
) -> _Rows:
    """Write the ``new_rows`` for which ``selected`` is True at ``free_rows[offset:]``."""
    if not len(free_rows):
        return rows
    indices = jnp.where(selected, free_rows[offset + selected.cumsum() - 1], len(free_rows))
    pairs = zip(rows, new_rows, strict=True)
    return _shard_rows(_Rows(*(old.at[indices].set(new, mode="drop") for old, new in pairs)), mesh)


@partial(jax.jit, static_argnums=(3, 4))
def _evict_easy_negatives(
    svms: Affine, rows: _Rows, min_score: float, max_count: int, mesh: Mesh
) -> tuple[jax.Array, jax.Array]:
    """Return the signs with evicted rows cleared, and the counts of retained and of hard rows."""
    hardness = jnp.full(len(rows.signs), -jnp.inf)
    for start in range(0, len(svms.bias), CLASSES_PER_MATMUL):
        labels = slice(start, start + CLASSES_PER_MATMUL)
        scores = _compute_scores(Affine(svms.kernel[:, labels], svms.bias[labels]), rows.features)
        is_negative = rows.signs[:, labels] < 0
        hardness = jnp.maximum(hardness, scores.max(axis=1, where=is_negative, initial=-jnp.inf))
    is_positive = (rows.signs > 0).any(axis=1)
    is_hard = ~is_positive & (hardness >= min_score) & (hardness > -jnp.inf)
    hard_count = is_hard.sum()
    if max_count < len(hardness):
        order = jnp.argsort(jnp.where(is_hard, -hardness, jnp.inf), stable=True)
        is_hard = is_hard.at[order[max_count:]].set(False)
    is_retained = is_positive | is_hard
    signs = _shard_rows(jnp.where(is_retained[:, None], rows.signs, 0), mesh)
    return signs, jnp.stack([is_retained.sum(), hard_count])


@partial(jax.jit, static_argnums=1)
def _list_free_rows(signs: jax.Array, mesh: Mesh) -> jax.Array:
    """Return all row indices, free ones first, in an order independent of the device count."""
    indices = jnp.argsort(signs.any(axis=1), stable=True)
    return jax.lax.with_sharding_constraint(indices, NamedSharding(mesh, sharding.REPLICATED))


@partial(jax.jit, static_argnums=(1, 2))
def _grow_rows(rows: _Rows, capacity: int, mesh: Mesh) -> _Rows:
    return _shard_rows(pad_rows(rows, capacity), mesh)


def _shard_rows[Arrays](arrays: Arrays, mesh: Mesh) -> Arrays:
    return jax.lax.with_sharding_constraint(arrays, NamedSharding(mesh, sharding.SHARDED))
