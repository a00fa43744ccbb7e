"""Direct implementations of R-CNN's SVM and regression training, without mining or streaming.

``regions`` has each image's ``(truth, boxes, features)``, with the ground-truth boxes first.
"""

import numpy as np

from rcnn_jax.linear import Affine, fit_svms, svm_objective
from tests import tiny


def compute_ious(boxes, others):
    top_left = np.maximum(boxes[:, None, :2], others[:, :2])
    intersections = (np.minimum(boxes[:, None, 2:], others[:, 2:]) - top_left).clip(0).prod(-1)
    areas, other_areas = ((array[:, 2:] - array[:, :2]).prod(-1) for array in (boxes, others))
    return intersections / (areas[:, None] + other_areas - intersections)


def assert_svms_match_full_fit(svms, regions, scale, c):
    class_count, image_signs = len(svms.bias), []
    for truth, boxes, _ in regions:
        signs = np.zeros((len(boxes), class_count), np.int8)
        for label in range(class_count):
            signs[
                (compute_ious(boxes, truth.boxes[truth.labels == label]) < 0.3).all(1), label
            ] = -1
        signs[np.arange(len(truth.labels)), truth.labels] = 1
        image_signs.append(signs)
    rows = scale * np.vstack([features for *_, features in regions]), np.vstack(image_signs)
    objective = svm_objective(Affine(svms.kernel / scale, svms.bias), *rows, c=c)
    np.testing.assert_allclose(
        objective, svm_objective(fit_svms(*rows, c=c), *rows, c=c), rtol=0.05
    )


def assert_regressors_match_ridge(regressors, regions, scale):
    features, deltas, labels = [], [], []
    for truth, boxes, image_features in regions:
        ious = compute_ious(boxes, truth.boxes)
        is_matched = ious.max(1) > 0.6
        object_indices = ious.argmax(1)[is_matched]
        pair = boxes[is_matched].astype(float), truth.boxes[object_indices].astype(float)
        size, target_size = (array[:, 2:] - array[:, :2] for array in pair)
        centre, target_centre = ((array[:, 2:] + array[:, :2]) / 2 for array in pair)
        deltas.append(np.hstack([(target_centre - centre) / size, np.log(target_size / size)]))
        features.append(image_features[is_matched])
        labels.append(truth.labels[object_indices])
    features, deltas, labels = map(np.concatenate, (features, deltas, labels))
    actual = features @ regressors.kernel + regressors.bias
    for label in np.unique(labels):
        rows = labels == label
        x, mean = (
            np.column_stack([scale * features[rows], np.ones(rows.sum())]),
            deltas[rows].mean(0),
        )
        weights = np.linalg.solve(x.T @ x + 1000 * np.eye(x.shape[1]), x.T @ (deltas[rows] - mean))
        tiny.assert_close(actual[rows, 4 * label : 4 * label + 4], x @ weights + mean, 1e-3)
