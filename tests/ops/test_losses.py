from functools import partial

import jax
import numpy as np
import pytest

from rcnn_jax.ops import generalised_iou, quality_focal, smooth_l1


@pytest.mark.parametrize(
    ("beta", "values", "slopes"),
    [(2, [2, 0.25, 1], [-1, 0.5, 1]), (0, [3, 1, 2], [-1, 1, 1])],
)
def test_smooth_l1_matches_known_values_and_slopes(beta, values, slopes):
    value_and_grad_fn = jax.jit(jax.vmap(jax.value_and_grad(partial(smooth_l1, beta=beta))))
    np.testing.assert_allclose(value_and_grad_fn(np.float32([-3, 1, 2])), [values, slopes])


def test_quality_focal_matches_known_values():
    # At a probability of 3/4: -(t ln 3/4 + (1 - t) ln 1/4) (3/4 - t)^2.
    expected = [np.log(4) * 9 / 16, 0, np.log(4 / 3) / 16]
    actual = jax.jit(quality_focal)(np.log(np.float32([3, 3, 3])), np.float32([0, 0.75, 1]))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_generalised_iou_of_overlapping_distant_and_empty_boxes():
    boxes = np.float32([[0, 0, 2, 2], [0, 0, 1, 1], [0, 0, 0, 0]])
    others = np.float32([[1, 1, 3, 3], [3, 0, 4, 1], [0, 0, 0, 0]])
    expected = [[1 / 7, 0, 0], [1 / 7 - 2 / 9, -2 / 4, 0]]
    np.testing.assert_allclose(jax.jit(generalised_iou)(boxes, others), expected, atol=1e-6)
