import numpy as np
import pytest

from rcnn_jax.evaluation import best_operating_point
from tests.evaluation.helpers import (
    CLASSES,
    count_required_objects,
    make_dataset,
    make_detections,
    run_reference_matching,
)


def count_at_threshold(dataset, detections, threshold):
    """Count each class's true positives, detections and objects with the reference matcher."""
    detections = [image_detections.above(threshold) for image_detections in detections]
    labels = range(len(CLASSES))
    curves = [run_reference_matching(dataset, detections, label)[0] for label in labels]
    true_positive_counts = [curve[-1][0] if curve else 0 for curve in curves]
    required_counts = [count_required_objects(dataset, label) for label in labels]
    return np.array([true_positive_counts, list(map(len, curves)), required_counts])


def compute_f1(counts):
    true_positive_count, detection_count, required_count = counts.sum(axis=1)
    return 2 * true_positive_count / (detection_count + required_count)


@pytest.mark.parametrize("seed", range(3))
def test_operating_point_maximizes_f1(make_random_problem, seed):
    dataset, detections = make_random_problem(seed)
    point = best_operating_point(dataset, detections)
    counts = count_at_threshold(dataset, detections, point.threshold)
    scores = np.unique(np.concatenate([entry.scores for entry in detections]))
    max_f1 = max(compute_f1(count_at_threshold(dataset, detections, score)) for score in scores)
    assert compute_f1(counts) == max_f1
    true_positive_counts, detection_counts, required_counts = counts
    assert list(point.recall.values()) == list(true_positive_counts / required_counts)
    assert list(point.precision.values()) == [
        count / total if total else None
        for count, total in zip(true_positive_counts, detection_counts, strict=True)
    ]


def test_operating_point_is_none_without_true_positives():
    dataset = make_dataset([([0, 0, 9, 9], 0, False)])
    assert best_operating_point(dataset, [make_detections(([50, 50, 60, 60], 0.9, 0))]) is None
