"""Trains support vector regressors (SVRs) of region IoU, and segments images with them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from rcnn_jax.data import Dataset, Record
from rcnn_jax.data.label_maps import decode_object_masks
from rcnn_jax.errors import require_positive
from rcnn_jax.linear import Affine, fit_svrs
from rcnn_jax.proposals.masks import Partition, make_partition
from rcnn_jax.segmentation.features import KINDS, RegionFeatureFn
from rcnn_jax.segmentation.pasting import (
    PasteCandidates,
    PasteSettings,
    compute_threshold,
    paste_candidates,
    select_candidates,
    select_oracle_candidates,
)
from rcnn_jax.stages.inputs import get_image_digests, get_label_inputs
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Tree
from rcnn_jax.training.runs import Run

ORACLE = "best regions"
"""The key of the label map that is pasted from the regions closest to the ground truth."""
MEAN_NORM = 20.0
"""The mean L2 norm to which ``full`` and ``fg`` features are each scaled, as for the SVMs."""


@stored_as("SVRSettings", "c epsilon regions_per_image")
@dataclass(frozen=True)
class SVRSettings:
    """The support vector regressors' objective and training set. The paper gives no values."""

    c: float = 1e-3
    """The weight of the losses relative to the L2 regulariser."""
    epsilon: float = 0.1
    """Errors in the predicted IoU up to this size have no loss."""
    regions_per_image: int = 150
    """The number of training regions per image. A third are those with the highest IoU, which
    include the ground-truth masks. The others are the first of the remaining regions."""

    def __post_init__(self) -> None:
        require_positive(self, "c", "epsilon", "regions_per_image")


class Source(NamedTuple):
    """The functions that provide each record's regions and their features."""

    regions: Callable[[Record], Partition]
    """Returns a record's candidate regions."""
    describe: RegionFeatureFn
    """Maps an image and its regions to ``full`` and ``fg`` features; see ``region_features``."""
    inputs: Tree
    """The settings and weights that both functions depend on, for the stages' cache keys."""


def train_svrs(
    run: Run, dataset: Dataset, source: Source, settings: SVRSettings
) -> dict[str, Affine]:
    """Train regressors that predict a region's IoU with the objects of each class.

    Args:
        run: the open run, which caches the features and the result.
        dataset: training images with instance masks.
        source: provides the regions and their features.
        settings: the regressors' objective and training set.

    Returns:
        For the feature kinds ``full``, ``fg`` and ``full+fg``, a map from ``[N, D]`` to ``[N, K]``.
    """

    def compute_training_rows(record: Record) -> dict[str, np.ndarray]:
        masks, labels = decode_object_masks(record), np.asarray(record.truth.labels)
        regions = make_partition(masks[masks.any(axis=(1, 2))]).concatenate(source.regions(record))
        one_hot_labels = labels[:, None] == np.arange(len(dataset.classes))
        targets = (regions.compute_ious(masks)[..., None] * one_hot_labels).max(axis=1, initial=0)
        ranks = np.argsort(-targets.max(axis=1), kind="stable").argsort()
        has_high_iou = ranks < settings.regions_per_image // 3
        indices = np.argsort(~has_high_iou, kind="stable")[: settings.regions_per_image]
        regions = regions._replace(members=regions.members[indices])
        return source.describe(record.load(), regions) | {"targets": targets[indices]}

    def compute_scales(part: str) -> np.ndarray:
        norm = np.concatenate([np.linalg.norm(rows[part], axis=1) for rows in image_rows]).mean()
        return np.full(image_rows[0][part].shape[1], MEAN_NORM / (norm or 1), np.float32)

    def add_head(heads: dict[str, Tree], kind: str) -> dict[str, Tree]:
        scales = np.concatenate([compute_scales(part) for part in KINDS[kind]])
        features = np.concatenate([_concatenate_parts(rows, kind) * scales for rows in image_rows])
        targets = np.concatenate([rows["targets"] for rows in image_rows])
        svrs = fit_svrs(features, targets, c=settings.c, epsilon=settings.epsilon)
        kernel, bias = jax.device_get(svrs)
        return heads | {kind: {"kernel": scales[:, None] * kernel, "bias": bias}}

    inputs = source.inputs, _get_dataset_inputs(dataset), settings.regions_per_image
    like = dict.fromkeys(("full", "fg", "targets"), np.zeros((0, 1), np.float32))
    stage = run.stage("region features", inputs)
    image_rows = stage.map(compute_training_rows, dataset.records, like=like)
    heads = {kind: {"kernel": np.zeros((0, 0)), "bias": np.zeros(0)} for kind in KINDS}
    heads = run.stage("fit regressors", inputs, settings).fold(add_head, heads, str, [*KINDS])
    return {kind: Affine(**heads[kind]) for kind in KINDS}


def segment(
    run: Run, dataset: Dataset, source: Source, svrs: dict[str, Affine], settings: PasteSettings
) -> Iterator[dict[str, np.ndarray]]:
    """Score every image's regions, and paste the best ones into label maps.

    Args:
        run: the open run, which caches the scored regions.
        dataset: the images to segment.
        source: provides the regions and their features.
        svrs: the result of ``train_svrs``.
        settings: which regions are pasted.

    Returns:
        For each record, a uint8 ``[H, W]`` label map for each key of ``svrs``, in which 0 is the
        background and ``k + 1`` is class ``k``. The key ``best regions`` has an upper bound: the
        map pasted from the regions that match the ground truth best.
    """

    def score_regions(record: Record) -> dict[str, PasteCandidates]:
        regions, candidates = source.regions(record), {}
        features = source.describe(record.load(), regions)
        for kind, (kernel, bias) in svrs.items():
            scores = _concatenate_parts(features, kind) @ kernel + bias
            candidates[kind] = select_candidates(regions, scores, settings)
        masks, labels = decode_object_masks(record), np.asarray(record.truth.labels)
        return candidates | {ORACLE: select_oracle_candidates(regions, masks, labels)}

    selection = settings.regions, settings.increase, settings.averaged_above
    stage = run.stage("score regions", source.inputs, _get_dataset_inputs(dataset), svrs, selection)
    like = PasteCandidates(np.zeros(0, int), np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    results = stage.map(score_regions, dataset.records, like=dict.fromkeys([*svrs, ORACLE], like))
    thresholds = {
        kind: compute_threshold([candidates[kind] for candidates in results], settings)
        for kind in svrs
    } | {ORACLE: 0.0}

    def make_label_maps(record: Record, candidates: dict[str, PasteCandidates]) -> Tree:
        return {
            kind: paste_candidates(candidates[kind], threshold, (record.height, record.width))
            for kind, threshold in thresholds.items()
        }

    return map(make_label_maps, dataset.records, results)


def _get_dataset_inputs(dataset: Dataset) -> Tree:
    mask_digests = [record.masks_digest for record in dataset.records]
    return get_image_digests(dataset), get_label_inputs(dataset), mask_digests


def _concatenate_parts(features: dict[str, np.ndarray], kind: str) -> np.ndarray:
    return np.hstack([features[part] for part in KINDS[kind]])
