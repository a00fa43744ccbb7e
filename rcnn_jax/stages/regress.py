"""Bounding-box regression: one ridge regression per class, accumulated on the devices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rcnn_jax.data import Dataset
from rcnn_jax.errors import require_positive
from rcnn_jax.linear import Affine, RidgeSums, ridge_sums, solve_ridge, solve_ridge_of_few
from rcnn_jax.model import Model
from rcnn_jax.model.regions import PADDING_INDEX, scatter_rows
from rcnn_jax.nets.precision import get_activation_dtype
from rcnn_jax.ops import encode_boxes, match
from rcnn_jax.stages.feature_sources import (
    FUNCTION_LAYER,
    FeatureFn,
    FeatureSource,
    FunctionFeatures,
    ModelFeatures,
)
from rcnn_jax.stages.inputs import Proposals, jit_with_truth
from rcnn_jax.stages.scale import ScaleSettings, compute_feature_scales
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Tree, Truth
from rcnn_jax.training import hosts, sharding
from rcnn_jax.training.prefetch import prefetch
from rcnn_jax.training.runs import Run
from rcnn_jax.utils.padding import pad_rows, round_up_capacity

BLOCK_ROWS = 1024
HOST_BUFFER_BYTES, DEVICE_MEMORY_FRACTION = 1 << 30, 0.4
"""The memory for the pairs' features on a CPU and on an accelerator. Any more need extra passes."""


@stored_as("RegressionSettings", "min_iou penalty")
@dataclass(frozen=True)
class RegressionSettings:
    """The box regressors' training pairs and objective. The defaults are the R-CNN paper's."""

    min_iou: float = 0.6
    """A box is a training example if its highest IoU with a ground-truth box is above this."""
    penalty: float = 1000.0
    """The weight of the L2 regulariser in ridge regression, the paper's lambda."""

    def __post_init__(self) -> None:
        require_positive(self, "min_iou", "penalty")


class Pairs(NamedTuple):
    """The boxes that are matched to an object, sorted by its label and then by image."""

    labels: np.ndarray  # [N]
    image_indices: np.ndarray  # [N]
    boxes: np.ndarray  # [N, 4]
    deltas: np.ndarray  # [N, 4]; from each box to its object


class Block(NamedTuple):
    """Consecutive pairs of one class."""

    features: Array  # [N, D], scaled
    deltas: Array  # [N, 4]
    valid: Array  # [N]


def train_regressors(
    run: Run,
    model: Model,
    dataset: Dataset,
    proposals: Proposals,
    settings: RegressionSettings = RegressionSettings(),
    scaling: ScaleSettings = ScaleSettings(),
) -> Model:
    """Train one linear box regressor per class on a model's region features.

    Args:
        run: the open run, which caches the result and holds the checkpoints.
        model: an R-CNN or SPPnet model with the classes of ``dataset``.
        dataset: the training images.
        proposals: boxes ``[N, 4]`` for each record of ``dataset``.
        settings: the IoU threshold of the training pairs, and the regularisation.
        scaling: how the features are scaled for the solver.

    Returns:
        The model with a ``bbox`` head.

    Raises:
        InputError: if the classes or the proposals do not match ``dataset``, or it has no objects.
    """
    source = ModelFeatures(model, dataset, proposals, run.mesh)
    regressors = _fit_layer(run, source, model.layers["bbox"], settings, scaling)
    return model.record_training(dataset).with_params(bbox=regressors._asdict())


