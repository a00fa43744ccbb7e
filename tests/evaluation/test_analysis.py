from dataclasses import replace

import numpy as np
import pytest

from rcnn_jax.evaluation import analysis, evaluate
from tests.evaluation.helpers import (
    count_required_objects,
    make_dataset,
    make_detections,
    run_reference_matching,
)


@pytest.mark.parametrize("protocol", ["voc07", "area", "coco"])
def test_bootstrap_intervals_match_evaluating_each_resampled_dataset(
    monkeypatch, make_random_problem, protocol
):
    monkeypatch.setattr(analysis, "BOOTSTRAP_SAMPLE_COUNT", 20)
    dataset, detections = make_random_problem(0)
    rng = np.random.default_rng(1)
    # Without tied scores, the copies of a detection are adjacent in the ranking.
    detections = [entry._replace(scores=rng.random(len(entry.scores))) for entry in detections]
    sample_aps = []
    for multiplicities in np.random.default_rng(0).multinomial(12, np.full(12, 1 / 12), 20):
        indices = np.arange(12).repeat(multiplicities)
        sample = replace(dataset, records=[dataset.records[index] for index in indices])
        scores = evaluate(sample, [detections[index] for index in indices], protocol=protocol)
        sample_aps.append([*scores.ap.values(), scores.map])
    expected = np.nanpercentile(np.array(sample_aps, float), (2.5, 97.5), axis=0).T
    details = analysis.compute_class_details(dataset, detections, protocol)
    np.testing.assert_allclose(analysis.bootstrap_ap_intervals(details), expected)


def test_precision_curve_is_envelope_of_reference_curve(make_random_problem):
    dataset, detections = make_random_problem(2)
    curve, _ = run_reference_matching(dataset, detections, 1)
    required_count = count_required_objects(dataset, 1)
    expected = [
        max((value for count, value in curve if 100 * count >= step * required_count), default=0)
        for step in range(101)
    ]
    details = analysis.compute_class_details(dataset, detections, "area")
    np.testing.assert_allclose(details[1].precision, expected)


def test_ap_by_iou_falls_at_each_detections_iou():
    dataset = make_dataset([([0, 0, 50, 10], 0, False), ([0, 50, 50, 60], 1, False)])
    detections = make_detections(([0, 0, 31, 10], 0.9, 0), ([0, 50, 41, 60], 0.8, 1))  # 0.62, 0.82
    aps = analysis.compute_ap_by_iou(dataset, [detections])
    assert aps.keys() == {"box"}
    np.testing.assert_allclose(aps["box"], [1] * 3 + [0.5] * 4 + [0] * 3)
