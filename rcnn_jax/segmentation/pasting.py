"""Converts scored regions to a label map, by the rule of Carreira et al. (2012)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rcnn_jax.errors import require_positive
from rcnn_jax.proposals.masks import Partition
from rcnn_jax.stored_names import stored_as

THRESHOLD_STEP = 0.01
MIN_ORACLE_IOU = 0.25
"""The oracle omits an object whose best region has a lower IoU, which would lower the score."""


@stored_as("PasteSettings", "regions threshold increase mean_regions averaged_above")
@dataclass(frozen=True)
class PasteSettings:
    """Which regions are pasted into a label map. The defaults are Carreira et al.'s."""

    regions: int = 3
    """The maximum number of regions that are pasted per image."""
    threshold: float = 0.28
    """The score that an image's best region must exceed."""
    increase: float = 0.02
    """The amount by which the threshold increases for each further region of an image."""
    mean_regions: float = 2.2
    """The threshold is raised until the mean number of regions per image is at most this."""
    averaged_above: float | None = None
    """If set, the fields above are ignored: a pixel gets the class with the highest mean score over
    all regions that contain it, if that mean is above this value. Small regions weigh more."""

    def __post_init__(self) -> None:
        require_positive(self, "regions", "mean_regions", "averaged_above")


@stored_as("Shortlist", "ranks lengths labels margins")
class PasteCandidates(NamedTuple):
    """An image's top ``N`` regions by score, pasted before thresholding, as ``R`` pixel runs."""

    ranks: np.ndarray  # [R]; the rank of the topmost region in each run, or N for none
    lengths: np.ndarray  # [R]; the pixel count of each run
    labels: np.ndarray  # [N]
    margins: np.ndarray  # [N]; each score minus its rank's threshold increase, descending


def select_candidates(
    regions: Partition, scores: np.ndarray, settings: PasteSettings
) -> PasteCandidates:
    """Select an image's top regions by ``scores [N, K]``, each with its highest-scoring class."""
    if settings.averaged_above is not None:
        return _average_scores(regions, scores, settings.averaged_above)
    max_scores = scores.max(axis=1)
    rows = np.argsort(-max_scores, kind="stable")[: settings.regions]
    margins = max_scores[rows] - settings.increase * np.arange(len(rows))
    return PasteCandidates(
        *_encode_region_ranks(regions, rows), scores[rows].argmax(axis=1), margins
    )


def compute_threshold(
    image_candidates: Sequence[PasteCandidates], settings: PasteSettings
) -> float:
    """Compute the threshold that satisfies ``settings.mean_regions``, from the scores alone."""
    if settings.averaged_above is not None:
        return 0
    margins = np.concatenate([candidates.margins for candidates in image_candidates])
    threshold = settings.threshold
    while np.count_nonzero(margins > threshold) > settings.mean_regions * len(image_candidates):
        threshold += THRESHOLD_STEP
    return threshold


def paste_candidates(
    candidates: PasteCandidates, threshold: float, shape: tuple[int, int]
) -> np.ndarray:
    """Paste the candidates above ``threshold`` into a uint8 ``[H, W]`` map, with 0 for background.

    The margins descend, so all regions beneath one that is below the threshold are also below it.
    """
    labels = np.append(np.where(candidates.margins > threshold, candidates.labels + 1, 0), 0)
    return labels.astype(np.uint8)[candidates.ranks].repeat(candidates.lengths).reshape(shape)


def select_oracle_candidates(
    regions: Partition, masks: np.ndarray, labels: np.ndarray
) -> PasteCandidates:
    """Select for each ground-truth mask of ``masks [G, H, W]`` the region with the highest IoU."""
    overlaps = regions.compute_ious(masks)
    max_ious = overlaps.max(axis=0, initial=0)
    order = np.argsort(-max_ious, kind="stable")[: np.count_nonzero(max_ious > MIN_ORACLE_IOU)]
    rows = np.array([overlaps[:, index].argmax() for index in order], int)
    runs = _encode_region_ranks(regions, rows)
    return PasteCandidates(*runs, labels[order].astype(int), max_ious[order].astype(float))


def _average_scores(regions: Partition, scores: np.ndarray, min_score: float) -> PasteCandidates:
    """Return one candidate per class: the pixels at which its weighted mean score is highest."""
    members, class_count = regions.members.astype(np.float32), scores.shape[1]
    cell_sizes = np.bincount(regions.cells.ravel(), minlength=members.shape[1])
    weights = (members @ cell_sizes.astype(np.float32)) ** -0.5
    means = (scores.T * weights) @ members / np.maximum(weights @ members, 1e-9)
    cell_labels = np.where(means.max(axis=0) > min_score, means.argmax(axis=0), class_count)
    return PasteCandidates(
        *_encode_runs(regions, cell_labels), np.arange(class_count), np.ones(class_count)
    )


def _encode_region_ranks(regions: Partition, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run-length encode each pixel's position in ``rows`` of the first region that contains it."""
    layers = np.pad(regions.members[rows], ((0, 1), (0, 0)), constant_values=True)
    return _encode_runs(regions, layers.argmax(axis=0))


def _encode_runs(regions: Partition, cell_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = cell_values[regions.cells.ravel()]
    starts = np.flatnonzero(np.diff(values, prepend=-1))
    return values[starts], np.diff(starts, append=len(values))
