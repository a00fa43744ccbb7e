"""Precision-recall curves, and the average precision (AP) that each protocol derives from them."""

import numpy as np

from rcnn_jax.data.records import Protocol

RECALL_THRESHOLDS = np.linspace(0, 1, 101)
"""The recalls at which COCO's AP and the report's curves sample the precision."""


def compute_average_precision(
    is_true_positive: np.ndarray,
    required_count: int,
    protocol: Protocol,
    repeats: np.ndarray | None = None,
) -> float | None:
    """Compute the AP of one class at one IoU threshold.

    Args:
        is_true_positive: ``[N]``, by descending score and without the ignored detections.
        required_count: The number of required objects, which is the denominator of recall.
        protocol: Selects the mean precision at 11 recalls (``"voc07"``), at 101 recalls
            (``"coco"``), or the area under the precision envelope (any other).
        repeats: ``[N]``, the multiplicity of each detection in a bootstrap sample. The default
            is 1.

    Returns:
        The AP in [0, 1], or None if ``required_count`` is 0.
    """
    if required_count == 0:
        return None
    repeats = np.ones(len(is_true_positive), int) if repeats is None else repeats
    # Precision has its local maxima at true positives, so only their ranks are evaluated.
    increments, ranks = repeats[is_true_positive], repeats.cumsum()[is_true_positive]
    true_positive_counts = increments.cumsum()
    envelope = _compute_envelope(true_positive_counts / np.maximum(ranks, 1))
    if protocol == "coco":
        # Recalls are compared in floating point, as in pycocotools.
        indices = np.searchsorted(true_positive_counts / required_count, RECALL_THRESHOLDS)
    elif protocol == "voc07":
        # Recalls are compared in integers, so that exactly 3/10 reaches the threshold 0.3.
        indices = np.searchsorted(10 * true_positive_counts, np.arange(11) * required_count)
    else:
        return float(envelope @ increments / required_count)
    return float(np.append(envelope, 0)[indices].mean())


def compute_precision_curve(is_true_positive: np.ndarray, required_count: int) -> np.ndarray:
    """Compute the interpolated precision at each of ``RECALL_THRESHOLDS``."""
    ranks = np.flatnonzero(is_true_positive) + 1
    true_positive_counts = np.arange(1, len(ranks) + 1)
    indices = np.searchsorted(true_positive_counts / required_count, RECALL_THRESHOLDS - 1e-9)
    return np.append(_compute_envelope(true_positive_counts / ranks), 0)[indices]


def _compute_envelope(precisions: np.ndarray) -> np.ndarray:
    """Replace each precision with the maximum at its own or any higher recall."""
    return np.maximum.accumulate(precisions[::-1])[::-1]
