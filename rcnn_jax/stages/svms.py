"""One linear SVM per class, trained by hard-negative mining in a single pass over the images."""

import logging
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.data import Dataset, Record
from rcnn_jax.errors import require_positive
from rcnn_jax.linear import Affine
from rcnn_jax.model import Model
from rcnn_jax.model.extractors import select_layers
from rcnn_jax.model.regions import compute_region_capacity
from rcnn_jax.ops import class_overlaps
from rcnn_jax.stages.feature_sources import (
    FUNCTION_LAYER,
    FeatureFn,
    FeatureSource,
    FunctionFeatures,
    ModelFeatures,
)
from rcnn_jax.stages.inputs import Proposals, pad_truth, sample_proposals
from rcnn_jax.stages.mining import HardNegativeCache, MiningCheckpoint
from rcnn_jax.stages.scale import ScaleSettings, compute_feature_scales
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Array, Tree, Truth
from rcnn_jax.training import hosts, sharding
from rcnn_jax.training.prefetch import prefetch
from rcnn_jax.training.runs import Run
from rcnn_jax.training.stage import Stage
from rcnn_jax.utils.padding import pad_rows

logger = logging.getLogger(__name__)

CACHE_MEMORY_FRACTION = 0.4
"""The fraction of device memory for all layers' caches. Growing one briefly takes twice that."""

type Caches = dict[str, HardNegativeCache]


class ProposalRows(NamedTuple):
    """The features and training labels of one image's proposals, padded."""

    features: Mapping[str, Array]  # each layer's [N, D], unscaled
    signs: Array  # [N, K]; -1 where a proposal is a class's negative, and else 0
    region_count: int  # without padding
    is_last: bool  # whether this is the last image of the pass


@stored_as(
    "SVMSettings",
    "c positive_weight bias_scale negative_iou hard_score easy_score refit_after max_negatives "
    "regions_per_image",
)
@dataclass(frozen=True)
class SVMSettings:
    """The SVMs' objective and hard-negative mining. The defaults are those of the R-CNN paper."""

    c: float = 1e-3
    """The weight of the hinge losses relative to the L2 regulariser."""
    positive_weight: float = 2.0
    """The weight of a positive's hinge loss relative to a negative's."""
    bias_scale: float = 10.0
    """The constant feature that carries the bias. A larger one regularises the bias less."""
    negative_iou: float = 0.3
    """A region is a negative of a class if its IoU with every object of that class is lower."""
    hard_score: float = -1.0001
    """A negative that scores above this is added to the cache of hard negatives."""
    easy_score: float = -1.2
    """A negative that scores below this after a refit is evicted from the cache."""
    refit_after: int = 2000
    """The SVMs are refitted once any class has this many new hard negatives."""
    max_negatives: int = 500_000
    """The cache keeps this many of the hardest negatives after a refit: 8 GB of float32 fc7."""
    regions_per_image: int | None = None
    """Mine only a seeded sample of this many proposals per image, to save time. None mines all."""

    def __post_init__(self) -> None:
        require_positive(self, "c", "positive_weight", "bias_scale", "negative_iou")
        require_positive(self, "max_negatives", "regions_per_image")


def train_svms(
    run: Run,
    model: Model,
    dataset: Dataset,
    proposals: Proposals,
    settings: SVMSettings = SVMSettings(),
    scaling: ScaleSettings = ScaleSettings(),
) -> Model:
    """Train one linear SVM per class on a model's region features, with hard-negative mining.

    The positives are the ground-truth boxes. Each proposal's features are computed once, and are
    kept only while the proposal is a hard negative.

    Args:
        run: the open run, which caches the result and holds the checkpoints.
        model: an R-CNN or SPPnet model with the classes of ``dataset``.
        dataset: the training images.
        proposals: boxes ``[N, 4]`` for each record of ``dataset``.
        settings: the SVMs' objective and the mining thresholds.
        scaling: how the features are scaled for the solver.

    Returns:
        The model with an ``svm`` head.

    Raises:
        InputError: if the classes or the proposals do not match ``dataset``, or it has no objects.
    """
    layer = model.layers["svm"]
    heads = train_layer_svms(run, model, dataset, proposals, [layer], settings, scaling)
    return model.record_training(dataset).with_params(svm=heads[layer])