def fit_box_regressors(
    run: Run,
    dataset: Dataset,
    proposals: Proposals,
    compute_features: FeatureFn,
    settings: RegressionSettings = RegressionSettings(),
    scaling: ScaleSettings = ScaleSettings(),
) -> Affine:
    """Train one linear box regressor per class on your own features, as ``train_regressors`` does.

    Args:
        run: the open run, which caches the result and holds the checkpoints.
        dataset: the training images.
        proposals: boxes ``[N, 4]`` for each record of ``dataset``.
        compute_features: maps an image and boxes ``[N, 4]`` to ``[N, D]``, as in ``mine_svms``.
        settings: the IoU threshold of the training pairs, and the regularisation.
        scaling: how the features are scaled for the solver.

    Returns:
        The regressors, which map unscaled features ``[N, D]`` to ``[N, 4 K]``. Columns ``4 k`` to
        ``4 k + 3`` are the deltas of class ``k``, which ``decode_boxes`` applies to the boxes.

    Raises:
        InputError: if the features have a wrong shape or are not finite, ``proposals`` do not match
            ``dataset``, or it has no objects.
    """
    source = FunctionFeatures(compute_features, dataset, proposals)
    return _fit_layer(run, source, FUNCTION_LAYER, settings, scaling)


def _fit_layer(
    run: Run,
    source: FeatureSource,
    layer: str,
    settings: RegressionSettings,
    scaling: ScaleSettings,
) -> Affine:
    """Fit the classes sequentially, so that only one ``D x D`` matrix is in memory at a time."""
    feature_count = source.feature_sizes[layer]
    scale = compute_feature_scales(run, source, scaling)[layer]

    def stream_regressors(labels: Sequence[int]) -> Iterator[Affine]:
        pairs = find_pairs(source.dataset, source.proposals, settings.min_iou)
        features = _PairFeatures(source, pairs, layer, run.mesh)
        for label in labels:
            start, stop = np.searchsorted(pairs.labels, [label, label + 1]).tolist()
            blocks = features.iterate_blocks(start, stop, scale)
            yield _solve_blocks(blocks, stop - start, feature_count, settings.penalty)

    def add_class(head: dict[str, np.ndarray], regressor: Affine) -> dict[str, np.ndarray]:
        kernel, bias = jax.device_get(regressor)
        return {
            "kernel": np.hstack([head["kernel"], scale * kernel]),
            "bias": np.hstack([head["bias"], bias]),
        }

    head = {"kernel": np.zeros((feature_count, 0), np.float32), "bias": np.zeros(0, np.float32)}
    stage = run.stage("regress", source.training_inputs, layer, scale, settings)
    labels = range(len(source.dataset.classes))
    return Affine(**stage.fold_stream(add_class, head, stream_regressors, labels))


def find_pairs(dataset: Dataset, proposals: Proposals, min_iou: float) -> Pairs:
    """Match the ground-truth boxes and proposals to objects, at an IoU above ``min_iou``."""

    def find_image_pairs(index: int) -> Pairs:
        objects = dataset.records[index].objects
        boxes = np.concatenate([objects.boxes, proposals[index]], dtype=np.float32)
        overlaps, labels, deltas = _match_objects(boxes, objects)
        columns: Tree = labels, np.full(len(boxes), index), boxes, deltas
        return Pairs(*(column[overlaps > min_iou] for column in columns))

    image_pairs = prefetch(find_image_pairs, range(len(dataset.records)))
    pairs = Pairs(*map(np.concatenate, zip(*image_pairs, strict=True)))
    order = np.argsort(pairs.labels, kind="stable")
    return Pairs(*(column[order] for column in pairs))


@jit_with_truth
def _match_objects(boxes: Array, truth: Truth) -> tuple[Array, Array, Array]:
    matches = match(boxes, truth)
    deltas = encode_boxes(boxes, truth.boxes[matches.index])
    return matches.iou, truth.labels[matches.index], deltas


