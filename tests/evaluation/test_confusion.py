import numpy as np

from rcnn_jax.evaluation.confusion import compute_confusion_matrix
from rcnn_jax.evaluation.matching import match_top_detections
from tests.evaluation.helpers import make_dataset, make_detections


def test_confusion_matrix_counts_each_object_once_and_unmatched_detections_separately():
    box_a, box_b, background_box = [0, 0, 40, 40], [50, 50, 90, 90], [0, 60, 20, 90]
    dataset = make_dataset([(box_a, 0, False), (box_b, 1, False)], [(box_a, 2, True)])
    rows = (box_a, 0.6, 0), (box_a, 0.9, 3), (box_b, 0.1, 1), (background_box, 0.7, 2)
    detections = [make_detections(*rows), make_detections((box_a, 0.9, 0))]
    matrix = compute_confusion_matrix(match_top_detections(dataset, detections, "area"), 4, 0.5)
    assert np.argwhere(matrix).tolist() == [[0, 3], [1, 4], [4, 2]] and matrix.sum() == 3
