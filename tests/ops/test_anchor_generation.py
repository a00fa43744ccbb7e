from functools import partial

import jax
import numpy as np

from rcnn_jax.ops import anchors, match
from rcnn_jax.structs import Truth

match_anchors = jax.jit(partial(match, foreground=0.7, background=(0, 0.3), keep_best=True))


def make_truth(boxes, valid):
    return Truth(np.float32(boxes), np.zeros(len(boxes), int), np.zeros(len(boxes), bool), valid)


def test_anchors_match_torchvision(recorded):
    actual = jax.jit(partial(anchors, (4, 9), sizes=(13, 32)))(stride=np.array([12, 8]))
    np.testing.assert_array_equal(actual, recorded.anchors)


def test_offset_is_measured_in_cells():
    actual = jax.jit(partial(anchors, (1, 2), stride=16, sizes=[4], ratios=[1], offset=0.5))()
    assert actual.tolist() == [[6, 6, 10, 10], [22, 6, 26, 10]]


def test_keep_best_matches_torchvision_and_ignores_padding(recorded):
    distant_object = [900, 900, 910, 910]
    boxes = [[np.nan] * 4, *recorded.objects, distant_object, recorded.anchors[0]]
    matches = match_anchors(
        recorded.anchors, make_truth(boxes, np.array([False] + [True] * 8 + [False]))
    )
    np.testing.assert_array_equal(matches.foreground, recorded.matched >= 0)
    np.testing.assert_array_equal(matches.background, recorded.matched == -1)
    matched = recorded.matched >= 0
    np.testing.assert_array_equal(np.asarray(matches.index)[matched] - 1, recorded.matched[matched])


def test_keep_best_skips_invalid_boxes():
    boxes = np.float32([[0, 0, 10, 10], [0, 0, 10, 2], [0, 0, 10, 1], [50, 50, 60, 60]])
    valid = np.array([False, True, True, False])
    matches = match_anchors(boxes, make_truth(boxes[:1], np.array([True])), valid=valid)
    assert matches.foreground.tolist() == [False, True, False, False]
    assert matches.background.tolist() == [False, False, True, False]
