from functools import partial

import jax
import numpy as np
import pytest

from rcnn_jax.nets.pooling import pool_regions
from rcnn_jax.ops import spatial_pyramid_pool
from tests.ops.helpers import pool_with_gradient

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize(("channels", "box_count"), [(3, 2), (70, 60)])
def test_kernel_matches_operator_in_values_and_tie_breaking(channels, box_count):
    rng = np.random.default_rng(channels)
    features = rng.integers(-3, 3, (14, 19, channels)).astype(np.float32)
    corners = rng.uniform(-30, 70, (box_count, 2))
    boxes = np.float32(np.hstack([corners, corners + rng.uniform(0, 150, (box_count, 2))]))
    actual, expected = (
        jax.jit(partial(pool_with_gradient, partial(pool, levels=(3, 1), spatial_scale=0.25)))(
            features, boxes, np.array([12, 17])
        )
        for pool in (pool_regions, spatial_pyramid_pool)
    )
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_nan_propagates_to_output():
    features = np.float32([[[1], [np.nan], [2]]])
    box, extent = np.float32([[0, 0, 2, 0]]), np.array([1, 3])
    assert np.isnan(pool_regions(features, box, levels=(1,), spatial_scale=1, extent=extent)).all()


def test_extent_is_clipped_to_feature_map():
    features, box = np.full((6, 7, 4), -1, np.float32), np.float32([[0, 0, 8, 8]])
    pooled = pool_regions(features, box, levels=(1,), spatial_scale=1, extent=np.array([9, 9]))
    np.testing.assert_array_equal(pooled, -np.ones((1, 1, 4)))