def mine_svms(
    run: Run,
    dataset: Dataset,
    proposals: Proposals,
    compute_features: FeatureFn,
    settings: SVMSettings = SVMSettings(),
    scaling: ScaleSettings = ScaleSettings(),
) -> Affine:
    """Train one linear SVM per class on your own features, as ``train_svms`` does on a model's.

    The cache key covers the code of ``compute_features`` and its result for the first image that
    has objects, so new weights also cause retraining.

    Args:
        run: the open run, which caches the result and holds the checkpoints.
        dataset: the training images.
        proposals: boxes ``[N, 4]`` for each record of ``dataset``.
        compute_features: ``compute_features(image, boxes)`` takes a uint8 RGB image ``[H, W, 3]``
            and float32 boxes ``[N, 4]``, both NumPy arrays, and returns deterministic features
            ``[N, D]`` as a NumPy, JAX or PyTorch array. ``N`` varies and is at least 1. It may be
            called from worker threads, but never concurrently.
        settings: the SVMs' objective and the mining thresholds.
        scaling: how the features are scaled for the solver.

    Returns:
        The SVMs, which map unscaled features ``[N, D]`` to class scores ``[N, K]``.

    Raises:
        InputError: if the features have a wrong shape or are not finite, ``proposals`` do not match
            ``dataset``, or it has no objects.
    """
    source = FunctionFeatures(compute_features, dataset, proposals)
    return _mine_layers(run, source, [FUNCTION_LAYER], settings, scaling)[FUNCTION_LAYER]


def train_layer_svms(
    run: Run,
    model: Model,
    dataset: Dataset,
    proposals: Proposals,
    layers: Sequence[str],
    settings: SVMSettings,
    scaling: ScaleSettings,
) -> dict[str, Tree]:
    """Train SVMs on each of a model's ``layers`` in one pass, and return their parameters."""
    source = ModelFeatures(model, dataset, proposals, run.mesh)
    layer_svms = _mine_layers(run, source, layers, settings, scaling)
    return {layer: svms._asdict() for layer, svms in layer_svms.items()}


def _mine_layers(
    run: Run,
    source: FeatureSource,
    layers: Sequence[str],
    settings: SVMSettings,
    scaling: ScaleSettings,
) -> dict[str, Affine]:
    """Return each layer's SVMs on its unscaled features."""
    inputs, records = source.training_inputs, source.dataset.records
    class_count, mined_indices = len(source.dataset.classes), source.list_images_with_proposals()
    scales = compute_feature_scales(run, source, scaling)
    scales = {layer: scales[layer] for layer in layers}
    memory_limit = sharding.get_memory_limit(run.mesh)
    max_cache_bytes = memory_limit and CACHE_MEMORY_FRACTION * memory_limit / len(layers)

    def load_image(index: int) -> tuple[Tree, np.ndarray, jax.Array, bool]:
        boxes = sample_proposals(source.proposals, index, settings.regions_per_image)
        padded = pad_rows(boxes, compute_region_capacity(len(boxes), run.mesh))
        truth, iou = pad_truth(records[index].truth), settings.negative_iou
        signs = _mark_negatives(padded, len(boxes), truth, iou, class_count)
        signs = sharding.replicate(signs, run.mesh)
        return source.load_image(records[index]), boxes, signs, index == mined_indices[-1]

    def stream_rows(indices: Sequence[int]) -> Generator[ProposalRows, None, None]:
        # The consumer's thread dispatches the network, so it is queued behind the previous image's
        # hard-negative selection, and the device stays busy while the host waits for that.
        for image, boxes, signs, is_last in prefetch(load_image, indices):
            features = source.compute_features(image, boxes, layers, len(signs))
            if hosts.get_host_count() > 1:  # Padding is not sent to the other hosts.
                features = jax.tree.map(lambda rows, n=len(boxes): np.asarray(rows)[:n], features)
            yield ProposalRows(features, signs, len(boxes), is_last)

    def mine_image(caches: Caches, rows: ProposalRows) -> Caches:
        rows = rows._replace(features=pad_rows(rows.features, len(rows.signs)))
        for layer, cache in caches.items():
            _mine_image(cache, rows, layer, scales[layer], settings)
        return caches

    def restore_caches(checkpoints: dict[str, MiningCheckpoint]) -> Caches:
        return {
            layer: HardNegativeCache(checkpoint, run.mesh, max_cache_bytes)
            for layer, checkpoint in checkpoints.items()
        }

    positives = run.stage("positives", inputs, scales, settings.negative_iou)
    like = ProposalRows(dict.fromkeys(layers, np.zeros(0)), np.zeros(0), 0, False)
    checkpoints = _collect_positives(positives, source, scales, settings)
    checkpoints = run.stage("mine negatives", inputs, scales, settings).fold_stream(
        mine_image,
        checkpoints,
        partial(hosts.shard_stream, stream_rows, like=like),
        mined_indices,
        restore_state=restore_caches,
        make_checkpoint=lambda caches: {layer: caches[layer].make_checkpoint() for layer in caches},
    )
    return {
        layer: Affine(scales[layer] * checkpoint.svms.kernel, checkpoint.svms.bias)
        for layer, checkpoint in checkpoints.items()
    }


