from functools import partial

import jax
import numpy as np
import pytest

from rcnn_jax.ops import class_overlaps, match, match_by_fit
from rcnn_jax.structs import Truth
from tests.ops.helpers import compute_reference_iou, make_random_boxes, make_random_truth

jit_match = jax.jit(match)
jit_class_overlaps = jax.jit(partial(class_overlaps, num_classes=4))


@pytest.mark.parametrize("seed", range(5))
def test_match_and_class_overlaps_match_reference(seed):
    rng = np.random.default_rng(seed)
    boxes, truth = make_random_boxes(rng, 60), make_random_truth(rng, 8)
    rows = np.flatnonzero(truth.valid)
    overlaps = np.array(
        [[compute_reference_iou(box, truth.boxes[row]) for row in rows] for box in boxes]
    )
    best_iou = overlaps.max(axis=1)

    matches = jit_match(boxes, truth, foreground=0.4, background=(0.1, 0.3))
    np.testing.assert_array_equal(matches.index, rows[overlaps.argmax(axis=1)])
    np.testing.assert_allclose(matches.iou, best_iou, atol=1e-6)
    np.testing.assert_array_equal(matches.foreground, best_iou >= 0.4)
    np.testing.assert_array_equal(matches.background, (best_iou >= 0.1) & (best_iou < 0.3))

    expected = [overlaps[:, truth.labels[rows] == k].max(axis=1, initial=0) for k in range(4)]
    np.testing.assert_allclose(jit_class_overlaps(boxes, truth).T, expected, atol=1e-6)


def test_lower_iou_thresholds_are_inclusive():
    truth = Truth(np.array([[0, 0, 8, 8]]), np.array([0]), np.array([False]), np.array([True]))
    boxes = np.array([[0, 0, 8, 4], [0, 0, 8, 2], [0, 0, 8, 1]])
    matches = jit_match(boxes, truth, background=(0.25, 0.5))
    assert matches.foreground.tolist() == [True, False, False]
    assert matches.background.tolist() == [False, True, False]


@pytest.mark.parametrize("capacity", [0, 3])
def test_image_without_objects_is_all_background(capacity):
    boxes = make_random_boxes(np.random.default_rng(0), 5)
    all_false = np.zeros(capacity, bool)
    truth = Truth(boxes[:capacity], np.full(capacity, -1), all_false, all_false)
    matches = jit_match(boxes, truth, foreground=0.0)
    assert matches.background.all()
    assert not any(field.any() for field in (matches.foreground, matches.index, matches.iou))
    np.testing.assert_array_equal(jit_class_overlaps(boxes, truth), np.zeros((5, 4)))


def test_match_by_fit_gives_small_and_large_objects_equal_weight():
    anchors = np.float32([[0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 5], *[[20, 0, 30, 10]] * 2])
    objects = np.float32([[20, 0, 30, 10], [0, 0, 10, 10], [24, 4, 26, 6]])
    truth = Truth(objects, np.zeros(3, int), np.zeros(3, bool), np.array([False, True, True]))
    valid = np.array([True, True, True, True, False])
    index, weights = jax.jit(match_by_fit)(anchors, anchors, truth, valid=valid)
    fits = np.array([1 * 1.05, 0.8 * 0.85])  # the third fit, 0.5 * 0.55, is below the threshold
    np.testing.assert_allclose(weights, [*(fits / fits.sum()), 0, 1, 0], rtol=1e-5)
    assert index[weights > 0].tolist() == [1, 1, 2]