class _PairFeatures:
    """The pairs' features on the devices, in windows of as many pairs as fit in memory.

    Each window takes one pass over its images, so a single window decodes each image once.
    """

    def __init__(self, source: FeatureSource, pairs: Pairs, layer: str, mesh: Mesh) -> None:
        self._source, self._pairs, self._layer, self._mesh = source, pairs, layer, mesh
        self._feature_count, self._dtype = source.feature_sizes[layer], get_activation_dtype()
        memory_limit = sharding.get_memory_limit(mesh)
        max_bytes = DEVICE_MEMORY_FRACTION * memory_limit if memory_limit else HOST_BUFFER_BYTES
        block_bytes = BLOCK_ROWS * self._feature_count * self._dtype.itemsize
        max_blocks = max(int(max_bytes / block_bytes), 1)
        block_count = min(hosts.all_gather(min(max_blocks, len(pairs.labels) // BLOCK_ROWS + 1)))
        self._window_rows = BLOCK_ROWS * block_count
        self._window_start, self._window = -1, jnp.zeros(0)

    def iterate_blocks(self, start: int, stop: int, scale: float) -> Iterator[Block]:
        """Yield the pairs from ``start`` up to ``stop``. No block crosses a window's end."""
        while start < stop:
            offset = start % self._window_rows
            if self._window_start != start - offset:
                self._compute_window(start - offset)
            row_count = min(BLOCK_ROWS, stop - start, self._window_rows - offset)
            deltas = self._pairs.deltas[start : start + row_count]
            targets = pad_rows((deltas, np.ones(row_count, bool)), BLOCK_ROWS)
            yield Block(_read_block(self._window, offset, scale, BLOCK_ROWS), *targets)
            start += row_count

    def _compute_window(self, start: int) -> None:
        mesh, boxes = self._mesh, self._pairs.boxes[start : start + self._window_rows]
        image_indices = self._pairs.image_indices[start : start + self._window_rows]
        order = np.argsort(image_indices, kind="stable")
        image_rows = np.split(order, np.flatnonzero(np.diff(image_indices[order])) + 1)

        def compute_features(rows: np.ndarray) -> Tree:
            image = self._source.load_image(self._source.dataset.records[image_indices[rows[0]]])
            return self._source.compute_features(image, boxes[rows], [self._layer])[self._layer]

        self._window.delete()
        replicated = NamedSharding(mesh, sharding.REPLICATED)
        window = jnp.zeros((self._window_rows, self._feature_count), self._dtype, device=replicated)
        stream = hosts.shard_stream(
            partial(prefetch, compute_features), image_rows, like=np.zeros(0)
        )
        for rows, features in zip(image_rows, stream, strict=True):
            indices = np.pad(rows, (0, len(features) - len(rows)), constant_values=PADDING_INDEX)
            window = scatter_rows(window, indices, features, mesh)
        self._window_start, self._window = start, window


@partial(jax.jit, static_argnums=3)
def _read_block(window: jax.Array, offset: int, scale: float, row_count: int) -> jax.Array:
    rows = window.at[offset + jnp.arange(row_count)].get(mode="clip")
    return scale * rows.astype(jnp.float32)


def _solve_blocks(
    blocks: Iterator[Block], row_count: int, feature_count: int, penalty: float
) -> Affine:
    """Solve one class's ridge regression, in the dual form if that is the smaller system."""
    if not row_count:
        return Affine(np.zeros((feature_count, 4), np.float32), np.zeros(4, np.float32))
    if round_up_capacity(row_count, minimum=BLOCK_ROWS) < feature_count:
        parts = [*blocks]
        padding = parts[0]._replace(valid=np.zeros(BLOCK_ROWS, bool))
        parts += [padding] * (round_up_capacity(len(parts), minimum=1) - len(parts))
        rows = jax.tree.map(lambda *columns: jnp.concatenate(columns), *parts)
        return solve_ridge_of_few(*rows, penalty=penalty)
    sums = ridge_sums(*next(blocks))
    for block in blocks:
        sums = _add_block(sums, block)
    return solve_ridge(sums, penalty=penalty)


@partial(jax.jit, donate_argnums=0)
def _add_block(sums: RidgeSums, block: Block) -> RidgeSums:
    return jax.tree.map(jnp.add, sums, ridge_sums(*block))
