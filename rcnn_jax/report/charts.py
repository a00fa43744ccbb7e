"""The data of the report's line charts, which the templates render as SVG."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rcnn_jax.data import Dataset
from rcnn_jax.evaluation.average_precision import RECALL_THRESHOLDS
from rcnn_jax.evaluation.coco import IOU_THRESHOLDS
from rcnn_jax.evaluation.diagnosis import ERROR_KINDS
from rcnn_jax.evaluation.recall import compute_best_overlaps

ERROR_KIND_NAMES = dict(zip(ERROR_KINDS, ("Loc", "Sim", "Oth", "BG"), strict=True))
"""The display name of each kind of false positive, as in Hoiem et al. (2012)."""


class Axis(NamedTuple):
    """A chart's axis, which spans from its first tick to its last."""

    title: str
    ticks: Sequence[float] = (0, 0.5, 1)
    logarithmic: bool = False

    def normalize_values(self, values: ArrayLike) -> np.ndarray:
        """Map ``values`` to positions along the axis, where its ends are 0 and 1."""
        transform = np.log if self.logarithmic else np.asarray
        start, end = transform([self.ticks[0], self.ticks[-1]])
        return (transform(values) - start) / (end - start)


class Chart(NamedTuple):
    """One or more series that share their x values."""

    title: str
    x_axis: Axis
    y_axis: Axis
    x_values: ArrayLike
    series: Mapping[str, ArrayLike]  # y values by legend name; "" has no legend entry
    filled: bool = False  # whether to fill each series down to zero, over the previous one

    def compute_points(self, y_values: ArrayLike) -> np.ndarray:
        """Compute the normalised coordinates ``[N, 2]`` of one series."""
        return np.column_stack(
            [self.x_axis.normalize_values(self.x_values), self.y_axis.normalize_values(y_values)]
        )


def make_precision_recall_chart(class_name: str, precision: np.ndarray) -> Chart:
    """Chart one class's ``precision`` at each of ``RECALL_THRESHOLDS``."""
    return Chart(class_name, Axis("recall"), Axis("precision"), RECALL_THRESHOLDS, {"": precision})


def make_localization_chart(aps: Mapping[str, np.ndarray]) -> Chart:
    """Chart the result of ``compute_ap_by_iou`` against the IoU threshold."""
    x_axis = Axis("IoU threshold", (0.5, 0.75, 0.95))
    return Chart("AP by IoU threshold", x_axis, Axis("mean AP"), IOU_THRESHOLDS, aps)


def make_error_chart(error_kinds: np.ndarray) -> Chart:
    """Chart each kind's stacked fraction of the top n false positives, against n.

    Args:
        error_kinds: ``[N]`` indices into ``ERROR_KINDS``, by descending score.
    """
    ranks = _make_log_spaced_counts(len(error_kinds), point_count=60)
    series = {
        name: np.cumsum(error_kinds <= kind)[ranks - 1] / ranks
        for kind, name in reversed([*enumerate(ERROR_KIND_NAMES.values())])
    }
    x_axis = _make_count_axis("number of highest-scoring false positives", ranks)
    return Chart("False positives by kind", x_axis, Axis("fraction"), ranks, series, filled=True)


def make_recall_charts(dataset: Dataset, proposals: Sequence[np.ndarray]) -> list[Chart]:
    """Chart the recall of ``proposals`` against their number, and against the IoU threshold."""
    counts = _make_log_spaced_counts(max(1, *map(len, proposals)), point_count=20)
    iou_thresholds = np.linspace(0.5, 1, 26)
    ious, _ = compute_best_overlaps(dataset, proposals, counts.tolist())
    return [
        Chart(
            "Recall by number of proposals",
            _make_count_axis("proposals per image", counts),
            Axis("recall"),
            counts,
            {f"IoU {threshold}": (ious >= threshold).mean(axis=0) for threshold in (0.5, 0.7)},
        ),
        Chart(
            "Recall by IoU threshold, with all proposals",
            Axis("IoU threshold", (0.5, 0.75, 1)),
            Axis("recall"),
            iou_thresholds,
            {"": (ious[:, -1:] >= iou_thresholds).mean(axis=0)},
        ),
    ]


def make_loss_charts(losses: Mapping[str, Sequence[float]]) -> list[Chart]:
    """Chart each loss term in ``losses`` against ``losses["step"]``."""

    def make_axis(title: str, values: Sequence[float]) -> Axis:
        return Axis(title, (0, max(values) or 1))

    steps = losses.get("step", ())
    return [
        Chart(term, make_axis("step", steps), make_axis("", values), steps, {"": values})
        for term, values in losses.items()
        if term != "step"
    ]


def _make_log_spaced_counts(max_count: int, point_count: int) -> np.ndarray:
    return np.unique(np.geomspace(1, max_count, point_count).round().astype(int))


def _make_count_axis(title: str, counts: np.ndarray) -> Axis:
    """Return a logarithmic axis with ticks at powers of ten and at the last of ``counts``."""
    max_count = max(counts[-1], 2)
    ticks = (10**power for power in range(9) if 10**power < max_count / 4 or not power)
    return Axis(title, [*ticks, max_count], logarithmic=True)
