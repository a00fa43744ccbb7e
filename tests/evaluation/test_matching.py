import numpy as np
import pytest

from rcnn_jax.evaluation import evaluate
from rcnn_jax.evaluation.matching import match_detections, match_top_detections
from tests.evaluation.helpers import make_dataset, make_detections
from tests.ops.helpers import compute_reference_iou


def test_ilsvrc_lowers_iou_threshold_for_small_objects():
    dataset = make_dataset([([5, 5, 15, 15], 0, False)])
    detections = [make_detections(([0, 0, 20, 20], 1, 0))]
    assert evaluate(dataset, detections, protocol="ilsvrc").map == 1
    assert evaluate(dataset, detections, protocol="area").map == 0


def test_ilsvrc_matches_next_best_object_if_best_is_already_matched():
    box = [0, 0, 40, 40]
    dataset = make_dataset([(box, 0, False), ([0, 0, 40, 44], 0, False)])
    detections = [make_detections((box, 1, 0), (box, 1, 0))]
    assert evaluate(dataset, detections, protocol="ilsvrc").map == 1
    assert evaluate(dataset, detections, protocol="area").map == 0.5


@pytest.mark.parametrize("seed", range(4))
def test_ilsvrc_matching_equals_sequential_reference(make_random_problem, seed):
    objects, ranking, *_ = match_top_detections(*make_random_problem(seed), "area")
    objects = objects._replace(difficult=np.zeros_like(objects.difficult))
    matched_rows, expected = set(), []
    for image_index, box, _, label in zip(*ranking[:4], strict=True):
        candidates = []
        for row in np.flatnonzero(
            (objects.image_indices == image_index) & (objects.labels == label)
        ):
            width, height = objects.boxes[row, 2:] - objects.boxes[row, :2]
            min_iou = min(0.5, width * height / ((width + 10) * (height + 10)))
            iou = compute_reference_iou(box, objects.boxes[row])
            if row not in matched_rows and iou >= min_iou:
                candidates.append((-iou, row))
        matched_rows.update(row for _, row in sorted(candidates)[:1])
        expected.append(bool(candidates))
    assert match_detections(objects, ranking, "ilsvrc").is_true_positive.tolist() == expected
