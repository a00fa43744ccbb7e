from functools import partial

import jax
import numpy as np
import pytest

from rcnn_jax import batched_nms
from tests.ops.helpers import make_random_boxes, run_reference_nms, sort_by_score

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.usefixtures("platform_implementation")
def test_batched_nms_matches_reference_nms_of_each_label():
    run_nms = jax.jit(partial(batched_nms, max_outputs=30))
    for seed in range(24):
        rng = np.random.default_rng(seed)
        boxes = make_random_boxes(rng, 150)
        scores = rng.normal(size=150).round(1).astype(np.float32)  # with ties
        labels = rng.choice(rng.integers(-(2**31), 2**31, 1 + seed % 6, np.int32), 150)
        valid, threshold = rng.random(150) < rng.uniform(), rng.uniform(0, 0.6)
        order = sort_by_score(scores, valid)
        kept = {
            row
            for label in set(labels)
            for row in run_reference_nms(boxes, [i for i in order if labels[i] == label], threshold)
        }
        indices, is_output = jax.device_get(
            run_nms(boxes, scores, labels, iou_threshold=threshold, valid=valid)
        )
        assert indices[is_output].tolist() == [row for row in order if row in kept][:30]
        assert not indices[~is_output].any()


def test_large_labels_and_coordinates_do_not_round_small_boxes():
    # Boxes 1 and 2 have IoU 0.6 and 1/3 with box 0. An offset of label * 30,000 would round them.
    boxes = [[0, 0, 1, 1], [0.25, 0, 1.25, 1], [0.5, 0, 1.5, 1], [0, 0, 3e4, 3e4], [0, 0, 1, 1]]
    scores, labels = np.array([5, 4, 3, 2, np.nan]), np.array([1200, 1200, 1200, 0, 7])
    run_nms = jax.jit(partial(batched_nms, iou_threshold=0.5, max_outputs=5))
    indices, valid = jax.device_get(run_nms(np.array(boxes), scores, labels))
    assert indices[valid].tolist() == [0, 2, 3]