def _collect_positives(
    stage: Stage, source: FeatureSource, scales: dict[str, float], settings: SVMSettings
) -> dict[str, MiningCheckpoint]:
    """Return each layer's initial cache: the scaled features of the ground-truth boxes."""
    class_count, sizes = len(source.dataset.classes), source.feature_sizes

    def compute_object_rows(record: Record) -> tuple[dict[str, np.ndarray], np.ndarray]:
        objects, truth = record.objects, pad_truth(record.truth)
        boxes, object_count = np.asarray(objects.boxes), len(objects.boxes)
        padded = pad_rows(boxes, len(truth.boxes))
        negatives = _mark_negatives(padded, object_count, truth, settings.negative_iou, class_count)
        features = source.download_rows(record, boxes, select_layers([*scales]))
        signs = np.array(negatives)[:object_count]
        signs[np.arange(object_count), objects.labels] = 1
        return jax.tree.map(np.multiply, scales, features), signs

    no_features = {layer: np.zeros((0, sizes[layer]), np.float32) for layer in scales}
    like = no_features, np.zeros((0, class_count), np.int8)
    image_rows = stage.map(compute_object_rows, source.dataset.records, like=like)
    features, signs = jax.tree.map(lambda *parts: np.concatenate(parts), *image_rows)
    return {layer: MiningCheckpoint.from_rows(features[layer], signs) for layer in scales}


@partial(jax.jit, static_argnums=4)
def _mark_negatives(
    boxes: Array, box_count: int, truth: Truth, negative_iou: float, class_count: int
) -> jax.Array:
    """Return signs ``[N, K]``: -1 where one of the first ``box_count`` boxes is a negative."""
    is_negative = class_overlaps(boxes, truth, num_classes=class_count) < negative_iou
    return -(is_negative & (jnp.arange(len(boxes)) < box_count)[:, None]).astype(jnp.int8)


def _mine_image(
    cache: HardNegativeCache, rows: ProposalRows, layer: str, scale: float, settings: SVMSettings
) -> None:
    """Add one image's hard negatives, after any refit that the previous image made due."""
    objective = {name: getattr(settings, name) for name in ("c", "positive_weight", "bias_scale")}
    if cache.get_added_counts().max() >= settings.refit_after:
        cache.refit(**objective)
        cache.evict_easy_negatives(min_score=settings.easy_score, max_count=settings.max_negatives)
    cache.add_hard_negatives(
        rows.features[layer],
        rows.signs,
        scale=scale,
        region_count=int(rows.region_count),
        min_score=settings.hard_score,
    )
    if rows.is_last:
        if unconverged_count := int(np.sum(~np.array(cache.refit(**objective)))):
            message = "%s: the SVMs of %d classes reached the solver's step limit before converging"
            logger.warning(message, layer, unconverged_count)
        if cache.dropped_count:
            message = "%s: dropped %d hard negatives beyond max_negatives=%d"
            logger.warning(message, layer, cache.dropped_count, settings.max_negatives)
        cache.clear()
